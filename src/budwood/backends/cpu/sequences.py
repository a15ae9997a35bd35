"""The tables that tell the mixers' kernels where each sequence's state lies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from budwood.backends.cpu.batch import Record
from budwood.backends.cpu.constants import BLOCK_QUERIES, SPAN_TOKENS, partial_bytes
from budwood.backends.cpu.records import (
    QueryBlock,
    RecurrenceFields,
    RecurrentChunk,
    SequenceFields,
    Snapshot,
    Split,
    dtype_of,
)
from budwood.backends.interface import PagedChunk, PageKind
from budwood.backends.rows import row_places, scored_ends

ITEMS_A_THREAD = 4  # with fewer, some threads would idle while others finish
FEWEST_BLOCK_QUERIES = 16  # smaller blocks would spend their time on reading KV


class AttentionShape(NamedTuple):
    """Layers that agree in this share their description of a batch."""

    kind: PageKind
    only_scored_rows: bool
    kv_heads: int
    group_heads: int  # query heads that share one KV head
    padded_size: int


class Sequences(Record):
    """Each row's position and pages. `SequenceFields` describes the arrays."""

    def __init__(self, max_rows: int, shape: AttentionShape) -> None:
        self._shape = shape
        self._positions = np.zeros(max_rows, np.int64)
        self._row_pages = np.zeros(max_rows, np.int64)
        self._blocks = np.zeros(max_rows, dtype_of(QueryBlock))
        self._partials = np.zeros(0, np.uint8)  # of the split blocks, end to end
        super().__init__(SequenceFields, positions=self._positions, row_pages=self._row_pages, blocks=self._blocks)

    def describe(self, chunks: Sequence[PagedChunk], threads: int) -> None:
        shape = self._shape
        if shape.only_scored_rows:
            chunks = scored_ends(chunks)
        block_rows = self._block_rows(chunks, threads)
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
            pages += chunk.cache.pages(shape.kind)
        positions, row_pages = row_places(chunks, shape.kind)
        self._positions[: len(positions)] = positions
        self._row_pages[: len(row_pages)] = row_pages
        self._blocks[: len(blocks)] = blocks
        self.set(block_count=len(blocks), pages=np.array(pages, np.int64), split_count=0)
        if threads > 1 and len(blocks) * shape.kv_heads < ITEMS_A_THREAD * threads:
            self._split(blocks)
        # A block can store its own rows, which saves a step, unless another item reads them.
        blocks_read_each_other = any(chunk.row_count > block_rows for chunk in chunks)
        self.set(rows_stored_apart=chunk_row if blocks_read_each_other or self["split_count"] else 0)

    def _block_rows(self, chunks: Sequence[PagedChunk], threads: int) -> int:
        """Blocks are made smaller where even their single spans would be too few for the threads."""
        shape = self._shape
        row_spans = sum(chunk.row_count * -(-chunk.end_position // SPAN_TOKENS) for chunk in chunks)
        queries = row_spans * shape.kv_heads * shape.group_heads // (ITEMS_A_THREAD * threads)
        return max(1, min(max(queries, FEWEST_BLOCK_QUERIES), BLOCK_QUERIES) // shape.group_heads)

    def _split(self, blocks: list[QueryBlock]) -> None:
        """With too few blocks to keep the threads busy, each span becomes an item of its own."""
        shape = self._shape
        splits: list[Split] = []
        offsets: dict[int, int] = {}  # in `_partials`, by block
        needed_bytes = 0
        for index, block in enumerate(blocks):
            span_starts = range(0, block.position + block.row_count, SPAN_TOKENS)
            if len(span_starts) > 1:
                splits += [Split(index, span_start) for span_start in span_starts]
                offsets[index] = needed_bytes
                each_bytes = partial_bytes(block.row_count * shape.group_heads, shape.padded_size)
                needed_bytes += len(span_starts) * shape.kv_heads * each_bytes
        if needed_bytes > len(self._partials):
            self._partials = np.zeros(2 * needed_bytes, np.uint8)  # doubled, so that it seldom grows
        for index, offset in offsets.items():
            self._blocks[index]["partials"] = self._partials.ctypes.data + offset
        self.set(splits=np.array(splits, dtype_of(Split)), split_count=len(splits))


class Recurrences(Record):
    """`RecurrenceFields` describes the arrays."""

    def __init__(self, max_rows: int) -> None:
        self._chunks = np.zeros(max_rows, dtype_of(RecurrentChunk))
        self._snapshots = np.zeros(0, dtype_of(Snapshot))  # of all chunks, end to end
        super().__init__(RecurrenceFields, chunks=self._chunks)

    def describe(self, chunks: Sequence[PagedChunk], pages: np.ndarray) -> None:
        """`pages` is uint8 [pages, page bytes]."""
        first_page = pages.ctypes.data
        page_bytes = pages.shape[1]
        recurrences = [recurrence for chunk in chunks if (recurrence := chunk.cache.recurrence)]
        snapshots = [
            Snapshot(position, page=first_page + page * page_bytes)
            for recurrence in recurrences
            for position, page in recurrence.snapshots.items()
        ]
        self._snapshots = np.array(snapshots, dtype_of(Snapshot))
        next_snapshot = self._snapshots.ctypes.data
        first_row = 0
        for index, (chunk, recurrence) in enumerate(zip(chunks, recurrences, strict=True)):
            self._chunks[index] = RecurrentChunk(
                first_row=first_row,
                first_position=chunk.first_position,
                end_position=chunk.end_position,
                state_position=recurrence.position,
                certain_end=chunk.end_position - chunk.guessed_rows,
                page=first_page + recurrence.page * page_bytes,
                snapshots=next_snapshot,
                snapshot_count=len(recurrence.snapshots),
            )
            first_row += chunk.row_count
            next_snapshot += len(recurrence.snapshots) * self._snapshots.itemsize
        self.set(count=len(chunks))
