"""The tables that describe a batch's rows and adapters to the kernels. Their records stay at fixed addresses."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from budwood.backends.cpu.constants import MOST_SHRINK_SLICES, PACKED_ROWS, SHRINK_ROWS
from budwood.backends.cpu.layout import aligned
from budwood.backends.cpu.records import Address, Band, Cut, RowFields, Stretch, dtype_of
from budwood.backends.cpu.tables import Table

LINEAR_ITEMS_A_THREAD = 12  # a thread may idle for one item at a step's end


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

    def __getitem__(self, field: str) -> int:
        return int(self._record[field])

    def address_of(self, field: str) -> Address:
        return self._memory[field].ctypes.data


class _Share(NamedTuple):
    """One chunk's rows. It does not hold their Table, which must be free to go once its adapter is removed."""

    row_count: int
    table: Address
    rank_vectors: int
    expert_rank_vectors: int


class _Stretch(NamedTuple):
    """A `Stretch`, as NumPy takes it."""

    first_row: int
    row_count: int
    table: Address
    expert: int = 0


class Rows(Record):
    """Rows that a linear can multiply. `RowFields` describes the arrays."""

    def __init__(self, capacity: int, most_bands: int, lanes: int) -> None:
        self._tables = np.zeros(capacity, np.int64)
        self._bands = np.zeros(most_bands, dtype_of(Band))
        self._stretches = np.zeros(capacity, dtype_of(Stretch))
        self._shrink_blocks = np.zeros(capacity, dtype_of(Stretch))
        super().__init__(
            RowFields,
            tables=self._tables,
            bands=self._bands,
            stretches=self._stretches,
            shrink_blocks=self._shrink_blocks,
        )
        self.capacity = capacity
        self._lanes = lanes
        self._shrunk_vectors = 0  # that `shrunk` has room for
        self._cuts: dict[int, Record] = {}  # by the strips of a linear

    def cut_for(self, strips: int) -> Record:
        """The `Cut` of linears with so many strips of outputs."""
        return self._cuts.setdefault(strips, Record(Cut))

    def _plan_cuts(self, rows: int, most_bands: int, threads: int) -> None:
        """Each piece reads the weights again, so there are no more than the threads need."""
        self.set(most_bands=most_bands)
        bands = max(1, most_bands)
        band_blocks = -(-rows // (bands * PACKED_ROWS))
        wanted_items = LINEAR_ITEMS_A_THREAD * threads if threads > 1 else 1
        for strips, cut in self._cuts.items():
            pieces = min(band_blocks, -(-wanted_items // (bands * strips)))
            cut.set(pieces=pieces, most_pieces=pieces * most_bands)

    def _plan_shrinking(self, rank_vectors: int, most_blocks: int) -> None:
        if rank_vectors > self._shrunk_vectors:
            shrunk = aligned(np.zeros((MOST_SHRINK_SLICES, self.capacity, rank_vectors * self._lanes), np.float32))
            self._shrunk_vectors = rank_vectors
            self.set(
                shrunk=shrunk,
                shrunk_slice_bytes=shrunk.strides[0],
                shrunk_row_bytes=shrunk.strides[1],
                slices_done=np.zeros((self.capacity, rank_vectors), np.int64),
            )
        self.set(rank_vectors=rank_vectors, most_shrink_items=most_blocks * rank_vectors)


class RoutedRows(Rows):
    """A copy of each row for each expert that it chose. The kernels fill it in, anew for every layer."""

    def __init__(self, max_rows: int, experts: int, chosen: int, lanes: int) -> None:
        super().__init__(capacity=max_rows * chosen + experts * PACKED_ROWS, most_bands=experts, lanes=lanes)
        self._experts = experts
        self._chosen = chosen

    def plan(self, shares: Sequence[_Share], threads: int) -> None:
        copies = self._chosen * sum(share.row_count for share in shares)
        adapted_copies = self._chosen * sum(share.row_count for share in shares if share.expert_rank_vectors)
        self._plan_cuts(copies, most_bands=min(self._experts, copies), threads=threads)
        most_vectors = max((share.expert_rank_vectors for share in shares), default=0)
        self._plan_shrinking(most_vectors, most_blocks=adapted_copies)


class BatchRows(Rows):
    """All of a batch's rows, the scored ones, or those that go through the head."""

    def __init__(self, max_rows: int, lanes: int) -> None:
        super().__init__(capacity=max_rows, most_bands=1, lanes=lanes)
        self.sources = np.zeros(max_rows, np.int64)
        self.set(sources=self.sources)
        self.count = 0
        self._shares: list[_Share] = []
        self._threads = 0
        self._routed: dict[tuple[int, int], RoutedRows] = {}

    def routed(self, experts: int, chosen: int) -> RoutedRows:
        if (experts, chosen) not in self._routed:
            self._routed[experts, chosen] = RoutedRows(self.capacity, experts, chosen, self._lanes)
        return self._routed[experts, chosen]

    def describe(self, row_counts: Sequence[int], tables: Sequence[Table], threads: int) -> None:
        """Both lists have an entry for each chunk."""
        shares = [
            _Share(count, table.address, table.rank_vectors, table.expert_rank_vectors)
            for count, table in zip(row_counts, tables, strict=True)
            if count
        ]
        if shares == self._shares and threads == self._threads:  # the usual case while decoding
            return
        self._shares = shares
        self._threads = threads
        stretches: list[_Stretch] = []
        shrink_blocks: list[_Stretch] = []
        end_row = 0
        for (table, rank_vectors), neighbours in groupby(shares, attrgetter("table", "rank_vectors")):
            first_row = end_row
            end_row += sum(share.row_count for share in neighbours)
            self._tables[first_row:end_row] = table
            stretches.append(_Stretch(first_row, row_count=end_row - first_row, table=table))
            if rank_vectors:
                for row in range(first_row, end_row, SHRINK_ROWS):
                    shrink_blocks.append(_Stretch(row, row_count=min(SHRINK_ROWS, end_row - row), table=table))
        self.count = end_row
        self._bands["end_row"] = end_row
        self._bands["end_stretch"] = len(stretches)
        self._stretches[: len(stretches)] = stretches
        self._shrink_blocks[: len(shrink_blocks)] = shrink_blocks
        band_count = min(1, self.count)
        self.set(count=self.count, band_count=band_count, shrink_block_count=len(shrink_blocks))
        self._plan_cuts(self.count, most_bands=band_count, threads=threads)
        most_vectors = max((share.rank_vectors for share in shares), default=0)
        self._plan_shrinking(most_vectors, most_blocks=len(shrink_blocks))
        for routed in self._routed.values():
            routed.plan(shares, threads)
