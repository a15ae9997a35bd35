"""This machine's memory bandwidth and peak int8 rate, from loops that do nothing else."""

from __future__ import annotations

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from typing import NamedTuple

import numpy as np
from llvmlite import binding

from budwood.backends.cpu.constants import CACHE_LINE_BYTES, symbol_of
from budwood.backends.cpu.dense_tiles import PREFETCH_BYTES
from budwood.backends.cpu.emitter import Address, Emitter, Int, Value, Variable, emit_tiles
from budwood.backends.cpu.isa import choose_isa
from budwood.backends.cpu.library import target_machine
from budwood.backends.cpu.matmul_tiles import DOT_BYTES
from budwood.machine import usable_cores

CHAINS = 12  # independent sums, enough to fill the pipelines
READ_BYTES = 2**30  # by all cores together: far more than any cache holds
MULTIPLY_ROUNDS = 5 * 10**6
REPEATS = 20  # in one try. A scheduler may keep threads that are busy for only a moment on one core.
TRIES = 3  # of which the fastest counts
_Loop = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)


class Limits(NamedTuple):
    """On all cores."""

    bytes_a_second: float
    multiply_adds_a_second: float  # of int8

    def __str__(self):
        return f"{self.bytes_a_second / 1e9:.1f} GB/s, {self.multiply_adds_a_second / 1e9:.0f} G multiply-adds/s"


def read(e: Emitter, start: Address, size_bytes: Int) -> None:
    total = Variable(e.constant(0, e.ints))
    with e.loop(0, size_bytes, CACHE_LINE_BYTES) as offset:
        e.prefetch(start + offset + PREFETCH_BYTES)
        total.value = total.value + e.load(start + offset, e.ints)
    e.store(start, total.value)


def multiply(e: Emitter, start: Address, rounds: Int) -> None:
    sums = [Variable(e.load(start + chain * CACHE_LINE_BYTES, e.ints)) for chain in range(CHAINS)]
    with e.loop(0, rounds):
        for total in sums:
            total.value = e.dot(total.value, total.value.view(e.bytes), e.load(start, e.bytes))
    e.store(start, reduce(Value.__add__, (total.value for total in sums)))


@cache
def limits():
    isa = choose_isa()
    cores = usable_cores()
    machine = target_machine(isa)
    module = binding.parse_assembly(str(emit_tiles((read, multiply), isa)))
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    engine = binding.create_mcjit_compiler(module, machine)
    block_bytes = READ_BYTES // cores // CACHE_LINE_BYTES * CACHE_LINE_BYTES
    blocks = [np.ones(block_bytes, np.uint8) for _ in range(cores)]

    def best_rate(name, count):
        loop = _Loop(engine.get_function_address(symbol_of(name)))

        def repeat(block):
            for _ in range(REPEATS):
                loop(block.ctypes.data, count)

        seconds = []
        with ThreadPoolExecutor(cores) as pool:
            for _ in range(TRIES):
                started = time.perf_counter()
                list(pool.map(repeat, blocks))
                seconds.append(time.perf_counter() - started)
        return cores * REPEATS * count / min(seconds)

    round_multiply_adds = CHAINS * isa.lanes * DOT_BYTES
    return Limits(
        bytes_a_second=best_rate("read", block_bytes),
        multiply_adds_a_second=best_rate("multiply", MULTIPLY_ROUNDS) * round_multiply_adds,
    )


if __name__ == "__main__":
    print(limits())
