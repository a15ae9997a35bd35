"""Norms, and the choice of the scored rows. A program takes ROWS whole rows, of WIDTH columns padded to PADDED."""

import triton
import triton.language as tl

from budwood.backends.cuda import records
from budwood.backends.cuda.records import LINE_FIELDS, pointer


@triton.jit
def norm_vector(
    rows: tl.tensor, row: tl.tensor, slot: tl.tensor, field: tl.constexpr, columns: tl.tensor, live: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """A norm's weight or bias, from each row's own adapter: [rows, columns]. It is 0 where there is none."""
    tables = pointer(tl.load(rows + row * LINE_FIELDS + records.TABLE, mask=live, other=0), tl.int64)
    address = tl.load(tables + slot * records.SLOT_FIELDS + field, mask=live, other=0)
    return tl.load(pointer(address, tl.float32) + columns, mask=inside & (address != 0), other=0)


@triton.jit(do_not_specialize=["slot"])
def norm(
    rows: tl.tensor, slot: tl.tensor, x: tl.tensor, add: tl.tensor, out: tl.tensor, epsilon: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, CENTRED: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    live = row < tl.load(rows + records.ROW_COUNT)
    places = row * WIDTH + columns
    inside = live & (columns < WIDTH)
    values = tl.load(x + places, mask=inside, other=0).to(tl.float32)
    if add is not None:
        values += tl.load(add + places, mask=inside, other=0).to(tl.float32)
        tl.store(x + places, values, mask=inside)
    if CENTRED:
        mean = tl.sum(values, axis=1)[:, None] / WIDTH
        values = tl.where(inside, values - mean, 0)
    mean_square = tl.sum(values * values, axis=1)[:, None] / WIDTH
    values *= tl.rsqrt(mean_square + epsilon)
    values *= norm_vector(rows, row, slot, records.SCALE, columns, live, inside)
    targets = out + places
    values += norm_vector(rows, row, slot, records.BIAS, columns, live, inside)
    tl.store(targets, values, mask=inside)


@triton.jit
def select(
    rows: tl.tensor, x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    live = row < tl.load(rows + records.ROW_COUNT)
    source_row = tl.load(rows + row * LINE_FIELDS + records.SOURCE, mask=live, other=0)
    inside = live & (columns < WIDTH)
    tl.store(out + row * WIDTH + columns, tl.load(x + source_row * WIDTH + columns, mask=inside), mask=inside)
