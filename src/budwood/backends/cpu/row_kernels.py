"""Kernels whose item is one row: norms, packing to int8, and the choice of the scored rows."""

from budwood.backends.cpu.constants import FLOAT_BYTES
from budwood.backends.cpu.native import floats, helper, int64s, record_reader, rows_at, slot_at, tiles
from budwood.backends.cpu.records import Address, NormArguments, PackArguments, SelectArguments, Slot
from budwood.checkpoints.quantize import GROUP

norm_at = record_reader(NormArguments)
pack_at = record_reader(PackArguments)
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


def norm(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    op = norm_at(arguments)
    groups = -(-op.width // GROUP)
    for row in range(first, end):
        x = op.x + row * op.row_bytes
        out = op.out + row * op.row_bytes
        slot = slot_of_row(op.rows, row, op.slot)
        if op.add:
            tiles.scale_and_shift(x, scale=0, shift=op.add + row * op.row_bytes, count=op.width)
        tiles.standardize(x, count=op.width, centred=op.centred, epsilon=op.epsilon, out=out)
        tiles.scale_and_shift(out, scale=slot.scale, shift=slot.bias, count=op.width)
        if op.out_packed:
            tiles.pack_groups(out, first_group=0, end_group=groups, packed=op.out_packed, groups=groups, row=row)
    return 0


def pack(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    op = pack_at(arguments)
    for row in range(first, end):
        x = op.x + row * op.row_bytes
        tiles.pack_groups(x, first_group=0, end_group=op.groups, packed=op.out_packed, groups=op.groups, row=row)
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


KERNELS = (norm, pack, select)
