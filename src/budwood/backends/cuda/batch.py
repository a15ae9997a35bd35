"""Writes one batch into the table that the kernels read. The table stays at one address."""

from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from triton import next_power_of_2

from budwood.backends.cuda import records
from budwood.backends.cuda.card import Card
from budwood.backends.interface import PAGE_TOKENS, Segment

TILE, ROW_FIELDS = records.TILE.value, records.ROW_FIELDS.value
MAX_SPLITS = 8  # of a linear's inputs, whose products with `down` are summed later
DECODING_ROWS = 128  # a step with more is taken for a prompt


class Shape(NamedTuple):
    """What decides a step's launches. Each count may exceed the batch's own."""

    rows: int
    scored: int
    query_blocks: int


class Batch:
    def __init__(self, card: Card, max_rows: int, prompt_queries: int) -> None:
        self._card, self._max_rows, self._prompt_queries = card, max_rows, prompt_queries
        self._lines = np.zeros((max_rows, records.LINE.value), np.int64)
        self.all_rows = card.zeros(*self._lines.shape, dtype=torch.int64)
        self.scored_rows = self.all_rows[:, ROW_FIELDS:]
        self.group = 1  # query heads that share a KV head
        self._low = card.zeros(0)  # float32 [splits, rows, parts, rank]
        self._in_use: tuple[torch.Tensor, ...] = ()  # what the table points to

    def queries_a_block(self, rows: int) -> int:
        return max(TILE if rows <= DECODING_ROWS else self._prompt_queries, next_power_of_2(self.group))

    def make_room(self, rank: int) -> None:
        """Safe to call during a step, which keeps the memory that it started with."""
        if rank > self._low.shape[-1]:
            self._low = self._card.zeros(MAX_SPLITS, self._max_rows, records.MAX_PARTS.value, rank)

    def describe(self, segments: Sequence[Segment], tables: Sequence[int], rows: int) -> int:
        """Gives the number of query blocks. `tables` are addresses, and lines past the batch's `rows` are not read."""
        low, lines = self._low, self._lines[:rows]
        lines[:] = 0
        for offset, counts in ((0, [s.rows for s in segments]), (ROW_FIELDS, [s.scored for s in segments])):
            _describe_rows(lines[:, offset:], counts, tables, low)
        page_lists = self._card.upload(np.array([page for segment in segments for page in segment.pages], np.int64))
        block_rows, address = self.queries_a_block(rows) // self.group, page_lists.data_ptr()
        places: list[tuple[int, int]] = []
        blocks: list[tuple[int, int, int]] = []
        sources: list[int] = []
        for start, count, scored, pages, _ in segments:
            blocks += [
                (len(places) + row, min(block_rows, count - row), address) for row in range(0, count, block_rows)
            ]
            places += [(position, pages[position // PAGE_TOKENS]) for position in range(start, start + count)]
            sources += range(len(places) - scored, len(places))
            address += 8 * len(pages)
        _write(lines, records.POSITION.value, places)
        _write(lines, records.QUERY_FIRST.value, blocks)
        lines[: len(sources), ROW_FIELDS + records.SOURCE.value] = sources
        self.all_rows[:rows].copy_(torch.from_numpy(lines))
        self._in_use = low, page_lists
        return len(blocks)


def _write(lines: np.ndarray, first_column: int, items: Sequence[tuple[int, ...]]) -> None:
    if items:
        lines[: len(items), first_column : first_column + len(items[0])] = items


def _describe_rows(lines: np.ndarray, counts: list[int], tables: Sequence[int], low: torch.Tensor) -> None:
    blocks, end = [], 0
    for table, stretches in groupby(zip(tables, counts, strict=True), itemgetter(0)):
        first, end = end, end + sum(count for _, count in stretches)
        lines[first:end, records.TABLE.value] = table
        blocks += [(row, min(TILE, end - row)) for row in range(first, end, TILE)]
    _write(lines, records.ROW_COUNT.value, [(end, len(blocks), low.data_ptr(), low.shape[-1])])
    _write(lines, records.BLOCK_FIRST.value, blocks)
