"""What Numba kernels are written with: tiles as callable functions, typed pointers and atomics.

Kernels only declare the tiles, so one Numba compilation is linked with the tiles of any instruction set.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from types import ModuleType
from typing import Any, Protocol, TypeVar, cast

import numba
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.core.typing import Signature
from numba.extending import intrinsic

from budwood.backends.cpu import (
    attention_tiles,
    constants,
    dense_tiles,
    matmul_tiles,
    records,
    row_tiles,
    search_tiles,
    wait_tiles,
)
from budwood.backends.cpu.constants import INT64_BYTES
from budwood.backends.cpu.emitter import F32, I8, I16, I32, I64, NATIVE_TYPES, Tile, tile_signature
from budwood.backends.cpu.isa import HOST_FAMILY
from budwood.backends.cpu.records import Address

if HOST_FAMILY == "aarch64":
    # For a processor with SVE, Numba would make loops of scalable vectors, on which our compilation aborts.
    vars(numba.config).update(CPU_NAME="generic", CPU_FEATURES="")

Function = TypeVar("Function", bound=Callable[..., object])
Layout = TypeVar("Layout", covariant=True)
Intrinsic = Callable[..., Any]  # callable only in a kernel, where Numba checks the types

TILES: tuple[Tile, ...] = (
    *matmul_tiles.TILES,
    *dense_tiles.TILES,
    *row_tiles.TILES,
    *attention_tiles.TILES,
    *search_tiles.TILES,
    *wait_tiles.TILES,
)
OPTIONS = {"error_model": "numpy", "_nrt": False}  # no exceptions and no allocation, so no run-time library
_NUMBA_TYPES = {I64: types.int64, F32: types.float32, ir.VoidType(): types.void}


def helper(function: Function) -> Function:
    """Makes a function of integers and records callable from kernels.

    It is compiled once, for its annotations. Left to itself, Numba makes a copy for each constant that it is passed.
    """
    annotations = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    parameters = tuple(types.int64 if kind is int else numba.from_dtype(records.dtype_of(kind)) for kind in annotations)
    return numba.njit(parameters, no_cpython_wrapper=True, no_cfunc_wrapper=True, **OPTIONS)(function)


def _instruction(signature: Signature) -> Callable[[Callable[..., ir.Value]], Intrinsic]:
    """Decorates `emit(builder, ...)`. A kernel calls it without the builder, and its code is emitted in place."""

    def decorate(emit: Callable[..., ir.Value]) -> Intrinsic:
        def generate(context: Any, builder: ir.IRBuilder, _: Signature, arguments: Sequence[ir.Value]) -> ir.Value:
            result = emit(builder, *arguments)
            return context.get_dummy_value() if signature.return_type == types.void else result

        @wraps(emit)  # Numba reads the parameters' names and defaults from this
        def typed(*_arguments: object, **_keywords: object) -> tuple[Signature, Callable[..., ir.Value]]:
            return signature, generate

        return intrinsic(typed)

    return decorate


def _declare(tile: Tile) -> Intrinsic:
    """A call of the tile's native function, which takes the same keywords as the tile."""
    declared = tile_signature(tile)
    result = NATIVE_TYPES[declared.result]
    parameters = [NATIVE_TYPES[name] for name in declared.parameters]
    binding.add_symbol(declared.symbol, 1)  # Numba links its own copy of a kernel, which never runs

    @_instruction(_NUMBA_TYPES[result](*(_NUMBA_TYPES[parameter] for parameter in parameters)))
    @wraps(tile)
    def call(builder: ir.IRBuilder, *arguments: ir.Value) -> ir.Value:
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(result, parameters), declared.symbol)
        return builder.call(function, arguments)

    return call


tiles = ModuleType("tiles")  # Numba resolves a module's attributes while it compiles
vars(tiles).update({tile.__name__: _declare(tile) for tile in TILES})
yield_core = types.ExternalFunction("sched_yield", types.int32())
sleep_microseconds = types.ExternalFunction("usleep", types.int32(types.uint32))
value_bytes = helper(constants.value_bytes)
partial_bytes = helper(constants.partial_bytes)


def _array_reader(element: types.Type, lowered: ir.Type) -> Intrinsic:
    @_instruction(types.CPointer(element)(types.int64))
    def read(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return builder.inttoptr(address, lowered.as_pointer())

    return read


# `floats(address)[index]` reads or writes an array.
floats = _array_reader(types.float32, F32)
int64s = _array_reader(types.int64, I64)
int32s = _array_reader(types.int32, I32)
int16s = _array_reader(types.int16, I16)
int8s = _array_reader(types.int8, I8)


class RecordReader(Protocol[Layout]):
    def __call__(self, address: Address, index: int = 0) -> Layout:
        """The record at an address, or one of an array that starts there. It is a view, not a copy."""


def record_reader(layout: type[Layout]) -> RecordReader[Layout]:
    dtype = records.dtype_of(cast(type, layout))

    @_instruction(numba.from_dtype(dtype)(types.int64, types.int64))
    def read(builder: ir.IRBuilder, address: ir.Value, index: ir.Value = 0) -> ir.Value:
        start = builder.add(address, builder.mul(index, I64(dtype.itemsize)))
        return builder.inttoptr(start, ir.ArrayType(I8, dtype.itemsize).as_pointer())

    return read


rows_at = record_reader(records.RowFields)
slot_at = record_reader(records.Slot)


def _counter(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, I64.as_pointer())


@_instruction(types.int64(types.int64))
def atomic_load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load_atomic(_counter(builder, address), ordering="acquire", align=INT64_BYTES)


@_instruction(types.int64(types.int64, types.int64))
def atomic_add(builder: ir.IRBuilder, address: ir.Value, amount: ir.Value) -> ir.Value:
    """Gives what the counter held before."""
    return builder.atomic_rmw("add", _counter(builder, address), amount, ordering="acq_rel")


@_instruction(types.boolean(types.int64, types.int64, types.int64))
def atomic_replace(builder: ir.IRBuilder, address: ir.Value, old: ir.Value, new: ir.Value) -> ir.Value:
    """Whether the counter still held `old`, and so now holds `new`."""
    found_and_replaced = builder.cmpxchg(
        _counter(builder, address), old, new, ordering="acq_rel", failordering="acquire"
    )
    return builder.extract_value(found_and_replaced, 1)


@_instruction(types.void(*[types.int64] * 7))
def call_kernel(
    builder: ir.IRBuilder, kernel: ir.Value, arguments: ir.Value, scratch: ir.Value, first: ir.Value, end: ir.Value,
    finished: ir.Value, gate: ir.Value,
) -> ir.Value:  # fmt: skip
    operands = (arguments, scratch, first, end, finished, gate)
    kind = ir.FunctionType(I64, [I64] * len(operands))
    return builder.call(builder.inttoptr(kernel, kind.as_pointer()), operands)
