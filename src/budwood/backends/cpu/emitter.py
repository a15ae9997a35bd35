"""Vector arithmetic written as Python expressions, which emit LLVM IR for one instruction set."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from budwood.backends.cpu.isa import Isa
from budwood.backends.cpu.records import BFLOAT16, FLOAT32

I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _operator(for_integers: str, for_floats: str = "", comparison: str = "") -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        instruction = getattr(self.builder, for_floats if _element(self.type) == F32 else for_integers)
        operands = self.raw, self.like(other).raw
        return Value(self.builder, instruction(comparison, *operands) if comparison else instruction(*operands))

    return apply


class Value:
    """A scalar or vector. The right operand of an operator may also be a number, or a scalar to spread."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder, self.raw, self.type = builder, raw, raw.type

    __add__ = _operator("add", "fadd")
    __sub__ = _operator("sub", "fsub")
    __mul__ = _operator("mul", "fmul")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("sdiv")
    __mod__ = _operator("srem")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    __lt__ = _operator("icmp_signed", "fcmp_ordered", "<")
    __gt__ = _operator("icmp_signed", "fcmp_ordered", ">")
    signed_shift = _operator("ashr")

    def like(self, other: Any) -> Value:
        if not isinstance(other, Value):
            is_vector = isinstance(self.type, ir.VectorType)
            return Value(self.builder, self.type([other] * self.type.count if is_vector else other))
        return other if other.type == self.type else other.spread(self.type.count)

    def spread(self, count: int) -> Value:
        first = self.builder.insert_element(ir.VectorType(self.type, count)(ir.Undefined), self.raw, I32(0))
        return Value(self.builder, first).shuffle([0] * count)

    def shuffle(self, lanes: Iterable[int]) -> Value:
        order = list(lanes)
        return Value(
            self.builder, self.builder.shuffle_vector(self.raw, self.raw, ir.VectorType(I32, len(order))(order))
        )

    def cast(self, instruction: str, kind: ir.Type) -> Value:
        """Convert each lane to `kind`."""
        target = ir.VectorType(kind, self.type.count) if isinstance(self.type, ir.VectorType) else kind
        return Value(self.builder, getattr(self.builder, instruction)(self.raw, target))

    def view(self, kind: ir.Type) -> Value:
        return Value(self.builder, self.builder.bitcast(self.raw, kind))

    def where(self, condition: Value, otherwise: Any) -> Value:
        return Value(self.builder, self.builder.select(condition.raw, self.raw, self.like(otherwise).raw))

    def at_least(self, other: Any) -> Value:
        """The larger of the two; `other` where this is NaN."""
        return self.where(self > other, other)

    def at_most(self, other: Any) -> Value:
        return self.where(self < other, other)

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine the lanes in a fixed order."""
        value = self
        while (half := value.type.count // 2) > 0:
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return Value(self.builder, self.builder.extract_element(value.raw, I32(0)))


Int = Value  # in a tile's signature: int64, addresses too
Float = Value  # float32


class Variable:
    """A value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self.builder = initial.builder
        block = self.builder.block
        self.builder.position_at_start(self.builder.function.entry_basic_block)
        self.slot = self.builder.alloca(initial.type)
        self.builder.position_at_end(block)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self.builder, self.builder.load(self.slot))

    @value.setter
    def value(self, value: Value) -> None:
        self.builder.store(value.raw, self.slot)


class Emitter:
    def __init__(self, builder: ir.IRBuilder, isa: Isa) -> None:
        self.builder, self.isa, self.lanes = builder, isa, isa.lanes
        self.floats, self.ints = ir.VectorType(F32, isa.lanes), ir.VectorType(I32, isa.lanes)
        self.shorts, self.bytes = ir.VectorType(I16, 2 * isa.lanes), ir.VectorType(I8, 4 * isa.lanes)

    def constant(self, number: Any, kind: ir.Type = I64) -> Value:
        return Value(self.builder, kind(None)).like(number)

    def intrinsic(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        module, name = self.builder.module, f"llvm.{name}"
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = module.globals.get(name) or ir.Function(module, kind, name)
        return Value(self.builder, self.builder.call(function, [argument.raw for argument in arguments]))

    @contextmanager
    def loop(self, start: Value | int, end: Value | int, step: Value | int = 1) -> Iterator[Value]:
        index = Variable(self.constant(start))
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        current = index.value
        self.builder.cbranch((current < end).raw, body, after)
        self.builder.position_at_end(body)
        yield current
        index.value = current + step
        self.builder.branch(test)
        self.builder.position_at_end(after)

    def when(self, condition: Value) -> Any:
        return self.builder.if_then(condition.raw)

    def cases(self, selector: Value, options: Iterable[int]) -> Iterator[int]:
        """Emit the body of a `for` once for each option; `selector` picks one at run time."""
        after = self.builder.append_basic_block()
        switch = self.builder.switch(selector.raw, after)
        for option in options:
            block = self.builder.append_basic_block()
            switch.add_case(I64(option), block)
            self.builder.position_at_end(block)
            yield option
            self.builder.branch(after)
        self.builder.position_at_end(after)

    def load(self, address: Value, kind: ir.Type | None = None) -> Value:
        pointer = self.builder.inttoptr(address.raw, (kind or self.floats).as_pointer())
        return Value(self.builder, self.builder.load(pointer, align=1))

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.raw, self.builder.inttoptr(address.raw, value.type.as_pointer()), align=1)

    def prefetch(self, address: Value) -> None:
        read, second_level, data = (self.constant(flag, I32) for flag in (0, 2, 1))
        self.intrinsic(
            "prefetch.p0", ir.VoidType(), address.cast("inttoptr", I8.as_pointer()), read, second_level, data
        )

    def load_floats(self, address: Value, kind: int) -> Value:
        """A vector of float32 from memory that holds `kind`. Halves must be finite."""
        if kind == FLOAT32:
            return self.load(address)
        bits = self.load(address, ir.VectorType(I16, self.lanes))
        if kind == BFLOAT16:
            return (bits.cast("zext", I32) << 16).view(self.floats)
        if self.isa.converts_halves:
            return bits.cast("bitcast", ir.HalfType()).cast("fpext", F32)
        return ((bits.cast("sext", I32) << 13) & ~0x70000000).view(self.floats) * 2.0**112

    def to_halves(self, value: Value) -> Value:
        if self.isa.converts_halves:
            return value.cast("fptrunc", ir.HalfType())
        bits = (value * 2.0**-112).view(self.ints)
        return (((bits & 0x7FFFFFFF) + 0x1000) >> 13 | (bits >> 16) & 0x8000).cast("trunc", I16)

    def multiply_add(self, first: Value, second: Any, addend: Any) -> Value:
        return self.intrinsic(f"fmuladd.v{self.lanes}f32", self.floats, first, first.like(second), first.like(addend))

    def lane_numbers(self, first: Value) -> Value:
        return Value(self.builder, self.ints(list(range(self.lanes)))) + first.cast("trunc", I32)

    def look_up(self, table: Value, codes: Value) -> Value:
        """Each byte of `codes`, which is under 16, replaced by that byte of `table`."""
        if self.isa.lookup_intrinsic:
            return self.intrinsic(self.isa.lookup_intrinsic, self.bytes, table, codes)
        result = self.bytes(ir.Undefined)
        for lane in map(I32, range(self.bytes.count)):
            byte = self.builder.extract_element(table.raw, self.builder.extract_element(codes.raw, lane))
            result = self.builder.insert_element(result, byte, lane)
        return Value(self.builder, result)

    def dot(self, sums: Value, weights: Value, inputs: Value) -> Value:
        """Add to each 32-bit lane the products of its four bytes. No byte is -128."""
        if self.isa.dot in ("unsigned", "signed"):
            return self.intrinsic(self.isa.dot_intrinsic, self.ints, sums, weights, inputs)
        if self.isa.dot == "pairs":  # moving the weight's sign to the input keeps a pair within 16 bits
            sizes = self.intrinsic("x86.avx2.psign.b", self.bytes, weights, weights)
            signed = self.intrinsic("x86.avx2.psign.b", self.bytes, inputs, weights)
            pairs = self.intrinsic(self.isa.dot_intrinsic, self.shorts, sizes, signed)
            return sums + self.intrinsic("x86.avx2.pmadd.wd", self.ints, pairs, pairs.like(1))
        left, right = weights.view(self.shorts), inputs.view(self.shorts)
        even = (left << 8).signed_shift(8) * (right << 8).signed_shift(8)
        pairs = (even + left.signed_shift(8) * right.signed_shift(8)).view(self.ints)
        return sums + (pairs << 16).signed_shift(16) + pairs.signed_shift(16)


def tile_signature(tile: Callable[..., Value | None]) -> tuple[str, list[str]]:
    """The result and the parameters after the emitter, each as `Int`, `Float` or `None`."""
    signature = inspect.signature(tile)
    return signature.return_annotation, [parameter.annotation for parameter in signature.parameters.values()][1:]


def emit_tiles(tiles: Iterable[Callable[..., Value | None]], isa: Isa) -> ir.Module:
    """A module with one native function for each Python function."""
    module = ir.Module()
    kinds = {"Int": I64, "Float": F32, "None": ir.VoidType()}
    for tile in tiles:
        result, parameters = tile_signature(tile)
        kind = ir.FunctionType(kinds[result], [kinds[parameter] for parameter in parameters])
        function = ir.Function(module, kind, f"budwood_{tile.__name__}")
        builder = ir.IRBuilder(function.append_basic_block())
        returned = tile(Emitter(builder, isa), *(Value(builder, argument) for argument in function.args))
        builder.ret_void() if returned is None else builder.ret(returned.raw)
    return module
