"""The inner loops of matrix products. Every tile shape sums in the same order, so a row never depends on its batch.

A pass multiplies a panel by up to `isa.tile_rows` rows. Its code is emitted once for each number of rows, so that every
sum has a register: `r` counts the rows of a pass, and `v` the vectors of a panel.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

from llvmlite import ir

from budwood.backends.cpu.constants import (
    BFLOAT16,
    CACHE_LINE_BYTES,
    DELTA_VECTORS,
    FLOAT16,
    FLOAT32,
    FLOAT_BYTES,
    HALF_BYTES,
    HALF_NOTES_OFFSET,
    INT8,
    INT32_BYTES,
    NIBBLES,
    NOTE_BYTES,
    NOTE_SCALE_OFFSET,
    PACKED_CODE_BYTES,
    PACKED_GROUP_BYTES,
    PACKED_ROWS,
    SPLIT_NIBBLES,
    value_bytes,
)
from budwood.backends.cpu.emitter import F32, FRACTION_BITS, I8, I32, Address, Emitter, Float, Int, Value, Variable
from budwood.checkpoints.quantize import GROUP

CHAINS = 2  # sums that take turns, so that a lone row does not wait for its own last result
PREFETCH_BYTES = 4096  # between a prefetch and the load that needs it
DOT_BYTES = 4  # consecutive inputs whose products `Emitter.dot` adds into one lane
NIBBLE_BITS = 4
LEVEL_COUNT = 2**NIBBLE_BITS

Sums = dict[tuple[int, int], Variable]  # vectors of float32


def panel_width(e: Emitter) -> Int:
    return e.constant(e.isa.panel_width)


def vector_width(e: Emitter) -> Int:
    return e.constant(e.lanes)


def _each_row_count(e: Emitter, count: Value) -> Iterator[int]:
    return e.cases(count, range(1, e.isa.tile_rows + 1))


def _zeroed_sums(e: Emitter, first_count: int, second_count: int) -> Sums:
    return {cell: Variable(e.constant(0.0, e.floats)) for cell in product(range(first_count), range(second_count))}


def _codes_per_byte(kind: int) -> int:
    return 1 if kind == INT8 else 2


def _sums_in_shorts(e: Emitter, kind: int) -> bool:
    return kind != INT8 and e.isa.sums_nibbles_in_shorts


def _code_bytes(e: Emitter, kind: int) -> int:
    """Of one group of a panel."""
    return e.isa.panel_width * GROUP // _codes_per_byte(kind)


def _group_bytes(e: Emitter, kind: int) -> int:
    """The same with its scales, which take two bytes for each output in every kind."""
    return _code_bytes(e, kind) + e.isa.panel_width * HALF_BYTES


def quantized_panel(
    e: Emitter, kind: Int, weights: Address, levels: Address, unit: Float, packed: Address, groups: Int,
    first_row: Int, end_row: Int, out: Address, out_row_bytes: Int,
) -> None:  # fmt: skip
    """out[row] = panel @ packed[row] * unit."""
    tile_rows = e.isa.tile_rows
    start = first_row - first_row % tile_rows  # so that no pass crosses from one packed block to the next
    passes = (end_row - start + (tile_rows - 1)) // tile_rows
    with e.loop(start, end_row, tile_rows) as pass_start:
        row = pass_start.at_least(first_row)
        row_count = (pass_start + tile_rows).at_most(end_row) - row
        block = packed + row // PACKED_ROWS * groups * PACKED_GROUP_BYTES
        for known_kind in e.cases(kind, (INT8, NIBBLES, SPLIT_NIBBLES)):
            # One pass prefetches just ahead of itself. Several each fetch their share of the next panel.
            group_bytes = _group_bytes(e, known_kind)
            panel_bytes = groups * group_bytes
            share_offset = panel_bytes + panel_bytes * ((pass_start - start) // tile_rows) // passes
            prefetch_from = weights + share_offset.where(passes > 1, otherwise=PREFETCH_BYTES)
            prefetch_group_bytes = e.constant(group_bytes) // passes
            for known_rows in _each_row_count(e, row_count):
                totals = _quantized_pass(
                    e,
                    kind=known_kind,
                    rows=known_rows,
                    weights=weights,
                    levels=levels,
                    groups=groups,
                    block=block,
                    row_in_block=row % PACKED_ROWS,
                    prefetch_from=prefetch_from,
                    prefetch_group_bytes=prefetch_group_bytes,
                )
                for (r, v), total in totals.items():
                    e.store(out + (row + r) * out_row_bytes + v * e.vector_bytes, total.value * unit)


def _quantized_pass(
    e: Emitter, *, kind: int, rows: int, weights: Address, levels: Address, groups: Int, block: Address,
    row_in_block: Int, prefetch_from: Address, prefetch_group_bytes: Int,
) -> Sums:  # fmt: skip
    """Each group is summed in integers, and then scaled into the totals. `layout.quantized_panels` has the order."""
    has_offset = e.isa.weight_offset if kind == INT8 else e.isa.nibble_offset
    pieces = 2 if kind == SPLIT_NIBBLES else 1  # of a group, each with its own scale
    word_inputs = DOT_BYTES * _codes_per_byte(kind)
    words = GROUP // word_inputs  # for each output in a group
    word_row_bytes = DOT_BYTES * e.isa.panel_width  # one word for each output
    word_row_lines = word_row_bytes // CACHE_LINE_BYTES
    prefetch_line_bytes = (prefetch_group_bytes * CACHE_LINE_BYTES // _group_bytes(e, kind)).at_most(CACHE_LINE_BYTES)
    level_bytes = e.load(levels, ir.VectorType(I8, LEVEL_COUNT))
    level_table = level_bytes.shuffle([lane % LEVEL_COUNT for lane in range(e.vector_bytes)])
    totals = _zeroed_sums(e, rows, e.isa.panel_vectors)
    with e.loop(0, groups) as group:
        codes = weights + group * _group_bytes(e, kind)
        prefetched = prefetch_from + group * prefetch_group_bytes
        inputs = block + group * PACKED_GROUP_BYTES + row_in_block * GROUP
        notes = block + group * PACKED_GROUP_BYTES + row_in_block * NOTE_BYTES + PACKED_CODE_BYTES
        for piece in range(pieces):
            corrections = notes + (HALF_NOTES_OFFSET + piece * INT32_BYTES) if pieces > 1 else notes
            starts = [e.load(corrections + r * NOTE_BYTES, I32) if has_offset else 0 for r in range(rows)]
            sums = {(r, v): Variable(e.constant(starts[r], e.ints)) for r, v in totals}
            with e.loop(piece * words // pieces, (piece + 1) * words // pieces) as word:
                word_row = codes + word * word_row_bytes
                for line in range(word_row_lines):
                    e.prefetch(prefetched + (word * word_row_lines + line) * prefetch_line_bytes)
                _add_word(e, kind, sums, word_row, level_table, inputs=inputs + word * word_inputs)
            if piece == 0:
                e.prefetch(prefetched + prefetch_line_bytes * (words * word_row_lines))  # the scales
            scales = _load_scales(e, kind, codes + _code_bytes(e, kind), piece)
            for (r, v), total in totals.items():
                scale = scales[v] * e.load(notes + (r * NOTE_BYTES + NOTE_SCALE_OFFSET), F32)
                whole = e.add_shorts(sums[r, v].value) if _sums_in_shorts(e, kind) else sums[r, v].value
                total.value = e.multiply_add(whole.cast("sitofp", F32), scale, total.value)
    return totals


def _add_word(e: Emitter, kind: int, sums: Sums, word_row: Address, level_table: Value, inputs: Address) -> None:
    """One word of each output, times each row's inputs."""
    dot = e.short_dot if _sums_in_shorts(e, kind) else e.dot
    stored = [e.load(word_row + v * e.vector_bytes, e.ints) for v in range(e.isa.panel_vectors)]
    for nibble in range(_codes_per_byte(kind)):
        values = [(vector >> NIBBLE_BITS * nibble).view(e.bytes) for vector in stored]
        if kind != INT8:
            values = [e.look_up(level_table, vector & (LEVEL_COUNT - 1)) for vector in values]
        for (r, v), total in sums.items():
            four_inputs = e.load(inputs + (r * GROUP + DOT_BYTES * nibble), I32)
            total.value = dot(total.value, values[v], four_inputs.spread(e.lanes).view(e.bytes))


def _load_scales(e: Emitter, kind: int, scales: Address, piece: int) -> list[Value]:
    """A vector for each of the panel's."""
    vectors = range(e.isa.panel_vectors)
    if kind != SPLIT_NIBBLES:
        return [e.load_floats(scales + v * e.lanes * HALF_BYTES, FLOAT16) for v in vectors]
    exponents = [
        e.load(scales + (piece * e.isa.panel_width + v * e.lanes), ir.VectorType(I8, e.lanes)) for v in vectors
    ]
    return [(exponent.cast("zext", I32) << FRACTION_BITS).view(e.floats) for exponent in exponents]


def dense_panel(
    e: Emitter, kind: Int, weights: Address, prefetch_bytes: Int, x: Address, x_row_bytes: Int, depth: Int, rows: Int,
    out: Address, out_row_bytes: Int, accumulate: Int,
) -> None:  # fmt: skip
    """out[rows, panel] = x[rows, depth] @ weights[depth, panel], plus what `out` held if `accumulate` is positive."""
    vectors = range(e.isa.panel_vectors)
    for known_kind in e.cases(kind, (FLOAT32, FLOAT16, BFLOAT16)):
        weight_vector_bytes = e.lanes * value_bytes(known_kind)
        weight_row_bytes = e.isa.panel_vectors * weight_vector_bytes
        with e.loop(0, rows, e.isa.tile_rows) as row:
            for known_rows in _each_row_count(e, (rows - row).at_most(e.isa.tile_rows)):
                cells = product(range(known_rows), vectors)
                places = {(r, v): out + (row + r) * out_row_bytes + v * e.vector_bytes for r, v in cells}
                totals = _zeroed_sums(e, known_rows, e.isa.panel_vectors)
                with e.when(accumulate > 0):
                    for cell, place in places.items():
                        totals[cell].value = e.load(place)
                with e.loop(0, depth) as k:
                    weight_row = weights + k * weight_row_bytes
                    for offset in range(0, weight_row_bytes, CACHE_LINE_BYTES):
                        e.prefetch(weight_row + prefetch_bytes + offset)
                    values = [e.load_floats(weight_row + v * weight_vector_bytes, known_kind) for v in vectors]
                    for (r, v), total in totals.items():
                        factor = e.load(x + (row + r) * x_row_bytes + k * FLOAT_BYTES, F32)
                        total.value = e.multiply_add(values[v], factor, total.value)
                for cell, place in places.items():
                    e.store(place, totals[cell].value)


def dense_vector(
    e: Emitter, kind: Int, weights: Address, x: Address, x_row_bytes: Int, depth: Int, rows: Int,
    out: Address, out_row_bytes: Int,
) -> None:  # fmt: skip
    """The same for one vector of outputs, which is all that a low rank fills. `depth` is a multiple of CHAINS."""
    for known_kind in e.cases(kind, (FLOAT32, FLOAT16)):
        weight_row_bytes = e.lanes * value_bytes(known_kind)
        with e.loop(0, rows, e.isa.tile_rows) as row:
            for known_rows in _each_row_count(e, (rows - row).at_most(e.isa.tile_rows)):
                totals = _zeroed_sums(e, CHAINS, known_rows)
                with e.loop(0, depth, CHAINS) as k:
                    weight_row = weights + k * weight_row_bytes
                    for offset in range(0, CHAINS * weight_row_bytes, CACHE_LINE_BYTES):
                        e.prefetch(weight_row + (PREFETCH_BYTES + offset))
                    values = [e.load_floats(weight_row + c * weight_row_bytes, known_kind) for c in range(CHAINS)]
                    for (chain, r), total in totals.items():
                        factor = e.load(x + (row + r) * x_row_bytes + (k + chain) * FLOAT_BYTES, F32)
                        total.value = e.multiply_add(values[chain], factor, total.value)
                for r in range(known_rows):
                    e.store(out + (row + r) * out_row_bytes, totals[0, r].value + totals[1, r].value)


def delta_step(
    e: Emitter, matrix: Address, query: Address, key: Address, value: Address, key_size: Int, value_size: Int,
    decay: Float, strength: Float, out: Address,
) -> None:  # fmt: skip
    """One position of the delta rule. `matrix` is [panel of values][key dimension][DELTA_VECTORS vectors].

    The matrix fades by `decay`. What it gives for the key moves towards the value. `out` is its answer to the query.
    """
    vectors = range(DELTA_VECTORS)
    row_bytes = DELTA_VECTORS * e.vector_bytes
    with e.loop(0, value_size * FLOAT_BYTES, row_bytes) as offset:
        panel = matrix + offset * key_size
        recalled = [Variable(e.constant(0.0, e.floats)) for _ in vectors]
        with e.loop(0, key_size) as k:
            for line in range(0, row_bytes, CACHE_LINE_BYTES):
                e.prefetch(panel + k * row_bytes + (PREFETCH_BYTES + line))
            key_part = e.load(key + k * FLOAT_BYTES, F32)
            for v in vectors:
                stored = e.load(panel + k * row_bytes + v * e.vector_bytes)
                recalled[v].value = e.multiply_add(stored, key_part, recalled[v].value)
        wanted = [e.load(value + offset + v * e.vector_bytes) for v in vectors]
        corrections = [(wanted[v] - recalled[v].value * decay) * strength for v in vectors]
        answers = [Variable(e.constant(0.0, e.floats)) for _ in vectors]
        with e.loop(0, key_size) as k:
            key_part = e.load(key + k * FLOAT_BYTES, F32)
            query_part = e.load(query + k * FLOAT_BYTES, F32)
            for v in vectors:
                place = panel + k * row_bytes + v * e.vector_bytes
                updated = e.multiply_add(corrections[v], key_part, e.load(place) * decay)
                e.store(place, updated)
                answers[v].value = e.multiply_add(updated, query_part, answers[v].value)
        for v in vectors:
            e.store(out + offset + v * e.vector_bytes, answers[v].value)


TILES = (panel_width, vector_width, quantized_panel, dense_panel, dense_vector, delta_step)
