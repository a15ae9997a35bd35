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
def _multiply_pages(
    op: Any, pages: Any, head: int, start: int, end: int, values: bool, x: int, rows: int, out: int
) -> None:
    """Over positions `start` to `end`: scores from queries, or weighted values from scores."""
    width, size, head_stride = tiles.panel_width(), _value_bytes(op), op.padded_size * 4
    values_offset = PAGE_TOKENS * op.padded_size * size
    for position in range(start, end, PAGE_TOKENS):
        keys = _keys(op, pages[position // PAGE_TOKENS], head)
        count, scores = min(PAGE_TOKENS, end - position), (position - start) * 4
        ahead = values_offset  # keys fetch their values, and values the next span's keys
        if values:
            for offset in range(0, op.head_size, width):
                weights, y = keys + values_offset + offset * PAGE_TOKENS * size, out + offset * 4
                tiles.dense_panel(op.kind, weights, 0, x + scores, SPAN * 4, count, rows, y, head_stride, scores)
        else:
            for offset in range(0, count, width):
                weights, y = keys + offset * op.padded_size * size, out + scores + offset * 4
                tiles.dense_panel(op.kind, weights, ahead, x, head_stride, op.head_size, rows, y, SPAN * 4, 0)


def attend(arguments: int, scratch: int, first: int, end: int, finished: int, gate: int) -> int:
    """An item is one KV head for a block of one sequence's rows."""
    op = attention_at(arguments, 0)
    sequences, head_stride = sequences_at(op.sequences, 0), op.padded_size * 4
    scores, parts = scratch, scratch + BLOCK_ROWS * SPAN * 4
    part_summaries = parts + BLOCK_ROWS * head_stride
    totals = part_summaries + BLOCK_ROWS * 8
    for item in range(first, end):
        head, block = item // sequences.block_count, block_at(sequences.blocks, item % sequences.block_count)
        pages, count = longs(sequences.pages + block.pages * 8), block.count * op.group
        queries = op.queries + (head * op.max_rows + block.first) * op.group * head_stride
        summaries = totals + count * head_stride
        for index in range(count * op.padded_size):
            floats(totals)[index] = 0
        for query in range(count):
            floats(summaries)[2 * query], floats(summaries)[2 * query + 1] = -1e38, 0

        for span in range(max(0, block.position - op.window + 1) // SPAN * SPAN, block.position + block.count, SPAN):
            for tile in range(0, count, BLOCK_ROWS):
                rows = min(BLOCK_ROWS, count - tile)
                start = max(span, block.position + tile // op.group - op.window + 1) // PAGE_TOKENS * PAGE_TOKENS
                stop = min(span + SPAN, block.position + (tile + rows - 1) // op.group + 1)
                if start >= stop:
                    continue
                _multiply_pages(op, pages, head, start, stop, False, queries + tile * head_stride, rows, scores)
                for row in range(rows):
                    seen = block.position + (tile + row) // op.group + 1 - start
                    row_scores, summary = scores + row * SPAN * 4, part_summaries + row * 8
                    tiles.soften(row_scores, stop - start, seen - op.window, seen, op.soft_cap, summary)
                _multiply_pages(op, pages, head, start, stop, True, scores, rows, parts)
                for row in range(rows):
                    summary = part_summaries + row * 8
                    if floats(summary)[1] > 0:  # the query sees some of this span
                        total, part = totals + (tile + row) * head_stride, parts + row * head_stride
                        tiles.fold_span(total, summaries + (tile + row) * 8, part, summary, op.head_size)

        for query in range(count):
            row, member = block.first + query // op.group, head * op.group + query % op.group
            out, total = floats(op.out + row * op.out_stride + member * op.head_size * 4), totals + query * head_stride
            factor = np.float32(1) / floats(summaries)[2 * query + 1]
            for index in range(op.head_size):
                out[index] = floats(total)[index] * factor
    return 0


KERNELS = (angles, store, attend)
