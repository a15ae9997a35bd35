"""Every adapter's change to a linear, in two launches. The grid's second axis shares out the batch's blocks."""

import triton
import triton.language as tl

from budwood.backends.cuda import records
from budwood.backends.cuda.records import LINE, MAX_PARTS, TILE, dot, pointer, slot_of

DEPTH = tl.constexpr(128)


@triton.jit
def _block(rows: tl.tensor, block: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its first row, and for [TILE, 1] rows their numbers and whether they exist."""
    first, offsets = tl.load(rows + block * LINE + records.BLOCK_FIRST), tl.arange(0, TILE)[:, None]
    return first, first + offsets, offsets < tl.load(rows + block * LINE + records.BLOCK_ROWS)


@triton.jit
def _low(rows: tl.tensor, split: tl.tensor, row: tl.tensor, part: tl.tensor) -> tl.tensor:
    """Where the rows' products with `down` lie."""
    place = (split * tl.load(rows + records.ROW_COUNT) + row) * MAX_PARTS + part
    return pointer(tl.load(rows + records.LOW), tl.float32) + place * tl.load(rows + records.LOW_RANK)


@triton.jit
def _multiply(
    x: tl.tensor, row: tl.tensor, live: tl.tensor, address: tl.tensor, outputs: tl.tensor, start: tl.tensor,
    INPUTS: tl.constexpr, LENGTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows of `x` times rows of the matrix at `address`, over LENGTH inputs from `start`."""
    matrix = tl.multiple_of(pointer(address, x.dtype.element_ty), 16) + outputs.to(tl.int64)[:, None] * INPUTS
    sums = tl.zeros((TILE, outputs.shape[0]), tl.float32)
    for offset in range(0, LENGTH, DEPTH):
        inputs = start + offset + tl.arange(0, DEPTH)[None, :]
        values = tl.load(x + row * INPUTS + inputs, live & (inputs < INPUTS), 0)
        sums = dot(values, tl.trans(tl.load(matrix + inputs, inputs < INPUTS, 0)), sums)
    return sums


@triton.jit(do_not_specialize=["slot"])
def shrink(rows: tl.tensor, slot: tl.tensor, x: tl.tensor, INPUTS: tl.constexpr, LENGTH: tl.constexpr) -> None:
    """`down x`, for one split of the inputs and one part."""
    split, part = tl.program_id(0), tl.program_id(2)
    for block in range(tl.program_id(1), tl.load(rows + records.BLOCK_COUNT).to(tl.int32), tl.num_programs(1)):
        first, row, live = _block(rows, block)
        fields = slot_of(rows, first, slot + part)
        for rank in range(0, tl.load(fields + records.RANK).to(tl.int32), TILE):
            ranks = rank + tl.arange(0, TILE)
            sums = _multiply(x, row, live, tl.load(fields + records.DOWN), ranks, split * LENGTH, INPUTS, LENGTH)
            tl.store(_low(rows, split, row, part) + ranks[None, :], sums, live)


@triton.jit
def _patched(
    rows: tl.tensor, block: tl.tensor, slot: tl.tensor, part: tl.tensor, x: tl.tensor, products: tl.tensor,
    columns: tl.tensor, width: tl.tensor, INPUTS: tl.constexpr, STRIDE: tl.constexpr, SPLITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`(W x + up down x) * scale + bias` for a block's rows. `products` holds the base's W x."""
    first, row, live = _block(rows, block)
    fields, inside = slot_of(rows, first, slot + part), columns[None, :] < width
    matrix = tl.load(fields + records.MATRIX)
    if matrix != 0:
        sums = _multiply(x, row, live, matrix, tl.minimum(columns, width - 1), 0, INPUTS, INPUTS)
    else:
        sums = tl.load(products + row * STRIDE + columns[None, :], live & inside, 0).to(tl.float32)
    up = tl.multiple_of(pointer(tl.load(fields + records.UP), x.dtype.element_ty), 16)
    for rank in range(0, tl.load(fields + records.RANK).to(tl.int32), TILE):
        ranks, low = rank + tl.arange(0, TILE), tl.zeros((TILE, TILE), tl.float32)
        for split in tl.static_range(SPLITS):
            low += tl.load(_low(rows, split, row, part) + ranks[None, :], live, 0)
        sums = dot(low.to(x.dtype.element_ty), tl.load(up + ranks[:, None] * width + columns[None, :], inside, 0), sums)
    scale, bias = tl.load(fields + records.SCALE), tl.load(fields + records.BIAS)
    if scale != 0:
        sums *= tl.load(pointer(scale, tl.float32) + columns[None, :], inside, 0)
    if bias != 0:
        sums += tl.load(pointer(bias, tl.float32) + columns[None, :], inside, 0)
    return sums


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0, x)
    return x


@triton.jit(do_not_specialize=["slot"])
def expand(
    rows: tl.tensor, slot: tl.tensor, x: tl.tensor, products: tl.tensor, out: tl.tensor,
    INPUTS: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, THIRD: tl.constexpr,
    SPLITS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """Finishes parts of the widths FIRST, SECOND and THIRD: in place, or with an activation into `out`."""
    stride: tl.constexpr = FIRST + SECOND + THIRD
    part, start = tl.program_id(2), tl.program_id(0) * COLUMNS
    offset, width = (part > 0) * FIRST + (part > 1) * SECOND, (part == 0) * FIRST + (part == 1) * SECOND
    width += (part == 2) * THIRD
    columns = start + tl.arange(0, COLUMNS)
    blocks = tl.where(start < width, tl.load(rows + records.BLOCK_COUNT).to(tl.int32), 0)
    for block in range(tl.program_id(1), blocks, tl.num_programs(1)):
        _, row, live = _block(rows, block)
        sums = _patched(rows, block, slot, part, x, products + offset, columns, width, INPUTS, stride, SPLITS)
        if ACTIVATION is None:
            tl.store(products + offset + row * stride + columns[None, :], sums, live & (columns[None, :] < width))
        else:
            sums = _activate(sums, ACTIVATION)
            if SECOND > 0:
                sums *= _patched(rows, block, slot, 1, x, products + FIRST, columns, width, INPUTS, stride, SPLITS)
            tl.store(out + row * FIRST + columns[None, :], sums, live & (columns[None, :] < width))
