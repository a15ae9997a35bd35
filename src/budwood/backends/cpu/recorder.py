"""Turns the decoder's operations into a plan: a list of kernels with their arguments."""

import math
import weakref
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from budwood.backends.cpu import constants, records
from budwood.backends.cpu.batch import Heads, Record, Rows, Sequences
from budwood.backends.cpu.isa import Isa
from budwood.backends.cpu.layout import LEVEL_UNITS, round_up
from budwood.backends.interface import PAGE_TOKENS, Attention, Linear, Norm, Rotary
from budwood.backends.sites import Sites
from budwood.checkpoints.quantize import GROUP
from budwood.machine import reserve_memory

UNLIMITED = 2**30  # more than any count, and still safe in the tiles' 32-bit lanes
ATTENTION_CLAIM = 8  # attention's items differ widely in cost, so a thread takes few at once
ROW_GAP_FLOATS = constants.CACHE_LINE_BYTES // constants.FLOAT_BYTES  # so that rows fall in different cache sets
_ONE = np.ones(1, np.int64)  # the counter of a step that has the same items in every batch


class Step(NamedTuple):
    """See `records.StepFields`."""

    kernel: str
    arguments: Record
    counter: records.Address
    items_per_count: int = 1
    largest_claim: int = UNLIMITED
    overlaps: bool = False


class _Memory(NamedTuple):
    values: np.ndarray
    packed: np.ndarray


@dataclass(eq=False)
class Buffer:
    """What the decoder holds as a Tensor."""

    values: np.ndarray  # float32 [max rows, padded width]; the padding of an input stays 0
    packed: np.ndarray  # the same as int8, filled only if a quantised linear reads it
    width: int
    rows: Rows
    packer: Record | None = None  # the arguments of the kernel that writes it, if that can pack as it goes

    @property
    def row_bytes(self) -> int:
        return self.values.strides[0]

    @property
    def groups(self) -> int:
        return round_up(self.width) // GROUP


def _zeros(*shape: int, dtype: type = np.float32) -> np.ndarray:
    return np.ndarray(shape, dtype, reserve_memory(math.prod(shape) * np.dtype(dtype).itemsize))


class Recorder:
    def __init__(self, isa: Isa, max_rows: int, exact: bool) -> None:
        self.isa = isa
        self.max_rows = max_rows
        # Of KV and of LoRA's matrices
        self.float_kind = constants.FLOAT32 if exact else constants.FLOAT16
        self.float_type: type[np.floating] = np.float32 if exact else np.float16
        self.steps: list[Step] = []
        self.all_rows = Rows(max_rows, isa.lanes)
        self.scored_rows = Rows(max_rows, isa.lanes)
        self.sequences = Sequences(max_rows)
        self.sites = Sites()
        self.page_bytes = 0
        self.heads = Heads(kv_heads=1, group_heads=1, padded_size=1)  # the same in every layer
        self.scratch_bytes = max_rows * constants.ACTIVATION_ROW_BYTES  # for each thread
        self._spare: dict[tuple[str, int], list[_Memory]] = defaultdict(list)  # by role and width
        self._angles: dict[Rotary, np.ndarray] = {}
        self._queries: dict[tuple[int, int], np.ndarray] = {}  # by heads and head size

    def _new_memory(self, width: int) -> _Memory:
        blocks = round_up(self.max_rows, constants.PACKED_ROWS) // constants.PACKED_ROWS
        return _Memory(
            packed=_zeros(blocks, round_up(width) // GROUP, constants.PACKED_GROUP_BYTES, dtype=np.uint8),
            values=_zeros(self.max_rows, round_up(width) + ROW_GAP_FLOATS),
        )

    def _buffer(self, role: str, width: int, rows: Rows) -> Buffer:
        """Memory is used again, in the same role, once the decoder has dropped the buffer that held it."""
        spare = self._spare[role, width]
        memory = spare.pop() if spare else self._new_memory(width)
        buffer = Buffer(values=memory.values, packed=memory.packed, width=width, rows=rows)
        weakref.finalize(buffer, spare.append, memory)
        return buffer

    def _add_row_step(self, kernel: str, arguments: Record, rows: Rows, items_per_row: int = 1) -> None:
        self.steps.append(Step(kernel, arguments, counter=rows.address_of("count"), items_per_count=items_per_row))

    def inputs(self, width: int) -> Buffer:
        self.input = self._buffer("inputs", width, self.all_rows)
        return self.input

    def scored(self, x: Buffer) -> Buffer:
        out = self._buffer("scored", x.width, self.scored_rows)
        arguments = Record(records.SelectArguments, rows=out.rows, x=x.values, out=out.values, row_bytes=x.row_bytes)
        self._add_row_step("select", arguments, out.rows)
        return out

    def norm(self, x: Buffer, norm: Norm, add: Buffer | None = None) -> Buffer:
        out = self._buffer("norm", x.width, x.rows)
        arguments = Record(
            records.NormArguments,
            rows=x.rows,
            slot=self.sites.add(norm),
            x=x.values,
            add=add.values if add else 0,
            out=out.values,
            row_bytes=x.row_bytes,
            width=x.width,
            centred=norm.centred,
            epsilon=norm.epsilon,
        )
        self._add_row_step("norm", arguments, x.rows)
        out.packer = arguments
        return out

    def _pack(self, x: Buffer) -> None:
        if x.packer:
            x.packer.set(out_packed=x.packed)
            return
        arguments = Record(
            records.PackArguments, x=x.values, out_packed=x.packed, row_bytes=x.row_bytes, groups=x.groups
        )
        self._add_row_step("pack", arguments, x.rows)

    def linear(self, x: Buffer, linear: Linear, activation: str | None = None) -> Buffer:
        part_count = len(linear.parts)
        end_columns = list(accumulate(round_up(part.outputs) for part in linear.parts))
        out_width = linear.parts[0].outputs if activation or part_count == 1 else end_columns[-1]
        out = self._buffer(activation or "linear", out_width, x.rows)
        if any(part.kind in LEVEL_UNITS for part in linear.parts):
            self._pack(x)
        arguments = Record(
            records.LinearArguments,
            rows=x.rows,
            first_slot=self.sites.add(linear),
            adapter_kind=self.float_kind,
            x=x.values,
            x_row_bytes=x.row_bytes,
            x_packed=x.packed,
            inputs=linear.inputs,
            groups=x.groups,
            second_part_column=end_columns[0],
            third_part_column=end_columns[1] if part_count > 1 else UNLIMITED,
            out=out.values,
            out_row_bytes=out.row_bytes,
            out_groups=out.groups,
            activation=constants.ACTIVATIONS.index(activation),
            gated=part_count == 2,
        )
        if activation:
            kernel = "activated_linear"
            items = out.groups
            out.packer = arguments
        else:
            kernel = "linear"
            items = end_columns[-1] // self.isa.panel_width
        self.steps.append(Step("shrink", arguments, counter=x.rows.address_of("shrink_items")))
        self.steps.append(Step(kernel, arguments, counter=_ONE.ctypes.data, items_per_count=items, overlaps=True))
        return out

    def _angles_for(self, rotary: Rotary) -> np.ndarray:
        """They are worked out once in a run, for all layers that share them."""
        if rotary not in self._angles:
            pairs = len(rotary.frequencies)
            self._angles[rotary] = _zeros(self.max_rows, 2, pairs)
            arguments = Record(
                records.AngleArguments,
                sequences=self.sequences,
                frequencies=rotary.frequencies,
                pairs=pairs,
                out=self._angles[rotary],
                magnitude=rotary.magnitude,
            )
            self._add_row_step("angles", arguments, self.all_rows)
        return self._angles[rotary]

    def attention(self, qkv: Buffer, attention: Attention) -> Buffer:
        kv_heads = attention.kv_heads
        group_heads = attention.heads // kv_heads
        padded_size = round_up(attention.head_size, self.isa.panel_width)
        self.heads = Heads(kv_heads, group_heads, padded_size)
        query_width = attention.heads * attention.head_size
        out = self._buffer("attention", query_width, qkv.rows)
        query_shape = (attention.heads, attention.head_size)
        if query_shape not in self._queries:
            self._queries[query_shape] = _zeros(kv_heads, self.max_rows, group_heads, padded_size)
        key_column = round_up(query_width)
        rotary = attention.rotary
        arguments = Record(
            records.AttentionArguments,
            rows=qkv.rows,
            sequences=self.sequences,
            qkv=qkv.values,
            qkv_row_bytes=qkv.row_bytes,
            key_column=key_column,
            value_column=key_column + round_up(kv_heads * attention.head_size),
            queries=self._queries[query_shape],
            max_rows=self.max_rows,
            out=out.values,
            out_row_bytes=out.row_bytes,
            kv_kind=self.float_kind,
            layer_offset_bytes=self.page_bytes,
            kv_heads=kv_heads,
            group_heads=group_heads,
            head_size=attention.head_size,
            padded_size=padded_size,
            window_tokens=min(attention.window or UNLIMITED, UNLIMITED),
            angles=self._angles_for(rotary) if rotary else 0,
            rotary_pairs=len(rotary.frequencies) if rotary else 0,
            query_norm_slot=self.sites.add(attention.query_norm),
            key_norm_slot=self.sites.add(attention.key_norm),
            epsilon=attention.key_norm.epsilon if attention.key_norm else 0,
            scale=attention.scale,
            soft_cap=attention.soft_cap or 0,
        )
        self._add_row_step("store", arguments, qkv.rows, items_per_row=kv_heads)
        for kernel, count_field in (("attend_apart", "split_count"), ("attend", "block_count")):
            counter = self.sequences.address_of(count_field)
            self.steps.append(Step(kernel, arguments, counter, items_per_count=kv_heads, largest_claim=ATTENTION_CLAIM))

        key_bytes = kv_heads * PAGE_TOKENS * padded_size * constants.value_bytes(self.float_kind)
        self.page_bytes += 2 * key_bytes  # the values take as many
        # `attend` holds the scores and two partials, of which the second starts on a cache line.
        partial_bytes = constants.partial_bytes(max(constants.BLOCK_QUERIES, group_heads), padded_size)
        attend_bytes = constants.SCORE_BYTES + 2 * partial_bytes + constants.CACHE_LINE_BYTES
        self.scratch_bytes = max(self.scratch_bytes, attend_bytes)
        return out
