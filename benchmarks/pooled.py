"""Classifying and embedding 64 short inputs on the 360M, beside transformers and llama.cpp, and what a blend costs.

Every engine has a rank-16 adapter. llama.cpp pools the last token, and has no head to apply, which only helps it.
"""

import argparse
import json
import random
import shutil
import statistics
import time
from contextlib import ExitStack
from functools import partial

import numpy as np
from safetensors.numpy import load_file, save_file

import budwood
from benchmarks import features, fixtures, peer_setup, servers
from benchmarks.workloads import MANUAL, Workload, in_process
from budwood.machine import usable_cores

BASE = fixtures.MODELS["360M"]
HIDDEN = 960
INPUTS = 64
LABELS = 3
TURNS = 3


def texts(turn):
    """Of 6 to 24 words."""
    chance = random.Random(turn)
    starts = chance.sample(range(len(MANUAL) - 100), INPUTS)
    return [" ".join(MANUAL[start : start + chance.randint(6, 24)]) for start in starts]


def adapters():
    """`classify` and `embed`, with the LoRA of the other benchmarks' first adapter."""
    folder = fixtures.WORK / "adapters" / "pooled"
    for name, task_type in (("classify", "SEQ_CLS"), ("embed", "FEATURE_EXTRACTION")):
        own = shutil.copytree(fixtures.adapters(BASE, 1) / "a0", folder / name, dirs_exist_ok=True)
        config = json.loads((own / "adapter_config.json").read_text()) | {"task_type": task_type}
        (own / "adapter_config.json").write_text(json.dumps(config))
    weights = folder / "classify" / "adapter_model.safetensors"
    head = np.random.default_rng(0).standard_normal((LABELS, HIDDEN), np.float32) / HIDDEN**0.5
    save_file(load_file(weights) | {"base_model.model.score.weight": head}, weights)
    (folder / "embed" / "budwood.toml").write_text('version = 1\npooling = "lasttoken"\n')
    return folder


def with_transformers(adapter):
    """At its best: the adapter merged, and batches of 16 inputs of about one length."""
    import torch
    from peft import PeftModel
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    bare = AutoModelForSequenceClassification.from_pretrained(BASE, num_labels=LABELS, dtype=dtype)
    model = PeftModel.from_pretrained(bare, adapter).merge_and_unload()
    tokenizer = AutoTokenizer.from_pretrained(BASE)

    @torch.inference_mode()
    def classify(inputs):
        ordered = sorted(inputs, key=lambda text: len(tokenizer(text).input_ids))
        for start in range(0, len(ordered), 16):
            model(**tokenizer(ordered[start : start + 16], padding=True, return_tensors="pt"))

    return classify


def post(port, path, inputs, **fields):
    reply = servers.request(port, path, {"input": inputs, **fields})
    assert reply.status == 200 and len(json.loads(reply.read())["data"]) == len(inputs)


def llama_cpp(kind):
    command = [peer_setup.llama_cpp() / "llama-server", "-m", peer_setup.gguf(BASE, kind), "-t", usable_cores()]
    command += ["--lora", peer_setup.gguf_adapters(BASE, count=1)[0], "--embeddings", "--pooling", "last"]
    return servers.running(*command, "-np", 16, "-c", 4096, "--kv-unified", "--cache-ram", 0)


def beside_peers():
    folder = adapters()
    ways = {"transformers": with_transformers(folder / "classify")}
    with ExitStack() as stack:
        for quantize, kind in (("int8", "Q8_0"), ("nf4", "Q4_0")):
            port = stack.enter_context(servers.budwood(BASE, "--quantize", quantize, "--adapter-dir", folder)).port
            ways[f"budwood {quantize}, /classify"] = partial(post, port, "/classify", model="classify")
            ways[f"budwood {quantize}, /v1/embeddings"] = partial(post, port, "/v1/embeddings", model="embed")
            ways[f"llama.cpp {kind}"] = partial(post, stack.enter_context(llama_cpp(kind)).port, "/v1/embeddings")
        model = stack.enter_context(budwood.load(folder / "classify", quantize="nf4"))
        ways["budwood nf4, Python"] = model.classify_many
        seconds = {name: [] for name in ways}
        for turn in range(TURNS):
            for name, way in ways.items():
                way(["Warm up."])
                started = time.perf_counter()
                way(texts(turn))
                seconds[name].append(time.perf_counter() - started)
    for name, spent in seconds.items():
        features.say(name, f"{INPUTS / statistics.median(spent):.1f} inputs/s")


def blends():
    with features.load(BASE, fixtures.adapters(BASE, 2), speculate=False) as model:
        model.add_adapter("rank 32", fixtures.adapters(BASE, 1, rank=32) / "a0")
        started = time.perf_counter()
        model.adapters.get("a0*0.5+a1*0.3")
        features.say(
            "Making a blend of two rank-16 adapters, with their own loads", f"{time.perf_counter() - started:.2f} s"
        )
        blend, single = (in_process(model, lambda _, name=name: name) for name in ("a0*0.5+a1*0.3", "rank 32"))
        for label, work in (("1 client", Workload(1, 1, 6, 16)), ("16 clients", Workload(16, 1, 6, 16))):
            cost = 1 - features.ratio((work, blend), (work, single), rounds=5)
            features.say(f"Its cost beside one adapter of rank 32, {label}", f"{cost:+.1%}")


PARTS = {part.__name__: part for part in (beside_peers, blends)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    for part in parser.parse_args().parts:
        PARTS[part]()
