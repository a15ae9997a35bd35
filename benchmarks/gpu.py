"""The CUDA back end beside transformers + PEFT, on random weights of Llama-3-8B's shape. It needs no network."""

import argparse
import statistics
import time
from typing import NamedTuple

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
COPIES = 20  # between two waits for the card


class Case(NamedTuple):
    streams: int
    adapters: int
    new_tokens: int  # of each stream
    runs: int  # that are timed


def bandwidth(device):
    """Bytes read and written a second, by a copy."""
    size_bytes = 2**20 if device == "cpu" else 2**30
    source, target = torch.zeros(2, size_bytes, dtype=torch.uint8, device=device)
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        for _ in range(COPIES):
            target.copy_(source)
        target[0].item()  # waits for the card
        seconds.append(time.perf_counter() - started)
    return COPIES * 2 * size_bytes / min(seconds)


def rate(generate, case):
    """New tokens a second, end to end: the median, after a warm-up. `generate` takes prompts and adapter names."""
    names = [f"a{index % case.adapters}" for index in range(case.streams)]
    random = np.random.default_rng(case.adapters)
    seconds = []
    for _ in range(case.runs + 1):
        prompts = random.integers(0, TINY["vocab_size"], (case.streams, PROMPT_TOKENS)).tolist()
        started = time.perf_counter()
        generate(prompts, names, case.new_tokens)
        seconds.append(time.perf_counter() - started)
    _warm_up, *timed = seconds
    return case.streams * case.new_tokens / statistics.median(timed)


def of_budwood(base, folder, quantize, cases):
    """Speculation is off, since random weights repeat themselves. Also gives the bytes that a step reads."""
    options = {"adapter_dir": folder, "adapter_memory": "8GB", "kv_memory": "2GB", "speculate": False}
    with budwood.load(base, device="cuda", quantize=quantize, **options) as model:

        def generate(prompts, names, tokens):
            model.generate_many(prompts, adapter=names, max_new_tokens=tokens, **SAMPLED)

        unread_bytes = model.base.runner.decoder.weights.embeddings["embed_tokens"].nbytes
        step_bytes = model.base.nbytes - unread_bytes + model.adapters.get("a0").adapter.nbytes
        return [rate(generate, case) for case in cases], step_bytes


def of_peft(base, folder, gpu, cases):
    dtype = torch.bfloat16 if gpu.is_modern else torch.float16
    model = AutoModelForCausalLM.from_pretrained(base, dtype=dtype, device_map=gpu.device)
    model = PeftModel.from_pretrained(model, folder / "a0", "a0", autocast_adapter_dtype=False)
    for index in range(1, max(case.adapters for case in cases)):
        model.load_adapter(folder / f"a{index}", f"a{index}", autocast_adapter_dtype=False)

    def generate(prompts, names, tokens):
        options = {key: SAMPLED[key] for key in ("temperature", "top_k", "top_p")}
        options |= {"do_sample": True, "min_new_tokens": tokens, "max_new_tokens": tokens}
        if len(set(names)) > 1:
            options["adapter_names"] = names
        ids = torch.tensor(prompts, device=gpu.device)
        model.eval().generate(ids, attention_mask=torch.ones_like(ids), **options).cpu()

    return [rate(generate, case) for case in cases]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only try the script, as in Triton's interpreter")
    given = parser.parse_args()
    gpu = find_gpu("cuda")
    if given.tiny:
        base = fixtures.random_llama("llama-tiny", TINY)
        mixed = Case(streams=4, adapters=2, new_tokens=2, runs=1)
    else:
        base = fixtures.random_llama()
        mixed = Case(streams=64, adapters=16, new_tokens=128, runs=3)
    solo = mixed._replace(streams=1, adapters=1)
    same = mixed._replace(adapters=1)
    folder = fixtures.adapters(base, mixed.adapters)
    bytes_a_second = bandwidth(gpu.device)
    print(f"{gpu.name}, {bytes_a_second / 1e9:.0f} GB/s\n\n| Case | Tokens/s | Beside |\n|-|-|-|")

    (solo_rate, mixed_rate, same_rate), step_bytes = of_budwood(base, folder, "none", [solo, mixed, same])
    print(f"| One stream, 16 bits | {solo_rate:.0f} | {solo_rate * step_bytes / bytes_a_second:.0%} of the bandwidth |")
    title = f"{mixed.streams} streams over {mixed.adapters} adapters"
    print(f"| {title} | {mixed_rate:.0f} | {mixed_rate / same_rate:.0%} of the rate with one |")

    (nf4_rate,), step_bytes = of_budwood(base, folder, "nf4", [solo])
    share = nf4_rate * step_bytes / bytes_a_second
    print(f"| One stream, nf4 | {nf4_rate:.0f} | {share:.0%} of the bandwidth |", flush=True)

    peft_rates = of_peft(base, folder, gpu, [solo, mixed])
    for case, ours, theirs in zip((solo, mixed), (solo_rate, mixed_rate), peft_rates, strict=True):
        title = f"transformers + PEFT, streams: {case.streams}"
        print(f"| {title} | {theirs:.0f} | budwood is {ours / theirs:.1f} times that |")


if __name__ == "__main__":
    main()
