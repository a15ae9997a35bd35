"""Turns the decoder's operations into a plan: a list of kernels with their arguments."""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from budwood.backends.cpu import records
from budwood.backends.cpu.batch import Heads, Record, Rows, Sequences
from budwood.backends.cpu.isa import Isa
from budwood.backends.cpu.layout import LEVEL_UNITS, round_up
from budwood.backends.cpu.records import BLOCK_BYTES, BLOCK_QUERIES, BLOCK_ROWS, SPAN
from budwood.backends.interface import PAGE_TOKENS, Attention, Linear, Norm, Rotary
from budwood.backends.sites import Sites
from budwood.checkpoints.quantize import GROUP
from budwood.machine import reserve_memory

UNLIMITED = 2**30
_ONE = np.ones(1, np.int64)


class Step(NamedTuple):
    kernel: str
    arguments: Record
    counter: int  # address of the number that, times `width`, gives the items in a run
    width: int = 1
    largest_claim: int = UNLIMITED
    overlaps: bool = False  # may start before the step before it has finished


@dataclass(eq=False)
class Buffer:
    values: np.ndarray  # float32 [max rows, padded width]; the padding of an input stays 0
    packed: np.ndarray  # the same as int8, filled only if a quantised linear reads it
    width: int
    rows: Rows
    packer: tuple[Record, str] | None = None  # the producer's argument that makes it pack as it writes

    @property
    def stride(self) -> int:
        return self.values.strides[0]

    @property
    def groups(self) -> int:
        return round_up(self.width) // GROUP


def _zeros(*shape: int, dtype: type = np.float32) -> np.ndarray:
    return np.ndarray(shape, dtype, reserve_memory(int(np.prod(shape)) * np.dtype(dtype).itemsize))


class Recorder:
    def __init__(self, isa: Isa, max_rows: int, exact: bool) -> None:
        self.isa, self.max_rows = isa, max_rows
        self.float_kind = records.FLOAT32 if exact else records.FLOAT16
        self.float_type: type = np.float32 if exact else np.float16
        self.steps: list[Step] = []
        self.all_rows, self.scored_rows = Rows(max_rows, isa.lanes), Rows(max_rows, isa.lanes)
        self.sequences = Sequences(max_rows)
        self.sites = Sites()
        self.page_bytes = 0
        self.heads = Heads(1, 1, 1)
        self.scratch_bytes = max_rows * 2 * GROUP * 4
        self._spare: dict[tuple[str, int], list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        self._angles: dict[Rotary, np.ndarray] = {}
        self._queries: dict[tuple[int, int], np.ndarray] = {}

    def _buffer(self, role: str, width: int, rows: Rows) -> Buffer:
        """Memory is used again, in the same role, once the decoder has dropped the buffer that held it."""
        spare = self._spare[role, width]
        if not spare:
            blocks = round_up(self.max_rows, BLOCK_ROWS) // BLOCK_ROWS
            packed = _zeros(blocks, round_up(width) // GROUP, BLOCK_BYTES, dtype=np.uint8)
            spare.append((_zeros(self.max_rows, round_up(width) + 16), packed))  # + 16: rows differ in cache set
        memory = spare.pop()
        buffer = Buffer(*memory, width, rows)
        weakref.finalize(buffer, spare.append, memory)
        return buffer

    def _for_rows(self, kernel: str, arguments: Record, rows: Rows, width: int = 1) -> None:
        self.steps.append(Step(kernel, arguments, rows.address_of("count"), width))

    def inputs(self, width: int) -> Buffer:
        self.input = self._buffer("inputs", width, self.all_rows)
        return self.input

    def scored(self, x: Buffer) -> Buffer:
        out = self._buffer("scored", x.width, self.scored_rows)
        arguments = Record(records.SELECT, rows=out.rows, x=x.values, out=out.values, stride=x.stride)
        self._for_rows("select", arguments, out.rows)
        return out

    def norm(self, x: Buffer, norm: Norm, add: Buffer | None = None) -> Buffer:
        out = self._buffer("norm", x.width, x.rows)
        arguments = Record(
            records.NORM, rows=x.rows, slot=self.sites.add(norm), x=x.values, add=add.values if add else 0,
            out=out.values, stride=x.stride, width=x.width, centred=norm.centred, epsilon=norm.epsilon,
        )  # fmt: skip
        self._for_rows("norm", arguments, x.rows)
        out.packer = arguments, "packed"
        return out

    def _pack(self, x: Buffer) -> None:
        if x.packer:
            x.packer[0].set(**{x.packer[1]: x.packed})
        else:
            arguments = Record(records.PACK, x=x.values, packed=x.packed, stride=x.stride, groups=x.groups)
            self._for_rows("pack", arguments, x.rows)

    def linear(self, x: Buffer, linear: Linear, activation: str | None = None) -> Buffer:
        ends = list(accumulate(round_up(part.outputs) for part in linear.parts))
        single = activation or len(ends) == 1
        out = self._buffer(activation or "linear", linear.parts[0].outputs if single else ends[-1], x.rows)
        if any(part.kind in LEVEL_UNITS for part in linear.parts):
            self._pack(x)
        panels = ends[-1] // self.isa.panel
        second_part, third_part, *_ = *ends, UNLIMITED
        arguments = Record(
            records.LINEAR, rows=x.rows, slot=self.sites.add(linear), adapter_kind=self.float_kind, x=x.values,
            x_stride=x.stride, packed=x.packed, inputs=linear.inputs, groups=x.groups, second_part=second_part,
            third_part=third_part, out=out.values, out_stride=out.stride, out_groups=out.groups,
            activation=records.ACTIVATIONS.index(activation), gated=len(ends) == 2,
        )  # fmt: skip
        kernel, items = ("activated_linear", out.groups) if activation else ("linear", panels)
        self.steps.append(Step("shrink", arguments, x.rows.address_of("shrink_items")))
        self.steps.append(Step(kernel, arguments, _ONE.ctypes.data, items, overlaps=True))
        out.packer = (arguments, "out_packed") if activation else None
        return out

    def _angles_for(self, rotary: Rotary) -> np.ndarray:
        if rotary not in self._angles:
            count = len(rotary.frequencies)
            self._angles[rotary] = _zeros(self.max_rows, 2 * count)
            arguments = Record(
                records.ANGLES, sequences=self.sequences, frequencies=rotary.frequencies, count=count,
                out=self._angles[rotary], magnitude=rotary.magnitude,
            )  # fmt: skip
            self._for_rows("angles", arguments, self.all_rows)
        return self._angles[rotary]

    def attention(self, qkv: Buffer, attention: Attention) -> Buffer:
        heads, kv_heads, size, rotary = attention.heads, attention.kv_heads, attention.head_size, attention.rotary
        self.heads = _, group, padded_size = Heads(kv_heads, heads // kv_heads, round_up(size, self.isa.panel))
        out = self._buffer("attention", heads * size, qkv.rows)
        if (heads, size) not in self._queries:
            self._queries[heads, size] = _zeros(heads * self.max_rows, padded_size)
        keys_at = round_up(heads * size)
        arguments = Record(
            records.ATTENTION, rows=qkv.rows, sequences=self.sequences, qkv=qkv.values, qkv_stride=qkv.stride,
            keys_at=keys_at, values_at=keys_at + round_up(kv_heads * size), queries=self._queries[heads, size],
            max_rows=self.max_rows, out=out.values, out_stride=out.stride, kind=self.float_kind,
            layer_offset=self.page_bytes, kv_heads=kv_heads, group=group, head_size=size,
            padded_size=padded_size, window=min(attention.window or UNLIMITED, UNLIMITED),
            angles=self._angles_for(rotary) if rotary else 0, angle_count=len(rotary.frequencies) if rotary else 0,
            query_slot=self.sites.add(attention.query_norm), key_slot=self.sites.add(attention.key_norm),
            epsilon=attention.key_norm.epsilon if attention.key_norm else 0,
            scale=attention.scale, soft_cap=attention.soft_cap or 0,
        )  # fmt: skip
        self._for_rows("store", arguments, qkv.rows, kv_heads)
        self.steps.append(Step("attend_apart", arguments, self.sequences.address_of("split_count"), kv_heads, 8))
        self.steps.append(Step("attend", arguments, self.sequences.address_of("block_count"), kv_heads, 8))
        self.page_bytes += kv_heads * 2 * PAGE_TOKENS * padded_size * np.dtype(self.float_type).itemsize
        queries = 2 * max(BLOCK_QUERIES, group)
        self.scratch_bytes = max(self.scratch_bytes, BLOCK_ROWS * SPAN * 4 + 64 + queries * (padded_size + 2) * 4)
        return out
