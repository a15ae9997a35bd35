"""The sum behind log-probabilities, as one pass of vector code. In NumPy it takes four passes, and most of their cost.

It is small enough to compile on first use, so a GPU's host does not need the CPU back end's kernels.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from llvmlite import binding

from budwood.backends.cpu.constants import FLOAT_BYTES, symbol_of
from budwood.backends.cpu.emitter import F32, Address, Emitter, Float, Int, Value, Variable, emit_tiles
from budwood.backends.cpu.isa import choose_isa
from budwood.backends.cpu.library import target_machine
from budwood.backends.cpu.row_tiles import exp

BLOCK_SCORES = 512  # are summed by themselves first, so that small terms are not lost beside a large sum

# A call keeps the GIL: it is far shorter than the wait to get that back.
_Native = ctypes.PYFUNCTYPE(ctypes.c_float, ctypes.c_int64, ctypes.c_int64, ctypes.c_float)


def sum_exponentials(e: Emitter, scores: Address, length: Int, highest: Float) -> Float:
    in_vectors = length - length % e.lanes
    sums = Variable(e.constant(0.0, e.floats))
    with e.loop(0, in_vectors, BLOCK_SCORES, unrolled=False) as block:
        block_sums = Variable(e.constant(0.0, e.floats))
        with e.loop(block, (block + BLOCK_SCORES).at_most(in_vectors), e.lanes, unrolled=False) as first:
            block_sums.value += exp(e, e.load(scores + first * FLOAT_BYTES) - highest)
        sums.value += block_sums.value
    with e.loop(in_vectors, length, unrolled=False) as token:
        exponent = e.load(scores + token * FLOAT_BYTES, F32) - highest
        sums.value += exp(e, exponent.spread(e.lanes)) * (1 / e.lanes)
    return sums.value.reduce(Value.__add__)


class _Compiled(NamedTuple):
    code: binding.ExecutionEngine  # keeps the function alive
    function: Callable[[int, int, float], float]


@cache
def _compiled() -> _Compiled:
    isa = choose_isa()
    machine = target_machine(isa)
    module = binding.parse_assembly(str(emit_tiles([sum_exponentials], isa)))
    module.triple = machine.triple
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    code = binding.create_mcjit_compiler(module, machine)
    code.finalize_object()
    return _Compiled(code, _Native(code.get_function_address(symbol_of(sum_exponentials.__name__))))


def sum_of_exponentials(scores: np.ndarray, highest: float) -> float:
    """Of `scores - highest`."""
    scores = np.ascontiguousarray(scores, np.float32)
    compiled = _compiled()
    return compiled.function(scores.ctypes.data, len(scores), highest)
