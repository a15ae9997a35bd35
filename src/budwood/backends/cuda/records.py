"""The int64 tables that kernels read at run time, so that one CUDA graph serves every batch and every adapter."""

import triton
import triton.language as tl

from budwood.backends.cuda.card import INTERPRETED

# An adapter's table has a slot for each norm and each part of a linear. All but the rank are addresses, or 0.
DOWN, UP, RANK, SCALE, BIAS, MATRIX, SLOT_FIELDS = map(tl.constexpr, range(7))

# The batch has a line for each row. It starts with these columns for all rows, and again for the scored rows.
# The counts and LOW are in the first line alone. Line i also describes block i: consecutive rows of one adapter.
ROW_COUNT, BLOCK_COUNT, LOW, LOW_RANK, TABLE, BLOCK_FIRST, BLOCK_ROWS, SOURCE, ROW_FIELDS = map(tl.constexpr, range(9))
# Then come each row's place, and query block i: consecutive rows of one sequence, with the address of its page list.
POSITION, PAGE, QUERY_FIRST, QUERY_ROWS, QUERY_PAGES, LINE = map(tl.constexpr, range(16, 22))

TILE = tl.constexpr(16)  # rows in a block, and ranks in a step: the least that `tl.dot` takes
MAX_PARTS = tl.constexpr(3)
_WIDENS = tl.constexpr(INTERPRETED)  # the interpreter cannot multiply bfloat16


@triton.jit
def pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return address.to(tl.pointer_type(dtype))


@triton.jit
def slot_of(rows: tl.tensor, row: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return pointer(tl.load(rows + row * LINE + TABLE), tl.int64) + slot * SLOT_FIELDS


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    if _WIDENS or a.dtype == tl.float32:
        sums = tl.dot(a.to(tl.float32), b.to(tl.float32), sums, input_precision="ieee")
    else:
        sums = tl.dot(a, b, sums)
    return sums
