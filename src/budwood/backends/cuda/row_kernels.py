"""Norms, and the choice of the scored rows. A program takes ROWS whole rows, of PADDED columns."""

import triton
import triton.language as tl

from budwood.backends.cuda import records
from budwood.backends.cuda.records import LINE, pointer


@triton.jit
def norm_vector(
    rows: tl.tensor, row: tl.tensor, slot: tl.tensor, field: tl.constexpr, columns: tl.tensor, live: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """A norm's weight or bias, from each row's own adapter: [rows, columns]. It is 0 where there is none."""
    tables = pointer(tl.load(rows + row * LINE + records.TABLE, live, 0), tl.int64)
    address = tl.load(tables + slot * records.SLOT_FIELDS + field, live, 0)
    return tl.load(pointer(address, tl.float32) + columns, inside & (address != 0), 0)


@triton.jit(do_not_specialize=["slot"])
def norm(
    rows: tl.tensor, slot: tl.tensor, x: tl.tensor, add: tl.tensor, out: tl.tensor, epsilon: tl.tensor,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, CENTRED: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    live = row < tl.load(rows + records.ROW_COUNT)
    places, inside = row * WIDTH + columns, live & (columns < WIDTH)
    values = tl.load(x + places, inside, 0).to(tl.float32)
    if add is not None:
        values += tl.load(add + places, inside, 0).to(tl.float32)
        tl.store(x + places, values, inside)
    if CENTRED:
        values = tl.where(inside, values - tl.sum(values, 1)[:, None] / WIDTH, 0)
    values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / WIDTH + epsilon)
    values *= norm_vector(rows, row, slot, records.SCALE, columns, live, inside)
    tl.store(out + places, values + norm_vector(rows, row, slot, records.BIAS, columns, live, inside), inside)


@triton.jit
def select(
    rows: tl.tensor, x: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr
) -> None:
    row, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    live = row < tl.load(rows + records.ROW_COUNT)
    source, inside = tl.load(rows + row * LINE + records.SOURCE, live, 0), live & (columns < WIDTH)
    tl.store(out + row * WIDTH + columns, tl.load(x + source * WIDTH + columns, inside), inside)
