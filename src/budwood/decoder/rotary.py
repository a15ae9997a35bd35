"""Rotary frequencies for each kind of scaling."""

import math
from typing import Any

import numpy as np

from budwood.backends.interface import Rotary
from budwood.errors import UnsupportedError


def make_rotary(rope: dict[str, Any], head_size: int, context: int) -> tuple[Rotary, int]:
    """Also the longest context for these frequencies: `dynamic` and `longrope` change them beyond it."""
    kind, factor, magnitude = rope.get("rope_type", "default"), rope.get("factor"), 1.0
    size, theta = int(head_size * rope.get("partial_rotary_factor", 1)), rope["rope_theta"]
    if not (theta > 0 and size > 0 and size + size % 2 <= head_size):
        raise ValueError("rope_theta is not positive, or the rotary dimensions do not fit in a head")
    frequencies = 1 / np.float32(theta) ** (np.arange(0, size, 2, dtype=np.float32) / np.float32(size))
    trained = rope.get("original_max_position_embeddings", context)
    factor = context / trained if factor is None else factor
    if kind == "linear":
        frequencies /= factor
    elif kind == "llama3":
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        turns = trained * frequencies / (2 * math.pi)
        kept = ((turns - low) / (high - low)).clip(0, 1) if high > low else turns > high
        frequencies = frequencies * kept + frequencies / factor * (1 - kept)
    elif kind == "yarn":
        stretched = _yarn_ramp(rope, size, theta, trained)
        frequencies = frequencies * (1 - stretched) + frequencies / factor * stretched
        growth = 0.1 * math.log(max(factor, 1))
        magnitude = 1 + growth
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            magnitude = (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    elif kind == "longrope":
        frequencies /= np.array(rope["short_factor"], np.float32)
        magnitude, context = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained)), min(context, trained)
    elif kind not in ("default", "dynamic"):
        raise UnsupportedError(f"the rope type {kind!r}")
    if kind in ("yarn", "longrope") and rope.get("attention_factor") is not None:
        magnitude = rope["attention_factor"]
    if not np.isfinite([*frequencies, magnitude]).all():
        raise ValueError("the rope scaling gives frequencies that are not finite")
    return Rotary(frequencies.astype(np.float32), magnitude), context


def _yarn_ramp(rope: dict[str, Any], size: int, theta: float, trained: int) -> np.ndarray:
    """0 for the pairs that turn often within the trained length, 1 for those that hardly do."""
    first, last = (
        size * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(theta))
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return ((np.arange(size // 2, dtype=np.float32) - first) / ((last - first) or 0.001)).clip(0, 1)
