"""Kernels for linear layers with adapters: `(W x + up down x) * scale + bias`.

`shrink` makes `down x`. The step after it overlaps it: it multiplies by W first, and waits only before it needs `up`.
"""

from budwood.backends.cpu.constants import ACTIVATION_ROW_BYTES, FLOAT_BYTES, INT8
from budwood.backends.cpu.matmul_tiles import PREFETCH_BYTES
from budwood.backends.cpu.native import helper, record_reader, rows_at, slot_at, tiles, value_bytes
from budwood.backends.cpu.records import Address, LinearArguments, Stretch
from budwood.backends.cpu.walker import wait_for
from budwood.checkpoints.quantize import GROUP

CACHED_ROWS = 64  # rows of panels whose outputs stay in the nearest cache
UP_PANELS_AHEAD = 2  # how far an adapter's `up` is prefetched

linear_at = record_reader(LinearArguments)
stretch_at = record_reader(Stretch)


def shrink(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """An item is one vector of ranks for a block of rows."""
    op = linear_at(arguments)
    rows = rows_at(op.rows)
    lanes = tiles.vector_width()
    depth = op.groups * GROUP
    for item in range(first, end):
        block = stretch_at(rows.shrink_blocks, item // rows.rank_vectors)
        vector = item % rows.rank_vectors
        slot = slot_at(block.table, op.first_slot)
        if vector < slot.rank_vectors:
            tiles.dense_vector(
                kind=op.adapter_kind,
                weights=slot.down + vector * depth * lanes * value_bytes(op.adapter_kind),
                x=op.x + block.first_row * op.x_row_bytes,
                x_row_bytes=op.x_row_bytes,
                depth=depth,
                rows=block.row_count,
                out=rows.shrunk + block.first_row * rows.shrunk_row_bytes + vector * lanes * FLOAT_BYTES,
                out_row_bytes=rows.shrunk_row_bytes,
            )
    return 0


@helper
def _find_part(op: LinearArguments, column: int) -> tuple[int, int]:
    """The slot of the part that `column` is in, and the column within that part."""
    if column >= op.third_part_column:
        return op.first_slot + 2, column - op.third_part_column
    if column >= op.second_part_column:
        return op.first_slot + 1, column - op.second_part_column
    return op.first_slot, column


@helper
def _multiply(op: LinearArguments, column: int, out: Address, out_row_bytes: int) -> None:
    """W x for the panel at `column`, once for all neighbouring rows that share W."""
    rows = rows_at(op.rows)
    part_slot, part_column = _find_part(op, column)
    first_row = 0
    for index in range(rows.stretch_count):
        stretch = stretch_at(rows.stretches, index)
        slot = slot_at(stretch.table, part_slot)
        end_row = stretch.first_row + stretch.row_count
        if end_row < rows.count:
            following = stretch_at(rows.stretches, index + 1)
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
                end_row=end_row,
                out=out,
                out_row_bytes=out_row_bytes,
            )
        else:
            tiles.dense_panel(
                kind=slot.kind,
                weights=panel,
                prefetch_bytes=PREFETCH_BYTES,
                x=op.x + first_row * op.x_row_bytes,
                x_row_bytes=op.x_row_bytes,
                depth=op.inputs,
                rows=end_row - first_row,
                out=out + first_row * out_row_bytes,
                out_row_bytes=out_row_bytes,
                accumulate=0,
            )
        first_row = end_row


@helper
def _adapt(op: LinearArguments, column: int, out: Address, out_row_bytes: int) -> None:
    """Each adapter's `up`, scale and bias, on its own rows of the panel at `column`."""
    rows = rows_at(op.rows)
    panel_width = tiles.panel_width()
    part_slot, part_column = _find_part(op, column)
    for index in range(rows.stretch_count):
        stretch = stretch_at(rows.stretches, index)
        slot = slot_at(stretch.table, part_slot)
        own_out = out + stretch.first_row * out_row_bytes
        if slot.rank:
            column_bytes = slot.rank * value_bytes(op.adapter_kind)
            tiles.dense_panel(
                kind=op.adapter_kind,
                weights=slot.up + part_column * column_bytes,
                prefetch_bytes=UP_PANELS_AHEAD * panel_width * column_bytes,
                x=rows.shrunk + stretch.first_row * rows.shrunk_row_bytes + slot.first_rank * FLOAT_BYTES,
                x_row_bytes=rows.shrunk_row_bytes,
                depth=slot.rank,
                rows=stretch.row_count,
                out=own_out,
                out_row_bytes=out_row_bytes,
                accumulate=1,
            )
        if slot.scale or slot.bias:
            scale = slot.scale + part_column * FLOAT_BYTES if slot.scale else 0
            bias = slot.bias + part_column * FLOAT_BYTES if slot.bias else 0
            for row in range(stretch.row_count):
                tiles.scale_and_shift(own_out + row * out_row_bytes, scale=scale, shift=bias, count=panel_width)


def linear(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """An item is a panel of outputs."""
    op = linear_at(arguments)
    panel_width = tiles.panel_width()
    # The more panels are multiplied before the first is adapted, the less we wait for `shrink`.
    panels_together = max(1, CACHED_ROWS // max(1, rows_at(op.rows).count))
    for first_panel in range(first, end, panels_together):
        end_panel = min(first_panel + panels_together, end)
        columns = range(first_panel * panel_width, end_panel * panel_width, panel_width)
        for column in columns:
            _multiply(op, column, out=op.out + column * FLOAT_BYTES, out_row_bytes=op.out_row_bytes)
        if first_panel == first:
            wait_for(finished, gate)
        for column in columns:
            _adapt(op, column, out=op.out + column * FLOAT_BYTES, out_row_bytes=op.out_row_bytes)
    return 0


def activated_linear(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """An item is one group of outputs, from both parts if gated. It is activated and packed while still in cache."""
    op = linear_at(arguments)
    for group in range(first, end):
        for part in range(1 + op.gated):
            for offset in range(0, GROUP, tiles.panel_width()):
                column = part * op.second_part_column + group * GROUP + offset
                products = scratch + (part * GROUP + offset) * FLOAT_BYTES
                _multiply(op, column, out=products, out_row_bytes=ACTIVATION_ROW_BYTES)
                if group == first:
                    wait_for(finished, gate)
                _adapt(op, column, out=products, out_row_bytes=ACTIVATION_ROW_BYTES)
        for row in range(rows_at(op.rows).count):
            first_part = scratch + row * ACTIVATION_ROW_BYTES
            second_part = first_part + GROUP * FLOAT_BYTES if op.gated else 0
            out = op.out + row * op.out_row_bytes + group * GROUP * FLOAT_BYTES
            tiles.activate(activation=op.activation, x=first_part, factor=second_part, count=GROUP, out=out)
            if op.out_packed:
                tiles.pack_groups(
                    out, first_group=group, end_group=group + 1, packed=op.out_packed, groups=op.out_groups, row=row
                )
    return 0


KERNELS = (shrink, linear, activated_linear)
