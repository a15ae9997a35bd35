"""This machine's memory bandwidth and peak int8 rate, from loops that do nothing else."""

from __future__ import annotations

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce

import numpy as np
from llvmlite import binding

from budwood.backends.cpu.emitter import Emitter, Int, Value, Variable, emit_tiles
from budwood.backends.cpu.isa import choose_isa
from budwood.backends.cpu.library import target_machine
from budwood.machine import usable_cores

CHAINS = 12  # independent sums, enough to fill the pipelines


def read(e: Emitter, start: Int, size: Int) -> None:
    total = Variable(e.constant(0, e.ints))
    with e.loop(0, size, 64) as at:
        e.prefetch(start + at + 4096)
        total.value = total.value + e.load(start + at, e.ints)
    e.store(start, total.value)


def multiply(e: Emitter, start: Int, count: Int) -> None:
    sums = [Variable(e.load(start + 64 * chain, e.ints)) for chain in range(CHAINS)]
    with e.loop(0, count):
        for total in sums:
            total.value = e.dot(total.value, total.value.view(e.bytes), e.load(start, e.bytes))
    e.store(start, reduce(Value.__add__, (total.value for total in sums)))


@cache
def limits():
    """(bytes a second, int8 multiply-adds a second), on all cores."""
    isa, cores = choose_isa(), usable_cores()
    machine, module = target_machine(isa), binding.parse_assembly(str(emit_tiles((read, multiply), isa)))
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    engine = binding.create_mcjit_compiler(module, machine)
    blocks = [np.ones(2**30 // cores, np.uint8) for _ in range(cores)]

    def best_rate(name, count):
        function = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(
            engine.get_function_address(f"budwood_{name}")
        )
        times = []
        with ThreadPoolExecutor(cores) as pool:
            for _ in range(15):
                started = time.perf_counter()
                list(pool.map(lambda block: function(block.ctypes.data, count), blocks))
                times.append(time.perf_counter() - started)
        return cores * count / min(times)

    return best_rate("read", len(blocks[0]) // 64 * 64), best_rate("multiply", 10**6) * CHAINS * isa.lanes * 4


if __name__ == "__main__":
    print("{:.1f} GB/s, {:.0f} G multiply-adds/s".format(*(limit / 1e9 for limit in limits())))
