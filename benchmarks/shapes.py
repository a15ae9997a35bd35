"""Random weights in the shapes of Qwen3.5-2B, Gemma 4 E2B and gpt-oss-20b, against this machine's limits.

Their files take 27 GB. While a model is measured, its prepared weights take up to 13 GB more.
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
from safetensors import safe_open

import budwood
from benchmarks import fixtures, random_weights
from benchmarks.servers import memory
from benchmarks.workloads import SAMPLED

PROMPT_TOKENS = 1000
WARM_UP_TOKENS = 64  # enough to reach nearly every expert, so that the peak memory holds them
DECODED_TOKENS = 32
BITS = {"nf4": 4.25, "mxfp4": 4.25, "int8": 8.25, "bfloat16": 16}  # a weight, with its share of the scale

QWEN = {
    "architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5", "tie_word_embeddings": True,
    "text_config": {
        "model_type": "qwen3_5_text", "dtype": "bfloat16", "vocab_size": 248320, "tie_word_embeddings": True,
        "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "max_position_embeddings": 262144,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 6,
        "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256,
        "linear_num_key_heads": 16, "linear_num_value_heads": 16, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
        "rope_parameters": {
            "rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25,
            "mrope_interleaved": True, "mrope_section": [11, 11, 10],
        },
    },
}  # fmt: skip
GEMMA = {
    "architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4", "tie_word_embeddings": True,
    "text_config": {
        "model_type": "gemma4_text", "dtype": "bfloat16", "vocab_size": 262144, "tie_word_embeddings": True,
        "hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35, "max_position_embeddings": 131072,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7, "sliding_window": 512,
        "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 256, "global_head_dim": 512,
        "num_kv_shared_layers": 20, "use_double_wide_mlp": True, "final_logit_softcapping": 30.0,
        "hidden_size_per_layer_input": 256, "vocab_size_per_layer_input": 262144,
    },
}  # fmt: skip
GPT_OSS = {
    "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "vocab_size": 201088, "tie_word_embeddings": False,
    "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 24, "max_position_embeddings": 131072,
    "layer_types": ["sliding_attention", "full_attention"] * 12, "sliding_window": 128,
    "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64,
    "num_local_experts": 32, "num_experts_per_tok": 4,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "lm_head", "model.embed_tokens", "model.layers.*.mlp.router", "model.layers.*.self_attn",
        ],
    },
}  # fmt: skip


class Shape(NamedTuple):
    config: dict
    quantize: str
    matrix_format: str  # what `quantize` makes of the matrices that are stored in 16 bits


SHAPES = {
    "qwen3.5-2b": Shape(QWEN, quantize="nf4", matrix_format="nf4"),
    "gemma-4-e2b": Shape(GEMMA, quantize="nf4", matrix_format="nf4"),
    "gpt-oss-20b": Shape(GPT_OSS, quantize="auto", matrix_format="int8"),
}


class Matrix(NamedTuple):
    active_weights: int  # for one token
    bits: float
    prompt_rows: int  # that it multiplies


class Measured(NamedTuple):
    load_seconds: float
    decoding_rates: list[float]  # tokens a second
    prompt_rates: list[float]
    peak_bytes: int


def text_config(config):
    return config.get("text_config", config)


def active_matrices(folder, matrix_format):
    """Embeddings are only looked up. Norms, biases, convolutions, KV and recurrent state are left out too."""
    config = text_config(json.loads((folder / "config.json").read_text()))
    yield Matrix(config["vocab_size"] * config["hidden_size"], BITS["int8"], prompt_rows=1)  # the head
    with safe_open(folder / "model.safetensors", "numpy") as file:
        names = file.keys()
        shapes = {name: file.get_slice(name).get_shape() for name in names}
    for name, shape in shapes.items():
        rows = _prompt_rows(name, config)
        if name.endswith("_blocks"):
            _, *bytes_of_one = shape  # [experts, outputs, blocks, bytes]
            yield Matrix(config["num_experts_per_tok"] * 2 * math.prod(bytes_of_one), BITS["mxfp4"], rows)
        elif len(shape) == 2 and not re.search("embed_tokens|lm_head|bias", name):
            yield Matrix(math.prod(shape), BITS["bfloat16" if ".router." in name else matrix_format], rows)


def _prompt_rows(name, config):
    """Once the last keys or state are stored, only a prompt's last row goes on."""
    in_layer = re.search(r"layers\.(\d+)\.", name)
    if not in_layer:
        return PROMPT_TOKENS
    layer = int(in_layer[1])
    last_storing = config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0) - 1
    feeds_mixer = re.search(r"\.([qkv]_proj|in_proj)", name)
    return PROMPT_TOKENS if layer < last_storing or (layer == last_storing and feeds_mixer) else 1


def _measure(folder, shape, runs, environment):
    os.environ.update(environment)
    random = np.random.default_rng(0)

    def prompt(tokens):
        return random.integers(text_config(shape.config)["vocab_size"], size=tokens).tolist()

    started = time.perf_counter()
    with budwood.load(folder, quantize=shape.quantize, speculate=False) as model:
        load_seconds = time.perf_counter() - started
        model.generate(prompt(WARM_UP_TOKENS), max_new_tokens=2, **SAMPLED)
        decoded = [model.generate(prompt(1), max_new_tokens=DECODED_TOKENS, **SAMPLED) for _ in range(runs)]
        prompted = [model.generate(prompt(PROMPT_TOKENS), max_new_tokens=1) for _ in range(runs)]
    return Measured(
        load_seconds=load_seconds,
        decoding_rates=[(len(one.token_ids) - 1) / (one.seconds - one.first_token_seconds) for one in decoded],
        prompt_rates=[PROMPT_TOKENS / one.seconds for one in prompted],
        peak_bytes=memory(),
    )


def in_fresh_process(folder, shape, runs, environment):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, folder, shape, runs, environment).result()


def report(name, folder, shape, runs, environment):
    """Rates are the best of the runs, as the limits are."""
    from benchmarks.limits import limits  # not at the top, where it would add to the measured process's memory

    most = limits()
    measured = in_fresh_process(folder, shape, runs, environment)
    matrices = list(active_matrices(folder, shape.matrix_format))
    token_bytes = sum(matrix.active_weights * matrix.bits / 8 for matrix in matrices)
    token_multiply_adds = sum(matrix.active_weights * matrix.prompt_rows for matrix in matrices) / PROMPT_TOKENS
    decoding_rate = max(measured.decoding_rates)
    prompt_rate = max(measured.prompt_rates)
    print(
        f"| {name}: decoding | {decoding_rate:.1f} tokens/s of {token_bytes / 1e9:.2f} GB each, "
        f"{decoding_rate * token_bytes / most.bytes_a_second:.0%} of {most.bytes_a_second / 1e9:.0f} GB/s |\n"
        f"| {name}: a {PROMPT_TOKENS:,}-token prompt | {prompt_rate:.0f} tokens/s of {token_multiply_adds / 1e9:.2f} G "
        f"multiply-adds each, {prompt_rate * token_multiply_adds / most.multiply_adds_a_second:.0%} of "
        f"{most.multiply_adds_a_second / 1e9:.0f} G int8/s |"
    )
    _report_load(f"{name}: a later load", measured)


def _report_load(label, measured):
    print(f"| {label} | {measured.load_seconds:.0f} s, peak memory {measured.peak_bytes / 1e9:.2f} GB |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--no-first-load", action="store_true", help="use budwood's usual cache, not an empty one")
    given = parser.parse_args()
    for name in given.names:
        shape = SHAPES[name]
        folder = random_weights.checkpoint(fixtures.WORK / f"{name}-shape", shape.config)
        if given.no_first_load:
            in_fresh_process(folder, shape, runs=0, environment={})  # fills the cache, if it must
            report(name, folder, shape, given.runs, environment={})
            continue
        with tempfile.TemporaryDirectory(dir=fixtures.WORK) as cache:
            environment = {"BUDWOOD_CACHE": cache}
            _report_load(f"{name}: the first load", in_fresh_process(folder, shape, runs=0, environment=environment))
            os.sync()  # or the cache would be written out during the timing
            report(name, folder, shape, given.runs, environment)


if __name__ == "__main__":
    main()
