"""Kernels that rotate queries and keys, and store keys and values in their pages.

Within a page, each layer and KV head holds its keys as [panel of positions][dimension][position], then its values as
[panel of dimensions][position][dimension]. Both are then weights for the dense tile.

As integer codes they lie the same way, but a pair of dimensions, or of positions, takes the place of each one. Both
keys and values then begin with a scale for each position.
"""

import math

import numpy as np

from budwood.backends.cpu.constants import FLOAT_BYTES, HALF_BYTES, PAGE_SCALE_BYTES
from budwood.backends.cpu.native import (
    floats,
    helper,
    int8s,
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

ROWS_AHEAD = 3  # that `store` prefetches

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
def keys_in(op: AttentionArguments, page: int, kv_head: int) -> Address:
    sequences = sequences_at(op.sequences)
    layer = sequences.kv + page * sequences.page_bytes + op.layer_offset_bytes
    return layer + kv_head * op.head_bytes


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
        if op.key_code_bytes:
            tiles.pack_head(HALF_BYTES, query, op.head_size, out=query, scale=query + op.padded_size * HALF_BYTES)


@helper
def _store_key(op: AttentionArguments, key: Address, keys: Address, place: int, room: Address) -> None:
    panel_width = tiles.panel_width()
    if op.key_code_bytes:
        tiles.pack_head(op.key_code_bytes, key, op.head_size, out=room, scale=keys + place * FLOAT_BYTES)
        keys += PAGE_SCALE_BYTES
    else:
        tiles.store_finite(kind=op.kv_kind, x=key, count=op.head_size, out=room)
    stored_bytes = op.key_code_bytes or value_bytes(op.kv_kind)
    unit_bytes = 2 * stored_bytes if op.key_code_bytes else stored_bytes  # of what lies together
    place_in_panel = place % panel_width
    column = keys + (place - place_in_panel) * op.padded_size * stored_bytes + place_in_panel * unit_bytes
    for unit in range(-(-op.head_size * stored_bytes // unit_bytes)):
        if unit_bytes == FLOAT_BYTES:
            int32s(column)[unit * panel_width] = int32s(room)[unit]
        else:
            int16s(column)[unit * panel_width] = int16s(room)[unit]


@helper
def _store_value(op: AttentionArguments, value: Address, values: Address, place: int, room: Address) -> None:
    panel_width = tiles.panel_width()
    if op.key_code_bytes:
        tiles.pack_head(1, value, op.head_size, out=room, scale=values + place * FLOAT_BYTES)
    for dimension in range(0, op.head_size, panel_width):
        count = min(panel_width, op.head_size - dimension)
        if op.key_code_bytes:
            pair = values + PAGE_SCALE_BYTES + dimension * PAGE_TOKENS + place // 2 * 2 * panel_width
            for index in range(count):
                int8s(pair)[2 * index + place % 2] = int8s(room + dimension)[index]
        else:
            out = values + (dimension * PAGE_TOKENS + place * panel_width) * value_bytes(op.kv_kind)
            tiles.store_finite(kind=op.kv_kind, x=value + dimension * FLOAT_BYTES, count=count, out=out)


@helper
def _store_key_and_value(op: AttentionArguments, row: int, kv_head: int, scratch: Address) -> None:
    sequences = sequences_at(op.sequences)
    qkv = op.qkv + row * op.qkv_row_bytes
    keys = keys_in(op, int64s(sequences.row_pages)[row], kv_head)
    place = int64s(sequences.positions)[row] % PAGE_TOKENS
    head = scratch  # [padded_size]
    room = scratch + op.padded_size * FLOAT_BYTES

    given_keys = qkv + op.key_column * FLOAT_BYTES
    _norm_and_rotate(op, row, given_keys, kv_head, op.kv_heads, norm_slot=op.key_norm_slot, out=head, room=room)
    _store_key(op, head, keys, place, room)

    value = qkv + (op.value_column + kv_head * op.head_size) * FLOAT_BYTES
    if op.normalises_values:
        tiles.standardize(value, count=op.head_size, centred=0, epsilon=op.epsilon, out=head)
        value = head
    _store_value(op, value, keys + op.values_offset_bytes, place, room)


@helper
def store_head(op: AttentionArguments, row: int, kv_head: int, scratch: Address) -> None:
    """The queries are laid out for `attend`, and the key and value stored."""
    _lay_out_queries(op, row, kv_head, room=scratch)
    if op.stores_kv:
        _store_key_and_value(op, row, kv_head, scratch)


@helper
def _prefetch_head(op: AttentionArguments, row: int, kv_head: int) -> None:
    """A head's rows lie too far apart for the processor to fetch them ahead by itself."""
    qkv = op.qkv + row * op.qkv_row_bytes
    head_bytes = op.head_size * FLOAT_BYTES
    tiles.prefetch(qkv + kv_head * op.group_heads * head_bytes, op.group_heads * head_bytes)
    tiles.prefetch(qkv + op.key_column * FLOAT_BYTES + kv_head * head_bytes, head_bytes)
    tiles.prefetch(qkv + op.value_column * FLOAT_BYTES + kv_head * head_bytes, head_bytes)


def store(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """An item is one KV head of one row."""
    op = attention_at(arguments)
    row_count = rows_at(op.rows).count
    for item in range(first, end):
        _prefetch_head(op, row=(item + ROWS_AHEAD) % row_count, kv_head=(item + ROWS_AHEAD) // row_count)
        store_head(op, row=item % row_count, kv_head=item // row_count, scratch=scratch)
    return 0


KERNELS = (angles, store)
