"""Kernels that only int4's calibration runs."""

from budwood.backends.cpu.constants import FLOAT_BYTES
from budwood.backends.cpu.linear_kernels import band_at
from budwood.backends.cpu.native import floats, record_reader, rows_at, tiles
from budwood.backends.cpu.records import Address, SearchArguments, SquaresArguments
from budwood.checkpoints.quantize import GROUP

squares_at = record_reader(SquaresArguments)
search_at = record_reader(SearchArguments)


def sum_squares(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """An item is a group of inputs. Rows are added in order, so the sums do not depend on the threads."""
    op = squares_at(arguments)
    rows = rows_at(op.rows)
    for index in range(rows.band_count):
        band = band_at(rows.bands, index)
        if first == 0:
            floats(op.counts)[band.expert] += band.end_row - band.first_row
        for row in range(band.first_row, band.end_row):
            for group in range(first, end):
                x = op.x + row * op.x_row_bytes + group * GROUP * FLOAT_BYTES
                sums = op.sums + (band.expert * op.groups + group) * GROUP * FLOAT_BYTES
                tiles.add_products(x, x, addend=sums, count=GROUP, out=sums)
    return 0


def search(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """An item is a group of a matrix's weights."""
    op = search_at(arguments)
    for item in range(first, end):
        tiles.search_group(
            weights=op.weights + item * GROUP * FLOAT_BYTES,
            energies=op.energies + item % op.groups * GROUP * FLOAT_BYTES,
            codes=op.codes + item * GROUP,
            scale=op.scales + item * FLOAT_BYTES,
        )
    return 0


KERNELS = (sum_squares, search)
