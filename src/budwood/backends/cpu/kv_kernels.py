"""Kernels that rotate queries and keys, and store keys and values in their pages.

Within a page, each layer and KV head holds its keys as [panel of positions][dimension][position], then its values as
[panel of dimensions][position][dimension]. Both are then weights for the dense tile.
"""

import math

import numpy as np

from budwood.backends.cpu.constants import FLOAT_BYTES
from budwood.backends.cpu.native import (
    floats,
    helper,
    int16s,
    int32s,
    int64s,
    record_reader,
    rows_at,
    tiles,
    value_bytes,
)
from budwood.backends.cpu.records import Address, AngleArguments, AttentionArguments, SequenceFields
from budwood.backends.cpu.row_kernels import copy_floats, slot_of_row
from budwood.backends.interface import PAGE_TOKENS

angles_at = record_reader(AngleArguments)
attention_at = record_reader(AttentionArguments)
sequences_at = record_reader(SequenceFields)


def angles(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """An item is a row."""
    op = angles_at(arguments)
    for row in range(first, end):
        position = np.float32(int64s(sequences_at(op.sequences).positions)[row])
        out = floats(op.out + row * op.pairs * 2 * FLOAT_BYTES)
        for pair in range(op.pairs):
            angle = position * floats(op.frequencies)[pair]
            cosine = math.cos(angle) * op.magnitude
            sine = math.sin(angle) * op.magnitude
            out[pair] = cosine
            out[op.pairs + pair] = sine
    return 0


@helper
def key_bytes(op: AttentionArguments) -> int:
    """Of one KV head in one page. Its values follow, and take as many."""
    return PAGE_TOKENS * op.padded_size * value_bytes(op.kv_kind)


@helper
def keys_in(op: AttentionArguments, page: int, kv_head: int) -> Address:
    sequences = sequences_at(op.sequences)
    layer = sequences.kv + page * sequences.page_bytes + op.layer_offset_bytes
    return layer + kv_head * 2 * key_bytes(op)


@helper
def query_at(op: AttentionArguments, kv_head: int, row: int, query: int) -> Address:
    """`query` counts those that share the KV head, from the row's first on."""
    return op.queries + ((kv_head * op.max_rows + row) * op.group_heads + query) * op.padded_size * FLOAT_BYTES


@helper
def _norm_and_rotate(
    op: AttentionArguments, row: int, part: Address, head: int, heads: int, norm_slot: int, out: Address, room: Address
) -> None:
    """One head of a row's queries or keys, which start at `part`. `room` can hold them all."""
    head_offset = head * op.head_size * FLOAT_BYTES
    if norm_slot < 0:
        copy_floats(part + head_offset, target=out, count=op.head_size)
    elif op.norms_span_heads:
        weights = slot_of_row(op.rows, row, norm_slot).scale
        tiles.standardize(part, count=heads * op.head_size, centred=0, epsilon=op.epsilon, out=room)
        for dimension in range(op.head_size):
            floats(out)[dimension] = floats(room + head_offset)[dimension] * floats(weights + head_offset)[dimension]
    else:
        slot = slot_of_row(op.rows, row, norm_slot)
        tiles.standardize(part + head_offset, count=op.head_size, centred=0, epsilon=op.epsilon, out=out)
        tiles.scale_and_shift(out, scale=slot.scale, shift=slot.bias, count=op.head_size)
    pairs = op.rotary_pairs
    half_bytes = pairs * FLOAT_BYTES
    row_angles = op.angles + row * 2 * half_bytes
    cosines = floats(row_angles)
    sines = floats(row_angles + half_bytes)
    first_half = floats(out)
    second_half = floats(out + half_bytes)
    for pair in range(pairs):
        x, y = first_half[pair], second_half[pair]
        cosine, sine = cosines[pair], sines[pair]
        first_half[pair] = x * cosine - y * sine
        second_half[pair] = y * cosine + x * sine


@helper
def _lay_out_queries(op: AttentionArguments, row: int, kv_head: int, room: Address) -> None:
    scale = np.float32(op.scale)
    if op.growth_rate:
        periods = int64s(sequences_at(op.sequences).positions)[row] // op.growth_period_tokens
        scale *= np.float32(1 + op.growth_rate * math.log(1 + periods))
    for member in range(op.group_heads):
        query = query_at(op, kv_head, row, member)
        _norm_and_rotate(
            op,
            row,
            part=op.qkv + row * op.qkv_row_bytes,
            head=kv_head * op.group_heads + member,
            heads=op.kv_heads * op.group_heads,
            norm_slot=op.query_norm_slot,
            out=query,
            room=room,
        )
        for dimension in range(op.head_size):
            floats(query)[dimension] *= scale


@helper
def _store_key_and_value(op: AttentionArguments, row: int, kv_head: int, scratch: Address) -> None:
    sequences = sequences_at(op.sequences)
    panel_width = tiles.panel_width()
    stored_bytes = value_bytes(op.kv_kind)
    qkv = op.qkv + row * op.qkv_row_bytes
    keys = keys_in(op, int64s(sequences.row_pages)[row], kv_head)
    place = int64s(sequences.positions)[row] % PAGE_TOKENS
    head = scratch  # [padded_size]
    room = scratch + op.padded_size * FLOAT_BYTES

    given_keys = qkv + op.key_column * FLOAT_BYTES
    _norm_and_rotate(op, row, given_keys, kv_head, op.kv_heads, norm_slot=op.key_norm_slot, out=head, room=room)
    tiles.store_finite(kind=op.kv_kind, x=head, count=op.head_size, out=room)
    place_in_panel = place % panel_width
    key_column = keys + ((place - place_in_panel) * op.padded_size + place_in_panel) * stored_bytes
    for dimension in range(op.head_size):
        if stored_bytes == FLOAT_BYTES:
            int32s(key_column)[dimension * panel_width] = int32s(room)[dimension]
        else:
            int16s(key_column)[dimension * panel_width] = int16s(room)[dimension]

    values = keys + key_bytes(op)
    value = qkv + (op.value_column + kv_head * op.head_size) * FLOAT_BYTES
    if op.normalises_values:
        tiles.standardize(value, count=op.head_size, centred=0, epsilon=op.epsilon, out=head)
        value = head
    for dimension in range(0, op.head_size, panel_width):
        tiles.store_finite(
            kind=op.kv_kind,
            x=value + dimension * FLOAT_BYTES,
            count=min(panel_width, op.head_size - dimension),
            out=values + (dimension * PAGE_TOKENS + place * panel_width) * stored_bytes,
        )


@helper
def store_head(op: AttentionArguments, row: int, kv_head: int, scratch: Address) -> None:
    """The queries are laid out for `attend`, and the key and value stored."""
    _lay_out_queries(op, row, kv_head, room=scratch)
    if op.stores_kv:
        _store_key_and_value(op, row, kv_head, scratch)


def store(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """An item is one KV head of one row."""
    op = attention_at(arguments)
    row_count = rows_at(op.rows).count
    for item in range(first, end):
        store_head(op, row=item % row_count, kv_head=item // row_count, scratch=scratch)
    return 0


KERNELS = (angles, store)
