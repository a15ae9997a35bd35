"""What follows the base's matmul in a linear.

`shrink` and `expand` make every adapter's change, and their grid's second axis shares out the batch's blocks. A batch
with no adapter needs only `finish`.
"""

import math

import triton
import triton.language as tl

from budwood.backends.cuda import records
from budwood.backends.cuda.records import LINE_FIELDS, MAX_PARTS, TILE, aligned_pointer, dot, slot_of

# From the definitions of GELU and of its tanh form
GELU_SCALE = tl.constexpr(math.sqrt(0.5))
GELU_TANH_SCALE = tl.constexpr(math.sqrt(8 / math.pi))
GELU_CUBIC = tl.constexpr(0.044715)


@triton.jit
def _block(rows: tl.tensor, block: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Its first row, and for [TILE, 1] rows their numbers and whether they exist."""
    first_row = tl.load(rows + block * LINE_FIELDS + records.BLOCK_FIRST_ROW)
    offsets = tl.arange(0, TILE)[:, None]
    row = first_row + offsets
    live = offsets < tl.load(rows + block * LINE_FIELDS + records.BLOCK_ROW_COUNT)
    return first_row, row, live


@triton.jit
def _shrunk(rows: tl.tensor, split: tl.tensor, row: tl.tensor, part: tl.tensor) -> tl.tensor:
    """Points to the rows' products with `down`."""
    place = (split * tl.load(rows + records.ROW_COUNT) + row) * MAX_PARTS + part
    ranks = tl.multiple_of(tl.load(rows + records.SHRUNK_RANKS), TILE)
    return aligned_pointer(tl.load(rows + records.SHRUNK), tl.float32) + place * ranks


@triton.jit
def _multiply(
    x: tl.tensor, row: tl.tensor, live: tl.tensor, address: tl.tensor, outputs: tl.tensor, input_count: tl.tensor,
    first_input: tl.tensor, length: tl.tensor, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[TILE, outputs]: rows of `x` times rows of the matrix at `address`, over `length` inputs, DEPTH at a time."""
    matrix = aligned_pointer(address, x.dtype.element_ty)
    matrix_rows = matrix + outputs.to(tl.int64)[:, None] * input_count
    sums = tl.zeros((TILE, outputs.shape[0]), tl.float32)
    for offset in range(0, length, DEPTH):
        inputs = first_input + offset + tl.arange(0, DEPTH)[None, :]
        values = tl.load(x + row * input_count + inputs, mask=live & (inputs < input_count), other=0)
        weights = tl.load(matrix_rows + inputs, mask=inputs < input_count, other=0)
        sums = dot(values, tl.trans(weights), sums)
    return sums


@triton.jit(do_not_specialize=["first_slot"])
def shrink(
    rows: tl.tensor, first_slot: tl.tensor, x: tl.tensor, input_count: tl.tensor, split_inputs: tl.tensor,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """`down x`, for one split of the inputs and one part."""
    split = tl.program_id(0)
    first_input = split * split_inputs
    part = tl.program_id(2)
    for block in range(tl.program_id(1), tl.load(rows + records.BLOCK_COUNT).to(tl.int32), tl.num_programs(1)):
        first_row, row, live = _block(rows, block)
        fields = slot_of(rows, first_row, first_slot + part)
        for first_rank in range(0, tl.load(fields + records.RANK).to(tl.int32), TILE):
            ranks = first_rank + tl.arange(0, TILE)
            down = tl.load(fields + records.DOWN)
            sums = _multiply(x, row, live, down, ranks, input_count, first_input, length=split_inputs, DEPTH=DEPTH)
            tl.store(_shrunk(rows, split, row, part) + ranks[None, :], sums, mask=live)


@triton.jit
def _patched(
    rows: tl.tensor, block: tl.tensor, first_slot: tl.tensor, part: tl.tensor, x: tl.tensor, products: tl.tensor,
    columns: tl.tensor, width: tl.tensor, input_count: tl.tensor, stride: tl.tensor, splits: tl.tensor,
    DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[TILE, columns]: `(W x + up down x) * scale + bias` for a block's rows. `products` holds the base's W x."""
    first_row, row, live = _block(rows, block)
    fields = slot_of(rows, first_row, first_slot + part)
    inside = columns[None, :] < width
    own_matrix = tl.load(fields + records.MATRIX)
    if own_matrix != 0:
        outputs = tl.minimum(columns, width - 1)
        sums = _multiply(x, row, live, own_matrix, outputs, input_count, first_input=0, length=input_count, DEPTH=DEPTH)
    else:
        sums = tl.load(products + row * stride + columns[None, :], mask=live & inside, other=0).to(tl.float32)
    up = aligned_pointer(tl.load(fields + records.UP), x.dtype.element_ty)
    for first_rank in range(0, tl.load(fields + records.RANK).to(tl.int32), TILE):
        ranks = first_rank + tl.arange(0, TILE)
        shrunk = tl.zeros((TILE, TILE), tl.float32)
        for split in tl.static_range(records.MAX_INPUT_SPLITS):
            is_used = tl.full(live.shape, split, tl.int32) < splits  # the interpreter cannot broadcast a scalar's test
            shrunk += tl.load(_shrunk(rows, split, row, part) + ranks[None, :], mask=live & is_used, other=0)
        narrowed = shrunk.to(x.dtype.element_ty)
        weights = tl.load(up + ranks[:, None] * width + columns[None, :], mask=inside, other=0)
        sums = dot(narrowed, weights, sums)
    scale = tl.load(fields + records.SCALE)
    bias = tl.load(fields + records.BIAS)
    if scale != 0:
        sums *= tl.load(aligned_pointer(scale, tl.float32) + columns[None, :], mask=inside, other=0)
    if bias != 0:
        sums += tl.load(aligned_pointer(bias, tl.float32) + columns[None, :], mask=inside, other=0)
    return sums


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * GELU_SCALE)
    elif ACTIVATION == "gelu_tanh":
        cubic = x + x * GELU_CUBIC * x * x  # the interpreter fails if a constexpr is to the left of a tensor
        x *= tl.sigmoid(cubic * GELU_TANH_SCALE)
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0, x)
    return x


@triton.jit(do_not_specialize=["first_slot", "splits"])
def expand(
    rows: tl.tensor, first_slot: tl.tensor, x: tl.tensor, products: tl.tensor, out: tl.tensor,
    input_count: tl.tensor, first_width: tl.tensor, second_width: tl.tensor, third_width: tl.tensor,
    splits: tl.tensor, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
) -> None:  # fmt: skip
    """Finishes COLUMNS of one part in place, or with an activation those of both parts into `out`."""
    stride = first_width + second_width + third_width
    part = tl.program_id(2)
    first_column = tl.program_id(0) * COLUMNS
    part_start = tl.where(part > 0, first_width, 0) + tl.where(part > 1, second_width, 0)
    width = tl.where(part == 0, first_width, 0) + tl.where(part == 1, second_width, 0)
    width += tl.where(part == 2, third_width, 0)
    columns = first_column + tl.arange(0, COLUMNS)
    block_count = tl.where(first_column < width, tl.load(rows + records.BLOCK_COUNT).to(tl.int32), 0)
    for block in range(tl.program_id(1), block_count, tl.num_programs(1)):
        _, row, live = _block(rows, block)
        own_products = products + part_start
        sums = _patched(
            rows, block, first_slot, part, x, own_products, columns, width, input_count, stride, splits, DEPTH
        )
        if ACTIVATION is None:
            targets = own_products + row * stride + columns[None, :]
        else:
            sums = _activate(sums, ACTIVATION)
            if GATED:
                second_products = products + first_width
                sums *= _patched(
                    rows, block, first_slot, 1, x, second_products, columns, width, input_count, stride, splits, DEPTH
                )
            targets = out + row * first_width + columns[None, :]
        tl.store(targets, sums, mask=live & (columns[None, :] < width))


@triton.jit
def _biased(products: tl.tensor, bias: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    sums = tl.load(products + columns, mask=inside, other=0).to(tl.float32)
    if bias is not None:
        sums += tl.load(bias + columns, mask=inside, other=0)
    return sums


@triton.jit
def finish(
    products: tl.tensor, bias: tl.tensor, out: tl.tensor,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """The base's bias and the activation, for COLUMNS of one row. `products` is STRIDE wide, and `out` WIDTH."""
    row = tl.program_id(1)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    sums = _activate(_biased(products + row * STRIDE, bias, columns, inside), ACTIVATION)
    if STRIDE > WIDTH:
        sums *= _biased(products + row * STRIDE, bias, WIDTH + columns, inside)
    tl.store(out + row * WIDTH + columns, sums, mask=inside)
