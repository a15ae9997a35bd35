"""Compiles the Numba kernels and one instruction set's tiles into an object file."""

import inspect
import sys
from functools import cache
from typing import NamedTuple

import numba
from llvmlite import binding

from budwood.backends.cpu import (
    attention_kernels,
    calibration_kernels,
    expert_kernels,
    kv_kernels,
    linear_kernels,
    recurrent_kernels,
    row_kernels,
    walker,
)
from budwood.backends.cpu.constants import symbol_of
from budwood.backends.cpu.emitter import emit_tiles
from budwood.backends.cpu.isa import ISAS, Isa
from budwood.backends.cpu.library import target_machine
from budwood.backends.cpu.native import OPTIONS, TILES

KERNELS = (
    *walker.KERNELS,
    *row_kernels.KERNELS,
    *linear_kernels.KERNELS,
    *kv_kernels.KERNELS,
    *attention_kernels.KERNELS,
    *recurrent_kernels.KERNELS,
    *expert_kernels.KERNELS,
    *calibration_kernels.KERNELS,
)


class _Compiled(NamedTuple):
    numba_symbol: str
    source: str  # LLVM IR


@cache
def _compiled_kernels() -> dict[str, _Compiled]:
    """By the symbol that each is to have."""
    kernels = {}
    for kernel in KERNELS:
        parameters = [numba.int64 for _ in inspect.signature(kernel).parameters]
        compiled = numba.cfunc(numba.int64(*parameters), **OPTIONS)(kernel)
        kernels[symbol_of(kernel.__name__)] = _Compiled(compiled.native_name, compiled.inspect_llvm())
    return kernels


def compile_object(isa: Isa) -> bytes:
    machine = target_machine(isa)

    def parse(source: str) -> binding.ModuleRef:
        parsed = binding.parse_assembly(source)
        parsed.triple = machine.triple
        parsed.data_layout = str(machine.target_data)
        return parsed

    module = parse(str(emit_tiles(TILES, isa)))
    for symbol, compiled in _compiled_kernels().items():
        kernel = parse(compiled.source)
        kernel.get_function(compiled.numba_symbol).name = symbol
        module.link_in(kernel)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in _compiled_kernels():
            value.linkage = "internal"  # so that tiles and helpers can be inlined and dropped
    module.verify()
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


if __name__ == "__main__":
    by_name = {isa.name: isa for isa in ISAS}
    sys.stdout.buffer.write(compile_object(by_name[sys.argv[1]]))
