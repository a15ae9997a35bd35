"""Vector arithmetic written as Python expressions, which emit LLVM IR for one instruction set."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import NamedTuple

from llvmlite import ir

from budwood.backends.cpu.constants import BFLOAT16, CACHE_LINE_BYTES, FLOAT32, FLOAT_BYTES, symbol_of
from budwood.backends.cpu.isa import Isa

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()

ALL_BUT_SIGN = 0x7FFFFFFF  # of a float32
FRACTION_BITS = 23
# Between float16 and float32, where no instruction does it
HALF_SHIFT = 13  # float32 has this many more bits of fraction
HALF_REBIAS = 2.0**112  # the biases of the exponents are 127 and 15
HALF_SIGN = 0x8000
EXTRA_EXPONENT_BITS = 0x70000000


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _operator(for_integers: str, for_floats: str = "", comparison: str = "") -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        instruction = getattr(self.builder, for_floats if _element(self.type) == F32 else for_integers)
        right = self.like(other).raw
        if comparison:
            return Value(self.builder, instruction(comparison, self.raw, right))
        return Value(self.builder, instruction(self.raw, right))

    return apply


class Value:
    """A scalar or vector. The right operand of an operator may also be a number, or a scalar to spread."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder = builder
        self.raw = raw
        self.type = raw.type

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

    def like(self, other: Operand) -> Value:
        """`other` as a value of this one's type."""
        if not isinstance(other, Value):
            is_vector = isinstance(self.type, ir.VectorType)
            return Value(self.builder, self.type([other] * self.type.count if is_vector else other))
        return other if other.type == self.type else other.spread(self.type.count)

    def spread(self, count: int) -> Value:
        first = self.builder.insert_element(ir.VectorType(self.type, count)(ir.Undefined), self.raw, I32(0))
        return Value(self.builder, first).shuffle([0] * count)

    def shuffle(self, lanes: Iterable[int]) -> Value:
        order = list(lanes)
        mask = ir.VectorType(I32, len(order))(order)
        return Value(self.builder, self.builder.shuffle_vector(self.raw, self.raw, mask))

    def cast(self, instruction: str, kind: ir.Type) -> Value:
        """Convert each lane to `kind`."""
        target = ir.VectorType(kind, self.type.count) if isinstance(self.type, ir.VectorType) else kind
        return Value(self.builder, getattr(self.builder, instruction)(self.raw, target))

    def view(self, kind: ir.Type) -> Value:
        """The same bits as another type."""
        return Value(self.builder, self.builder.bitcast(self.raw, kind))

    def where(self, condition: Value, otherwise: Operand) -> Value:
        return Value(self.builder, self.builder.select(condition.raw, self.raw, self.like(otherwise).raw))

    def at_least(self, other: Operand) -> Value:
        """The larger of the two; `other` where this is NaN."""
        return self.where(self > other, other)

    def at_most(self, other: Operand) -> Value:
        return self.where(self < other, other)

    def reduce(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine the lanes in a fixed order."""
        value = self
        while value.type.count > 1:
            half = value.type.count // 2
            value = combine(value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        return Value(self.builder, self.builder.extract_element(value.raw, I32(0)))


Operand = Value | float

# In a tile's signature, these names give the native types.
Int = Value  # int64
Address = Value  # int64
Float = Value  # float32
NATIVE_TYPES = {"Int": I64, "Address": I64, "Float": F32, "None": ir.VoidType()}

Tile = Callable[..., Value | None]  # takes an Emitter first, and emits the body of one native function


class Variable:
    """A value that changes in a loop. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self.builder = initial.builder
        block = self.builder.block
        self.builder.position_at_start(self.builder.function.entry_basic_block)
        self._storage = self.builder.alloca(initial.type)
        self.builder.position_at_end(block)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self.builder, self.builder.load(self._storage))

    @value.setter
    def value(self, value: Value) -> None:
        self.builder.store(value.raw, self._storage)


class Emitter:
    """Control flow, memory and intrinsics. Tiles call it `e`. Python's own `for` and `if` run while emitting."""

    def __init__(self, builder: ir.IRBuilder, isa: Isa) -> None:
        self.builder = builder
        self.isa = isa
        self.lanes = isa.lanes
        self.vector_bytes = isa.lanes * FLOAT_BYTES
        # One vector register, seen as each type
        self.floats = ir.VectorType(F32, isa.lanes)
        self.ints = ir.VectorType(I32, isa.lanes)
        self.shorts = ir.VectorType(I16, 2 * isa.lanes)
        self.bytes = ir.VectorType(I8, self.vector_bytes)

    def doubled(self) -> Emitter:
        """For floats in pairs of registers, so that two long chains of arithmetic overlap."""
        return Emitter(self.builder, replace(self.isa, lanes=2 * self.lanes))

    def constant(self, number: Operand, kind: ir.Type = I64) -> Value:
        return Value(self.builder, kind(None)).like(number)

    def intrinsic(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        module = self.builder.module
        symbol = f"llvm.{name}"
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        function = module.globals.get(symbol) or ir.Function(module, kind, symbol)
        return Value(self.builder, self.builder.call(function, [argument.raw for argument in arguments]))

    @contextmanager
    def loop(
        self, start: Value | int, end: Value | int, step: Value | int = 1, unrolled: bool = True
    ) -> Iterator[Value]:
        """LLVM may unroll it, unless it is told not to."""
        index = Variable(self.constant(start))
        test, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        current = index.value
        self.builder.cbranch((current < end).raw, body, after)
        self.builder.position_at_end(body)
        yield current
        index.value = current + step
        back = self.builder.branch(test)
        if not unrolled:
            module = self.builder.module
            hints = module.add_metadata([module.add_metadata(["llvm.loop.unroll.disable"]), str(len(module.metadata))])
            hints.operands = (hints, hints.operands[0])  # a loop's hints must start with themselves
            back.set_metadata("llvm.loop", hints)
        self.builder.position_at_end(after)

    def when(self, condition: Value) -> AbstractContextManager[object]:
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

    def prefetch(self, start: Value, size_bytes: int = CACHE_LINE_BYTES) -> None:
        read, second_level, data = (self.constant(flag, I32) for flag in (0, 2, 1))
        for offset in range(0, size_bytes, CACHE_LINE_BYTES):
            pointer = (start + offset).cast("inttoptr", I8.as_pointer())
            self.intrinsic("prefetch.p0", ir.VoidType(), pointer, read, second_level, data)

    def load_floats(self, address: Value, kind: int) -> Value:
        """A vector of float32 from memory that holds `kind`. Halves must be finite."""
        if kind == FLOAT32:
            return self.load(address)
        bits = self.load(address, ir.VectorType(I16, self.lanes))
        if kind == BFLOAT16:
            return (bits.cast("zext", I32) << 16).view(self.floats)
        if self.isa.converts_halves:
            return bits.cast("bitcast", ir.HalfType()).cast("fpext", F32)
        shifted = bits.cast("sext", I32) << HALF_SHIFT
        return (shifted & ~EXTRA_EXPONENT_BITS).view(self.floats) * HALF_REBIAS

    def to_halves(self, value: Value) -> Value:
        if self.isa.converts_halves:
            return value.cast("fptrunc", ir.HalfType())
        bits = (value * (1 / HALF_REBIAS)).view(self.ints)
        rounding = 1 << (HALF_SHIFT - 1)
        magnitude = ((bits & ALL_BUT_SIGN) + rounding) >> HALF_SHIFT
        sign = (bits >> 16) & HALF_SIGN
        return (magnitude | sign).cast("trunc", I16)

    def multiply_add(self, first: Value, second: Operand, addend: Operand) -> Value:
        return self.intrinsic(f"fmuladd.v{self.lanes}f32", self.floats, first, first.like(second), first.like(addend))

    def lane_numbers(self, first: Value) -> Value:
        """first, first + 1, and so on."""
        return Value(self.builder, self.ints(list(range(self.lanes)))) + first.cast("trunc", I32)

    def look_up(self, table: Value, codes: Value) -> Value:
        """Each byte of `codes`, which is under 16, replaced by that byte of `table`."""
        if self.isa.lookup_intrinsic:
            return self.intrinsic(self.isa.lookup_intrinsic, self.bytes, table, codes)
        result = self.bytes(ir.Undefined)
        for lane in map(I32, range(self.bytes.count)):
            code = self.builder.extract_element(codes.raw, lane)
            byte = self.builder.extract_element(table.raw, code)
            result = self.builder.insert_element(result, byte, lane)
        return Value(self.builder, result)

    def pinned(self, vector: Value) -> Value:
        """The same value, which must be complete here and in an x86 register. It costs no instruction.

        Left to itself, LLVM regroups an unrolled sum, and then holds more values than there are registers.
        """
        kind = ir.FunctionType(vector.type, [vector.type])
        return Value(self.builder, self.builder.asm(kind, "", "=x,0", [vector.raw], side_effect=True))

    def short_dot(self, sums: Value, weights: Value, inputs: Value) -> Value:
        """Add to each 16-bit lane the products of its two bytes, and wrap around. The weights are unsigned."""
        pairs = self.intrinsic(self.isa.dot_intrinsic, self.shorts, weights, inputs)
        return self.pinned((sums.view(self.shorts) + pairs).view(self.ints))

    def add_shorts(self, shorts: Value) -> Value:
        """The sum of the two in each 32-bit lane."""
        shorts = shorts.view(self.shorts)
        return self.pair_products(shorts, shorts.like(1))

    def pair_products(self, first: Value, second: Value) -> Value:
        """For each 32-bit lane, the sum of the products of its two shorts."""
        return self.intrinsic(self.isa.pair_intrinsic, self.ints, first, second)

    def dot(self, sums: Value, weights: Value, inputs: Value) -> Value:
        """Add to each 32-bit lane the products of its four bytes. No input is -128."""
        if self.isa.dot in ("unsigned", "signed"):
            return self.intrinsic(self.isa.dot_intrinsic, self.ints, sums, weights, inputs)
        if self.isa.dot == "pairs":  # moving the weight's sign to the input keeps a pair within 16 bits
            sizes = self.intrinsic("x86.avx2.psign.b", self.bytes, weights, weights)
            signed = self.intrinsic("x86.avx2.psign.b", self.bytes, inputs, weights)
            return sums + self.add_shorts(self.intrinsic(self.isa.dot_intrinsic, self.shorts, sizes, signed))
        # In plain vectors: shifts widen the even and the odd bytes to 16 bits, and then their sums to 32.
        left = weights.view(self.shorts)
        right = inputs.view(self.shorts)
        even = (left << 8).signed_shift(8) * (right << 8).signed_shift(8)
        odd = left.signed_shift(8) * right.signed_shift(8)
        pairs = (even + odd).view(self.ints)
        return sums + (pairs << 16).signed_shift(16) + pairs.signed_shift(16)


class TileSignature(NamedTuple):
    """Types are given as keys of NATIVE_TYPES."""

    symbol: str
    result: str
    parameters: list[str]  # after the emitter


def tile_signature(tile: Tile) -> TileSignature:
    signature = inspect.signature(tile)
    _emitter, *parameters = signature.parameters.values()
    return TileSignature(
        symbol=symbol_of(tile.__name__),
        result=signature.return_annotation,
        parameters=[parameter.annotation for parameter in parameters],
    )


def emit_tiles(tiles: Iterable[Tile], isa: Isa) -> ir.Module:
    """A module with one native function for each Python function."""
    module = ir.Module()
    for tile in tiles:
        signature = tile_signature(tile)
        kind = ir.FunctionType(NATIVE_TYPES[signature.result], [NATIVE_TYPES[name] for name in signature.parameters])
        function = ir.Function(module, kind, signature.symbol)
        # Or a spilled vector may lie across two pages, and by the luck of its stack a thread runs at half speed.
        function.attributes.alignstack = isa.lanes * FLOAT_BYTES
        function.attributes.add("nounwind")  # llvmlite writes the alignment only beside some other attribute
        builder = ir.IRBuilder(function.append_basic_block())
        returned = tile(Emitter(builder, isa), *(Value(builder, argument) for argument in function.args))
        if returned is None:
            builder.ret_void()
        else:
            builder.ret(returned.raw)
    return module
