"""The int64 tables that kernels read at run time, so that one CUDA graph serves every batch and every adapter.

A constant here is the number of a column. Kernels call the batch's table `rows`.
"""

import triton
import triton.language as tl

from budwood.backends.cuda.gpu import INTERPRETED

# An adapter's table is [slots, SLOT_FIELDS]. All but the rank are addresses, or 0 for none.
DOWN = tl.constexpr(0)  # [rank, inputs]
UP = tl.constexpr(1)  # [rank, outputs]
RANK = tl.constexpr(2)  # padded to whole tiles
SCALE = tl.constexpr(3)  # float32 [outputs]: a norm's weight, or DoRA's scale
BIAS = tl.constexpr(4)  # float32 [outputs]
MATRIX = tl.constexpr(5)  # [outputs, inputs], in place of the base's
SLOT_FIELDS = tl.constexpr(6)

# The batch's table is [max rows, LINE_FIELDS]. A line starts with these for all rows, and again for the scored rows.
# In the first line alone:
ROW_COUNT = tl.constexpr(0)
BLOCK_COUNT = tl.constexpr(1)
SHRUNK = tl.constexpr(2)  # address of float32 [splits, rows, MAX_PARTS, SHRUNK_RANKS]: the products with DOWN
SHRUNK_RANKS = tl.constexpr(3)
# In line i, for row i, or for block i, which is up to TILE consecutive rows of one adapter:
TABLE = tl.constexpr(4)  # address of the row's adapter's table
BLOCK_FIRST_ROW = tl.constexpr(5)
BLOCK_ROW_COUNT = tl.constexpr(6)
SOURCE = tl.constexpr(7)  # a scored row's number among all rows
ROW_FIELDS = tl.constexpr(8)

# After both sets come the place of row i, and query block i, which is consecutive rows of one sequence.
POSITION = tl.constexpr(16)
PAGE = tl.constexpr(17)
QUERY_FIRST_ROW = tl.constexpr(18)
QUERY_ROW_COUNT = tl.constexpr(19)
QUERY_PAGES = tl.constexpr(20)  # address of the sequence's int64 page list
LINE_FIELDS = tl.constexpr(21)

TILE = tl.constexpr(16)  # rows in a block, and ranks in a step: the least that `tl.dot` takes
MAX_PARTS = tl.constexpr(3)
MAX_INPUT_SPLITS = tl.constexpr(8)  # of a linear's inputs, whose products with DOWN are summed later
ALIGNMENT_BYTES = tl.constexpr(16)  # of the addresses in an adapter's table, and of SHRUNK
_WIDENS = tl.constexpr(INTERPRETED)  # the interpreter cannot multiply bfloat16


@triton.jit
def pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return address.to(tl.pointer_type(dtype))


@triton.jit
def aligned_pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The compiler loads whole vectors through it. Older Tritons drop the hint if it is put on a call's result."""
    return tl.multiple_of(address.to(tl.pointer_type(dtype)), ALIGNMENT_BYTES)


@triton.jit
def slot_of(rows: tl.tensor, row: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """Points to a slot's fields, in the table of the row's own adapter."""
    table = pointer(tl.load(rows + row * LINE_FIELDS + TABLE), tl.int64)
    return table + slot * SLOT_FIELDS


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """sums + a @ b"""
    if _WIDENS or a.dtype == tl.float32:
        sums = tl.dot(a.to(tl.float32), b.to(tl.float32), sums, input_precision="ieee")
    else:
        sums = tl.dot(a, b, sums)
    return sums
