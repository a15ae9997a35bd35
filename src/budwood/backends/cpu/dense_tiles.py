"""The inner loops of products with floats: unquantised weights, adapters and the delta rule. See `matmul_tiles.py`."""

from __future__ import annotations

from itertools import product

from budwood.backends.cpu.constants import (
    BFLOAT16,
    DELTA_VECTORS,
    FLOAT16,
    FLOAT32,
    FLOAT_BYTES,
    value_bytes,
)
from budwood.backends.cpu.emitter import F32, Address, Emitter, Float, Int, Variable
from budwood.backends.cpu.matmul_tiles import each_row_count, zeroed_floats

CHAINS = 2  # sums that take turns, so that a lone row does not wait for its own last result
PREFETCH_BYTES = 4096  # between a prefetch and the load that needs it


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
            for known_rows in each_row_count(e, (rows - row).at_most(e.isa.tile_rows)):
                cells = product(range(known_rows), vectors)
                places = {(r, v): out + (row + r) * out_row_bytes + v * e.vector_bytes for r, v in cells}
                totals = zeroed_floats(e, known_rows, e.isa.panel_vectors)
                with e.when(accumulate > 0):
                    for cell, place in places.items():
                        totals[cell].value = e.load(place)
                with e.loop(0, depth) as k:
                    weight_row = weights + k * weight_row_bytes
                    e.prefetch(weight_row + prefetch_bytes, weight_row_bytes)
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
            for known_rows in each_row_count(e, (rows - row).at_most(e.isa.tile_rows)):
                totals = zeroed_floats(e, CHAINS, known_rows)
                with e.loop(0, depth, CHAINS) as k:
                    weight_row = weights + k * weight_row_bytes
                    e.prefetch(weight_row + PREFETCH_BYTES, CHAINS * weight_row_bytes)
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
            e.prefetch(panel + k * row_bytes + PREFETCH_BYTES, row_bytes)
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


TILES = (dense_panel, dense_vector, delta_step)
