"""The base's matmul over 4-bit and 8-bit codes. `codes`, `scales` and `planes` are those of a `layout.Codes`."""

import triton
import triton.language as tl

from budwood.backends.cuda.levels import WORD_CODES, look_up
from budwood.backends.cuda.records import dot
from budwood.checkpoints import quantize

GROUP = tl.constexpr(quantize.GROUP)
INT8_LEVEL = tl.constexpr(1 / quantize.INT8.units)


@triton.jit
def _levels(
    codes: tl.tensor, planes: tl.tensor, places: tl.tensor, exists: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:  # fmt: skip
    """[outputs, GROUP]: one group of some outputs, before its scales. 8-bit codes stay whole, and so exact."""
    width: tl.constexpr = GROUP if planes is None else GROUP // WORD_CODES
    first_codes = codes + places.to(tl.int64)[:, None] * width
    stored = tl.load(first_codes + tl.arange(0, width)[None, :], mask=exists[:, None], other=0)
    return stored.to(tl.float32).to(dtype) if planes is None else look_up(stored, planes, dtype)


@triton.jit
def _factors(scales: tl.tensor, planes: tl.tensor) -> tl.tensor:
    """From what `_levels` gives to weights."""
    return scales.to(tl.float32) * (INT8_LEVEL if planes is None else 1)


@triton.jit(do_not_specialize=["row_count"])
def matmul(
    x: tl.tensor, out: tl.tensor, codes: tl.tensor, scales: tl.tensor, planes: tl.tensor, partials: tl.tensor,
    arrivals: tl.tensor, row_count: tl.tensor, input_count: tl.tensor, output_count: tl.tensor, out_stride: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program makes a tile of `out`, over one split of the inputs. With one row it needs no tensor cores.

    With several splits, each leaves its sums in `partials`, [tiles, splits, ROWS, COLUMNS], and counts itself in the
    tile's `arrivals`. The last to arrive adds them up, always in the same order, and sets the count back to 0.
    """
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    outputs = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    live = rows < row_count
    exists = outputs < output_count
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    group_count = (input_count + GROUP - 1) // GROUP
    first_group = split * group_count // splits
    end_group = (split + 1) * group_count // splits

    sums = tl.zeros((COLUMNS, ROWS), tl.float32)  # weights are the left operand, whose side must be the long one
    # Triton fetches codes and inputs ahead by itself, but not values as small as the scales.
    next_scales = tl.load(scales + first_group * output_count + outputs, mask=exists, other=0)
    for group in range(first_group, end_group):
        places = group * output_count + outputs
        factors = _factors(next_scales, planes)
        next_group = tl.minimum(group + 1, group_count - 1)
        next_scales = tl.load(scales + next_group * output_count + outputs, mask=exists, other=0)
        inputs = group * GROUP + tl.arange(0, GROUP)[None, :]
        values = tl.load(x + rows[:, None] * input_count + inputs, mask=live[:, None] & (inputs < input_count), other=0)
        levels = _levels(codes, planes, places, exists, values.dtype)
        if ROWS == 1:
            products = tl.sum(levels.to(tl.float32) * values.to(tl.float32), axis=1)[:, None]
        else:
            products = dot(levels, tl.trans(values), tl.zeros((COLUMNS, ROWS), tl.float32))
        sums += products * factors[:, None]

    targets = out + rows[None, :] * out_stride + outputs[:, None]
    inside = live[None, :] & exists[:, None]
    if splits == 1:
        tl.store(targets, sums, mask=inside)
    else:
        tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        in_tile = tl.arange(0, ROWS)[None, :] * COLUMNS + tl.arange(0, COLUMNS)[:, None]
        first_partial = partials + tile * splits * ROWS * COLUMNS + in_tile
        tl.store(first_partial + split * ROWS * COLUMNS, sums, mask=inside)
        tl.debug_barrier()  # one thread counts for the program, so all must have stored by then
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == splits - 1:
            total = tl.zeros((COLUMNS, ROWS), tl.float32)
            for other in range(splits):  # ".cg" reads past this processor's own cache
                total += tl.load(first_partial + other * ROWS * COLUMNS, mask=inside, other=0, cache_modifier=".cg")
            tl.store(targets, total, mask=inside)
            tl.store(arrivals + tile, 0)


@triton.jit
def dequantise(
    out: tl.tensor, codes: tl.tensor, scales: tl.tensor, planes: tl.tensor, input_count: tl.tensor,
    output_count: tl.tensor, group_stride: tl.tensor, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """A program makes [COLUMNS, GROUP] of `out`, which is [output_count, input_count]."""
    outputs = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    group = tl.program_id(1)
    exists = outputs < output_count
    inputs = group * GROUP + tl.arange(0, GROUP)[None, :]
    places = group * group_stride + outputs
    factors = _factors(tl.load(scales + places, mask=exists, other=0), planes)
    weights = _levels(codes, planes, places, exists, out.dtype.element_ty).to(tl.float32) * factors[:, None]
    tl.store(out + outputs[:, None] * input_count + inputs, weights, mask=exists[:, None] & (inputs < input_count))
