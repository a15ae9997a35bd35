"""A recorded forward pass: a list of kernels with their arguments, and the memory that they work in."""

import ctypes
import math
import weakref
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from budwood.backends.cpu import constants, records
from budwood.backends.cpu.batch import BatchRows, Record, Rows
from budwood.backends.cpu.isa import Isa
from budwood.backends.cpu.layout import round_up
from budwood.backends.cpu.sequences import AttentionShape, Recurrences, Sequences
from budwood.backends.interface import PageKind
from budwood.backends.sites import Sites
from budwood.checkpoints.quantize import GROUP
from budwood.machine import reserve_memory

UNLIMITED = 2**30  # more than any count, and still safe in the tiles' 32-bit lanes
ROW_GAP_FLOATS = constants.CACHE_LINE_BYTES // constants.FLOAT_BYTES  # so that rows fall in different cache sets


class Step(NamedTuple):
    """See `records.StepFields`."""

    kernel: str
    arguments: Record
    counter: records.Address
    items_per_count: int = 1
    largest_claim: int = UNLIMITED
    overlaps: bool = False

    @property
    def item_count(self) -> int:
        """In the batch that was described last."""
        return ctypes.c_int64.from_address(self.counter).value * self.items_per_count


class _Memory(NamedTuple):
    values: np.ndarray
    packed: np.ndarray


@dataclass(eq=False)
class Buffer:
    """What the decoder holds as a Tensor. Its parts lie side by side, each padded with zeros to whole groups."""

    values: np.ndarray  # float32 [most rows, padded width]
    packed: np.ndarray  # the same as int8, filled only if a quantised linear reads it
    part_widths: tuple[int, ...]
    rows: Rows
    packer: Record | None = None  # the arguments of the kernel that writes it, if that can pack as it goes
    whole: "Buffer | None" = None  # of which this is a part, and which it keeps alive
    is_coarse: bool = False  # it is the product of 4-bit weights, with no bias

    @property
    def width(self) -> int:
        [width] = self.part_widths
        return width

    @cached_property
    def part_columns(self) -> np.ndarray:
        return part_columns(self.part_widths)

    @property
    def row_bytes(self) -> int:
        return self.values.strides[0]

    @property
    def groups(self) -> int:
        return int(self.part_columns[-1]) // GROUP


def part_columns(widths: tuple[int, ...]) -> np.ndarray:
    """int64: where each part starts, and where the last ends."""
    return np.array([0, *accumulate(map(round_up, widths))], np.int64)


def zeros(*shape: int, dtype: type = np.float32) -> np.ndarray:
    return np.ndarray(shape, dtype, reserve_memory(math.prod(shape) * np.dtype(dtype).itemsize))


class Plan:
    def __init__(self, isa: Isa, max_rows: int, exact: bool) -> None:
        self.isa = isa
        self.max_rows = max_rows
        # Of LoRA's matrices, and of KV where that is floats
        self.float_kind = constants.FLOAT32 if exact else constants.FLOAT16
        self.float_type: type[np.floating] = np.float32 if exact else np.float16
        self.is_exact = exact
        self.steps: list[Step] = []
        self.inputs: list[Buffer] = []
        self.sites = Sites()
        # What describes a batch
        self.all_rows = BatchRows(max_rows, isa.lanes)
        self.scored_rows = BatchRows(max_rows, isa.lanes)
        self.predicting_rows = BatchRows(max_rows, isa.lanes)  # the first of those
        self.sequences: dict[AttentionShape, Sequences] = {}
        self.recurrences = Recurrences(max_rows)
        # What a run needs
        self.page_bytes: dict[PageKind, int] = {}
        self.window_tokens = 0
        self.scratch_bytes = 0  # for each thread. Each step asks for what it needs.
        self._spare: dict[tuple[str, tuple[int, ...], int], list[_Memory]] = defaultdict(list)

    def buffer(self, role: str, rows: Rows, *part_widths: int) -> Buffer:
        """Memory is used again, in the same role and shape, once the decoder has dropped the buffer that held it."""
        spare = self._spare[role, part_widths, rows.capacity]
        memory = spare.pop() if spare else _new_memory(rows.capacity, width=int(part_columns(part_widths)[-1]))
        buffer = Buffer(values=memory.values, packed=memory.packed, part_widths=part_widths, rows=rows)
        weakref.finalize(buffer, spare.append, memory)
        return buffer

    def add_row_step(self, kernel: str, arguments: Record, rows: Rows) -> None:
        self.steps.append(Step(kernel, arguments, counter=rows.address_of("count")))

    def need_scratch(self, size_bytes: int) -> None:
        self.scratch_bytes = max(self.scratch_bytes, size_bytes)

    def claim_page_bytes(self, kind: PageKind, size_bytes: int) -> int:
        """Gives their offset within each page of that kind."""
        offset = self.page_bytes.get(kind, 0)
        self.page_bytes[kind] = offset + size_bytes
        return offset


def _new_memory(rows: int, width: int) -> _Memory:
    blocks = round_up(rows, constants.PACKED_ROWS) // constants.PACKED_ROWS
    return _Memory(
        packed=zeros(blocks, width // GROUP, constants.PACKED_GROUP_BYTES, dtype=np.uint8),
        values=zeros(rows, width + ROW_GAP_FLOATS),
    )
