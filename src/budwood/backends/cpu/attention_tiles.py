"""Attention's inner loops in integers. `kv_kernels.py` has the layout of a page.

Queries, keys and softened scores are 16-bit codes and values 8-bit ones, each row with its own scale. A lane takes the
products of two neighbouring codes at once. Sums of integers are exact, so they never depend on the batch.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from itertools import product

from llvmlite import ir

from budwood.backends.cpu.constants import (
    FLOAT_BYTES,
    HALF_BYTES,
    INT64_BYTES,
    LARGEST_HALF,
    PAGE_SCALE_BYTES,
    SCORE_ROW_BYTES,
)
from budwood.backends.cpu.emitter import F32, I8, I16, I32, I64, Address, Emitter, Int, Value, Variable
from budwood.backends.cpu.matmul_tiles import Sums, each_row_count
from budwood.backends.cpu.row_tiles import LARGEST_CODE, nearest_integers
from budwood.backends.interface import PAGE_TOKENS

# A query's or key's codes have this length as a vector. So each fits in 16 bits, and their dot product in 32.
CODE_LENGTH = 32_000.0
LARGEST_WEIGHT_CODE = 32_767.0  # times a value's largest, and the positions of a span, it fits in 32 bits
LEAST_SIZE = 1e-9  # stands for that of a row of zeros, and keeps slow subnormals away
PAIR = 2
UNROLLED = 8  # codes in one turn of a loop. Rows are filled up with zeros to a multiple of it.


def _only_with_pair_products(tile: Callable[..., None]) -> Callable[..., None]:
    """Other instruction sets attend in floats, and get an empty function."""

    @wraps(tile)
    def emit(e: Emitter, *arguments: Value) -> None:
        if e.isa.pair_intrinsic:
            tile(e, *arguments)

    return emit


@_only_with_pair_products
def pack_head(e: Emitter, code_bytes: Int, x: Address, count: Int, out: Address, scale: Address) -> None:
    """`out` may be `x`. The last vector is filled up with zeros. Pages hold only finite scales."""

    def finite(index: Value) -> Value:
        value = e.load(x + index * FLOAT_BYTES).at_least(-LARGEST_HALF).at_most(LARGEST_HALF)
        return value.where(e.lane_numbers(index) < count.cast("trunc", I32), otherwise=0.0)

    for known_bytes in e.cases(code_bytes, (1, HALF_BYTES)):
        combine = Value.at_least if known_bytes == 1 else Value.__add__
        squares = Variable(e.constant(0.0, e.floats))
        with e.loop(0, count, e.lanes) as index:
            value = finite(index)
            squares.value = combine(squares.value, value * value)
        size = e.intrinsic("sqrt.f32", F32, squares.value.reduce(combine)).at_least(LEAST_SIZE)
        size_code = LARGEST_CODE if known_bytes == 1 else CODE_LENGTH
        factor = size.like(size_code) / size
        with e.loop(0, count, e.lanes) as index:
            codes = nearest_integers(e, finite(index), factor)
            e.store(out + index * known_bytes, codes.cast("trunc", I8 if known_bytes == 1 else I16))
        e.store(scale, size * (1 / size_code))


def _page_at(e: Emitter, pages: Address, index: Int, start: Address, page_bytes: Int) -> Address:
    """`start` is an address within the page 0."""
    return start + e.load(pages + index * INT64_BYTES, I64) * page_bytes


def _zeroed_sums(e: Emitter, rows: int) -> Sums:
    return {cell: Variable(e.constant(0, e.ints)) for cell in product(range(rows), range(e.isa.panel_vectors))}


def _add_pairs(e: Emitter, sums: Sums, codes: Address, code_bytes: int, x: Address, x_row_bytes: Int | int) -> None:
    """UNROLLED codes for each of a panel's outputs, times as many of each row's."""
    kind = ir.VectorType(I8 if code_bytes == 1 else I16, PAIR * e.lanes)
    for first in range(0, UNROLLED, PAIR):
        starts = [first * e.isa.panel_width + v * PAIR * e.lanes for v in range(e.isa.panel_vectors)]
        widened = [e.load(codes + start * code_bytes, kind).cast("sext", I16) for start in starts]
        for (r, v), total in sums.items():
            pair = e.load(x + x_row_bytes * r + first * HALF_BYTES, I32).spread(e.lanes).view(e.shorts)
            total.value = total.value + e.pair_products(widened[v], pair)


@_only_with_pair_products
def score_keys(
    e: Emitter, key_bytes: Int, pages: Address, keys: Address, page_bytes: Int, values_offset_bytes: Int, count: Int,
    queries: Address, rows: Int, head_size: Int, padded_size: Int, scores: Address,
) -> None:  # fmt: skip
    """scores[rows, count], for whole panels of positions. It prefetches the values of the same positions."""
    panel_width = e.isa.panel_width
    query_bytes = padded_size * FLOAT_BYTES
    for known_bytes in e.cases(key_bytes, (1, HALF_BYTES)):
        with e.loop(0, count, panel_width) as position:
            page = _page_at(e, pages, position // PAGE_TOKENS, keys, page_bytes)
            place = position % PAGE_TOKENS
            scales = page + place * FLOAT_BYTES
            codes = page + place * padded_size * known_bytes + PAGE_SCALE_BYTES
            value_codes = page + values_offset_bytes + place * padded_size + PAGE_SCALE_BYTES
            e.prefetch(scales + values_offset_bytes, panel_width * FLOAT_BYTES)
            with e.loop(0, rows, e.isa.tile_rows) as row:
                own_queries = queries + row * query_bytes
                for known_rows in each_row_count(e, (rows - row).at_most(e.isa.tile_rows)):
                    sums = _zeroed_sums(e, known_rows)
                    with e.loop(0, head_size, UNROLLED, unrolled=False) as dimension:
                        e.prefetch(value_codes + dimension * panel_width, UNROLLED * panel_width)
                        next_codes = codes + dimension * (panel_width * known_bytes)
                        _add_pairs(e, sums, next_codes, known_bytes, own_queries + dimension * HALF_BYTES, query_bytes)
                    for (r, v), total in sums.items():
                        query_scale = e.load(own_queries + query_bytes * r + padded_size * HALF_BYTES, F32)
                        score = total.value.cast("sitofp", F32) * e.load(scales + v * e.vector_bytes) * query_scale
                        out = scores + (row + r) * SCORE_ROW_BYTES + position * FLOAT_BYTES
                        e.store(out + v * e.vector_bytes, score)


@_only_with_pair_products
def pack_weights(
    e: Emitter, weights: Address, count: Int, pages: Address, values: Address, page_bytes: Int, scale: Address
) -> None:
    """One query's softened scores, each times its value's scale, become codes in place."""
    e = e.doubled()
    largest = Variable(e.constant(0.0, e.floats))
    with e.loop(0, count, PAGE_TOKENS) as start:
        scales = _page_at(e, pages, start // PAGE_TOKENS, values, page_bytes)
        for offset in range(0, PAGE_SCALE_BYTES, e.vector_bytes):
            place = weights + start * FLOAT_BYTES + offset
            scaled = e.load(place) * e.load(scales + offset)
            e.store(place, scaled)
            largest.value = scaled.at_least(largest.value)
    size = largest.value.reduce(Value.at_least).at_least(LEAST_SIZE**3)
    factor = size.like(LARGEST_WEIGHT_CODE) / size
    with e.loop(0, count, e.lanes) as position:
        codes = nearest_integers(e, e.load(weights + position * FLOAT_BYTES), factor)
        e.store(weights + position * HALF_BYTES, codes.cast("trunc", I16))
    e.store(scale, size * (1 / LARGEST_WEIGHT_CODE))


@_only_with_pair_products
def weigh_values(
    e: Emitter, weights: Address, weight_scales: Address, rows: Int, count: Int, pages: Address, values: Address,
    page_bytes: Int, head_size: Int, out: Address, out_row_bytes: Int, next_pages: Address, next_page_count: Int,
    next_keys: Address, key_bytes: Int,
) -> None:  # fmt: skip
    """out[rows, head_size]. It prefetches the keys at `next_keys`, in `next_pages`."""
    panel_width = e.isa.panel_width
    with e.loop(0, head_size, panel_width) as dimension, e.loop(0, rows, e.isa.tile_rows) as row:
        for known_rows in each_row_count(e, (rows - row).at_most(e.isa.tile_rows)):
            sums = _zeroed_sums(e, known_rows)
            with e.loop(0, count, PAGE_TOKENS) as start:
                index = start // PAGE_TOKENS
                codes = _page_at(e, pages, index, values, page_bytes) + dimension * PAGE_TOKENS + PAGE_SCALE_BYTES
                next_page = _page_at(e, next_pages, index.at_most(next_page_count - 1), next_keys, page_bytes)
                next_codes = next_page + dimension * PAGE_TOKENS * key_bytes + PAGE_SCALE_BYTES
                e.prefetch(next_page, PAGE_SCALE_BYTES)
                own_weights = weights + row * SCORE_ROW_BYTES + start * HALF_BYTES
                with e.loop(0, (count - start).at_most(PAGE_TOKENS), UNROLLED, unrolled=False) as place:
                    e.prefetch(next_codes + place * panel_width * key_bytes, UNROLLED * panel_width * HALF_BYTES)
                    next_weights = own_weights + place * HALF_BYTES
                    _add_pairs(e, sums, codes + place * panel_width, 1, next_weights, SCORE_ROW_BYTES)
            for (r, v), total in sums.items():
                weighted = total.value.cast("sitofp", F32) * e.load(weight_scales + (row + r) * FLOAT_BYTES, F32)
                e.store(out + (row + r) * out_row_bytes + dimension * FLOAT_BYTES + v * e.vector_bytes, weighted)


TILES = (pack_head, score_keys, pack_weights, weigh_values)
