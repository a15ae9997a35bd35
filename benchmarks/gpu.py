"""The CUDA back end beside transformers + PEFT, on random weights of Llama-3-8B's shape. It needs no network."""

import argparse
import statistics
import time

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import budwood
from benchmarks import fixtures
from benchmarks.workloads import SAMPLED
from budwood.loading.devices import find_gpu

TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 256}
PROMPT_TOKENS = 16


def bandwidth(device):
    """Bytes read and written a second, by a copy."""
    source, target = torch.zeros(2, 2**30 if device != "cpu" else 2**20, dtype=torch.uint8, device=device)
    times = []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(20):
            target.copy_(source)
        target[0].item()
        times.append(time.perf_counter() - started)
    return 20 * 2 * len(source) / min(times)


def rate(generate, streams, adapters, tokens, runs):
    """New tokens a second, end to end: the median, after a warm-up. `generate` takes prompts and adapter names."""
    names, random, times = [f"a{index % adapters}" for index in range(streams)], np.random.default_rng(adapters), []
    for _ in range(runs + 1):
        prompts, started = random.integers(0, 256, (streams, PROMPT_TOKENS)).tolist(), time.perf_counter()
        generate(prompts, names, tokens)
        times.append(time.perf_counter() - started)
    return streams * tokens / statistics.median(times[1:])


def of_budwood(base, folder, quantize, cases, *how):
    """Speculation is off, since random weights repeat themselves. Also gives the bytes that a step reads."""
    options = {"adapter_dir": folder, "adapter_memory": "8GB", "kv_memory": "2GB", "speculate": False}
    with budwood.load(base, device="cuda", quantize=quantize, **options) as model:

        def generate(prompts, names, tokens):
            model.generate_many(prompts, adapter=names, max_new_tokens=tokens, **SAMPLED)

        unread = model.base.runner.decoder.weights.embedding("embed_tokens").nbytes
        read = model.base.nbytes - unread + model.adapters.get("a0").adapter.nbytes
        return [rate(generate, *case, *how) for case in cases], read


def of_peft(base, folder, card, cases, *how):
    dtype = torch.bfloat16 if card.is_modern else torch.float16
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype, device_map=card.device)
    model = PeftModel.from_pretrained(model, folder / "a0", "a0", autocast_adapter_dtype=False)
    for index in range(1, max(adapters for _, adapters in cases)):
        model.load_adapter(folder / f"a{index}", f"a{index}", autocast_adapter_dtype=False)

    def generate(prompts, names, tokens):
        options = {key: SAMPLED[key] for key in ("temperature", "top_k", "top_p")}
        options |= {"adapter_names": names} if len(set(names)) > 1 else {}
        ids, lengths = torch.tensor(prompts, device=card.device), {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.eval().generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, **lengths, **options).cpu()

    return [rate(generate, *case, *how) for case in cases]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only try the script, as in Triton's interpreter")
    tiny, card = parser.parse_args().tiny, find_gpu("cuda")
    base = fixtures.random_llama("llama-tiny", TINY) if tiny else fixtures.random_llama()
    streams, adapters, *how = (4, 2, 2, 1) if tiny else (64, 16, 128, 3)
    folder, most, cases = fixtures.adapters(base, adapters), bandwidth(card.device), [(1, 1), (streams, adapters)]
    print(f"{card.name}, {most / 1e9:.0f} GB/s\n\n| Case | Tokens/s | Beside |\n|-|-|-|")
    (one, mixed, same), read = of_budwood(base, folder, "none", [*cases, (streams, 1)], *how)
    print(f"| One stream, 16 bits | {one:.0f} | {one * read / most:.0%} of the bandwidth |")
    print(f"| {streams} streams over {adapters} adapters | {mixed:.0f} | {mixed / same:.0%} of the rate with one |")
    (small,), read = of_budwood(base, folder, "nf4", cases[:1], *how)
    print(f"| One stream, nf4 | {small:.0f} | {small * read / most:.0%} of the bandwidth |", flush=True)
    for (count, _), ours, theirs in zip(cases, (one, mixed), of_peft(base, folder, card, cases, *how), strict=True):
        print(f"| transformers + PEFT, streams: {count} | {theirs:.0f} | budwood is {ours / theirs:.1f} times that |")


if __name__ == "__main__":
    main()
