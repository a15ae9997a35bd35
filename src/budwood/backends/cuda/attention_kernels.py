"""Paged attention. In a page, one layer has [keys and values, KV heads, tokens, head size].

A vector is one head of one row: SIZE values, padded in registers to PADDED. `page_stride` counts values, not bytes.
It depends on the number of layers, so it is an argument: the self-check, with fewer, must run the same binaries.
"""

import triton
import triton.language as tl

from budwood.backends import interface
from budwood.backends.cuda import records
from budwood.backends.cuda.records import LINE_FIELDS, dot, pointer
from budwood.backends.cuda.row_kernels import norm_vector

PAGE_TOKENS = tl.constexpr(interface.PAGE_TOKENS)
LOWEST_SCORE = tl.constexpr(-1e30)  # stands for minus infinity, which would give NaN when subtracted from itself
LEAST_WEIGHT = tl.constexpr(1e-30)  # a split may hold no key that a query sees


@triton.jit(do_not_specialize=["query_norm_slot", "key_norm_slot"])
def store(
    rows: tl.tensor, qkv: tl.tensor, queries: tl.tensor, kv: tl.tensor, frequencies: tl.tensor, magnitude: tl.tensor,
    query_norm_slot: tl.tensor, key_norm_slot: tl.tensor, epsilon: tl.tensor, page_stride: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    ROTARY_PAIRS: tl.constexpr, NORMED: tl.constexpr, VECTORS: tl.constexpr,
) -> None:  # fmt: skip
    """Takes VECTORS of `qkv`. Queries and keys are normalised and rotated; keys and values go to their pages."""
    row_vectors: tl.constexpr = HEADS + 2 * KV_HEADS
    vector = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    row = vector // row_vectors
    head = vector % row_vectors
    live = row < tl.load(rows + records.ROW_COUNT)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS
    inside = live & (columns < SIZE)
    partner_columns = tl.where(columns < ROTARY_PAIRS, columns + ROTARY_PAIRS, columns - ROTARY_PAIRS)
    position = tl.load(rows + row * LINE_FIELDS + records.POSITION, mask=live, other=0)
    given = tl.load(qkv + vector * SIZE + columns, mask=inside, other=0).to(tl.float32)
    own = given
    partner = tl.load(qkv + vector * SIZE + partner_columns, mask=inside, other=0).to(tl.float32)
    if NORMED:
        slot = tl.where(is_query, query_norm_slot, key_norm_slot)
        factor = tl.rsqrt(tl.sum(given * given, axis=1)[:, None] / SIZE + epsilon)
        own *= factor * norm_vector(rows, row, slot, records.SCALE, columns, live, inside)
        partner *= factor * norm_vector(rows, row, slot, records.SCALE, partner_columns, live, inside)
    if ROTARY_PAIRS > 0:
        angles = position.to(tl.float32) * tl.load(frequencies + columns % ROTARY_PAIRS)
        turned = own * tl.cos(angles) + tl.where(columns < ROTARY_PAIRS, -partner, partner) * tl.sin(angles)
        own = tl.where(columns < 2 * ROTARY_PAIRS, turned * magnitude, own)
    tl.store(queries + (row * HEADS + head) * SIZE + columns, own, mask=inside & is_query)
    page = kv + tl.load(rows + row * LINE_FIELDS + records.PAGE, mask=live, other=0) * page_stride
    place = ((head - HEADS) * PAGE_TOKENS + position % PAGE_TOKENS) * SIZE
    tl.store(page + place + columns, tl.where(is_value, given, own), mask=inside & (head >= HEADS))


@triton.jit(do_not_specialize=["window_tokens"])
def attend(
    rows: tl.tensor, queries: tl.tensor, kv: tl.tensor, out: tl.tensor, partials: tl.tensor, scale: tl.tensor,
    page_stride: tl.tensor, window_tokens: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    SOFT_CAP: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One block's queries that share a KV head, over one split of their keys, KEYS at a time.

    With `partials`, [rows, heads, splits, SIZE + 1], a split leaves its mean value and the log of its weight there.
    """
    group_heads: tl.constexpr = HEADS // KV_HEADS
    values_offset: tl.constexpr = KV_HEADS * PAGE_TOKENS * SIZE
    block = rows + tl.program_id(0) * LINE_FIELDS
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    splits = tl.num_programs(2)
    first_row = tl.load(block + records.QUERY_FIRST_ROW)
    row_count = tl.load(block + records.QUERY_ROW_COUNT).to(tl.int32)
    if row_count == 0:
        return
    first_position = tl.load(rows + first_row * LINE_FIELDS + records.POSITION).to(tl.int32)
    pages = pointer(tl.load(block + records.QUERY_PAGES), tl.int64)
    query = tl.arange(0, QUERIES)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    row_in_block = query // group_heads
    vector = (first_row + row_in_block) * HEADS + kv_head * group_heads + query % group_heads
    live = row_in_block < row_count
    position = first_position + row_in_block
    q = tl.load(queries + vector * SIZE + columns, mask=live & (columns < SIZE), other=0)

    oldest_seen = tl.maximum(first_position - window_tokens + 1, 0)
    end_position = first_position + row_count
    split_tokens = tl.cdiv(end_position - oldest_seen, splits * KEYS) * KEYS
    end_token = tl.minimum(oldest_seen + (split + 1) * split_tokens, end_position)
    peak = tl.full((QUERIES, 1), LOWEST_SCORE, tl.float32)
    total_weight = tl.zeros((QUERIES, 1), tl.float32)
    sums = tl.zeros((QUERIES, PADDED), tl.float32)
    for first_token in range(oldest_seen + split * split_tokens, end_token, KEYS):
        token = first_token + tl.arange(0, KEYS)
        page_start = tl.load(pages + token // PAGE_TOKENS, mask=token < end_token, other=0) * page_stride
        place = (kv_head * PAGE_TOKENS + token % PAGE_TOKENS) * SIZE
        key_pointers = kv + (page_start + place)[:, None] + columns
        stored = (token < end_token)[:, None] & (columns < SIZE)
        keys = tl.load(key_pointers, mask=stored, other=0)
        scores = dot(q, tl.trans(keys), tl.zeros((QUERIES, KEYS), tl.float32)) * scale
        if SOFT_CAP is not None:
            tanh = 2 * tl.sigmoid(scores * (2 / SOFT_CAP)) - 1
            scores = SOFT_CAP * tanh
        seen = (token[None, :] <= position) & (position - token[None, :] < window_tokens)
        scores = tl.where(seen, scores, float("-inf"))
        earlier_peak = peak
        peak = tl.maximum(peak, tl.max(scores, axis=1)[:, None])
        weights = tl.exp(scores - peak)
        fade = tl.exp(earlier_peak - peak)
        total_weight = total_weight * fade + tl.sum(weights, axis=1)[:, None]
        narrowed = weights.to(q.dtype)
        values = tl.load(key_pointers + values_offset, mask=stored, other=0)
        sums = dot(narrowed, values, sums * fade)
    total_weight = tl.maximum(total_weight, LEAST_WEIGHT)
    if partials is None:
        tl.store(out + vector * SIZE + columns, sums / total_weight, mask=live & (columns < SIZE))
    else:
        partial = partials + (vector * splits + split) * (SIZE + 1)
        tl.store(partial + columns, sums / total_weight, mask=live & (columns < SIZE))
        tl.store(partial + SIZE, peak + tl.log(total_weight), mask=live)


@triton.jit(do_not_specialize=["splits"])
def merge(
    rows: tl.tensor, partials: tl.tensor, out: tl.tensor, splits: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, MAX_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """One vector of `out`, as the weighted mean of its splits' partials."""
    vector = tl.program_id(0)
    columns = tl.arange(0, PADDED)[None, :]
    if vector // HEADS < tl.load(rows + records.ROW_COUNT):
        split = tl.arange(0, MAX_SPLITS)[:, None]
        partial = partials + (vector * splits + split) * (SIZE + 1)
        log_weights = tl.load(partial + SIZE, mask=split < splits, other=float("-inf"))
        weights = tl.exp(log_weights - tl.max(log_weights))
        means = tl.load(partial + columns, mask=(split < splits) & (columns < SIZE), other=0)
        targets = out + vector * SIZE + columns
        tl.store(targets, tl.sum(means * weights, axis=0)[None, :] / tl.sum(weights), mask=columns < SIZE)
