"""Paged attention. In a page, one layer has [keys and values, KV heads, tokens, head size]."""

import triton
import triton.language as tl

from budwood.backends import interface
from budwood.backends.cuda import records
from budwood.backends.cuda.records import LINE, dot, pointer
from budwood.backends.cuda.row_kernels import norm_vector

PAGE_TOKENS = tl.constexpr(interface.PAGE_TOKENS)
LOWEST = tl.constexpr(-1e30)


@triton.jit(do_not_specialize=["query_slot", "key_slot"])
def store(
    rows: tl.tensor, qkv: tl.tensor, queries: tl.tensor, kv: tl.tensor, frequencies: tl.tensor, magnitude: tl.tensor,
    query_slot: tl.tensor, key_slot: tl.tensor, epsilon: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    PAIRS: tl.constexpr, NORMED: tl.constexpr, VECTORS: tl.constexpr,
) -> None:  # fmt: skip
    """Norms and rotates VECTORS of the batch's queries, keys and values, and puts the last two in their pages."""
    vector, columns = tl.program_id(0) * VECTORS + tl.arange(0, VECTORS)[:, None], tl.arange(0, PADDED)[None, :]
    row, head = vector // (HEADS + 2 * KV_HEADS), vector % (HEADS + 2 * KV_HEADS)
    live, is_query, is_value = row < tl.load(rows + records.ROW_COUNT), head < HEADS, head >= HEADS + KV_HEADS
    inside, partners = live & (columns < SIZE), tl.where(columns < PAIRS, columns + PAIRS, columns - PAIRS)
    position = tl.load(rows + row * LINE + records.POSITION, live, 0)
    given = tl.load(qkv + vector * SIZE + columns, inside, 0).to(tl.float32)
    own, other = given, tl.load(qkv + vector * SIZE + partners, inside, 0).to(tl.float32)
    if NORMED:
        slot = tl.where(is_query, query_slot, key_slot)
        shrink = tl.rsqrt(tl.sum(given * given, 1)[:, None] / SIZE + epsilon)
        own *= shrink * norm_vector(rows, row, slot, records.SCALE, columns, live, inside)
        other *= shrink * norm_vector(rows, row, slot, records.SCALE, partners, live, inside)
    if PAIRS > 0:
        angles = position.to(tl.float32) * tl.load(frequencies + columns % PAIRS)
        turned = own * tl.cos(angles) + tl.where(columns < PAIRS, -other, other) * tl.sin(angles)
        own = tl.where(columns < 2 * PAIRS, turned * magnitude, own)
    tl.store(queries + (row * HEADS + head) * SIZE + columns, own, inside & is_query)
    page = kv + tl.load(rows + row * LINE + records.PAGE, live, 0) * PAGE_STRIDE
    place = ((head - HEADS) * PAGE_TOKENS + position % PAGE_TOKENS) * SIZE
    tl.store(page + place + columns, tl.where(is_value, given, own), inside & (head >= HEADS))


@triton.jit
def attend(
    rows: tl.tensor, queries: tl.tensor, kv: tl.tensor, out: tl.tensor, partials: tl.tensor, scale: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    WINDOW: tl.constexpr, CAP: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """One block's queries that share a KV head, over one split of their keys.

    With `partials`, [rows, heads, splits, SIZE + 1], a split leaves its mean value and the log of its weight there.
    """
    group: tl.constexpr = HEADS // KV_HEADS
    line, kv_head, split, splits = (
        rows + tl.program_id(0) * LINE,
        tl.program_id(1),
        tl.program_id(2),
        tl.num_programs(2),
    )
    first, count = tl.load(line + records.QUERY_FIRST), tl.load(line + records.QUERY_ROWS).to(tl.int32)
    if count == 0:
        return
    start = tl.load(rows + first * LINE + records.POSITION).to(tl.int32)
    pages = pointer(tl.load(line + records.QUERY_PAGES), tl.int64)
    query, columns = tl.arange(0, QUERIES)[:, None], tl.arange(0, PADDED)[None, :]
    vector = (first + query // group) * HEADS + kv_head * group + query % group
    live, position = query // group < count, start + query // group
    q = tl.load(queries + vector * SIZE + columns, live & (columns < SIZE), 0)

    oldest = tl.maximum(start - WINDOW + 1, 0)
    length = tl.cdiv(start + count - oldest, splits * KEYS) * KEYS
    end = tl.minimum(oldest + (split + 1) * length, start + count)
    highest, total = tl.full((QUERIES, 1), LOWEST, tl.float32), tl.zeros((QUERIES, 1), tl.float32)
    sums = tl.zeros((QUERIES, PADDED), tl.float32)
    for offset in range(oldest + split * length, end, KEYS):
        token = offset + tl.arange(0, KEYS)
        place = tl.load(pages + token // PAGE_TOKENS, token < end, 0) * PAGE_STRIDE
        keys = kv + (place + (kv_head * PAGE_TOKENS + token % PAGE_TOKENS) * SIZE)[:, None] + columns
        stored = (token < end)[:, None] & (columns < SIZE)
        scores = dot(q, tl.trans(tl.load(keys, stored, 0)), tl.zeros((QUERIES, KEYS), tl.float32)) * scale
        if CAP is not None:
            scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)
        seen = (token[None, :] <= position) & (position - token[None, :] < WINDOW)
        scores = tl.where(seen, scores, float("-inf"))
        earlier, highest = highest, tl.maximum(highest, tl.max(scores, 1)[:, None])
        weights, fade = tl.exp(scores - highest), tl.exp(earlier - highest)
        total = total * fade + tl.sum(weights, 1)[:, None]
        sums = dot(weights.to(q.dtype), tl.load(keys + KV_HEADS * PAGE_TOKENS * SIZE, stored, 0), sums * fade)
    total = tl.maximum(total, 1e-30)  # a split may hold no key that a query sees
    if partials is None:
        tl.store(out + vector * SIZE + columns, sums / total, live & (columns < SIZE))
    else:
        partial = partials + (vector * splits + split) * (SIZE + 1)
        tl.store(partial + columns, sums / total, live & (columns < SIZE))
        tl.store(partial + SIZE, highest + tl.log(total), live)


@triton.jit
def merge(
    rows: tl.tensor, partials: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    vector, columns = tl.program_id(0), tl.arange(0, PADDED)[None, :]
    if vector // HEADS < tl.load(rows + records.ROW_COUNT):
        partial = partials + (vector * SPLITS + tl.arange(0, SPLITS)[:, None]) * (SIZE + 1)
        logs = tl.load(partial + SIZE)
        weights = tl.exp(logs - tl.max(logs))
        means = tl.load(partial + columns, columns < SIZE, 0)
        tl.store(out + vector * SIZE + columns, tl.sum(means * weights, 0)[None, :] / tl.sum(weights), columns < SIZE)
