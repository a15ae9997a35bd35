"""Mean KL divergence from the unquantised base, over the second halves of two 1,024-token windows of prose.

That is how llama.cpp's own tool measures it, so every engine is measured alike.
"""

import json
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

import budwood
from benchmarks import peer_setup
from benchmarks.workloads import MANUAL
from budwood.engine.divergence import divergence

WINDOW = 1024
TEXT = " ".join(MANUAL[20_000:22_400])


def _scored(logits):
    return np.concatenate([window[WINDOW // 2 : -1] for window in logits])


@cache
def _reference(base):
    """budwood's `none`, which the tests hold to transformers' float32."""
    with budwood.load(base, quantize="none") as model:
        ids = model.prepare(TEXT).prompt.token_ids
        windows = [ids[:WINDOW], ids[WINDOW : 2 * WINDOW]]
        return windows, _scored(map(model.logits, windows))


def of_budwood(base, quantize):
    windows, reference = _reference(base)
    with budwood.load(base, quantize=quantize) as model:
        return divergence(reference, _scored(map(model.logits, windows)))


def of_openvino(base, bits):
    windows, reference = _reference(base)
    with tempfile.TemporaryDirectory() as folder:
        arguments = json.dumps([str(peer_setup.openvino_export(base, bits)), windows, f"{folder}/logits.npy"])
        command = [peer_setup.openvino() / "python", "-m", "benchmarks.peers_in_process", "logits", arguments]
        subprocess.run(command, check=True, capture_output=True)
        return divergence(reference, _scored(np.load(f"{folder}/logits.npy")))


def of_llama_cpp(base, kind):
    whole, tool = peer_setup.gguf(base, "F16"), peer_setup.llama_cpp() / "llama-perplexity"
    text, saved = whole.with_suffix(".txt"), whole.with_suffix(".logits")
    common = ["-c", str(WINDOW), "--chunks", "2", "--kl-divergence-base", saved]
    if not saved.exists():
        Path(text).write_text(TEXT)
        subprocess.run([tool, "-m", whole, "-f", text, *common], check=True, capture_output=True)
    command = [tool, "-m", peer_setup.gguf(base, kind), "--kl-divergence", *common]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    return float(re.search(r"Mean\s+KLD:\s+([\d.]+)", output)[1])
