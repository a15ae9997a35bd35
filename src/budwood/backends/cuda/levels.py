"""Looks 4-bit codes up in a table of 16 levels without touching memory.

The card's `prmt` instruction picks four bytes out of two registers, each by a 4-bit number. So it looks up four codes
at once, in half of a plane: one byte of each of the 16 levels, which fills four registers.
"""

import numpy as np
import torch
import triton
import triton.language as tl

from budwood.backends.cuda.gpu import INTERPRETED

PLANE_WORDS = tl.constexpr(4)
WORD_CODES = tl.constexpr(8)
# Of the planes, for neighbouring threads to read. If the compiler saw that all threads hold the same words, it would
# keep them once for the warp, and fetch them again for every `prmt`.
COPIES = tl.constexpr(2)
_EMULATES = tl.constexpr(INTERPRETED)  # the interpreter runs no assembly


def planes_of(levels: np.ndarray, dtype: torch.dtype) -> np.ndarray:
    """int32 [COPIES, bytes of `dtype`, PLANE_WORDS], from the lowest byte up."""
    level_bytes = torch.from_numpy(levels).to(dtype).view(torch.uint8).view(len(levels), dtype.itemsize)
    return level_bytes.T.contiguous().view(torch.int32).repeat(COPIES.value, 1, 1).numpy()


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """Bytes 0 to 3 are `low`'s and 4 to 7 `high`'s. The lowest 16 bits of `numbers` name four of them."""
    if _EMULATES:
        both = (high.to(tl.uint32).to(tl.uint64) << 32) | low.to(tl.uint32).to(tl.uint64)
        place = tl.arange(0, 4)
        number = (tl.expand_dims(numbers, -1) >> (place * 4)) & 15
        byte = (tl.expand_dims(both, -1) >> (number * 8).to(tl.uint64)).to(tl.int32) & 255
        picked = tl.sum(byte << (place * 8), axis=-1)
    else:
        operands = [low, high, numbers]
        picked = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, pack=1)
    return picked


@triton.jit
def _plane_bytes(plane: tl.tensor, places: tl.tensor, halves: tl.tensor) -> tl.tensor:
    """One byte of each of four levels. The compiler lifts the loads out of the caller's loop."""
    in_first_half = pick_bytes(tl.load(plane), tl.load(plane + 1), places)
    in_second_half = pick_bytes(tl.load(plane + 2), tl.load(plane + 3), places)
    return pick_bytes(in_first_half, in_second_half, halves)


@triton.jit
def _sixteen_bits(words: tl.tensor, planes: tl.tensor) -> tl.tensor:
    """uint16 [outputs, codes]: two bytes of each level, from two planes."""
    places = words & 0x77777777  # of each code, within its half of the plane
    halves = ((words >> 1) & 0x44444444) | 0x32103210  # byte i of the first half's result, or i + 4 for the second's
    places = tl.join(places, places >> 16)  # four codes in each
    halves = tl.join(halves, halves >> 16)
    low_bytes = _plane_bytes(planes, places, halves)
    high_bytes = _plane_bytes(planes + PLANE_WORDS, places, halves)
    first_two = pick_bytes(low_bytes, high_bytes, tl.full((), 0x5140, tl.int32))
    last_two = pick_bytes(low_bytes, high_bytes, tl.full((), 0x7362, tl.int32))
    pairs = tl.join(first_two, last_two)
    bits = tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16))
    return tl.reshape(bits, (words.shape[0], words.shape[1] * WORD_CODES))


@triton.jit
def look_up(words: tl.tensor, planes: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """[outputs, codes] for int32 [outputs, codes / WORD_CODES], where a word's first code is its lowest."""
    if _EMULATES:
        lane = tl.program_id(0)
    else:
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, is_pure=True, pack=1)
    planes += lane % COPIES * (dtype.primitive_bitwidth // 8 * PLANE_WORDS)
    bits = _sixteen_bits(words, planes)
    if dtype == tl.float32:
        bits = bits.to(tl.uint32) | (_sixteen_bits(words, planes + 2 * PLANE_WORDS).to(tl.uint32) << 16)
    return bits.to(dtype, bitcast=True)
