"""Kernels whose item is one row: norms, sums, gates, packing to int8, and the choice of the scored rows."""

from budwood.backends.cpu.constants import FLOAT_BYTES
from budwood.backends.cpu.native import floats, helper, int64s, record_reader, rows_at, slot_at, tiles
from budwood.backends.cpu.records import (
    AddArguments,
    Address,
    GateArguments,
    NormArguments,
    PackArguments,
    ReorderArguments,
    SelectArguments,
    Slot,
)
from budwood.checkpoints.quantize import GROUP

norm_at = record_reader(NormArguments)
add_at = record_reader(AddArguments)
gate_at = record_reader(GateArguments)
pack_at = record_reader(PackArguments)
reorder_at = record_reader(ReorderArguments)
select_at = record_reader(SelectArguments)


@helper
def copy_floats(source: Address, target: Address, count: int) -> None:
    for index in range(count):
        floats(target)[index] = floats(source)[index]


@helper
def slot_of_row(rows: Address, row: int, slot: int) -> Slot:
    """From the table of the row's own adapter."""
    table = int64s(rows_at(rows).tables)[row]
    return slot_at(table, slot)


@helper
def _pack_row(x: Address, width: int, packed: Address, row: int, for_nibbles: int) -> None:
    """Unless `packed` is 0."""
    groups = -(-width // GROUP)
    if packed:
        tiles.pack_groups(
            x, first_group=0, end_group=groups, packed=packed, groups=groups, row=row, for_nibbles=for_nibbles
        )


def norm(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    op = norm_at(arguments)
    for row in range(first, end):
        x = op.x + row * op.x_row_bytes
        out = op.out + row * op.row_bytes
        slot = slot_of_row(op.rows, row, op.slot)
        if op.add:
            tiles.scale_and_shift(x, scale=0, shift=op.add + row * op.row_bytes, count=op.width)
        tiles.standardize(x, count=op.width, centred=op.centred, epsilon=op.epsilon, out=out)
        tiles.scale_and_shift(out, scale=slot.scale, shift=slot.bias, count=op.width)
        _pack_row(out, op.width, op.out_packed, row, op.packs_for_nibbles)
    return 0


def add(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    op = add_at(arguments)
    for row in range(first, end):
        x = op.x + row * op.x_row_bytes
        out = op.out + row * op.out_row_bytes
        tiles.add_scaled(op.y + row * op.y_row_bytes, factor=op.y_factor, addend=x, count=op.width, out=out)
        if op.scale_slot >= 0:
            tiles.scale_and_shift(out, scale=slot_of_row(op.rows, row, op.scale_slot).scale, shift=0, count=op.width)
        _pack_row(out, op.width, op.out_packed, row, op.packs_for_nibbles)
    return 0


def apply_gate(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    op = gate_at(arguments)
    for row in range(first, end):
        gates = op.gates + row * op.gates_row_bytes
        x = op.x + row * op.x_row_bytes
        out = op.out + row * op.out_row_bytes
        if op.has_one_gate:
            tiles.activate(activation=op.activation, x=gates, factor=0, count=1, out=scratch)
            tiles.add_scaled(x, factor=floats(scratch)[0], addend=0, count=op.width, out=out)
        else:
            tiles.activate(activation=op.activation, x=gates, factor=x, count=op.width, out=out)
        _pack_row(out, op.width, op.out_packed, row, op.packs_for_nibbles)
    return 0


def pack(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    op = pack_at(arguments)
    for row in range(first, end):
        x = op.x + row * op.row_bytes
        _pack_row(x, op.groups * GROUP, op.out_packed, row, op.packs_for_nibbles)
    return 0


def reorder(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    op = reorder_at(arguments)
    for row in range(first, end):
        x = floats(op.x + row * op.x_row_bytes)
        out = floats(op.out + row * op.out_row_bytes)
        for column in range(op.width):
            out[column] = x[int64s(op.order)[column]]
    return 0


def select(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    op = select_at(arguments)
    for row in range(first, end):
        source_row = int64s(rows_at(op.rows).sources)[row]
        copy_floats(
            source=op.x + source_row * op.row_bytes,
            target=op.out + row * op.row_bytes,
            count=op.row_bytes // FLOAT_BYTES,
        )
    return 0


KERNELS = (norm, add, apply_gate, pack, reorder, select)
