"""The tables that describe one batch to the kernels. Their records stay at fixed addresses."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from budwood.backends.cpu import records
from budwood.backends.cpu.layout import aligned
from budwood.backends.cpu.records import BLOCK_QUERIES, BLOCK_ROWS, SPAN
from budwood.backends.cpu.tables import Table
from budwood.backends.interface import PAGE_TOKENS, Segment

ITEMS_A_THREAD = 4


class Heads(NamedTuple):
    kv: int
    group: int  # query heads that share one
    size: int  # padded


class Record:
    """One record for the kernels, which keeps alive the arrays that its fields point to."""

    def __init__(self, dtype: np.dtype, **fields: "float | np.ndarray | Record") -> None:
        self._memory = np.zeros(1, dtype)
        self._record = self._memory[0]
        self._targets: dict[str, object] = {}
        self.address = self._memory.ctypes.data
        self.set(**fields)

    def set(self, **fields: "float | np.ndarray | Record") -> None:
        for name, value in fields.items():
            if isinstance(value, np.ndarray | Record):
                self._targets[name] = value
                value = value.address if isinstance(value, Record) else value.ctypes.data
            self._record[name] = value

    def address_of(self, field: str) -> int:
        return self._memory[field].ctypes.data


class Rows(Record):
    """A set of rows, and the adapter of each."""

    def __init__(self, max_rows: int, lanes: int) -> None:
        self._tables, self.sources = np.zeros(max_rows, np.int64), np.zeros(max_rows, np.int64)
        self._runs, self._blocks = np.zeros(max_rows, records.RUN), np.zeros(max_rows, records.RUN)
        super().__init__(records.ROWS, tables=self._tables, sources=self.sources, runs=self._runs, blocks=self._blocks)
        self._lanes, self._low_vectors = lanes, 0
        self._described: list[tuple[int, int, int]] = []
        self.count = 0

    def describe(self, stretches: Sequence[tuple[int, Table]]) -> None:
        """`stretches` are (rows, adapter), in order."""
        described = [(count, table.address, table.rank_vectors) for count, table in stretches if count]
        if described == self._described:  # the usual case while decoding
            return
        self._described, self.count = described, 0
        runs: list[list[int]] = []
        for count, address, rank_vectors in described:
            if runs and runs[-1][2] == address:
                runs[-1][1] += count
            else:
                runs.append([self.count, count, address, rank_vectors])
            self._tables[self.count : self.count + count] = address
            self.count += count
        blocks = [
            (row, min(BLOCK_ROWS, first + count - row), address)
            for first, count, address, rank_vectors in runs
            if rank_vectors
            for row in range(first, first + count, BLOCK_ROWS)
        ]
        self._runs[: len(runs)], self._blocks[: len(blocks)] = [tuple(run[:3]) for run in runs], blocks
        vectors = max((run[3] for run in runs), default=0)
        if vectors > self._low_vectors:
            low = aligned(np.zeros((len(self._tables), vectors * self._lanes), np.float32))
            self._low_vectors = vectors
            self.set(low=low, low_stride=low.strides[0])
        self.set(count=self.count, run_count=len(runs), rank_vectors=vectors, shrink_items=len(blocks) * vectors)


class Sequences(Record):
    """Each row's position and pages."""

    def __init__(self, max_rows: int) -> None:
        self._positions, self._row_pages = np.zeros(max_rows, np.int64), np.zeros(max_rows, np.int64)
        self._blocks, self._parts = np.zeros(max_rows, records.QUERY_BLOCK), np.zeros(0, np.uint8)
        super().__init__(records.SEQUENCES, positions=self._positions, row_pages=self._row_pages, blocks=self._blocks)

    def describe(self, segments: Sequence[Segment], heads: Heads, threads: int) -> None:
        block_rows = max(1, BLOCK_QUERIES // heads.group)
        positions: list[int] = []
        row_pages: list[int] = []
        pages: list[int] = []
        blocks: list[tuple[int, ...]] = []
        for segment in segments:
            for offset in range(0, segment.rows, block_rows):
                count = min(block_rows, segment.rows - offset)
                blocks.append((len(positions) + offset, count, segment.start + offset, len(pages), 0))
            own = range(segment.start, segment.start + segment.rows)
            positions += own
            row_pages += [segment.pages[position // PAGE_TOKENS] for position in own]
            pages += segment.pages
        self._positions[: len(positions)], self._row_pages[: len(positions)] = positions, row_pages
        self._blocks[: len(blocks)] = blocks
        self.set(block_count=len(blocks), pages=np.array(pages, np.int64), split_count=0)
        if threads > 1 and len(blocks) * heads.kv < ITEMS_A_THREAD * threads:
            self._split(blocks, heads)

    def _split(self, blocks: list[tuple[int, ...]], heads: Heads) -> None:
        """With too few blocks to keep the threads busy, each span becomes an item of its own."""
        splits, offsets, size = [], {}, 0
        for index, (_, count, position, *_) in enumerate(blocks):
            if (spans := -(-(position + count) // SPAN)) > 1:
                splits += [(index, span * SPAN) for span in range(spans)]
                offsets[index], size = size, size + spans * heads.kv * count * heads.group * (heads.size + 2) * 4
        if size > len(self._parts):
            self._parts = np.zeros(2 * size, np.uint8)
        for index, offset in offsets.items():
            self._blocks[index]["parts"] = self._parts.ctypes.data + offset
        self.set(splits=np.array(splits, records.SPLIT), split_count=len(splits))
