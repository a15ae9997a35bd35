"""Kernels that only int4's calibration runs."""

from budwood.backends.cpu.constants import FLOAT_BYTES
from budwood.backends.cpu.linear_kernels import band_at
from budwood.backends.cpu.native import floats, int8s, record_reader, rows_at, tiles
from budwood.backends.cpu.records import Address, SearchArguments, SumArguments
from budwood.checkpoints.quantize import GROUP

sum_at = record_reader(SumArguments)
search_at = record_reader(SearchArguments)


def sum_inputs(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """An item is a group of inputs. Rows are added in order, so the sums do not depend on the threads."""
    op = sum_at(arguments)
    rows = rows_at(op.rows)
    for index in range(rows.band_count):
        band = band_at(rows.bands, index)
        if first == 0:
            floats(op.counts)[band.expert] += band.end_row - band.first_row
        for row in range(band.first_row, band.end_row):
            for group in range(first, end):
                x = op.x + row * op.x_row_bytes + group * GROUP * FLOAT_BYTES
                offset = (band.expert * op.groups + group) * GROUP * FLOAT_BYTES
                tiles.scale_and_shift(op.sums + offset, scale=0, shift=x, count=GROUP)
                tiles.add_products(x, x, addend=op.squares + offset, count=GROUP, out=op.squares + offset)
    return 0


def search(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """An item is a row of a matrix. Each group makes up for some of the shift that the earlier ones' errors cause."""
    op = search_at(arguments)
    targets = floats(op.targets)
    levels = floats(op.levels)
    for row in range(first, end):
        shift = 0.0  # of the row's mean output
        for group in range(op.groups):
            place = row * op.groups + group
            column_offset = group * GROUP * FLOAT_BYTES
            weights = floats(op.weights + place * GROUP * FLOAT_BYTES)
            pulls = floats(op.pulls + column_offset)
            for index in range(GROUP):
                targets[index] = weights[index] + shift * pulls[index]
            tiles.search_group(
                weights=op.targets,
                energies=op.energies + column_offset,
                codes=op.codes + place * GROUP,
                scale=op.scales + place * FLOAT_BYTES,
            )
            codes = int8s(op.codes + place * GROUP)
            means = floats(op.means + column_offset)
            scale = floats(op.scales)[place]
            for index in range(GROUP):
                shift += (weights[index] - levels[codes[index]] * scale) * means[index]
    return 0


KERNELS = (sum_inputs, search)
