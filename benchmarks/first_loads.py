"""The first load, with an empty cache: int4's calibration beside nf4, and the stored formats. Each has a fresh process.

The 8B's shape takes 16 GB of files, and 11 GB more while it is measured.
"""

import argparse
import os
import tempfile

from benchmarks import fixtures, random_weights
from benchmarks.shapes import Shape, in_fresh_process

SMOL_1_7B = {
    "model_type": "llama", "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24,
    "num_attention_heads": 32, "num_key_value_heads": 32, "vocab_size": 49152, "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}  # fmt: skip


def report(label, source, quantize, runs=0):
    shape = Shape(SMOL_1_7B, quantize, matrix_format=quantize)  # only its vocabulary is read
    with tempfile.TemporaryDirectory(dir=fixtures.WORK) as cache:
        environment = {"BUDWOOD_CACHE": cache}
        first = in_fresh_process(source, shape, runs=0, environment=environment)
        cells = [label, f"{first.load_seconds:.0f} s", f"{first.peak_bytes / 1e9:.2f} GB"]
        if runs:
            os.sync()  # or the cache would be written out during the timing
            later = in_fresh_process(source, shape, runs, environment)
            cells += [f"{max(later.decoding_rates):.1f}", f"{max(later.prompt_rates):.0f}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def calibrated():
    report("1.7B, nf4", fixtures.MODELS["1.7B"], "nf4", runs=1)
    report("1.7B, int4", fixtures.MODELS["1.7B"], "int4", runs=1)


def stored():
    for method in ("awq", "gptq"):
        described = {"quant_method": method, "bits": 4, "group_size": random_weights.INTEGER_GROUP}
        folder = fixtures.WORK / f"1.7B-shape-{method}"
        random_weights.checkpoint(folder, SMOL_1_7B | {"quantization_config": described})
        report(f"1.7B's shape, {method}", folder, "auto", runs=1)


def eight_billion():
    report("8B's shape, int4", fixtures.random_llama(), "int4")


PARTS = {part.__name__: part for part in (calibrated, stored, eight_billion)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    print("| Model | First load | Its peak memory | Decoding | A 1,000-token prompt |\n|-|-|-|-|-|")
    for part in parser.parse_args().parts:
        PARTS[part]()
