"""The inner loops of matrix products. Every tile shape sums in the same order, so a row never depends on its batch."""

from __future__ import annotations

from itertools import product

from llvmlite import ir

from budwood.backends.cpu.emitter import F32, I8, I32, Emitter, Float, Int, Value, Variable
from budwood.backends.cpu.records import BFLOAT16, BLOCK_BYTES, BLOCK_ROWS, FLOAT16, FLOAT32, INT8, NIBBLES
from budwood.checkpoints.quantize import GROUP

LINE = 64
CHAINS = 2  # sums that take turns, so that a lone row does not wait for its own last result
WEIGHTS_AHEAD = 4096  # bytes between a prefetch and the load that needs it


def panel_width(e: Emitter) -> Int:
    return e.constant(e.isa.panel)


def vector_width(e: Emitter) -> Int:
    return e.constant(e.lanes)


def quantized_panel(
    e: Emitter, kind: Int, weights: Int, levels: Int, unit: Float, packed: Int, groups: Int,
    first: Int, end: Int, out: Int, out_stride: Int,
) -> None:  # fmt: skip
    """out[row] = panel @ packed[row] * unit, for rows from `first` to `end`."""
    start = first - first % e.isa.rows
    passes = (end - start + (e.isa.rows - 1)) // e.isa.rows
    with e.loop(start, end, e.isa.rows) as aligned:
        row = aligned.at_least(first)
        count = (aligned + e.isa.rows).at_most(end) - row
        block = packed + row // BLOCK_ROWS * groups * BLOCK_BYTES
        for known_kind in e.cases(kind, (INT8, NIBBLES)):
            # One pass prefetches just ahead of itself. Several each fetch their share of the next panel.
            panel_bytes = groups * _group_bytes(e, known_kind)
            share = panel_bytes + panel_bytes * ((aligned - start) // e.isa.rows) // passes
            ahead = weights + share.where(passes > 1, WEIGHTS_AHEAD), e.constant(_group_bytes(e, known_kind)) // passes
            for rows in e.cases(count, range(1, e.isa.rows + 1)):
                totals = _quantized_tile(e, known_kind, rows, weights, ahead, levels, block, row % BLOCK_ROWS, groups)
                for (r, v), total in totals.items():
                    e.store(out + (row + r) * out_stride + v * e.lanes * 4, total.value * unit)


def _group_bytes(e: Emitter, kind: int) -> int:
    return e.isa.panel * (GROUP // (2 if kind == NIBBLES else 1) + 2)


def _quantized_tile(
    e: Emitter, kind: int, rows: int, weights: Value, ahead: tuple[Value, Value], levels: Value,
    block: Value, row: Value, groups: Value,
) -> dict[tuple[int, int], Variable]:  # fmt: skip
    """`ahead` is where to prefetch from, and how many bytes for each group."""
    vectors, vector_bytes = range(e.isa.vectors), 4 * e.lanes
    codes_per_byte = 2 if kind == NIBBLES else 1
    code_bytes = e.isa.panel * GROUP // codes_per_byte
    steps, lines = GROUP // (4 * codes_per_byte), 4 * e.isa.panel // LINE
    line_stride = (ahead[1] * LINE // _group_bytes(e, kind)).at_most(LINE)
    table = e.load(levels, ir.VectorType(I8, 16)).shuffle([lane % 16 for lane in range(vector_bytes)])
    totals = {cell: Variable(e.constant(0.0, e.floats)) for cell in product(range(rows), vectors)}
    with e.loop(0, groups) as group:
        codes, fetched = weights + group * _group_bytes(e, kind), ahead[0] + group * ahead[1]
        inputs = block + group * BLOCK_BYTES + row * GROUP
        notes = block + group * BLOCK_BYTES + row * 8 + BLOCK_ROWS * GROUP
        sums = {(r, v): Variable(e.load(notes + r * 8, I32).spread(e.lanes)) for r, v in totals}
        with e.loop(0, steps) as step:
            stored_at = codes + step * (4 * e.isa.panel)
            for line in range(lines):
                e.prefetch(fetched + (step * lines + line) * line_stride)
            stored = [e.load(stored_at + v * vector_bytes, e.ints) for v in vectors]
            for half in range(codes_per_byte):
                values = [(vector >> 4 * half).view(e.bytes) for vector in stored]
                if kind == NIBBLES:
                    values = [e.look_up(table, vector & 15) for vector in values]
                for r in range(rows):
                    four = e.load(inputs + step * (4 * codes_per_byte) + (r * GROUP + 4 * half), I32)
                    for v in vectors:
                        sums[r, v].value = e.dot(sums[r, v].value, values[v], four.spread(e.lanes).view(e.bytes))
        e.prefetch(fetched + line_stride * (steps * lines))
        scales = [e.load_floats(codes + (code_bytes + 2 * v * e.lanes), FLOAT16) for v in vectors]
        for (r, v), total in totals.items():
            scale = scales[v] * e.load(notes + (r * 8 + 4), F32)
            total.value = e.multiply_add(sums[r, v].value.cast("sitofp", F32), scale, total.value)
    return totals


def dense_panel(
    e: Emitter, kind: Int, weights: Int, ahead: Int, x: Int, x_stride: Int, depth: Int, rows: Int,
    out: Int, out_stride: Int, accumulate: Int,
) -> None:  # fmt: skip
    """out[rows, panel] (+)= x[rows, depth] @ weights[depth, panel], prefetching `ahead` bytes past each load."""
    for known_kind in e.cases(kind, (FLOAT32, FLOAT16, BFLOAT16)):
        _dense(e, known_kind, weights, ahead, x, x_stride, depth, rows, out, out_stride, accumulate)


def dense_vector(
    e: Emitter, kind: Int, weights: Int, x: Int, x_stride: Int, depth: Int, rows: Int, out: Int, out_stride: Int
) -> None:
    """The same for one vector of outputs, which is all that a low rank fills. `depth` is a multiple of CHAINS."""
    for known_kind in e.cases(kind, (FLOAT32, FLOAT16)):
        vector_bytes = e.lanes * (4 if known_kind == FLOAT32 else 2)
        with e.loop(0, rows, e.isa.rows) as row:
            for count in e.cases((rows - row).at_most(e.isa.rows), range(1, e.isa.rows + 1)):
                totals = {cell: Variable(e.constant(0.0, e.floats)) for cell in product(range(CHAINS), range(count))}
                with e.loop(0, depth, CHAINS) as k:
                    line = weights + k * vector_bytes
                    for offset in range(0, CHAINS * vector_bytes, LINE):
                        e.prefetch(line + (WEIGHTS_AHEAD + offset))
                    values = [e.load_floats(line + chain * vector_bytes, known_kind) for chain in range(CHAINS)]
                    for (chain, r), total in totals.items():
                        factor = e.load(x + (row + r) * x_stride + (k + chain) * 4, F32)
                        total.value = e.multiply_add(values[chain], factor, total.value)
                for r in range(count):
                    e.store(out + (row + r) * out_stride, totals[0, r].value + totals[1, r].value)


def _dense(
    e: Emitter, kind: int, weights: Value, ahead: Value, x: Value, x_stride: Value, depth: Value,
    all_rows: Value, out: Value, out_stride: Value, accumulate: Value,
) -> None:  # fmt: skip
    vectors, vector_bytes = e.isa.vectors, e.lanes * (4 if kind == FLOAT32 else 2)
    with e.loop(0, all_rows, e.isa.rows) as row:
        for rows in e.cases((all_rows - row).at_most(e.isa.rows), range(1, e.isa.rows + 1)):
            cells = product(range(rows), range(vectors))
            places = {(r, v): out + (row + r) * out_stride + v * e.lanes * 4 for r, v in cells}
            totals = {cell: Variable(e.constant(0.0, e.floats)) for cell in places}
            with e.when(accumulate > 0):
                for cell, place in places.items():
                    totals[cell].value = e.load(place)
            with e.loop(0, depth) as k:
                line = weights + k * (vectors * vector_bytes)
                for offset in range(0, vectors * vector_bytes, LINE):
                    e.prefetch(line + ahead + offset)
                values = [e.load_floats(line + v * vector_bytes, kind) for v in range(vectors)]
                for (r, v), total in totals.items():
                    total.value = e.multiply_add(values[v], e.load(x + (row + r) * x_stride + k * 4, F32), total.value)
            for cell, place in places.items():
                e.store(place, totals[cell].value)


TILES = (panel_width, vector_width, quantized_panel, dense_panel, dense_vector)
