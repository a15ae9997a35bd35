"""Kernels for paged attention.

A block's queries attend to one span of positions at a time, which gives a partial (see `constants.partial_bytes`).
The partials are then folded together in order. So the result is the same whichever thread made each of them.
"""

import numpy as np

from budwood.backends.cpu.constants import (
    CACHE_LINE_BYTES,
    FLOAT_BYTES,
    INT64_BYTES,
    LOWEST_SCORE,
    SCORE_BYTES,
    SCORE_ROW_BYTES,
    SPAN_TOKENS,
    SUMMARY_BYTES,
    TILE_QUERIES,
)
from budwood.backends.cpu.kv_kernels import attention_at, keys_in, query_at, sequences_at, store_head
from budwood.backends.cpu.native import floats, helper, int64s, partial_bytes, record_reader, tiles, value_bytes
from budwood.backends.cpu.records import Address, AttentionArguments, QueryBlock, Split, Summary
from budwood.backends.cpu.row_kernels import slot_of_row
from budwood.backends.interface import PAGE_TOKENS
from budwood.checkpoints.quantize import GROUP

block_at = record_reader(QueryBlock)
split_at = record_reader(Split)
summary_at = record_reader(Summary)


@helper
def _score(
    op: AttentionArguments, pages: Address, kv_head: int, count: int, queries: Address, rows: int, scores: Address
) -> None:
    """Of `count` positions, from the start of the first of `pages`."""
    if op.key_code_bytes:
        tiles.score_keys(
            key_bytes=op.key_code_bytes,
            pages=pages,
            keys=keys_in(op, 0, kv_head),
            page_bytes=sequences_at(op.sequences).page_bytes,
            values_offset_bytes=op.values_offset_bytes,
            count=count,
            queries=queries,
            rows=rows,
            head_size=op.head_size,
            padded_size=op.padded_size,
            scores=scores,
        )
        return
    for position in range(0, count, tiles.panel_width()):
        keys = keys_in(op, int64s(pages)[position // PAGE_TOKENS], kv_head)
        tiles.dense_panel(
            kind=op.kv_kind,
            weights=keys + position % PAGE_TOKENS * op.padded_size * value_bytes(op.kv_kind),
            prefetch_bytes=op.values_offset_bytes,
            x=queries,
            x_row_bytes=op.padded_size * FLOAT_BYTES,
            depth=op.head_size,
            rows=rows,
            out=scores + position * FLOAT_BYTES,
            out_row_bytes=SCORE_ROW_BYTES,
            accumulate=0,
        )


@helper
def _weigh(
    op: AttentionArguments, pages: Address, kv_head: int, count: int, weights: Address, rows: int, out: Address,
    next_pages: Address, next_page_count: int, next_kv_head: int,
) -> None:  # fmt: skip
    """The values of the same positions. `weights` are the softened scores, which are 0 up to a page's end."""
    query_bytes = op.padded_size * FLOAT_BYTES
    if op.key_code_bytes:
        page_bytes = sequences_at(op.sequences).page_bytes
        values = keys_in(op, 0, kv_head) + op.values_offset_bytes
        scales = weights + TILE_QUERIES * SCORE_ROW_BYTES
        for row in range(rows):
            own_weights = weights + row * SCORE_ROW_BYTES
            tiles.pack_weights(own_weights, count, pages, values, page_bytes, scale=scales + row * FLOAT_BYTES)
        tiles.weigh_values(
            weights=weights,
            weight_scales=scales,
            rows=rows,
            count=count,
            pages=pages,
            values=values,
            page_bytes=page_bytes,
            head_size=op.head_size,
            out=out,
            out_row_bytes=query_bytes,
            next_pages=next_pages,
            next_page_count=next_page_count,
            next_keys=keys_in(op, 0, next_kv_head),
            key_bytes=op.key_code_bytes,
        )
        return
    for start in range(0, count, PAGE_TOKENS):
        index = start // PAGE_TOKENS
        values = keys_in(op, int64s(pages)[index], kv_head) + op.values_offset_bytes
        next_keys = keys_in(op, int64s(next_pages)[min(index, next_page_count - 1)], next_kv_head)
        for dimension in range(0, op.head_size, tiles.panel_width()):
            tiles.dense_panel(
                kind=op.kv_kind,
                weights=values + dimension * PAGE_TOKENS * value_bytes(op.kv_kind),
                prefetch_bytes=next_keys - values,
                x=weights + start * FLOAT_BYTES,
                x_row_bytes=SCORE_ROW_BYTES,
                depth=min(PAGE_TOKENS, count - start),
                rows=rows,
                out=out + dimension * FLOAT_BYTES,
                out_row_bytes=query_bytes,
                accumulate=start,
            )


@helper
def _weigh_span(
    op: AttentionArguments, block: QueryBlock, kv_head: int, span_start: int, scores: Address, partial: Address,
    next_kv_head: int, next_span_start: int,
) -> None:  # fmt: skip
    """Makes one span's partial, a tile of queries at a time. `scores` is room for SCORE_BYTES.

    Keys prefetch their values, and values the keys of the head and span that this thread is likely to read next.
    """
    query_bytes = op.padded_size * FLOAT_BYTES
    query_count = block.row_count * op.group_heads
    summaries = partial + query_count * query_bytes
    page_list = sequences_at(op.sequences).pages + block.page_list * INT64_BYTES
    last_page = (block.position + block.row_count - 1) // PAGE_TOKENS
    next_page = min(next_span_start // PAGE_TOKENS, last_page)

    for first_query in range(0, query_count, TILE_QUERIES):
        rows = min(TILE_QUERIES, query_count - first_query)
        first_position = block.position + first_query // op.group_heads
        last_position = block.position + (first_query + rows - 1) // op.group_heads
        # The positions of this span that any of these queries sees, from the start of a page
        start = max(span_start, first_position - op.window_tokens + 1) // PAGE_TOKENS * PAGE_TOKENS
        count = max(0, min(span_start + SPAN_TOKENS, last_position + 1) - start)
        pages = page_list + start // PAGE_TOKENS * INT64_BYTES

        _score(op, pages, kv_head, count, query_at(op, kv_head, block.first_row, first_query), rows, scores)
        for index in range(rows):
            query = first_query + index
            end_seen = block.position + query // op.group_heads + 1 - start
            tiles.soften(
                scores=scores + index * SCORE_ROW_BYTES,
                count=-(-count // PAGE_TOKENS) * PAGE_TOKENS,
                first_seen=end_seen - op.window_tokens,
                end_seen=end_seen,
                cap=op.soft_cap,
                summary=summaries + query * SUMMARY_BYTES,
            )
        _weigh(
            op,
            pages,
            kv_head,
            count,
            weights=scores,
            rows=rows,
            out=partial + first_query * query_bytes,
            next_pages=page_list + next_page * INT64_BYTES,
            next_page_count=last_page + 1 - next_page,
            next_kv_head=next_kv_head,
        )


@helper
def _first_span_start(op: AttentionArguments, block: QueryBlock) -> int:
    """Earlier spans are outside the window."""
    oldest_seen = max(0, block.position - op.window_tokens + 1)
    return oldest_seen // SPAN_TOKENS * SPAN_TOKENS


@helper
def _split_partial(op: AttentionArguments, block: QueryBlock, kv_head: int, span_start: int) -> Address:
    index = span_start // SPAN_TOKENS * op.kv_heads + kv_head
    return block.partials + index * partial_bytes(block.row_count * op.group_heads, op.padded_size)


def attend_apart(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """An item is one KV head for one span of a split block. It leaves a partial for `attend`."""
    op = attention_at(arguments)
    sequences = sequences_at(op.sequences)
    for item in range(first, end):
        split = split_at(sequences.splits, item // op.kv_heads)
        kv_head = item % op.kv_heads
        block = block_at(sequences.blocks, split.block)
        if split.span_start < _first_span_start(op, block):
            continue
        is_last_head = kv_head + 1 == op.kv_heads
        _weigh_span(
            op,
            block,
            kv_head,
            split.span_start,
            scores=scratch,
            partial=_split_partial(op, block, kv_head, split.span_start),
            next_kv_head=0 if is_last_head else kv_head + 1,
            next_span_start=split.span_start + SPAN_TOKENS if is_last_head else split.span_start,
        )
    return 0


@helper
def _pack_outputs(op: AttentionArguments, block: QueryBlock, kv_head: int) -> None:
    head_groups = op.group_heads * op.head_size // GROUP  # of one KV head
    first_group = kv_head * head_groups
    for row in range(block.first_row, block.first_row + block.row_count):
        tiles.pack_groups(
            op.out + row * op.out_row_bytes + first_group * GROUP * FLOAT_BYTES,
            first_group=first_group,
            end_group=first_group + head_groups,
            packed=op.out_packed,
            groups=op.kv_heads * head_groups,
            row=row,
            for_nibbles=op.packs_for_nibbles,
        )


def attend(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """An item is one KV head for a block. The scratch holds the scores, the total so far, and one span's partial."""
    op = attention_at(arguments)
    sequences = sequences_at(op.sequences)
    query_bytes = op.padded_size * FLOAT_BYTES
    total = scratch + SCORE_BYTES
    for item in range(first, end):
        block = block_at(sequences.blocks, item // op.kv_heads)
        kv_head = item % op.kv_heads
        query_count = block.row_count * op.group_heads
        end_position = block.position + block.row_count
        first_span_start = _first_span_start(op, block)
        total_summaries = total + query_count * query_bytes
        total_end = total_summaries + query_count * SUMMARY_BYTES
        own_partial = (total_end + CACHE_LINE_BYTES - 1) // CACHE_LINE_BYTES * CACHE_LINE_BYTES

        if not sequences.rows_stored_apart:
            for row in range(block.first_row, block.first_row + block.row_count):
                store_head(op, row, kv_head, scratch)

        for index in range(query_count * op.padded_size):
            floats(total)[index] = 0
        for query in range(query_count):
            summary = summary_at(total_summaries, query)
            summary.peak = LOWEST_SCORE
            summary.weight = 0
            if op.sinks_slot >= 0:  # a sink is one more position, whose value is zero
                sinks = floats(slot_of_row(op.rows, block.first_row, op.sinks_slot).scale)
                summary.peak = sinks[kv_head * op.group_heads + query % op.group_heads]
                summary.weight = 1

        for span_start in range(first_span_start, end_position, SPAN_TOKENS):
            if block.partials:
                partial = _split_partial(op, block, kv_head, span_start)
            else:
                partial = own_partial
                is_last_span = span_start + SPAN_TOKENS >= end_position
                _weigh_span(
                    op,
                    block,
                    kv_head,
                    span_start,
                    scores=scratch,
                    partial=partial,
                    next_kv_head=(kv_head + 1) % op.kv_heads if is_last_span else kv_head,
                    next_span_start=first_span_start if is_last_span else span_start + SPAN_TOKENS,
                )
            for query in range(query_count):
                partial_summary = partial + query_count * query_bytes + query * SUMMARY_BYTES
                if summary_at(partial_summary).weight > 0:  # the query sees some of this span
                    tiles.fold_span(
                        total=total + query * query_bytes,
                        total_summary=total_summaries + query * SUMMARY_BYTES,
                        partial=partial + query * query_bytes,
                        partial_summary=partial_summary,
                        count=op.head_size,
                    )

        for query in range(query_count):
            row = block.first_row + query // op.group_heads
            head = kv_head * op.group_heads + query % op.group_heads
            out = floats(op.out + row * op.out_row_bytes + head * op.head_size * FLOAT_BYTES)
            weighted = floats(total + query * query_bytes)
            factor = np.float32(1) / summary_at(total_summaries, query).weight
            for dimension in range(op.head_size):
                out[dimension] = weighted[dimension] * factor
        if op.out_packed:
            _pack_outputs(op, block, kv_head)
    return 0


KERNELS = (attend_apart, attend)
