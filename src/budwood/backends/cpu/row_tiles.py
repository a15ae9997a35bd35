"""Vector loops over one row of float32. Rows are padded to whole vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import reduce

from llvmlite import ir

from budwood.backends.cpu.constants import (
    ACTIVATIONS,
    CACHE_LINE_BYTES,
    FLOAT16,
    FLOAT32,
    FLOAT_BYTES,
    LARGEST_HALF,
    LOWEST_SCORE,
    NOTE_BYTES,
    NOTE_SCALE_OFFSET,
    PACKED_CODE_BYTES,
    PACKED_GROUP_BYTES,
    PACKED_ROWS,
    RUN_INPUTS,
    RUN_NOTE_BYTES,
    RUN_NOTES_OFFSET,
    RUNS,
    value_bytes,
)
from budwood.backends.cpu.emitter import (
    ALL_BUT_SIGN,
    F32,
    FRACTION_BITS,
    I8,
    I16,
    I32,
    Address,
    Emitter,
    Float,
    Int,
    Value,
    Variable,
)
from budwood.backends.cpu.records import Summary, offset_of
from budwood.checkpoints.quantize import GROUP, LARGEST_COARSE_LEVEL

ROUNDER = 1.5 * 2**FRACTION_BITS  # adding it to a float leaves the nearest integer in the low bits
EXP_LIMIT = 60.0  # arguments are held within this, which keeps slow subnormals away
EXP_TERMS = 7  # of Taylor's series: enough for a few units in the last place
GELU_CUBIC = 0.044715  # from the definition of GELU's tanh form
ERFC_SCALE = 0.3275911  # with ERFC_TERMS: Abramowitz and Stegun, 7.1.26
ERFC_TERMS = (0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
LARGEST_CODE = 127.0
# For sums in shorts: the most that the sizes of codes may add up to, less what rounding may add to them
LARGEST_SHORT = 2**15 - 1
LARGEST_RUN_SUM = LARGEST_SHORT // LARGEST_COARSE_LEVEL - RUN_INPUTS // 4 - 1  # the half of a run that meets in a short
LARGEST_PAIR_SUM = LARGEST_SHORT // (2 * LARGEST_COARSE_LEVEL) - 2  # two neighbours, whose weights have the offset
LEAST_DIVISOR = 1e-30  # for a group of zeros
LARGEST_STORED = {FLOAT32: 1e30, FLOAT16: LARGEST_HALF}  # in a page
WEIGHT_OFFSET = offset_of(Summary, "weight")  # its peak comes first


def _each_vector(e: Emitter, count: Int) -> AbstractContextManager[Value]:
    """A loop over `count` floats, which gives each vector's offset in bytes."""
    return e.loop(0, count * FLOAT_BYTES, e.vector_bytes)


def nearest_integers(e: Emitter, x: Value, factor: Value) -> Value:
    """To x * factor."""
    rounder = e.constant(ROUNDER, e.floats)
    return e.multiply_add(x, factor, rounder).view(e.ints) - rounder.view(e.ints)


def _polynomial(e: Emitter, x: Value, coefficients: Sequence[float]) -> Value:
    """The constant comes first."""
    *lower, highest = coefficients
    total = x.like(highest)
    for coefficient in reversed(lower):
        total = e.multiply_add(total, x, coefficient)
    return total


def exp(e: Emitter, x: Value) -> Value:
    """As 2**n * exp(rest), where n is a whole number and so is simply added to the exponent."""
    x = x.at_least(-EXP_LIMIT).at_most(EXP_LIMIT)
    rounded = e.multiply_add(x, 1 / math.log(2), ROUNDER)
    rest = e.multiply_add(rounded - ROUNDER, -math.log(2), x)
    series = _polynomial(e, rest, [1 / math.factorial(power) for power in range(EXP_TERMS)])
    return (series.view(e.ints) + (rounded.view(e.ints) << FRACTION_BITS)).view(e.floats)


def _sigmoid(e: Emitter, x: Value) -> Value:
    return x.like(1.0) / (exp(e, x * -1.0) + 1.0)


def _activation(e: Emitter, name: str | None, x: Value) -> Value:
    if name == "silu":
        return x * _sigmoid(e, x)
    if name == "sigmoid":
        return _sigmoid(e, x)
    if name == "gelu_tanh":
        cubic = x * e.multiply_add(x * x, GELU_CUBIC, 1.0)
        return x * _sigmoid(e, cubic * math.sqrt(8 / math.pi))
    if name == "gelu":
        size = x.at_least(x * -1.0) * math.sqrt(0.5)
        series = _polynomial(e, x.like(1.0) / e.multiply_add(size, ERFC_SCALE, 1.0), ERFC_TERMS)
        tail = series * exp(e, size * size * -1.0) * 0.5  # of the normal distribution, beyond |x|
        return x * tail.where(x < 0.0, otherwise=x.like(1.0) - tail)
    return x.at_least(0.0)  # relu


def activate(e: Emitter, activation: Int, x: Address, factor: Address, count: Int, out: Address) -> None:
    """out = activation(x), times `factor` unless that address is 0."""
    for known in e.cases(activation, range(1, len(ACTIVATIONS))):
        with _each_vector(e, count) as offset:
            result = Variable(_activation(e, ACTIVATIONS[known], e.load(x + offset)))
            with e.when(factor > 0):
                result.value = result.value * e.load(factor + offset)
            e.store(out + offset, result.value)


def clamped_gate(e: Emitter, gate: Address, up: Address, limit: Float, slope: Float, count: Int, out: Address) -> None:
    """See `operations.ClampedGate`. NaN stays NaN."""
    highest = limit.spread(e.lanes)
    lowest = highest * -1.0
    with _each_vector(e, count) as offset:
        gates = highest.at_most(e.load(gate + offset))
        ups = lowest.at_least(highest.at_most(e.load(up + offset)))
        e.store(out + offset, gates * _sigmoid(e, gates * slope) * (ups + 1.0))


def add_scaled(e: Emitter, x: Address, factor: Float, addend: Address, count: Int, out: Address) -> None:
    """out = x * factor + addend, unless that address is 0."""
    with _each_vector(e, count) as offset:
        e.store(out + offset, e.multiply_add(e.load(x + offset), factor, _load_or_zero(e, addend, offset)))


def add_products(e: Emitter, x: Address, y: Address, addend: Address, count: Int, out: Address) -> None:
    """out = x * y + addend, unless that address is 0."""
    with _each_vector(e, count) as offset:
        e.store(out + offset, e.multiply_add(e.load(x + offset), e.load(y + offset), _load_or_zero(e, addend, offset)))


def _load_or_zero(e: Emitter, start: Address, offset: Int) -> Value:
    loaded = Variable(e.constant(0.0, e.floats))
    with e.when(start > 0):
        loaded.value = e.load(start + offset)
    return loaded.value


def prefetch(e: Emitter, start: Address, size_bytes: Int) -> None:
    """For kernels, whose sizes are known only as they run. It is harmless at any address."""
    with e.loop(0, size_bytes, CACHE_LINE_BYTES) as offset:
        e.prefetch(start + offset)


def scale_and_shift(e: Emitter, x: Address, scale: Address, shift: Address, count: Int) -> None:
    """x = x * scale + shift, leaving out either whose address is 0."""
    with e.when(scale > 0), _each_vector(e, count) as offset:
        e.store(x + offset, e.load(x + offset) * e.load(scale + offset))
    with e.when(shift > 0), _each_vector(e, count) as offset:
        e.store(x + offset, e.load(x + offset) + e.load(shift + offset))


def standardize(e: Emitter, x: Address, count: Int, centred: Int, epsilon: Float, out: Address) -> None:
    """Scale to a mean square of one, after taking away the mean if `centred`. Padding becomes 0."""
    size = count.cast("sitofp", F32)
    mean = Variable(e.constant(0.0, F32))

    def deviation(index: Value) -> Value:
        difference = e.load(x + index * FLOAT_BYTES) - mean.value
        return difference.where(e.lane_numbers(index) < count.cast("trunc", I32), otherwise=0.0)

    def average(squared: bool) -> Value:
        total = Variable(e.constant(0.0, e.floats))
        with e.loop(0, count, e.lanes) as index:
            value = deviation(index)
            total.value = total.value + (value * value if squared else value)
        return total.value.reduce(Value.__add__) / size

    with e.when(centred > 0):
        mean.value = average(squared=False)
    factor = size.like(1.0) / e.intrinsic("sqrt.f32", F32, average(squared=True) + epsilon)
    with e.loop(0, count, e.lanes) as index:
        e.store(out + index * FLOAT_BYTES, deviation(index) * factor)


def pack_groups(
    e: Emitter, x: Address, first_group: Int, end_group: Int, packed: Address, groups: Int, row: Int, for_nibbles: Int
) -> None:
    """Quantise some of a row's `groups` to int8, each with its own scale. `x` is the first of them."""
    with e.loop(first_group, end_group) as group:
        starts = range(0, GROUP, e.lanes)
        values = [e.load(x + ((group - first_group) * GROUP + start) * FLOAT_BYTES) for start in starts]
        sizes = [value.view(e.ints) & ALL_BUT_SIGN for value in values]  # compared as integers, so that NaN wins
        largest = reduce(Value.at_least, sizes).reduce(Value.at_least).view(F32)
        if e.isa.sums_nibbles_in_shorts:
            bound = _bound_for_shorts([size.view(e.floats) for size in sizes])
            largest = bound.at_least(largest).where(for_nibbles > 0, otherwise=largest)
        factor = largest.like(LARGEST_CODE) / largest.at_least(LEAST_DIVISOR)
        codes = [nearest_integers(e, value, factor) for value in values]
        block = packed + (row // PACKED_ROWS * groups + group) * PACKED_GROUP_BYTES
        for start, vector in zip(starts, codes, strict=True):
            e.store(block + row % PACKED_ROWS * GROUP + start, vector.cast("trunc", I8))
        note = block + row % PACKED_ROWS * NOTE_BYTES + PACKED_CODE_BYTES
        code_sum = reduce(Value.__add__, codes).reduce(Value.__add__)
        e.store(note, code_sum * -e.isa.weight_offset)
        e.store(note + NOTE_SCALE_OFFSET, largest * (1 / LARGEST_CODE))
        run_notes = block + row % PACKED_ROWS * (RUNS * RUN_NOTE_BYTES) + RUN_NOTES_OFFSET
        for run, run_codes in enumerate(_sum_each_run(codes)):
            if e.isa.sums_nibbles_in_shorts:
                correction = (_sum_for_each_short(run_codes) * -e.isa.nibble_offset).cast("trunc", I16)
            else:
                correction = run_codes.reduce(Value.__add__) * -e.isa.nibble_offset
            e.store(run_notes + run * RUN_NOTE_BYTES, correction)


def _sum_each_run(vectors: Sequence[Value]) -> list[Value]:
    """A group's vectors, added up into one for each run."""
    each = len(vectors) // RUNS
    return [reduce(Value.__add__, vectors[start : start + each]) for start in range(0, len(vectors), each)]


def _sum_for_each_short(vector: Value) -> Value:
    """Two sums: of the first two of every four inputs, and of the other two."""
    fours = reduce(Value.__add__, (vector.shuffle(range(start, start + 4)) for start in range(0, vector.type.count, 4)))
    return fours.shuffle([0, 2]) + fours.shuffle([1, 3])


def _bound_for_shorts(sizes: Sequence[Value]) -> Value:
    """If this size got the largest code, no product of a pair could saturate, and no sum of a run could overflow."""
    neighbours = [lane ^ 1 for lane in range(sizes[0].type.count)]
    pair_sums = reduce(Value.at_least, (size + size.shuffle(neighbours) for size in sizes)).reduce(Value.at_least)
    run_sums = reduce(Value.at_least, map(_sum_for_each_short, _sum_each_run(sizes))).reduce(Value.at_least)
    return (pair_sums * (LARGEST_CODE / LARGEST_PAIR_SUM)).at_least(run_sums * (LARGEST_CODE / LARGEST_RUN_SUM))


def copy_packed(e: Emitter, source: Address, source_row: Int, target: Address, target_row: Int, groups: Int) -> None:
    with e.loop(0, groups) as group:
        source_block = source + (source_row // PACKED_ROWS * groups + group) * PACKED_GROUP_BYTES
        target_block = target + (target_row // PACKED_ROWS * groups + group) * PACKED_GROUP_BYTES
        for start, row_bytes in (
            (0, GROUP),
            (PACKED_CODE_BYTES, NOTE_BYTES),
            (RUN_NOTES_OFFSET, RUNS * RUN_NOTE_BYTES),
        ):
            piece = e.load(source_block + source_row % PACKED_ROWS * row_bytes + start, ir.VectorType(I8, row_bytes))
            e.store(target_block + target_row % PACKED_ROWS * row_bytes + start, piece)


def store_finite(e: Emitter, kind: Int, x: Address, count: Int, out: Address) -> None:
    """Convert to `kind`. Pages hold only finite values, since stale ones are later multiplied by 0."""
    for known_kind in e.cases(kind, (FLOAT32, FLOAT16)):
        limit = LARGEST_STORED[known_kind]
        with e.loop(0, count, e.lanes) as index:
            value = e.load(x + index * FLOAT_BYTES).at_least(-limit).at_most(limit)
            e.store(out + index * value_bytes(known_kind), value if known_kind == FLOAT32 else e.to_halves(value))


def soften(
    e: Emitter, scores: Address, count: Int, first_seen: Int, end_seen: Int, cap: Float, summary: Address
) -> None:
    """Turn the scores that are seen into exp(score - peak), and the rest of `count` into 0. Writes their Summary.

    `count` is whole pages.
    """
    e = e.doubled()

    def hide_unseen(start: Value | int, end: Value) -> None:
        with e.loop(start, end, e.lanes) as index:
            lanes = e.lane_numbers(index)
            is_seen = (lanes > (first_seen - 1).cast("trunc", I32)) & (lanes < end_seen.cast("trunc", I32))
            place = scores + index * FLOAT_BYTES
            e.store(place, e.load(place).where(is_seen, otherwise=LOWEST_SCORE))

    with e.when(cap > 0.0), _each_vector(e, count) as offset:
        doubled = e.load(scores + offset) * (cap.like(2.0) / cap)
        tanh = e.multiply_add(_sigmoid(e, doubled), 2.0, -1.0)
        e.store(scores + offset, tanh * cap)
    hide_unseen(0, first_seen.at_most(count))
    hide_unseen(end_seen.at_least(0) & -e.lanes, count)
    peaks = Variable(e.constant(LOWEST_SCORE, e.floats))
    sums = Variable(e.constant(0.0, e.floats))
    with _each_vector(e, count) as offset:
        peaks.value = e.load(scores + offset).at_least(peaks.value)
    peak = peaks.value.reduce(Value.at_least)
    with _each_vector(e, count) as offset:
        score = e.load(scores + offset)
        weights = exp(e, score - peak).where(score > LOWEST_SCORE, otherwise=0.0)
        e.store(scores + offset, weights)
        sums.value = sums.value + weights
    e.store(summary, peak)
    e.store(summary + WEIGHT_OFFSET, sums.value.reduce(Value.__add__))


def fold_span(
    e: Emitter, total: Address, total_summary: Address, partial: Address, partial_summary: Address, count: Int
) -> None:
    """Merge one query's weighted values and Summary over a span into those over the spans before it."""
    total_peak = e.load(total_summary, F32).spread(e.lanes)
    partial_peak = e.load(partial_summary, F32).spread(e.lanes)
    peak = total_peak.at_least(partial_peak)
    total_factor = exp(e, total_peak - peak)
    partial_factor = exp(e, partial_peak - peak)
    with _each_vector(e, count) as offset:
        merged = e.multiply_add(e.load(total + offset), total_factor, e.load(partial + offset) * partial_factor)
        e.store(total + offset, merged)
    total_weight = e.load(total_summary + WEIGHT_OFFSET, F32)
    partial_weight = e.load(partial_summary + WEIGHT_OFFSET, F32)
    weight = e.multiply_add(total_factor, total_weight, partial_factor * partial_weight)
    e.store(total_summary, peak.shuffle([0]))  # all lanes are the same
    e.store(total_summary + WEIGHT_OFFSET, weight.shuffle([0]))


TILES = (
    activate, clamped_gate, add_scaled, add_products, scale_and_shift, standardize, pack_groups, copy_packed,
    store_finite, soften, fold_span, prefetch,
)  # fmt: skip
