"""The tables that describe one batch to the kernels. Their records stay at fixed addresses."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from budwood.backends.cpu.constants import BLOCK_QUERIES, SPAN_TOKENS, partial_bytes
from budwood.backends.cpu.layout import aligned
from budwood.backends.cpu.records import Address, QueryBlock, RowFields, SequenceFields, Split, Stretch, dtype_of
from budwood.backends.cpu.tables import Table
from budwood.backends.interface import PagedChunk
from budwood.backends.rows import row_places

SHRINK_ROWS = 8  # that share one pass over an adapter's `down`
ITEMS_A_THREAD = 4  # with fewer, some threads would idle while others finish


class Heads(NamedTuple):
    kv_heads: int
    group_heads: int  # query heads that share one KV head
    padded_size: int


class Record:
    """One record for the kernels, which keeps alive the arrays and records that its fields point to."""

    def __init__(self, layout: type, **fields: "float | np.ndarray | Record") -> None:
        self._memory = np.zeros(1, dtype_of(layout))
        self._record = self._memory[0]
        self._targets: dict[str, np.ndarray | Record] = {}
        self.address: Address = self._memory.ctypes.data
        self.set(**fields)

    def set(self, **fields: "float | np.ndarray | Record") -> None:
        for name, value in fields.items():
            if isinstance(value, np.ndarray | Record):
                self._targets[name] = value
                value = value.address if isinstance(value, Record) else value.ctypes.data
            self._record[name] = value

    def address_of(self, field: str) -> Address:
        return self._memory[field].ctypes.data


class _Share(NamedTuple):
    """One chunk's rows. It does not hold their Table, which must be free to go once its adapter is removed."""

    row_count: int
    table: Address
    rank_vectors: int


class Rows(Record):
    """A set of rows, and the adapter of each. `RowFields` describes the arrays."""

    def __init__(self, max_rows: int, lanes: int) -> None:
        self._tables = np.zeros(max_rows, np.int64)
        self.sources = np.zeros(max_rows, np.int64)
        self._stretches = np.zeros(max_rows, dtype_of(Stretch))
        self._shrink_blocks = np.zeros(max_rows, dtype_of(Stretch))
        super().__init__(
            RowFields,
            tables=self._tables,
            sources=self.sources,
            stretches=self._stretches,
            shrink_blocks=self._shrink_blocks,
        )
        self._max_rows = max_rows
        self._lanes = lanes
        self._shrunk_vectors = 0  # that `shrunk` has room for
        self._shares: list[_Share] = []
        self.count = 0

    def describe(self, row_counts: Sequence[int], tables: Sequence[Table]) -> None:
        """Both have an entry for each chunk."""
        pairs = zip(row_counts, tables, strict=True)
        shares = [_Share(count, table.address, table.rank_vectors) for count, table in pairs if count]
        if shares == self._shares:  # the usual case while decoding
            return
        self._shares = shares
        stretches: list[Stretch] = []
        shrink_blocks: list[Stretch] = []
        end_row = 0
        for (table, rank_vectors), neighbours in groupby(shares, attrgetter("table", "rank_vectors")):
            first_row = end_row
            end_row += sum(share.row_count for share in neighbours)
            self._tables[first_row:end_row] = table
            stretches.append(Stretch(first_row, row_count=end_row - first_row, table=table))
            if rank_vectors:
                for row in range(first_row, end_row, SHRINK_ROWS):
                    shrink_blocks.append(Stretch(row, row_count=min(SHRINK_ROWS, end_row - row), table=table))
        self.count = end_row
        self._stretches[: len(stretches)] = stretches
        self._shrink_blocks[: len(shrink_blocks)] = shrink_blocks
        most_vectors = max((share.rank_vectors for share in shares), default=0)
        self._make_room(most_vectors)
        self.set(
            count=self.count,
            stretch_count=len(stretches),
            rank_vectors=most_vectors,
            shrink_items=len(shrink_blocks) * most_vectors,
        )

    def _make_room(self, rank_vectors: int) -> None:
        if rank_vectors > self._shrunk_vectors:
            shrunk = aligned(np.zeros((self._max_rows, rank_vectors * self._lanes), np.float32))
            self._shrunk_vectors = rank_vectors
            self.set(shrunk=shrunk, shrunk_row_bytes=shrunk.strides[0])


class Sequences(Record):
    """Each row's position and pages. `SequenceFields` describes the arrays."""

    def __init__(self, max_rows: int) -> None:
        self._positions = np.zeros(max_rows, np.int64)
        self._row_pages = np.zeros(max_rows, np.int64)
        self._blocks = np.zeros(max_rows, dtype_of(QueryBlock))
        self._partials = np.zeros(0, np.uint8)  # of the split blocks, end to end
        super().__init__(SequenceFields, positions=self._positions, row_pages=self._row_pages, blocks=self._blocks)

    def describe(self, chunks: Sequence[PagedChunk], heads: Heads, threads: int) -> None:
        block_rows = max(1, BLOCK_QUERIES // heads.group_heads)
        pages: list[int] = []
        blocks: list[QueryBlock] = []
        chunk_row = 0
        for chunk in chunks:
            for offset in range(0, chunk.row_count, block_rows):
                block = QueryBlock(
                    first_row=chunk_row + offset,
                    row_count=min(block_rows, chunk.row_count - offset),
                    position=chunk.first_position + offset,
                    page_list=len(pages),
                )
                blocks.append(block)
            chunk_row += chunk.row_count
            pages += chunk.cache.pages
        positions, row_pages = row_places(chunks)
        self._positions[: len(positions)] = positions
        self._row_pages[: len(row_pages)] = row_pages
        self._blocks[: len(blocks)] = blocks
        self.set(block_count=len(blocks), pages=np.array(pages, np.int64), split_count=0)
        if threads > 1 and len(blocks) * heads.kv_heads < ITEMS_A_THREAD * threads:
            self._split(blocks, heads)

    def _split(self, blocks: list[QueryBlock], heads: Heads) -> None:
        """With too few blocks to keep the threads busy, each span becomes an item of its own."""
        splits: list[Split] = []
        offsets: dict[int, int] = {}  # in `_partials`, by block
        needed_bytes = 0
        for index, block in enumerate(blocks):
            span_starts = range(0, block.position + block.row_count, SPAN_TOKENS)
            if len(span_starts) > 1:
                splits += [Split(index, span_start) for span_start in span_starts]
                offsets[index] = needed_bytes
                each_bytes = partial_bytes(block.row_count * heads.group_heads, heads.padded_size)
                needed_bytes += len(span_starts) * heads.kv_heads * each_bytes
        if needed_bytes > len(self._partials):
            self._partials = np.zeros(2 * needed_bytes, np.uint8)  # doubled, so that it seldom grows
        for index, offset in offsets.items():
            self._blocks[index]["partials"] = self._partials.ctypes.data + offset
        self.set(splits=np.array(splits, dtype_of(Split)), split_count=len(splits))
