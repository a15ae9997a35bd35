"""Kernels for linear layers with adapters: `(W x + up down x) * scale + bias`.

`shrink` makes `down x`. The step after it overlaps it: it multiplies by W first, and waits only before it needs `up`.
Experts are one tall linear, of which each band of rows uses its own expert's outputs.

An item is one strip of outputs for one piece of a band. A strip's pieces in one claim are done as one.
"""

from budwood.backends.cpu.constants import ACTIVATION_ROW_BYTES, FLOAT_BYTES, INT8, INT64_BYTES, PACKED_ROWS
from budwood.backends.cpu.dense_tiles import PREFETCH_BYTES
from budwood.backends.cpu.native import atomic_add, helper, int64s, record_reader, rows_at, slot_at, tiles, value_bytes
from budwood.backends.cpu.records import Address, Band, Cut, LinearArguments, Stretch
from budwood.backends.cpu.walker import wait_for
from budwood.checkpoints.quantize import GROUP

CACHED_ROWS = 64  # rows of panels whose outputs stay in the nearest cache
UP_PANELS_AHEAD = 2  # how far an adapter's `up` is prefetched

linear_at = record_reader(LinearArguments)
band_at = record_reader(Band)
cut_at = record_reader(Cut)
stretch_at = record_reader(Stretch)


@helper
def _real_items(first: int, end: int, real: int, most: int) -> tuple[int, int]:
    """Items were counted for the most that there could be. This spreads the real ones evenly over them."""
    return first * real // most, end * real // most


@helper
def _shrink_slices(op: LinearArguments, product: int, first_slice: int, end_slice: int) -> None:
    """A product is one vector of ranks for a block of rows. Whoever does its last slice adds them all, in order."""
    rows = rows_at(op.rows)
    block = stretch_at(rows.shrink_blocks, product // rows.rank_vectors)
    vector = product % rows.rank_vectors
    slot = slot_at(block.table, op.first_slot)
    if vector >= slot.rank_vectors:
        return
    lanes = tiles.vector_width()
    input_bytes = lanes * value_bytes(op.adapter_kind)  # of the weights for one input
    weights = slot.down + (block.expert * slot.rank_vectors + vector) * op.groups * GROUP * input_bytes
    out = rows.shrunk + block.first_row * rows.shrunk_row_bytes + vector * lanes * FLOAT_BYTES
    for index in range(first_slice, end_slice):
        first_input = op.groups * index // op.shrink_slices * GROUP
        end_input = op.groups * (index + 1) // op.shrink_slices * GROUP
        tiles.dense_vector(
            kind=op.adapter_kind,
            weights=weights + first_input * input_bytes,
            x=op.x + block.first_row * op.x_row_bytes + first_input * FLOAT_BYTES,
            x_row_bytes=op.x_row_bytes,
            depth=end_input - first_input,
            rows=block.row_count,
            out=out + index * rows.shrunk_slice_bytes,
            out_row_bytes=rows.shrunk_row_bytes,
        )

    own_slices = end_slice - first_slice
    if own_slices < op.shrink_slices:
        slices_done = rows.slices_done + product * INT64_BYTES
        if atomic_add(slices_done, own_slices) + own_slices < op.shrink_slices:
            return
        int64s(slices_done)[0] = 0
    for row in range(block.row_count):
        total = out + row * rows.shrunk_row_bytes
        for index in range(1, op.shrink_slices):
            tiles.scale_and_shift(total, scale=0, shift=total + index * rows.shrunk_slice_bytes, count=lanes)


def shrink(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """An item is one slice of the inputs, for one vector of ranks and a block of rows."""
    op = linear_at(arguments)
    rows = rows_at(op.rows)
    item, end = _real_items(first, end, real=rows.shrink_block_count * rows.rank_vectors, most=rows.most_shrink_items)
    while item < end:
        first_slice = item % op.shrink_slices
        slices = min(op.shrink_slices - first_slice, end - item)
        _shrink_slices(op, item // op.shrink_slices, first_slice, end_slice=first_slice + slices)
        item += slices
    return 0


@helper
def _band_of(op: LinearArguments, item: int) -> Band:
    return band_at(rows_at(op.rows).bands, item // cut_at(op.cut).pieces // op.strips)


@helper
def _next_pieces(op: LinearArguments, item: int, end: int) -> tuple[int, int, int, int]:
    """The strip of `item`, how many of the items up to `end` are in it, and their first row and end row.

    Pieces are whole packed blocks, so some of a short band's have no rows.
    """
    band = _band_of(op, item)
    pieces = cut_at(op.cut).pieces
    first_piece = item % pieces
    own_pieces = min(pieces - first_piece, end - item)
    blocks = -(-(band.end_row - band.first_row) // PACKED_ROWS)
    first_row = band.first_row + blocks * first_piece // pieces * PACKED_ROWS
    end_row = band.first_row + blocks * (first_piece + own_pieces) // pieces * PACKED_ROWS
    return item // pieces % op.strips, own_pieces, first_row, min(end_row, band.end_row)


@helper
def _find_part(op: LinearArguments, expert: int, column: int) -> tuple[int, int]:
    """The slot of the part that `column` is in, and the column within that slot's arrays."""
    starts = int64s(op.part_columns)
    part = 0
    while column >= starts[part + 1]:
        part += 1
    part_width = starts[part + 1] - starts[part]
    return op.first_slot + part, expert * part_width + column - starts[part]


@helper
def _multiply(
    op: LinearArguments, band: Band, first_row: int, end_row: int, column: int, scratch: Address, out: Address,
    out_row_bytes: int,
) -> None:  # fmt: skip
    """W x for the panel at `column`, once for all neighbouring rows that share W. `out` is that of the row 0."""
    stretches = rows_at(op.rows).stretches
    part_slot, part_column = _find_part(op, band.expert, column)
    for index in range(band.first_stretch, band.end_stretch):
        stretch = stretch_at(stretches, index)
        slot = slot_at(stretch.table, part_slot)
        shared_end = min(end_row, stretch.first_row + stretch.row_count)
        if shared_end <= first_row:
            continue
        if shared_end < end_row:
            following = stretch_at(stretches, index + 1)
            if slot_at(following.table, part_slot).matrix == slot.matrix:
                continue
        panel = slot.matrix + part_column // tiles.panel_width() * slot.panel_bytes
        if slot.kind >= INT8:
            tiles.quantized_panel(
                kind=slot.kind,
                weights=panel,
                levels=slot.levels,
                unit=slot.unit,
                packed=op.x_packed,
                groups=op.groups,
                first_row=first_row,
                end_row=shared_end,
                out=out,
                out_row_bytes=out_row_bytes,
                room=scratch + op.room_offset_bytes,
            )
        else:
            tiles.dense_panel(
                kind=slot.kind,
                weights=panel,
                prefetch_bytes=PREFETCH_BYTES,
                x=op.x + first_row * op.x_row_bytes,
                x_row_bytes=op.x_row_bytes,
                depth=op.inputs,
                rows=shared_end - first_row,
                out=out + first_row * out_row_bytes,
                out_row_bytes=out_row_bytes,
                accumulate=0,
            )
        first_row = shared_end


@helper
def _adapt(
    op: LinearArguments, band: Band, first_row: int, end_row: int, column: int, out: Address, out_row_bytes: int
) -> None:
    """Each adapter's `up`, scale and bias, on its own rows of the panel at `column`."""
    rows = rows_at(op.rows)
    panel_width = tiles.panel_width()
    part_slot, part_column = _find_part(op, band.expert, column)
    for index in range(band.first_stretch, band.end_stretch):
        stretch = stretch_at(rows.stretches, index)
        slot = slot_at(stretch.table, part_slot)
        own_first_row = max(first_row, stretch.first_row)
        own_rows = min(end_row, stretch.first_row + stretch.row_count) - own_first_row
        if own_rows <= 0:
            continue
        own_out = out + own_first_row * out_row_bytes
        if slot.rank:
            column_bytes = slot.rank * value_bytes(op.adapter_kind)
            tiles.dense_panel(
                kind=op.adapter_kind,
                weights=slot.up + part_column * column_bytes,
                prefetch_bytes=UP_PANELS_AHEAD * panel_width * column_bytes,
                x=rows.shrunk + own_first_row * rows.shrunk_row_bytes + slot.first_rank * FLOAT_BYTES,
                x_row_bytes=rows.shrunk_row_bytes,
                depth=slot.rank,
                rows=own_rows,
                out=own_out,
                out_row_bytes=out_row_bytes,
                accumulate=1,
            )
        if slot.scale or slot.bias:
            scale = slot.scale + part_column * FLOAT_BYTES if slot.scale else 0
            bias = slot.bias + part_column * FLOAT_BYTES if slot.bias else 0
            for row in range(own_rows):
                tiles.scale_and_shift(own_out + row * out_row_bytes, scale=scale, shift=bias, count=panel_width)


def linear(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """A strip is a panel."""
    op = linear_at(arguments)
    rows = rows_at(op.rows)
    pieces = cut_at(op.cut).pieces
    panel_width = tiles.panel_width()
    item, end = _real_items(first, end, real=rows.band_count, most=rows.most_bands)
    while item < end:
        band = _band_of(op, item)
        first_panel, own_pieces, first_row, end_row = _next_pieces(op, item, end)
        panels = 1
        if own_pieces == pieces:
            # The more panels are multiplied before the first is adapted, the less we wait for `shrink`.
            panels_together = max(1, CACHED_ROWS // (end_row - first_row))
            panels = min(panels_together, (end - item) // pieces, op.strips - first_panel)
        columns = range(first_panel * panel_width, (first_panel + panels) * panel_width, panel_width)
        for column in columns:
            _multiply(op, band, first_row, end_row, column, scratch, op.out + column * FLOAT_BYTES, op.out_row_bytes)
        wait_for(finished, gate)
        for column in columns:
            _adapt(op, band, first_row, end_row, column, op.out + column * FLOAT_BYTES, op.out_row_bytes)
        item += panels * own_pieces
    return 0


@helper
def _activate(op: LinearArguments, row: int, group: int, first_part: Address) -> None:
    second_part = first_part + GROUP * FLOAT_BYTES if op.gated else 0
    out = op.out + row * op.out_row_bytes + group * GROUP * FLOAT_BYTES
    if op.gate_limit:
        tiles.clamped_gate(first_part, up=second_part, limit=op.gate_limit, slope=op.gate_slope, count=GROUP, out=out)
    else:
        tiles.activate(activation=op.activation, x=first_part, factor=second_part, count=GROUP, out=out)
    if op.out_packed:
        tiles.pack_groups(
            out,
            first_group=group,
            end_group=group + 1,
            packed=op.out_packed,
            groups=op.out_groups,
            row=row,
            for_nibbles=op.packs_for_nibbles,
        )


def activated_linear(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """A strip is a group of outputs, from both parts if gated. It is activated while still in cache."""
    op = linear_at(arguments)
    rows = rows_at(op.rows)
    item, end = _real_items(first, end, real=rows.band_count, most=rows.most_bands)
    while item < end:
        band = _band_of(op, item)
        group, own_pieces, first_row, end_row = _next_pieces(op, item, end)
        products = scratch - first_row * ACTIVATION_ROW_BYTES  # of the row 0, so that our own rows start the scratch
        for part in range(1 + op.gated):
            for offset in range(0, GROUP, tiles.panel_width()):
                column = int64s(op.part_columns)[part] + group * GROUP + offset
                panel_products = products + (part * GROUP + offset) * FLOAT_BYTES
                _multiply(op, band, first_row, end_row, column, scratch, panel_products, ACTIVATION_ROW_BYTES)
                wait_for(finished, gate)
                _adapt(op, band, first_row, end_row, column, panel_products, ACTIVATION_ROW_BYTES)
        for row in range(first_row, end_row):
            _activate(op, row, group, first_part=products + row * ACTIVATION_ROW_BYTES)
        item += own_pieces
    return 0


KERNELS = (shrink, linear, activated_linear)
