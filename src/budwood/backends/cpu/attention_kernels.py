"""Kernels for rotary positions and paged attention.

Within a page, each layer and KV head holds its keys as [panel of positions][dimension][position], then its values as
[panel of dimensions][position][dimension]. Both are then weights for the dense tile.
"""

import math
from typing import Any

import numpy as np

from budwood.backends.cpu import records
from budwood.backends.cpu.linear_kernels import copy_floats, rows_at, slot_at
from budwood.backends.cpu.native import floats, helper, longs, record_reader, shorts, tiles, words
from budwood.backends.cpu.records import BLOCK_ROWS, FLOAT32, SPAN
from budwood.backends.interface import PAGE_TOKENS

angles_at, attention_at, sequences_at, block_at = map(
    record_reader, (records.ANGLES, records.ATTENTION, records.SEQUENCES, records.QUERY_BLOCK)
)
split_at = record_reader(records.SPLIT)


def angles(arguments: int, scratch: int, first: int, end: int, finished: int, gate: int) -> int:
    """An item is a row: its cosines, then its sines."""
    op = angles_at(arguments, 0)
    for row in range(first, end):
        position = np.float32(longs(sequences_at(op.sequences, 0).positions)[row])
        out = floats(op.out + row * op.count * 8)
        for index in range(op.count):
            angle = position * floats(op.frequencies)[index]
            out[index], out[op.count + index] = math.cos(angle) * op.magnitude, math.sin(angle) * op.magnitude
    return 0


@helper
def _value_bytes(op: Any) -> int:
    return 4 if op.kind == FLOAT32 else 2


@helper
def _keys(op: Any, page: int, head: int) -> int:
    sequences = sequences_at(op.sequences, 0)
    head_bytes = 2 * PAGE_TOKENS * op.padded_size * _value_bytes(op)
    return sequences.kv + page * sequences.page_bytes + op.layer_offset + head * head_bytes


@helper
def _position_head(op: Any, row: int, source: int, norm_slot: int, out: int) -> None:
    """Copy one head of a query or key, normalised and rotated."""
    if norm_slot < 0:
        copy_floats(source, out, op.head_size)
    else:
        slot = slot_at(longs(rows_at(op.rows, 0).tables)[row], norm_slot)
        tiles.standardize(source, op.head_size, 0, op.epsilon, out)
        tiles.scale_and_shift(out, slot.scale, slot.bias, op.head_size)
    half = op.angle_count
    cosines, sines = floats(op.angles + row * half * 8), floats(op.angles + row * half * 8 + half * 4)
    low, high = floats(out), floats(out + half * 4)
    for index in range(half):
        x, y = low[index], high[index]
        low[index], high[index] = x * cosines[index] - y * sines[index], y * cosines[index] + x * sines[index]


def store(arguments: int, scratch: int, first: int, end: int, finished: int, gate: int) -> int:
    """An item is one KV head of one row: its queries are laid out for `attend`, its key and value stored."""
    op, width = attention_at(arguments, 0), tiles.panel_width()
    sequences, rows, size = sequences_at(op.sequences, 0), rows_at(op.rows, 0).count, _value_bytes(op)
    converted = scratch + op.padded_size * 4
    for item in range(first, end):
        head, row = item // rows, item % rows
        qkv = op.qkv + row * op.qkv_stride
        for member in range(op.group):
            query = op.queries + ((head * op.max_rows + row) * op.group + member) * op.padded_size * 4
            _position_head(op, row, qkv + (head * op.group + member) * op.head_size * 4, op.query_slot, query)
            for index in range(op.head_size):
                floats(query)[index] *= op.scale

        keys, place = _keys(op, longs(sequences.row_pages)[row], head), longs(sequences.positions)[row] % PAGE_TOKENS
        _position_head(op, row, qkv + (op.keys_at + head * op.head_size) * 4, op.key_slot, scratch)
        tiles.store_finite(op.kind, scratch, op.head_size, converted)
        column = keys + ((place - place % width) * op.padded_size + place % width) * size
        for index in range(op.head_size):
            if size == 4:
                words(column)[index * width] = words(converted)[index]
            else:
                shorts(column)[index * width] = shorts(converted)[index]

        values, source = keys + PAGE_TOKENS * op.padded_size * size, qkv + (op.values_at + head * op.head_size) * 4
        for offset in range(0, op.head_size, width):
            target = values + (offset * PAGE_TOKENS + place * width) * size
            tiles.store_finite(op.kind, source + offset * 4, min(width, op.head_size - offset), target)
    return 0


@helper
def _weigh_tile(op: Any, block: Any, head: int, span: int, tile: int, scores: int, parts: int, upcoming: int) -> None:
    """Weighted values and (peak, sum) over one span, for the block's queries from `tile` on.

    Keys prefetch their values, and values the keys that this thread reads next: `upcoming` is span * heads + head.
    """
    width, size, head_stride = tiles.panel_width(), _value_bytes(op), op.padded_size * 4
    count, values_offset = block.count * op.group, PAGE_TOKENS * op.padded_size * size
    rows, pages = min(BLOCK_ROWS, count - tile), longs(sequences_at(op.sequences, 0).pages + block.pages * 8)
    start = max(span, block.position + tile // op.group - op.window + 1) // PAGE_TOKENS * PAGE_TOKENS
    stop = min(span + SPAN, block.position + (tile + rows - 1) // op.group + 1)
    queries = op.queries + ((head * op.max_rows + block.first) * op.group + tile) * head_stride
    for position in range(start, stop, PAGE_TOKENS):
        keys = _keys(op, pages[position // PAGE_TOKENS], head)
        for offset in range(0, min(PAGE_TOKENS, stop - position), width):
            weights, out = keys + offset * op.padded_size * size, scores + (position - start + offset) * 4
            tiles.dense_panel(
                op.kind, weights, values_offset, queries, head_stride, op.head_size, rows, out, SPAN * 4, 0
            )
    for row in range(rows):
        seen, summary = (
            block.position + (tile + row) // op.group + 1 - start,
            parts + count * head_stride + (tile + row) * 8,
        )
        tiles.soften(scores + row * SPAN * 4, stop - start, seen - op.window, seen, op.soft_cap, summary)
    next_head, next_span = upcoming % op.kv_heads, upcoming // op.kv_heads
    last_page = (block.position + block.count - 1) // PAGE_TOKENS
    for position in range(start, stop, PAGE_TOKENS):
        values, done = _keys(op, pages[position // PAGE_TOKENS], head) + values_offset, position - start
        ahead = _keys(op, pages[min((next_span + done) // PAGE_TOKENS, last_page)], next_head) - values
        for offset in range(0, op.head_size, width):
            weights, out = values + offset * PAGE_TOKENS * size, parts + tile * head_stride + offset * 4
            depth = min(PAGE_TOKENS, stop - position)
            tiles.dense_panel(op.kind, weights, ahead, scores + done * 4, SPAN * 4, depth, rows, out, head_stride, done)


@helper
def _weigh_span(op: Any, block: Any, head: int, span: int, scores: int, parts: int, upcoming: int) -> None:
    for tile in range(0, block.count * op.group, BLOCK_ROWS):
        _weigh_tile(op, block, head, span, tile, scores, parts, upcoming)


@helper
def _first_span(op: Any, block: Any) -> int:
    return max(0, block.position - op.window + 1) // SPAN * SPAN


@helper
def _split_parts(op: Any, block: Any, head: int, span: int) -> int:
    return block.parts + (span // SPAN * op.kv_heads + head) * block.count * op.group * (op.padded_size + 2) * 4


def attend_apart(arguments: int, scratch: int, first: int, end: int, finished: int, gate: int) -> int:
    """An item is one KV head for one span of a block."""
    op = attention_at(arguments, 0)
    sequences = sequences_at(op.sequences, 0)
    for item in range(first, end):
        split, head = split_at(sequences.splits, item // op.kv_heads), item % op.kv_heads
        block = block_at(sequences.blocks, split.block)
        if split.span >= _first_span(op, block):
            upcoming = (
                split.span * op.kv_heads + head + 1 if head + 1 < op.kv_heads else (split.span + SPAN) * op.kv_heads
            )
            _weigh_span(op, block, head, split.span, scratch, _split_parts(op, block, head, split.span), upcoming)
    return 0


def attend(arguments: int, scratch: int, first: int, end: int, finished: int, gate: int) -> int:
    """An item is one KV head for a block of one sequence's rows."""
    op = attention_at(arguments, 0)
    sequences, head_stride = sequences_at(op.sequences, 0), op.padded_size * 4
    for item in range(first, end):
        block, head = block_at(sequences.blocks, item // op.kv_heads), item % op.kv_heads
        count, totals, stop = block.count * op.group, scratch + BLOCK_ROWS * SPAN * 4, block.position + block.count
        summaries = totals + count * head_stride
        for index in range(count * op.padded_size):
            floats(totals)[index] = 0
        for query in range(count):
            floats(summaries)[2 * query], floats(summaries)[2 * query + 1] = -1e38, 0

        for span in range(_first_span(op, block), stop, SPAN):
            parts = _split_parts(op, block, head, span) if block.parts else (summaries + count * 8 + 63) // 64 * 64
            if not block.parts:
                next_head = _first_span(op, block) * op.kv_heads + (head + 1) % op.kv_heads
                upcoming = (span + SPAN) * op.kv_heads + head if span + SPAN < stop else next_head
                _weigh_span(op, block, head, span, scratch, parts, upcoming)
            for query in range(count):
                summary = parts + count * head_stride + query * 8
                if floats(summary)[1] > 0:  # the query sees some of this span
                    total, part = totals + query * head_stride, parts + query * head_stride
                    tiles.fold_span(total, summaries + query * 8, part, summary, op.head_size)

        for query in range(count):
            row, member = block.first + query // op.group, head * op.group + query % op.group
            out, total = floats(op.out + row * op.out_stride + member * op.head_size * 4), totals + query * head_stride
            factor = np.float32(1) / floats(summaries)[2 * query + 1]
            for index in range(op.head_size):
                out[index] = floats(total)[index] * factor
    return 0


KERNELS = (angles, store, attend_apart, attend)
