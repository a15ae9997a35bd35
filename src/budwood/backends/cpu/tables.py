"""Each adapter's table: where its weights lie, for every norm and linear in the plan."""

from collections.abc import Mapping

import numpy as np

from budwood.backends.cpu import records
from budwood.backends.cpu.isa import Isa
from budwood.backends.cpu.layout import LEVEL_UNITS, dense_panels, level_table, pad_rows, round_up
from budwood.backends.interface import Matrix, Norm, PartPatch, Patch
from budwood.backends.sites import Sites
from budwood.machine import reserve_memory

BLOCK = 2**26
HUGE_PAGE = 2**21  # a table smaller than this should not take a whole one


class Table:
    """An array of SLOT, and the memory that its addresses point to."""

    def __init__(self, slots: np.ndarray, isa: Isa, dtype: type) -> None:
        self._slots, self._isa, self._dtype = slots, isa, dtype
        self._arrays, self._room = [slots], np.zeros(0, np.uint8)
        self.address = slots.ctypes.data
        self.rank_vectors = 0  # the most that any linear needs

    @classmethod
    def of_base(cls, sites: Sites, isa: Isa, dtype: type) -> "Table":
        table = cls(np.zeros(sites.slot_count, records.SLOT), isa, dtype)
        for site, slot in sites.items():
            if isinstance(site, Norm):
                table._set(slot, site)
            else:
                table._set(slot, [PartPatch(bias=b, matrix=m) for m, b in zip(site.parts, site.biases, strict=True)])
        return table

    def patched(self, patch: Patch, slots: Mapping[str, int]) -> "Table":
        table = Table(self._slots.copy(), self._isa, self._dtype)
        for name, change in patch.items():
            table._set(slots[name], change)
        return table

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    def _keep(self, array: np.ndarray) -> int:
        self._arrays.append(array)
        return array.ctypes.data

    def _copy(self, array: np.ndarray) -> int:
        """Into one block with the table's other arrays, in the order of their use, which can get huge pages."""
        size = round_up(array.nbytes, 64)
        if size > len(self._room):
            self._room = np.frombuffer(reserve_memory(max(size, BLOCK), huge_from=HUGE_PAGE), np.uint8)
        copy, self._room = self._room[: array.nbytes].view(array.dtype).reshape(array.shape), self._room[size:]
        copy[...] = array
        return self._keep(copy)

    def _set_vectors(self, slot: int, scale: np.ndarray | None, bias: np.ndarray | None) -> None:
        for field, vector in (("scale", scale), ("bias", bias)):
            if vector is not None:
                self._slots[slot][field] = self._copy(pad_rows(vector.astype(np.float32)))

    def _set_matrix(self, slot: int, matrix: Matrix) -> None:
        record = self._slots[slot]
        record["matrix"], record["kind"] = self._keep(matrix.packed), records.KINDS[matrix.kind]
        record["panel_bytes"] = matrix.packed.nbytes // (round_up(matrix.outputs) // self._isa.panel)
        record["levels"] = level_table(matrix.kind, self._isa).ctypes.data
        record["unit"] = 1 / LEVEL_UNITS.get(matrix.kind, 1)

    def _set(self, slot: int, change: list[PartPatch] | Norm) -> None:
        if isinstance(change, Norm):
            self._set_vectors(slot, change.weight, change.bias)
            return
        downs: list[np.ndarray] = []
        for index, part in enumerate(change, slot):
            if part.matrix:
                self._set_matrix(index, part.matrix)
            self._set_vectors(index, part.scale, part.bias)
            if part.down is None or part.up is None:
                continue
            if not downs or downs[-1] is not part.down:  # the parts of a fused module share one
                downs.append(part.down)
            up = dense_panels(pad_rows(part.up.astype(self._dtype)), self._isa.panel)
            self._slots[index]["up"], self._slots[index]["rank"] = self._copy(up), len(part.down)
            self._slots[index]["rank_offset"] = sum(map(len, downs[:-1]))
        if downs:
            down = dense_panels(pad_rows(np.concatenate(downs).astype(self._dtype).T).T, self._isa.lanes)
            self._slots[slot]["down"], self._slots[slot]["rank_vectors"] = self._copy(down), len(down)
            self.rank_vectors = max(self.rank_vectors, len(down))
