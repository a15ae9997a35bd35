"""int4 beside nf4: the KL from the unquantised base on prose, chat and code, the decoding rate, and the first load."""

import argparse
import inspect
import json
import statistics
import textwrap
import time
from pathlib import Path

import budwood
from benchmarks import fixtures
from benchmarks.accuracy import TEXT
from benchmarks.features import decoding_rate
from budwood.engine.divergence import divergence

KINDS = ("nf4", "int4")
TEXT_TOKENS = 512
DECODED_TOKENS = 32
TURNS = 5
CHATS = Path(__file__).parents[1] / "examples" / "data" / "pirate.jsonl"
CHAT_STRIDE = 7  # neighbours in the file are alike


def held_out_texts(model):
    """Token ids, by the kind of text. Calibration sees none of them."""
    chats = [json.loads(line)["messages"] for line in CHATS.read_text().splitlines()]
    messages = [message for chat in chats[::CHAT_STRIDE] for message in chat]
    prompts = {"prose": TEXT, "chat": messages, "code": inspect.getsource(textwrap.TextWrapper)[2500:6500]}
    return {name: model.prepare(prompt).prompt.token_ids[:TEXT_TOKENS] for name, prompt in prompts.items()}


def measure(size):
    base = fixtures.MODELS[size]
    with budwood.load(base, quantize="none") as model:
        texts = held_out_texts(model)
        expected = {name: model.logits(ids) for name, ids in texts.items()}

    models = {}
    load_seconds = {}
    for kind in KINDS:
        started = time.perf_counter()
        models[kind] = budwood.load(base, quantize=kind, speculate=False)
        load_seconds[kind] = time.perf_counter() - started

    rates = {kind: [] for kind in KINDS}
    for _ in range(TURNS):
        for kind, model in models.items():
            rates[kind].append(decoding_rate(model.generate("Once", max_new_tokens=DECODED_TOKENS, ignore_eos=True)))

    for kind, model in models.items():
        with model:
            losses = [f"{divergence(expected[name], model.logits(ids)):.4f}" for name, ids in texts.items()]
        cells = [size, kind, *losses, f"{statistics.median(rates[kind]):.1f}", f"{load_seconds[kind]:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["360M", *fixtures.STANDARD_SIZES], help=", ".join(fixtures.MODELS))
    sizes = parser.parse_args().sizes
    print("| Model | Format | Prose | Chat | Code | Tokens/s | Load, s |\n|-|-|-|-|-|-|-|")
    for size in sizes:
        measure(size)


if __name__ == "__main__":
    main()
