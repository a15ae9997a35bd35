"""The inner loops of quantised products. Every tile shape sums in the same order, so a row never depends on its batch.

A pass multiplies a panel by up to `isa.tile_rows` rows. Its code is emitted once for each number of rows, so that every
sum has a register: `r` counts the rows of a pass, and `v` the vectors of a panel.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from llvmlite import ir

from budwood.backends.cpu.constants import (
    CACHE_LINE_BYTES,
    DECODED_NIBBLES,
    FLOAT16,
    HALF_BYTES,
    INT8,
    NIBBLES,
    NOTE_BYTES,
    NOTE_SCALE_OFFSET,
    PACKED_CODE_BYTES,
    PACKED_GROUP_BYTES,
    PACKED_ROWS,
    RUN_INPUTS,
    RUN_NOTE_BYTES,
    RUN_NOTES_OFFSET,
    RUNS,
    SPLIT_NIBBLES,
    SPLIT_NIBBLES_WITH_ZEROS,
    ZERO_KINDS,
)
from budwood.backends.cpu.emitter import F32, FRACTION_BITS, I8, I32, Address, Emitter, Float, Int, Value, Variable
from budwood.checkpoints.quantize import GROUP

DOT_BYTES = 4  # consecutive inputs whose products `Emitter.dot` adds into one lane
DECODING_PASSES = 3  # from this many on, it pays to decode a panel once for all
NIBBLE_BITS = 4
LEVEL_COUNT = 2**NIBBLE_BITS

Sums = dict[tuple[int, int], Variable]  # vectors of float32


def panel_width(e: Emitter) -> Int:
    return e.constant(e.isa.panel_width)


def vector_width(e: Emitter) -> Int:
    return e.constant(e.lanes)


def each_row_count(e: Emitter, count: Value) -> Iterator[int]:
    return e.cases(count, range(1, e.isa.tile_rows + 1))


def zeroed_floats(e: Emitter, first_count: int, second_count: int) -> Sums:
    return {cell: Variable(e.constant(0.0, e.floats)) for cell in product(range(first_count), range(second_count))}


def _fours_in_word(kind: int) -> int:
    """A word is what one output has for this many times DOT_BYTES inputs."""
    return 1 if kind == INT8 else 2


def _sums_in_shorts(e: Emitter, kind: int) -> bool:
    return kind != INT8 and e.isa.sums_nibbles_in_shorts


def _stored_kind(kind: int) -> int:
    return NIBBLES if kind == DECODED_NIBBLES else kind


def _code_bytes(e: Emitter, kind: int) -> int:
    """Of one group of a panel."""
    return e.isa.panel_width * GROUP // (1 if kind in (INT8, DECODED_NIBBLES) else 2)


def _group_bytes(e: Emitter, kind: int) -> int:
    """The same with its scales and zeros."""
    output_bytes = _pieces(kind) * (HALF_BYTES + 1) if kind in ZERO_KINDS else HALF_BYTES
    return _code_bytes(e, kind) + e.isa.panel_width * output_bytes


def _pieces(kind: int) -> int:
    """Of a group, each with its own scale."""
    return 2 if kind in (SPLIT_NIBBLES, SPLIT_NIBBLES_WITH_ZEROS) else 1


def quantized_panel(
    e: Emitter, kind: Int, weights: Address, levels: Address, unit: Float, packed: Address, groups: Int,
    first_row: Int, end_row: Int, out: Address, out_row_bytes: Int, room: Address,
) -> None:  # fmt: skip
    """out[row] = panel @ packed[row] * unit. `room` can hold the panel as INT8."""
    tile_rows = e.isa.tile_rows
    start = first_row - first_row % tile_rows  # so that no pass crosses from one packed block to the next
    passes = (end_row - start + (tile_rows - 1)) // tile_rows
    kinds = [INT8, NIBBLES, SPLIT_NIBBLES, *ZERO_KINDS]
    if e.isa.sums_nibbles_in_shorts:  # there, decoding is a fifth of a pass
        kinds.append(DECODED_NIBBLES)
        decodes = (kind > NIBBLES - 1) & (kind < NIBBLES + 1) & (passes > DECODING_PASSES - 1)
        with e.when(decodes):
            _decode_panel(e, weights, levels, groups, out=room)
        kind = e.constant(DECODED_NIBBLES).where(decodes, otherwise=kind)
    with e.loop(start, end_row, tile_rows) as pass_start:
        row = pass_start.at_least(first_row)
        row_count = (pass_start + tile_rows).at_most(end_row) - row
        block = packed + row // PACKED_ROWS * groups * PACKED_GROUP_BYTES
        for known_kind in e.cases(kind, kinds):
            # One pass prefetches just ahead of itself. Several each fetch their share of the next panel.
            group_bytes = _group_bytes(e, _stored_kind(known_kind))
            panel_bytes = groups * group_bytes
            share_offset = panel_bytes + panel_bytes * ((pass_start - start) // tile_rows) // passes
            prefetch_from = weights + share_offset.where(passes > 1, otherwise=e.isa.prefetch_bytes)
            prefetch_group_bytes = e.constant(group_bytes) // passes
            for known_rows in each_row_count(e, row_count):
                totals = _quantized_pass(
                    e,
                    kind=known_kind,
                    rows=known_rows,
                    weights=room if known_kind == DECODED_NIBBLES else weights,
                    levels=levels,
                    groups=groups,
                    block=block,
                    row_in_block=row % PACKED_ROWS,
                    prefetch_from=prefetch_from,
                    prefetch_group_bytes=prefetch_group_bytes,
                )
                for (r, v), total in totals.items():
                    e.store(out + (row + r) * out_row_bytes + v * e.vector_bytes, total.value * unit)


def _level_table(e: Emitter, levels: Address) -> Value:
    return e.load(levels, ir.VectorType(I8, LEVEL_COUNT)).shuffle(
        [lane % LEVEL_COUNT for lane in range(e.vector_bytes)]
    )


def _codes_in(e: Emitter, stored: Value, nibble: int) -> Value:
    return (stored >> NIBBLE_BITS * nibble).view(e.bytes) & (LEVEL_COUNT - 1)


def _look_up(e: Emitter, level_table: Value, stored: Value, nibble: int) -> Value:
    return e.look_up(level_table, _codes_in(e, stored, nibble))


def _decode_panel(e: Emitter, weights: Address, levels: Address, groups: Int, out: Address) -> None:
    """From NIBBLES to DECODED_NIBBLES, which lie like INT8."""
    level_table = _level_table(e, levels)
    word_row_bytes = DOT_BYTES * e.isa.panel_width
    with e.loop(0, groups) as group:
        source = weights + group * _group_bytes(e, NIBBLES)
        target = out + group * _group_bytes(e, DECODED_NIBBLES)
        with e.loop(0, _code_bytes(e, NIBBLES), word_row_bytes) as offset:
            for start, nibble in product(range(0, word_row_bytes, e.vector_bytes), range(2)):
                decoded = _look_up(e, level_table, e.load(source + offset + start, e.ints), nibble)
                e.store(target + offset * 2 + (nibble * word_row_bytes + start), decoded)
        scales = e.load(source + _code_bytes(e, NIBBLES), ir.VectorType(I8, e.isa.panel_width * HALF_BYTES))
        e.store(target + _code_bytes(e, DECODED_NIBBLES), scales)


class _Group(NamedTuple):
    """One group of inputs, for one pass. `layout.quantized_panels` has the order of its codes."""

    kind: int
    rows: int
    codes: Address
    level_table: Value
    inputs: Address  # of the pass's first row, like both kinds of notes
    notes: Address
    run_notes: Address
    prefetched: Address
    shifts: Sequence[Value] = ()  # with zeros: what each vector adds to its codes, in place of a look-up


def _quantized_pass(
    e: Emitter, *, kind: int, rows: int, weights: Address, levels: Address, groups: Int, block: Address,
    row_in_block: Int, prefetch_from: Address, prefetch_group_bytes: Int,
) -> Sums:  # fmt: skip
    """Each group is summed in integers, and then scaled into the totals."""
    pieces = _pieces(kind)
    level_table = _level_table(e, levels)
    totals = zeroed_floats(e, rows, e.isa.panel_vectors)
    with e.loop(0, groups) as index:
        packed = block + index * PACKED_GROUP_BYTES
        group = _Group(
            kind=kind,
            rows=rows,
            codes=weights + index * _group_bytes(e, kind),
            level_table=level_table,
            inputs=packed + row_in_block * GROUP,
            notes=packed + row_in_block * NOTE_BYTES + PACKED_CODE_BYTES,
            run_notes=packed + row_in_block * (RUNS * RUN_NOTE_BYTES) + RUN_NOTES_OFFSET,
            prefetched=prefetch_from + index * prefetch_group_bytes,
        )
        for piece in range(pieces):
            runs = range(piece * RUNS // pieces, (piece + 1) * RUNS // pieces)
            if kind in ZERO_KINDS:
                group = group._replace(shifts=_load_shifts(e, kind, group.codes + _code_bytes(e, kind), piece))
            sums = _sum_in_shorts(e, group, runs) if _sums_in_shorts(e, kind) else _sum_in_ints(e, group, runs)
            scales = _load_scales(e, kind, group.codes + _code_bytes(e, kind), piece)
            for (r, v), total in totals.items():
                scale = scales[v] * e.load(group.notes + (r * NOTE_BYTES + NOTE_SCALE_OFFSET), F32)
                total.value = e.multiply_add(sums[r, v].value.cast("sitofp", F32), scale, total.value)
        if kind == DECODED_NIBBLES:  # this pass's share of the next panel
            e.prefetch(group.prefetched, _group_bytes(e, NIBBLES) // DECODING_PASSES)
        else:
            e.prefetch(group.prefetched + _code_bytes(e, kind))  # the scales
    return totals


def _run_words(kind: int) -> int:
    """For each output."""
    return RUN_INPUTS // DOT_BYTES // _fours_in_word(kind)


def _add_word(e: Emitter, group: _Group, sums: Sums, word: Int | int) -> None:
    """One word of each output, times each row's inputs."""
    dot = e.short_dot if _sums_in_shorts(e, group.kind) else e.dot
    word_row_bytes = DOT_BYTES * e.isa.panel_width
    lines = word_row_bytes // CACHE_LINE_BYTES
    for line in range(0 if group.kind == DECODED_NIBBLES else lines):
        e.prefetch(group.prefetched + (word * lines + line) * CACHE_LINE_BYTES)
    fours = _fours_in_word(group.kind)
    inputs = group.inputs + word * (DOT_BYTES * fours)
    for nibble in range(fours):
        is_decoded = group.kind in (INT8, DECODED_NIBBLES)
        word_row = group.codes + (word * fours + nibble if is_decoded else word) * word_row_bytes
        stored = [e.load(word_row + v * e.vector_bytes, e.ints) for v in range(e.isa.panel_vectors)]
        if group.shifts:
            values = [_codes_in(e, one, nibble) + shift for one, shift in zip(stored, group.shifts, strict=True)]
        else:
            values = [
                one.view(e.bytes) if is_decoded else _look_up(e, group.level_table, one, nibble) for one in stored
            ]
        for r in range(group.rows):
            four_inputs = e.load(inputs + (r * GROUP + DOT_BYTES * nibble), I32).spread(e.lanes).view(e.bytes)
            for v, value in enumerate(values):
                sums[r, v].value = dot(sums[r, v].value, value, four_inputs)


def _run_note(e: Emitter, group: _Group, r: int, run: Int | int) -> Value:
    return e.load(group.run_notes + run * RUN_NOTE_BYTES + r * RUNS * RUN_NOTE_BYTES, I32)


def _sum_in_ints(e: Emitter, group: _Group, runs: range) -> Sums:
    def correction(r: int) -> Value:
        if len(runs) == RUNS:
            return e.load(group.notes + r * NOTE_BYTES, I32)
        return reduce(Value.__add__, (_run_note(e, group, r, run) for run in runs))

    cells = product(range(group.rows), range(e.isa.panel_vectors))
    sums = {(r, v): Variable(correction(r).spread(e.lanes)) for r, v in cells}
    with e.loop(runs.start * _run_words(group.kind), runs.stop * _run_words(group.kind)) as word:
        _add_word(e, group, sums, word)
    return sums


def _sum_in_shorts(e: Emitter, group: _Group, runs: range) -> Sums:
    """With no loop: the processor is bound by how many instructions it can take in."""
    run_words = _run_words(group.kind)
    cells = list(product(range(group.rows), range(e.isa.panel_vectors)))
    sums = {cell: Variable(e.constant(0, e.ints)) for cell in cells}
    for run in runs:
        shorts = {(r, v): Variable(_run_note(e, group, r, run).spread(e.lanes)) for r, v in cells}
        for word in range(run_words):
            _add_word(e, group, shorts, run * run_words + word)
        for cell, total in sums.items():
            total.value = e.pinned(total.value + e.add_shorts(shorts[cell].value))
    return sums


def _load_scales(e: Emitter, kind: int, scales: Address, piece: int) -> list[Value]:
    """A vector for each of the panel's."""
    vectors = range(e.isa.panel_vectors)
    if kind != SPLIT_NIBBLES:
        first = piece * e.isa.panel_width
        return [e.load_floats(scales + (first + v * e.lanes) * HALF_BYTES, FLOAT16) for v in vectors]
    exponents = [
        e.load(scales + (piece * e.isa.panel_width + v * e.lanes), ir.VectorType(I8, e.lanes)) for v in vectors
    ]
    return [(exponent.cast("zext", I32) << FRACTION_BITS).view(e.floats) for exponent in exponents]


def _load_shifts(e: Emitter, kind: int, scales: Address, piece: int) -> list[Value]:
    """`Isa.nibble_offset` less each output's zero, in all four bytes of its lane."""
    zeros = scales + (_pieces(kind) * HALF_BYTES + piece) * e.isa.panel_width
    loaded = [e.load(zeros + v * e.lanes, ir.VectorType(I8, e.lanes)) for v in range(e.isa.panel_vectors)]
    spread = [one.shuffle(byte // DOT_BYTES for byte in range(e.vector_bytes)) for one in loaded]
    return [one.like(e.isa.nibble_offset) - one for one in spread]


TILES = (panel_width, vector_width, quantized_panel)
