"""Writes one batch into the table that the kernels read, whose columns are in `records.py`. It stays at one address."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
import triton.language as tl
from triton import next_power_of_2

from budwood.backends.cuda import records
from budwood.backends.cuda.gpu import Gpu
from budwood.backends.interface import PagedChunk, PageKind
from budwood.backends.rows import row_places, scored_sources

TILE: int = records.TILE.value
MAX_PARTS: int = records.MAX_PARTS.value
ROW_FIELDS: int = records.ROW_FIELDS.value
MAX_INPUT_SPLITS: int = records.MAX_INPUT_SPLITS.value
DECODING_ROWS = 128  # a step with more is taken for a prompt


class Shape(NamedTuple):
    """What decides a step's launches. Each count may exceed the batch's own."""

    rows: int
    scored_rows: int
    query_blocks: int
    has_adapters: bool

    def row_count(self, is_scored: bool) -> int:
        return self.scored_rows if is_scored else self.rows


class Batch:
    def __init__(self, gpu: Gpu, max_rows: int, prompt_queries: int) -> None:
        self._gpu = gpu
        self._max_rows = max_rows
        self._prompt_queries = prompt_queries
        self._lines = np.zeros((max_rows, records.LINE_FIELDS.value), np.int64)  # the host's copy of the table
        self._all_rows = gpu.zeros(*self._lines.shape, dtype=torch.int64)
        self._scored_rows = self._all_rows[:, ROW_FIELDS:]
        self.group_heads = 1  # query heads that share a KV head
        self._shrunk = gpu.zeros(0)  # float32 [splits, rows, parts, ranks]
        self._in_use: tuple[torch.Tensor, ...] = ()  # what the table points to

    def table(self, is_scored: bool) -> torch.Tensor:
        """As kernels see it: from the columns for all rows, or from those for the scored rows."""
        return self._scored_rows if is_scored else self._all_rows

    def queries_a_block(self, rows: int) -> int:
        wanted = TILE if rows <= DECODING_ROWS else self._prompt_queries
        return max(wanted, next_power_of_2(self.group_heads))

    def make_room(self, rank: int) -> None:
        """Safe to call during a step, which keeps the memory that it started with."""
        if rank > self._shrunk.shape[-1]:
            self._shrunk = self._gpu.empty(MAX_INPUT_SPLITS, self._max_rows, MAX_PARTS, rank)

    def describe(self, chunks: Sequence[PagedChunk], tables: Sequence[int], rows: int) -> int:
        """Gives the number of query blocks. `tables` are addresses, and lines past the batch's `rows` are not read."""
        shrunk = self._shrunk  # read once, since `make_room` may replace it
        lines = self._lines[:rows]
        lines[:] = 0
        scored_lines = lines[:, ROW_FIELDS:]
        _describe_rows(lines, [chunk.row_count for chunk in chunks], tables, shrunk)
        _describe_rows(scored_lines, [chunk.scored_rows for chunk in chunks], tables, shrunk)
        _write(scored_lines, records.SOURCE, scored_sources(chunks))
        positions, row_pages = row_places(chunks)
        _write(lines, records.POSITION, positions)
        _write(lines, records.PAGE, row_pages)
        page_lists = self._gpu.upload(
            np.array([page for chunk in chunks for page in chunk.cache.pages(PageKind.FULL)], np.int64)
        )
        block_rows = self.queries_a_block(rows) // self.group_heads
        block_count = _describe_query_blocks(lines, chunks, page_lists, block_rows)
        self._all_rows[:rows].copy_(torch.from_numpy(lines))
        self._in_use = (shrunk, page_lists)
        return block_count


def _write(lines: np.ndarray, column: tl.constexpr, values: Sequence[int]) -> None:
    lines[: len(values), column.value] = values


def _describe_rows(lines: np.ndarray, row_counts: list[int], tables: Sequence[int], shrunk: torch.Tensor) -> None:
    """`row_counts` and `tables` have an entry for each chunk."""
    block_first_rows: list[int] = []
    block_row_counts: list[int] = []
    end_row = 0
    for table, neighbours in groupby(zip(tables, row_counts, strict=True), itemgetter(0)):
        first_row = end_row
        end_row += sum(count for _, count in neighbours)
        lines[first_row:end_row, records.TABLE.value] = table
        for row in range(first_row, end_row, TILE):
            block_first_rows.append(row)
            block_row_counts.append(min(TILE, end_row - row))
    _write(lines, records.BLOCK_FIRST_ROW, block_first_rows)
    _write(lines, records.BLOCK_ROW_COUNT, block_row_counts)
    first_line = lines[0]
    first_line[records.ROW_COUNT.value] = end_row
    first_line[records.BLOCK_COUNT.value] = len(block_first_rows)
    first_line[records.SHRUNK.value] = shrunk.data_ptr()
    first_line[records.SHRUNK_RANKS.value] = shrunk.shape[-1]


def _describe_query_blocks(
    lines: np.ndarray, chunks: Sequence[PagedChunk], page_lists: torch.Tensor, block_rows: int
) -> int:
    """Gives their number. `page_lists` has the chunks' pages end to end."""
    first_rows: list[int] = []
    row_counts: list[int] = []
    addresses: list[int] = []
    page_list_address = page_lists.data_ptr()
    entry_bytes = page_lists.element_size()
    chunk_row = 0
    for chunk in chunks:
        for offset in range(0, chunk.row_count, block_rows):
            first_rows.append(chunk_row + offset)
            row_counts.append(min(block_rows, chunk.row_count - offset))
            addresses.append(page_list_address)
        chunk_row += chunk.row_count
        page_list_address += len(chunk.cache.pages(PageKind.FULL)) * entry_bytes
    _write(lines, records.QUERY_FIRST_ROW, first_rows)
    _write(lines, records.QUERY_ROW_COUNT, row_counts)
    _write(lines, records.QUERY_PAGES, addresses)
    return len(first_rows)
