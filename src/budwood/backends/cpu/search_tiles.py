"""The search for int4's scales: for each group, the one that keeps the matrix's outputs nearest."""

from __future__ import annotations

from functools import reduce
from itertools import pairwise

from budwood.backends.cpu.constants import FLOAT_BYTES
from budwood.backends.cpu.emitter import F32, I8, Address, Emitter, Value, Variable
from budwood.checkpoints.quantize import GROUP, INT4

# The first guesses, as multiples of the scale that is as large as a group's largest weight. Each has both signs.
LEAST_FACTOR = 0.90
FACTOR_STEP = 0.06
FACTORS = 5
LEAST_SCALE = 1e-20  # for a group of zeros


def _nearest(e: Emitter, x: Value) -> tuple[Value, Value]:
    """The code, and its level. The levels rise, so each midpoint below x adds a step."""
    code = e.constant(0, e.ints)
    level = x.like(INT4.levels[0])
    for lower, higher in pairwise(INT4.levels):
        is_above = x > (lower + higher) / 2
        code = code + is_above.cast("zext", e.ints.element)
        level = level + x.like(higher - lower).where(is_above, otherwise=0.0)
    return code, level


def _inverse(scale: Value) -> Value:
    return scale / (scale * scale).at_least(LEAST_SCALE)


def search_group(e: Emitter, weights: Address, energies: Address, codes: Address, scale: Address) -> None:
    """It makes the sum of energy * error**2 least. Each guess fixes the codes, and least squares then fit the scale."""
    values = [e.load(weights + start * FLOAT_BYTES) for start in range(0, GROUP, e.lanes)]
    largest = reduce(Value.at_least, (value.at_least(value * -1.0) for value in values)).reduce(Value.at_least)

    best_scale = Variable(largest)
    best_gain = Variable(largest.like(0.0))
    with e.loop(0, FACTORS, unrolled=False) as guess, e.loop(-1, 2, 2, unrolled=False) as sign:
        multiple = guess.cast("sitofp", F32) * FACTOR_STEP + LEAST_FACTOR
        factor = _inverse(largest * multiple * sign.cast("sitofp", F32))
        products = Variable(e.constant(0.0, e.floats))
        squares = Variable(e.constant(0.0, e.floats))
        with e.loop(0, GROUP * FLOAT_BYTES, e.vector_bytes, unrolled=False) as offset:
            value = e.load(weights + offset)
            _, level = _nearest(e, value * factor)
            weighted = level * e.load(energies + offset)
            products.value = e.multiply_add(weighted, value, products.value)
            squares.value = e.multiply_add(weighted, level, squares.value)
        product = products.value.reduce(Value.__add__)
        fitted = product / squares.value.reduce(Value.__add__).at_least(LEAST_SCALE)
        gain = product * fitted  # by how much the error is less than that of all zeros
        best_scale.value = fitted.where(gain > best_gain.value, otherwise=best_scale.value)
        best_gain.value = gain.at_least(best_gain.value)

    e.store(scale, best_scale.value)
    factor = _inverse(best_scale.value)
    with e.loop(0, GROUP, e.lanes, unrolled=False) as start:
        code, _ = _nearest(e, e.load(weights + start * FLOAT_BYTES) * factor)
        e.store(codes + start, code.cast("trunc", I8))


TILES = (search_group,)
