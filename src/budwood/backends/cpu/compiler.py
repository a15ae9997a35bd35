"""Compiles the Numba kernels and one instruction set's tiles into an object file."""

import inspect
import sys
from functools import cache

import numba
from llvmlite import binding

from budwood.backends.cpu import attention_kernels, linear_kernels, walker
from budwood.backends.cpu.emitter import emit_tiles
from budwood.backends.cpu.isa import ISAS, Isa
from budwood.backends.cpu.library import target_machine
from budwood.backends.cpu.native import OPTIONS, TILES

KERNELS = (*walker.KERNELS, *linear_kernels.KERNELS, *attention_kernels.KERNELS)


@cache
def _kernel_sources() -> dict[str, tuple[str, str]]:
    """Each kernel's symbol and IR."""
    sources = {}
    for kernel in KERNELS:
        signature = numba.int64(*[numba.int64] * len(inspect.signature(kernel).parameters))
        compiled = numba.cfunc(signature, **OPTIONS)(kernel)
        sources[f"budwood_{kernel.__name__}"] = compiled.native_name, compiled.inspect_llvm()
    return sources


def compile_object(isa: Isa) -> bytes:
    machine = target_machine(isa)

    def parse(source: str) -> binding.ModuleRef:
        parsed = binding.parse_assembly(source)
        parsed.triple, parsed.data_layout = machine.triple, str(machine.target_data)
        return parsed

    module = parse(str(emit_tiles(TILES, isa)))
    for name, (symbol, source) in _kernel_sources().items():
        kernel = parse(source)
        kernel.get_function(symbol).name = name
        module.link_in(kernel)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in _kernel_sources():
            value.linkage = "internal"
    module.verify()
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


if __name__ == "__main__":
    sys.stdout.buffer.write(compile_object(next(isa for isa in ISAS if isa.name == sys.argv[1])))
