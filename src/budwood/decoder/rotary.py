"""Rotary frequencies for each kind of scaling. `rope` is a config's `rope_parameters`."""

import math
from typing import Any

import numpy as np

from budwood.backends.operations import Rotary
from budwood.errors import UnsupportedError

# As YaRN defines them
YARN_GROWTH = 0.1  # of the magnitude, with the log of the factor
YARN_FAST_TURNS = 32  # the default `beta_fast`
YARN_SLOW_TURNS = 1  # the default `beta_slow`
YARN_LEAST_RAMP = 0.001  # in pairs, in place of a ramp with no width


def make_rotary(rope: dict[str, Any], head_size: int, context: int) -> tuple[Rotary, int]:
    """Also the longest context for these frequencies: `dynamic` and `longrope` change them beyond it."""
    kind = rope.get("rope_type", "default")
    if kind == "proportional":
        return _proportional(rope, head_size), context
    rotated_size = int(head_size * rope.get("partial_rotary_factor", 1))
    theta = rope["rope_theta"]
    if not (theta > 0 and rotated_size > 0 and rotated_size + rotated_size % 2 <= head_size):
        raise ValueError("rope_theta is not positive, or the rotary dimensions do not fit in a head")
    exponents = np.arange(0, rotated_size, 2, dtype=np.float32) / np.float32(rotated_size)
    frequencies = 1 / np.float32(theta) ** exponents  # [pairs], in radians a position
    magnitude = 1.0
    trained_context = rope.get("original_max_position_embeddings", context)
    factor = rope.get("factor")
    if factor is None:
        factor = context / trained_context

    if kind == "linear":
        frequencies /= factor
    elif kind == "llama3":
        kept = _llama3_ramp(rope, turns=trained_context * frequencies / (2 * math.pi))
        frequencies = frequencies * kept + frequencies / factor * (1 - kept)
    elif kind == "yarn":
        stretched = _yarn_ramp(rope, rotated_size, theta, trained_context)
        frequencies = frequencies * (1 - stretched) + frequencies / factor * stretched
        magnitude = _yarn_magnitude(rope, factor)
    elif kind == "longrope":
        frequencies /= np.array(rope["short_factor"], np.float32)
        magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained_context))
        context = min(context, trained_context)
    elif kind not in ("default", "dynamic"):
        raise UnsupportedError(f"the rope type {kind!r}")

    if kind in ("yarn", "longrope") and rope.get("attention_factor") is not None:
        magnitude = rope["attention_factor"]
    if not np.isfinite([*frequencies, magnitude]).all():
        raise ValueError("the rope scaling gives frequencies that are not finite")
    return Rotary(frequencies=frequencies.astype(np.float32), magnitude=magnitude), context


def _proportional(rope: dict[str, Any], head_size: int) -> Rotary:
    """The frequencies of a whole head, of which the slowest stand still."""
    linear = {"rope_type": "linear", "rope_theta": rope["rope_theta"], "factor": rope.get("factor", 1)}
    rotary, _ = make_rotary(linear, head_size, context=1)
    turning_pairs = int(rope.get("partial_rotary_factor", 1) * head_size // 2)
    rotary.frequencies[turning_pairs:] = 0
    return rotary


def _llama3_ramp(rope: dict[str, Any], turns: np.ndarray) -> np.ndarray:
    """1 for the pairs that make many `turns` within the trained context, 0 for those that make few."""
    few_turns = rope["low_freq_factor"]
    many_turns = rope["high_freq_factor"]
    if many_turns > few_turns:
        return ((turns - few_turns) / (many_turns - few_turns)).clip(0, 1)
    return turns > many_turns


def _yarn_ramp(rope: dict[str, Any], rotated_size: int, theta: float, trained_context: int) -> np.ndarray:
    """0 for the pairs that turn often within the trained context, 1 for those that hardly do."""

    def pair_that_makes(turns: float) -> float:
        return rotated_size * math.log(trained_context / (turns * 2 * math.pi)) / (2 * math.log(theta))

    first_pair = pair_that_makes(rope.get("beta_fast") or YARN_FAST_TURNS)
    last_pair = pair_that_makes(rope.get("beta_slow") or YARN_SLOW_TURNS)
    if rope.get("truncate", True):
        first_pair = math.floor(first_pair)
        last_pair = math.ceil(last_pair)
    first_pair = max(first_pair, 0)
    last_pair = min(last_pair, rotated_size - 1)
    ramp_pairs = (last_pair - first_pair) or YARN_LEAST_RAMP
    pairs = np.arange(rotated_size // 2, dtype=np.float32)
    return ((pairs - first_pair) / ramp_pairs).clip(0, 1)


def _yarn_magnitude(rope: dict[str, Any], factor: float) -> float:
    growth = YARN_GROWTH * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth
