"""How matrices and vectors lie in memory for the tiles."""

from functools import cache

import numpy as np

from budwood.backends.cpu.isa import Isa
from budwood.checkpoints.quantize import GROUP, LEVELS, Quantized

# A level times this is rounded to int8. FP4's levels are mostly twelfths, which 120 keeps exact.
LEVEL_UNITS = {"int8": 127, "nf4": 127, "fp4": 120}


def round_up(count: int, multiple: int = GROUP) -> int:
    return -(-count // multiple) * multiple


def pad_rows(array: np.ndarray, multiple: int = GROUP) -> np.ndarray:
    missing = -len(array) % multiple
    return np.concatenate([array, np.zeros((missing, *array.shape[1:]), array.dtype)]) if missing else array


def aligned(array: np.ndarray) -> np.ndarray:
    """A contiguous copy that starts on a cache line."""
    memory = np.empty(array.nbytes + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@cache
def level_table(kind: str, isa: Isa) -> np.ndarray:
    """The byte that stands for each 4-bit code."""
    levels = np.rint(LEVELS.get(kind, np.zeros(16)) * LEVEL_UNITS.get(kind, 1)).astype(np.int64)
    return (levels + isa.weight_offset).astype(np.uint8)


def dense_panels(weights: np.ndarray, width: int) -> np.ndarray:
    """[outputs, inputs] as [panel][input][output in the panel]."""
    return pad_rows(weights, width).reshape(-1, width, weights.shape[1]).transpose(0, 2, 1)


def quantized_panels(weights: Quantized, isa: Isa) -> np.ndarray:
    """[panel][group] of: codes as [step][output in the panel][4 bytes], then a float16 scale for each output.

    A step's 4 bytes are 4 consecutive inputs. With 4-bit codes, their high halves are the next 4.
    """
    codes, scales = np.ascontiguousarray(pad_rows(weights.codes)), pad_rows(weights.scales)
    words: np.ndarray
    if weights.kind == "int8":
        words = (codes.view(np.uint8) + np.uint8(isa.weight_offset)).view(np.uint32)
    else:
        words = codes.view(np.uint32)[:, ::2] | codes.view(np.uint32)[:, 1::2] << 4
    panels, groups = len(codes) // isa.panel, scales.shape[1]
    parts = (np.ascontiguousarray(dense_panels(part, isa.panel)) for part in (words, scales))
    return np.concatenate([part.reshape(panels, groups, -1).view(np.uint8) for part in parts], axis=2)
