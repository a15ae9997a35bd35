"""What Numba kernels are written with: tiles as callable functions, typed pointers and atomics.

Kernels only declare the tiles, so one Numba compilation is linked with the tiles of any instruction set.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from budwood.backends.cpu import matmul_tiles, row_tiles
from budwood.backends.cpu.emitter import I32, I64, tile_signature

TILES: tuple[Callable[..., Any], ...] = (*matmul_tiles.TILES, *row_tiles.TILES)
OPTIONS = {"error_model": "numpy", "_nrt": False}  # no exceptions and no allocation, so no run-time library

helper = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)


def _declare(tile: Callable[..., Any]) -> Any:
    kinds = {"Int": types.int64, "Float": types.float32, "None": types.void}
    result, parameters = tile_signature(tile)
    binding.add_symbol(f"budwood_{tile.__name__}", 1)  # Numba links its own copy of a kernel, which never runs
    return types.ExternalFunction(f"budwood_{tile.__name__}", kinds[result](*(kinds[name] for name in parameters)))


tiles: Any = ModuleType("tiles")  # Numba resolves a module's attributes while it compiles
vars(tiles).update({tile.__name__: _declare(tile) for tile in TILES})
yield_core = types.ExternalFunction("sched_yield", types.int32())


def _instruction(signature: Any, emit: Callable[..., Any]) -> Any:
    """A function for kernels that emits `emit(builder, *arguments)` in place."""

    def typed(_context: Any, *_arguments: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, given: Any, values: Any) -> Any:
            operands = zip(cgutils.unpack_tuple(builder, values[0]), given.args[0], signature.args, strict=True)
            result = emit(builder, *(context.cast(builder, *operand) for operand in operands))
            return context.get_dummy_value() if signature.return_type == types.void else result

        return signature.return_type(types.StarArgTuple.from_types(_arguments)), generate

    return intrinsic(typed)


def _pointer(element: Any, lowered: ir.Type) -> Any:
    return _instruction(types.CPointer(element)(types.int64), lambda b, at: b.inttoptr(at, lowered.as_pointer()))


def record_reader(dtype: np.dtype) -> Any:
    """A function from (address of a table, index) to that record."""
    record = ir.ArrayType(ir.IntType(8), dtype.itemsize).as_pointer()
    return _instruction(
        numba.from_dtype(dtype)(types.int64, types.int64),
        lambda b, table, index: b.inttoptr(b.add(table, b.mul(index, I64(dtype.itemsize))), record),
    )


floats = _pointer(types.float32, ir.FloatType())
longs = _pointer(types.int64, I64)
words = _pointer(types.int32, I32)
shorts = _pointer(types.int16, ir.IntType(16))


def _word(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, I64.as_pointer())


def _call_kernel(builder: ir.IRBuilder, address: ir.Value, *arguments: ir.Value) -> None:
    builder.call(builder.inttoptr(address, ir.FunctionType(I64, [I64] * len(arguments)).as_pointer()), arguments)


atomic_load = _instruction(types.int64(types.int64), lambda b, at: b.load_atomic(_word(b, at), "acquire", 8))
atomic_add = _instruction(
    types.int64(types.int64, types.int64), lambda b, at, amount: b.atomic_rmw("add", _word(b, at), amount, "acq_rel")
)
atomic_replace = _instruction(
    types.boolean(types.int64, types.int64, types.int64),
    lambda b, at, old, new: b.extract_value(b.cmpxchg(_word(b, at), old, new, "acq_rel", "acquire"), 1),
)
call_kernel = _instruction(types.void(*[types.int64] * 7), _call_kernel)
