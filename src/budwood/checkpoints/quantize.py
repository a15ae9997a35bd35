"""Weights as 4-bit or 8-bit codes, in groups that share a scale."""

from dataclasses import dataclass

import numpy as np

from budwood.errors import LoadError

QUANTIZATIONS = ("auto", "none", "int8", "nf4", "fp4")
GROUP = 64
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3], np.float32) / np.float32(12)
LEVELS = {
    "nf4": np.array(
        [-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
         -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
         0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
         0.7229568362236023, 1.0],
        np.float32,
    ),
    "fp4": np.concatenate([_FP4, 0 - _FP4]),
}  # fmt: skip


@dataclass(frozen=True)
class Quantized:
    """Weight [row, column] is the level of its code times `scales[row, column // GROUP]`."""

    kind: str  # nf4, fp4 or int8
    codes: np.ndarray  # [rows, columns]: uint8 indices into LEVELS, or int8 in 127ths
    scales: np.ndarray  # float16 [rows, columns / GROUP]

    def dense(self) -> np.ndarray:
        levels = self.codes / np.float32(127) if self.kind == "int8" else LEVELS[self.kind][self.codes]
        return levels * self.scales.astype(np.float32).repeat(GROUP, axis=1)


def quantize(weights: np.ndarray, kind: str) -> Quantized:
    """Quantise [rows, a multiple of GROUP]. The 4-bit codes are those that bitsandbytes gives."""
    groups = weights.astype(np.float32).reshape(-1, GROUP)
    largest = np.abs(groups).max(axis=1, keepdims=True)
    scales = largest.astype(np.float16)
    if kind == "int8":
        groups *= 127 / np.maximum(scales.astype(np.float32), np.float32(1e-30))
        codes = np.rint(groups, out=groups).clip(-127, 127).astype(np.int8)
    else:
        groups *= 1 / np.maximum(largest, np.float32(1e-38))
        codes = _nearest(groups, LEVELS[kind])
    return Quantized(kind, codes.reshape(weights.shape), scales.reshape(len(weights), -1))


def _nearest(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    order = np.argsort(levels, kind="stable").astype(np.uint8)
    ranks = np.zeros(values.shape, np.uint8)
    for midpoint in (levels[order[:-1]] + levels[order[1:]]) / 2:  # several times faster than a binary search
        ranks += (values > midpoint).view(np.uint8)
    return ranks if (order == np.arange(16)).all() else order[ranks]


def read_quantization(name: str) -> str:
    kind = {"8bit": "int8", "4bit": "nf4"}.get(name := str(name).strip().lower(), name)
    if kind not in QUANTIZATIONS:
        raise LoadError(f"There is no quantisation {name!r}. Choose from {', '.join(QUANTIZATIONS)}.")
    return kind
