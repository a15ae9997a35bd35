"""Kernels for the mixers that keep a state in place of KV: short convolutions and the gated delta rule.

They take one position after another, so a result never depends on how a sequence was cut into chunks.
An item owns some columns of one sequence's state, and keeps the chunk's inputs in the ring once it has used the old.
"""

import math

import numpy as np

from budwood.backends.cpu.constants import FLOAT_BYTES, SILU
from budwood.backends.cpu.native import floats, helper, int64s, record_reader, tiles
from budwood.backends.cpu.records import Address, RecurrenceFields, RecurrentArguments, RecurrentChunk, Snapshot
from budwood.backends.cpu.row_kernels import copy_floats, slot_of_row
from budwood.checkpoints.quantize import GROUP

FIRST_FACTOR, SECOND_FACTOR, OUTER_FACTOR = range(3)  # the parts of a convolution's input
QUERIES, KEYS, VALUES, STRENGTHS, DECAYS, GATES = range(6)  # and of a delta net's
LENGTH_EPSILON = 1e-6  # under the root of a query's or key's length
SOFTPLUS_LINEAR_FROM = 20.0
FASTEST_DECAY = 60.0  # in the exponent, which keeps slow subnormals away

recurrent_at = record_reader(RecurrentArguments)
recurrences_at = record_reader(RecurrenceFields)
chunk_at = record_reader(RecurrentChunk)
snapshot_at = record_reader(Snapshot)


@helper
def _padded_bytes(count: int) -> int:
    return -(-count // GROUP) * GROUP * FLOAT_BYTES


@helper
def _ring_row(op: RecurrentArguments, page: Address, position: int) -> Address:
    return page + op.layer_offset_bytes + position % op.ring_rows * op.ring_row_bytes


@helper
def _input(op: RecurrentArguments, chunk: RecurrentChunk, position: int, part: int, column: int) -> Address:
    """From this step's rows, or from the ring for an earlier position."""
    offset = (int64s(op.part_columns)[part] + column) * FLOAT_BYTES
    if position >= chunk.first_position:
        return op.x + (chunk.first_row + position - chunk.first_position) * op.x_row_bytes + offset
    return (_ring_row(op, chunk.page, position) if position >= 0 else op.zeros) + offset


@helper
def _keep_inputs(op: RecurrentArguments, chunk: RecurrentChunk, part: int, column: int, count: int) -> None:
    """Some columns of the last rows: first in each snapshot's ring, then in the chunk's own."""
    offset = (int64s(op.part_columns)[part] + column) * FLOAT_BYTES
    for index in range(chunk.snapshot_count):
        snapshot = snapshot_at(chunk.snapshots, index)
        for position in range(max(0, snapshot.position - op.taps + 1), snapshot.position):
            kept = _ring_row(op, snapshot.page, position) + offset
            copy_floats(_input(op, chunk, position, part, column), target=kept, count=count)
    for position in range(max(chunk.first_position, chunk.end_position - op.ring_rows), chunk.end_position):
        kept = _ring_row(op, chunk.page, position) + offset
        copy_floats(_input(op, chunk, position, part, column), target=kept, count=count)


def convolve(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """An item is one group of channels for one sequence."""
    op = recurrent_at(arguments)
    groups = -(-op.channels // GROUP)
    product = scratch
    total = scratch + GROUP * FLOAT_BYTES
    for item in range(first, end):
        chunk = chunk_at(recurrences_at(op.recurrences).chunks, item // groups)
        column = item % groups * GROUP
        slot = slot_of_row(op.rows, chunk.first_row, op.weights_slot)
        for position in range(chunk.first_position, chunk.end_position):
            addend = slot.bias + column * FLOAT_BYTES if slot.bias else 0
            for tap in range(op.taps):
                source = position - op.taps + 1 + tap
                first_factor = _input(op, chunk, source, FIRST_FACTOR, column)
                second_factor = _input(op, chunk, source, SECOND_FACTOR, column)
                weights = slot.scale + tap * _padded_bytes(op.channels) + column * FLOAT_BYTES
                tiles.add_products(first_factor, second_factor, addend=0, count=GROUP, out=product)
                tiles.add_products(product, weights, addend=addend, count=GROUP, out=total)
                addend = total
            row = chunk.first_row + position - chunk.first_position
            out = op.out + row * op.out_row_bytes + column * FLOAT_BYTES
            tiles.add_products(total, _input(op, chunk, position, OUTER_FACTOR, column), addend=0, count=GROUP, out=out)
        _keep_inputs(op, chunk, FIRST_FACTOR, column, count=GROUP)
        _keep_inputs(op, chunk, SECOND_FACTOR, column, count=GROUP)
    return 0


@helper
def _convolve_head(
    op: RecurrentArguments, chunk: RecurrentChunk, position: int, part: int, head: int, out: Address
) -> None:
    """A query, key or value. The weights' channels are those three parts, with no gaps."""
    size = op.value_size if part == VALUES else op.key_size
    channel = part * op.key_heads * op.key_size + head * size
    weights = slot_of_row(op.rows, chunk.first_row, op.weights_slot).scale + channel * FLOAT_BYTES
    for tap in range(op.taps):
        x = _input(op, chunk, position - op.taps + 1 + tap, part, head * size)
        tiles.add_products(x, weights + tap * _padded_bytes(op.channels), addend=out if tap else 0, count=size, out=out)
    tiles.activate(activation=SILU, x=out, factor=0, count=size, out=out)
    if part != VALUES:  # a key gets the length 1, and a query that over the root of its size
        tiles.standardize(out, count=size, centred=0, epsilon=np.float32(LENGTH_EPSILON / size), out=out)
        factor = 1 / math.sqrt(size) if part == KEYS else 1 / size
        tiles.add_scaled(out, factor=np.float32(factor), addend=0, count=size, out=out)


@helper
def _decay(op: RecurrentArguments, chunk: RecurrentChunk, position: int, head: int) -> float:
    bias = floats(slot_of_row(op.rows, chunk.first_row, op.decay_bias_slot).scale)[head]
    log_rate = floats(slot_of_row(op.rows, chunk.first_row, op.log_rate_slot).scale)[head]
    duration = floats(_input(op, chunk, position, DECAYS, head))[0] + bias
    if duration < SOFTPLUS_LINEAR_FROM:
        duration = math.log1p(math.exp(duration))
    return math.exp(-min(math.exp(log_rate) * duration, FASTEST_DECAY))


@helper
def _gate_answer(op: RecurrentArguments, chunk: RecurrentChunk, position: int, head: int, answer: Address) -> None:
    size = op.value_size
    row = chunk.first_row + position - chunk.first_position
    tiles.standardize(answer, count=size, centred=0, epsilon=op.epsilon, out=answer)
    tiles.scale_and_shift(answer, scale=slot_of_row(op.rows, row, op.norm_slot).scale, shift=0, count=size)
    gates = _input(op, chunk, position, GATES, head * size)
    tiles.activate(activation=SILU, x=gates, factor=answer, count=size, out=answer)
    copy_floats(answer, target=op.out + row * op.out_row_bytes + head * size * FLOAT_BYTES, count=size)


@helper
def _run_head(op: RecurrentArguments, chunk: RecurrentChunk, key_head: int, head: int, scratch: Address) -> None:
    """Replays the guesses that proved right, then takes the chunk's rows. New guesses work on a copy of the matrix."""
    query = scratch
    key = query + _padded_bytes(op.key_size)
    value = key + _padded_bytes(op.key_size)
    answer = value + _padded_bytes(op.value_size)
    spare_matrix = answer + _padded_bytes(op.value_size)
    matrix_floats = op.matrix_bytes // FLOAT_BYTES
    matrix_offset = op.layer_offset_bytes + op.ring_rows * op.ring_row_bytes + head * op.matrix_bytes
    matrix = chunk.page + matrix_offset
    if chunk.state_position == 0:
        for index in range(matrix_floats):
            floats(matrix)[index] = 0

    for position in range(chunk.state_position, chunk.end_position):
        if position == chunk.certain_end:
            copy_floats(matrix, target=spare_matrix, count=matrix_floats)
            matrix = spare_matrix
        _convolve_head(op, chunk, position, QUERIES, key_head, out=query)
        _convolve_head(op, chunk, position, KEYS, key_head, out=key)
        _convolve_head(op, chunk, position, VALUES, head, out=value)
        strength = 1 / (1 + math.exp(-floats(_input(op, chunk, position, STRENGTHS, head))[0]))
        tiles.delta_step(
            matrix,
            query=query,
            key=key,
            value=value,
            key_size=op.key_size,
            value_size=op.value_size,
            decay=np.float32(_decay(op, chunk, position, head)),
            strength=np.float32(strength),
            out=answer,
        )
        if position >= chunk.first_position:
            _gate_answer(op, chunk, position, head, answer)
        for index in range(chunk.snapshot_count):
            snapshot = snapshot_at(chunk.snapshots, index)
            if snapshot.position == position + 1:
                copy_floats(matrix, target=snapshot.page + matrix_offset, count=matrix_floats)


def delta_net(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """An item is one key head of one sequence, with the value heads that share it."""
    op = recurrent_at(arguments)
    group_heads = op.value_heads // op.key_heads
    for item in range(first, end):
        chunk = chunk_at(recurrences_at(op.recurrences).chunks, item // op.key_heads)
        key_head = item % op.key_heads
        first_head = key_head * group_heads
        for head in range(first_head, first_head + group_heads):
            _run_head(op, chunk, key_head, head, scratch)
        _keep_inputs(op, chunk, QUERIES, column=key_head * op.key_size, count=op.key_size)
        _keep_inputs(op, chunk, KEYS, column=key_head * op.key_size, count=op.key_size)
        _keep_inputs(op, chunk, VALUES, column=first_head * op.value_size, count=group_heads * op.value_size)
        _keep_inputs(op, chunk, STRENGTHS, column=first_head, count=group_heads)
        _keep_inputs(op, chunk, DECAYS, column=first_head, count=group_heads)
    return 0


KERNELS = (convolve, delta_net)
