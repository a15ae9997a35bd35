"""How matrices and vectors lie in memory for the tiles."""

from functools import cache

import numpy as np

from budwood.backends.cpu.constants import CACHE_LINE_BYTES
from budwood.backends.cpu.isa import Isa
from budwood.checkpoints.quantize import GROUP, Format, Quantized

AWAY_FROM_ZERO = 1.0001  # so that a half rounds that way, and FP4's least level never becomes 0


def round_up(count: int, multiple: int = GROUP) -> int:
    return -(-count // multiple) * multiple


def pad(array: np.ndarray, axis: int = 0, multiple: int = GROUP) -> np.ndarray:
    missing = list(array.shape)
    missing[axis] = -array.shape[axis] % multiple
    if not missing[axis]:
        return array
    return np.concatenate([array, np.zeros(missing, array.dtype)], axis)


def copy_into(memory: np.ndarray, array: np.ndarray) -> np.ndarray:
    """A contiguous copy at the start of `memory`, which is bytes."""
    copy = memory[: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def aligned(array: np.ndarray) -> np.ndarray:
    """A contiguous copy that starts on a cache line."""
    memory = np.empty(array.nbytes + CACHE_LINE_BYTES, np.uint8)
    skipped_bytes = -memory.ctypes.data % CACHE_LINE_BYTES
    return copy_into(memory[skipped_bytes:], array)


def level_units(stored: Format, isa: Isa) -> int:
    """The integer that stands for the level 1."""
    return stored.coarse_units if stored.levels and isa.sums_nibbles_in_shorts else stored.units


@cache
def level_table(stored: Format, isa: Isa) -> np.ndarray:
    """uint8 [16]: the byte that stands for each 4-bit code. Other formats get a table that is loaded but not used."""
    levels = stored.level_array * level_units(stored, isa) if stored.levels else np.zeros(16)
    nearest = np.rint(levels * AWAY_FROM_ZERO)
    return (nearest.astype(np.int64) + isa.nibble_offset).astype(np.uint8)


def dense_panels(weights: np.ndarray, panel_width: int) -> np.ndarray:
    """[outputs, inputs] as [panel][input][output in the panel]."""
    inputs = weights.shape[1]
    return pad(weights, multiple=panel_width).reshape(-1, panel_width, inputs).transpose(0, 2, 1)


def quantized_panels(weights: Quantized, isa: Isa) -> np.ndarray:
    """[panel][group] of: codes as [word][output in the panel][4 bytes], then scales as [scale][output].

    Zeros, if there are any, follow in the same way.

    A word's 4 bytes are 4 consecutive inputs. With 4-bit codes, their high halves are the next 4.
    """
    codes = np.ascontiguousarray(pad(weights.codes))  # [outputs, inputs]
    scales = pad(weights.scales)  # [outputs, groups]
    words: np.ndarray  # uint32 [outputs, words]
    if not weights.format.levels:
        words = (codes.view(np.uint8) + np.uint8(isa.weight_offset)).view(np.uint32)
    else:
        low_halves = codes.view(np.uint32)[:, ::2]
        high_halves = codes.view(np.uint32)[:, 1::2]
        words = low_halves | high_halves << 4
    panel_count = len(codes) // isa.panel_width
    group_count = codes.shape[1] // GROUP

    def bytes_by_group(matrix: np.ndarray) -> np.ndarray:
        panels = np.ascontiguousarray(dense_panels(matrix, isa.panel_width))
        return panels.reshape(panel_count, group_count, -1).view(np.uint8)

    matrices = [words, scales] if weights.zeros is None else [words, scales, pad(weights.zeros)]
    return np.concatenate([bytes_by_group(matrix) for matrix in matrices], axis=2)
