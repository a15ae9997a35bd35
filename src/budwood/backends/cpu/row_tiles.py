"""Vector loops over one row of float32. Rows are padded to whole vectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from budwood.backends.cpu.emitter import F32, I8, I32, Emitter, Float, Int, Value, Variable
from budwood.backends.cpu.records import ACTIVATIONS, BLOCK_BYTES, BLOCK_ROWS, FLOAT16, FLOAT32
from budwood.checkpoints.quantize import GROUP

ROUNDER = 1.5 * 2**23  # adding it to a float leaves the nearest integer in the low bits
ERFC = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)  # Abramowitz and Stegun, 7.1.26


def _polynomial(e: Emitter, x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = e.multiply_add(total, x, coefficient)
    return total


def _exp(e: Emitter, x: Value) -> Value:
    """Within a few units in the last place. Arguments are held to ±60, which keeps slow subnormals away."""
    x = x.at_least(-60.0).at_most(60.0)
    rounded = e.multiply_add(x, 1 / math.log(2), ROUNDER)
    rest = e.multiply_add(rounded - ROUNDER, -math.log(2), x)
    series = _polynomial(e, rest, [1 / math.factorial(power) for power in range(7)])
    return (series.view(e.ints) + (rounded.view(e.ints) << 23)).view(e.floats)


def _sigmoid(e: Emitter, x: Value) -> Value:
    return x.like(1.0) / (_exp(e, x * -1.0) + 1.0)


def _activation(e: Emitter, name: str | None, x: Value) -> Value:
    if name == "silu":
        return x * _sigmoid(e, x)
    if name == "gelu_tanh":
        return x * _sigmoid(e, x * e.multiply_add(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi))
    if name == "gelu":
        size = x.at_least(x * -1.0) * math.sqrt(0.5)
        tail = _polynomial(e, x.like(1.0) / e.multiply_add(size, 0.3275911, 1.0), (0.0, *ERFC))
        tail = tail * _exp(e, size * size * -1.0) * 0.5
        return x * tail.where(x < 0.0, x.like(1.0) - tail)
    return x.at_least(0.0)


def activate(e: Emitter, activation: Int, x: Int, factor: Int, count: Int, out: Int) -> None:
    """out = activation(x), times `factor` unless that address is 0."""
    for known in e.cases(activation, range(1, len(ACTIVATIONS))):
        with e.loop(0, count * 4, e.lanes * 4) as at:
            result = Variable(_activation(e, ACTIVATIONS[known], e.load(x + at)))
            with e.when(factor > 0):
                result.value = result.value * e.load(factor + at)
            e.store(out + at, result.value)


def scale_and_shift(e: Emitter, x: Int, scale: Int, shift: Int, count: Int) -> None:
    """x = x * scale + shift, leaving out either whose address is 0."""
    for operand, combine in ((scale, Value.__mul__), (shift, Value.__add__)):
        with e.when(operand > 0), e.loop(0, count * 4, e.lanes * 4) as at:
            e.store(x + at, combine(e.load(x + at), e.load(operand + at)))


def standardize(e: Emitter, x: Int, count: Int, centred: Int, epsilon: Float, out: Int) -> None:
    """Scale to a mean square of one, after taking away the mean if `centred`. Padding becomes 0."""
    size = count.cast("sitofp", F32)
    mean = Variable(e.constant(0.0, F32))

    def deviation(index: Value) -> Value:
        return (e.load(x + index * 4) - mean.value).where(e.lane_numbers(index) < count.cast("trunc", I32), 0.0)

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
        e.store(out + index * 4, deviation(index) * factor)


def pack_groups(e: Emitter, x: Int, first: Int, end: Int, packed: Int, groups: Int, row: Int) -> None:
    """Quantise groups `first` to `end` of a row to int8, each with its own scale. `x` is the first of them."""
    with e.loop(first, end) as group:
        values = [e.load(x + ((group - first) * GROUP + lane) * 4) for lane in range(0, GROUP, e.lanes)]
        sizes = [value.view(e.ints) & 0x7FFFFFFF for value in values]  # compared as integers, so that NaN wins
        largest = reduce(Value.at_least, sizes).reduce(Value.at_least).view(F32)
        factor = largest.like(127.0) / largest.at_least(1e-30)
        rounder = values[0].like(ROUNDER)
        codes = [e.multiply_add(value, factor, rounder).view(e.ints) - rounder.view(e.ints) for value in values]
        block = packed + (row // BLOCK_ROWS * groups + group) * BLOCK_BYTES
        for index, vector in enumerate(codes):
            e.store(block + row % BLOCK_ROWS * GROUP + index * e.lanes, vector.cast("trunc", I8))
        notes = block + row % BLOCK_ROWS * 8 + BLOCK_ROWS * GROUP
        e.store(notes, reduce(Value.__add__, codes).reduce(Value.__add__) * -e.isa.weight_offset)
        e.store(notes + 4, largest * (1 / 127))


def store_finite(e: Emitter, kind: Int, x: Int, count: Int, out: Int) -> None:
    """Convert to `kind`. Pages hold only finite values, since stale ones are later multiplied by 0."""
    for known in e.cases(kind, (FLOAT32, FLOAT16)):
        limit, size = (1e30, 4) if known == FLOAT32 else (65504.0, 2)
        with e.loop(0, count, e.lanes) as index:
            value = e.load(x + index * 4).at_least(-limit).at_most(limit)
            e.store(out + index * size, value if known == FLOAT32 else e.to_halves(value))


def soften(e: Emitter, scores: Int, count: Int, first: Int, end: Int, cap: Float, summary: Int) -> None:
    """Turn scores[first:end] into exp(score - peak), and the rest of `count` into 0. summary = (peak, sum)."""

    def visible(index: Value) -> Value:
        lanes = e.lane_numbers(index)
        return (lanes > (first - 1).cast("trunc", I32)) & (lanes < end.cast("trunc", I32))

    with e.when(cap > 0.0), e.loop(0, count * 4, e.lanes * 4) as at:
        tanh = e.multiply_add(_sigmoid(e, e.load(scores + at) * (cap.like(2.0) / cap)), 2.0, -1.0)
        e.store(scores + at, tanh * cap)
    peaks, sums = Variable(e.constant(-1e38, e.floats)), Variable(e.constant(0.0, e.floats))
    with e.loop(0, count, e.lanes) as index:
        peaks.value = e.load(scores + index * 4).where(visible(index), -1e38).at_least(peaks.value)
    peak = peaks.value.reduce(Value.at_least)
    with e.loop(0, count, e.lanes) as index:
        weight = _exp(e, e.load(scores + index * 4) - peak).where(visible(index), 0.0)
        e.store(scores + index * 4, weight)
        sums.value = sums.value + weight
    e.store(summary, peak)
    e.store(summary + 4, sums.value.reduce(Value.__add__))


def fold_span(e: Emitter, total: Int, total_summary: Int, part: Int, part_summary: Int, count: Int) -> None:
    """Merge one span's weighted values and (peak, sum) into those of the spans before it."""
    peaks = [e.load(summary, F32).spread(e.lanes) for summary in (total_summary, part_summary)]
    peak = peaks[0].at_least(peaks[1])
    old, new = (_exp(e, each - peak) for each in peaks)
    with e.loop(0, count * 4, e.lanes * 4) as at:
        e.store(total + at, e.multiply_add(e.load(total + at), old, e.load(part + at) * new))
    weight = e.multiply_add(old, e.load(total_summary + 4, F32), new * e.load(part_summary + 4, F32))
    e.store(total_summary, peak.shuffle([0]))
    e.store(total_summary + 4, weight.shuffle([0]))


TILES = (activate, scale_and_shift, standardize, pack_groups, store_finite, soften, fold_span)
