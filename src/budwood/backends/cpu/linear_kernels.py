"""Kernels for norms and for linear layers with adapters.

A kernel does items `first` to `end` of its step. `scratch` is the thread's own. A step that overlaps the one before
it may read that step's output once the counter at `finished` reaches `gate`.
"""

from typing import Any

from budwood.backends.cpu import records
from budwood.backends.cpu.matmul_tiles import WEIGHTS_AHEAD
from budwood.backends.cpu.native import floats, helper, longs, record_reader, tiles
from budwood.backends.cpu.records import FLOAT32, INT8
from budwood.backends.cpu.walker import wait_for
from budwood.checkpoints.quantize import GROUP

CACHED_ROWS = 64  # rows of panels whose outputs stay in the nearest cache

rows_at, run_at, slot_at = map(record_reader, (records.ROWS, records.RUN, records.SLOT))
norm_at, pack_at, select_at, linear_at = map(
    record_reader, (records.NORM, records.PACK, records.SELECT, records.LINEAR)
)


@helper
def copy_floats(source: int, target: int, count: int) -> None:
    for index in range(count):
        floats(target)[index] = floats(source)[index]


def norm(arguments: int, scratch: int, first: int, end: int, finished: int, gate: int) -> int:
    """An item is a row."""
    op = norm_at(arguments, 0)
    groups = -(-op.width // GROUP)
    for row in range(first, end):
        x, out = op.x + row * op.stride, op.out + row * op.stride
        slot = slot_at(longs(rows_at(op.rows, 0).tables)[row], op.slot)
        if op.add:
            tiles.scale_and_shift(x, 0, op.add + row * op.stride, op.width)
        tiles.standardize(x, op.width, op.centred, op.epsilon, out)
        tiles.scale_and_shift(out, slot.scale, slot.bias, op.width)
        if op.packed:
            tiles.pack_groups(out, 0, groups, op.packed, groups, row)
    return 0


def pack(arguments: int, scratch: int, first: int, end: int, finished: int, gate: int) -> int:
    """An item is a row."""
    op = pack_at(arguments, 0)
    for row in range(first, end):
        tiles.pack_groups(op.x + row * op.stride, 0, op.groups, op.packed, op.groups, row)
    return 0


def select(arguments: int, scratch: int, first: int, end: int, finished: int, gate: int) -> int:
    """An item is a scored row."""
    op = select_at(arguments, 0)
    for row in range(first, end):
        source = longs(rows_at(op.rows, 0).sources)[row]
        copy_floats(op.x + source * op.stride, op.out + row * op.stride, op.stride // 4)
    return 0


def shrink(arguments: int, scratch: int, first: int, end: int, finished: int, gate: int) -> int:
    """The adapters' down projections. An item is one vector of ranks for a block of rows."""
    op = linear_at(arguments, 0)
    rows, lanes, depth = rows_at(op.rows, 0), tiles.vector_width(), op.groups * GROUP
    for item in range(first, end):
        block, vector = run_at(rows.blocks, item // rows.rank_vectors), item % rows.rank_vectors
        slot = slot_at(block.table, op.slot)
        if vector < slot.rank_vectors:
            down = slot.down + vector * depth * lanes * (4 if op.adapter_kind == FLOAT32 else 2)
            x, low = op.x + block.first * op.x_stride, rows.low + block.first * rows.low_stride + vector * lanes * 4
            tiles.dense_vector(op.adapter_kind, down, x, op.x_stride, depth, block.count, low, rows.low_stride)
    return 0


@helper
def _find_part(op: Any, column: int) -> tuple[int, int]:
    """The slot of the part that `column` is in, and the column within that part."""
    if column >= op.third_part:
        return op.slot + 2, column - op.third_part
    return (op.slot + 1, column - op.second_part) if column >= op.second_part else (op.slot, column)


@helper
def _multiply(op: Any, column: int, out: int, stride: int) -> None:
    """The base weights of the panel at `column`, once for all neighbouring rows that share them."""
    rows, first = rows_at(op.rows, 0), 0
    part, column = _find_part(op, column)
    for index in range(rows.run_count):
        run = run_at(rows.runs, index)
        own, end = slot_at(run.table, part), run.first + run.count
        if end < rows.count and slot_at(run_at(rows.runs, index + 1).table, part).matrix == own.matrix:
            continue
        panel = own.matrix + column // tiles.panel_width() * own.panel_bytes
        if own.kind >= INT8:
            tiles.quantized_panel(own.kind, panel, own.levels, own.unit, op.packed, op.groups, first, end, out, stride)
        else:
            x, y = op.x + first * op.x_stride, out + first * stride
            tiles.dense_panel(own.kind, panel, WEIGHTS_AHEAD, x, op.x_stride, op.inputs, end - first, y, stride, 0)
        first = end


@helper
def _adapt(op: Any, column: int, out: int, stride: int) -> None:
    """Each adapter's up projection, scale and bias, on its own rows of the panel at `column`."""
    rows, width = rows_at(op.rows, 0), tiles.panel_width()
    part, column = _find_part(op, column)
    for index in range(rows.run_count):
        run = run_at(rows.runs, index)
        slot, y = slot_at(run.table, part), out + run.first * stride
        if slot.rank:
            column_bytes = slot.rank * (4 if op.adapter_kind == FLOAT32 else 2)
            up, low = slot.up + column * column_bytes, rows.low + run.first * rows.low_stride + slot.rank_offset * 4
            ahead = 2 * width * column_bytes
            tiles.dense_panel(op.adapter_kind, up, ahead, low, rows.low_stride, slot.rank, run.count, y, stride, 1)
        if slot.scale or slot.bias:
            scale, bias = slot.scale + column * 4 if slot.scale else 0, slot.bias + column * 4 if slot.bias else 0
            for row in range(run.count):
                tiles.scale_and_shift(y + row * stride, scale, bias, width)


def linear(arguments: int, scratch: int, first: int, end: int, finished: int, gate: int) -> int:
    """An item is a panel of outputs."""
    op, width = linear_at(arguments, 0), tiles.panel_width()
    together = max(
        1, CACHED_ROWS // max(1, rows_at(op.rows, 0).count)
    )  # the longer `shrink` has, the less we wait for it
    for start in range(first, end, together):
        columns = range(start * width, min(start + together, end) * width, width)
        for column in columns:
            _multiply(op, column, op.out + column * 4, op.out_stride)
        if start == first:
            wait_for(finished, gate)
        for column in columns:
            _adapt(op, column, op.out + column * 4, op.out_stride)
    return 0


def activated_linear(arguments: int, scratch: int, first: int, end: int, finished: int, gate: int) -> int:
    """An item is one group of outputs, from both parts if gated. It is activated and packed while still in cache."""
    op, stride = linear_at(arguments, 0), 2 * GROUP * 4
    for group in range(first, end):
        for part in range(1 + op.gated):
            for offset in range(0, GROUP, tiles.panel_width()):
                column, out = part * op.second_part + group * GROUP + offset, scratch + (part * GROUP + offset) * 4
                _multiply(op, column, out, stride)
                if group == first:
                    wait_for(finished, gate)
                _adapt(op, column, out, stride)
        for row in range(rows_at(op.rows, 0).count):
            x, out = scratch + row * stride, op.out + row * op.out_stride + group * GROUP * 4
            tiles.activate(op.activation, x, x + GROUP * 4 if op.gated else 0, GROUP, out)
            if op.out_packed:
                tiles.pack_groups(out, group, group + 1, op.out_packed, op.out_groups, row)
    return 0


KERNELS = (norm, pack, select, shrink, linear, activated_linear)
