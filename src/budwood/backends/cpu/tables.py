"""Each adapter's table: where its weights lie, for every norm and linear in the plan."""

from collections.abc import Mapping

import numpy as np

from budwood.backends.cpu.constants import CACHE_LINE_BYTES, KINDS
from budwood.backends.cpu.isa import Isa
from budwood.backends.cpu.layout import LEVEL_UNITS, copy_into, dense_panels, level_table, pad_rows, round_up
from budwood.backends.cpu.records import Address, Slot, dtype_of
from budwood.backends.interface import Matrix, Norm, PartPatch, Patch
from budwood.backends.sites import Sites
from budwood.machine import reserve_memory

RESERVED_BYTES = 2**26  # at a time. Only what is written to takes memory.
HUGE_PAGE_BYTES = 2**21  # a table smaller than this should not take a whole one


class Table:
    """An array of `Slot`, and the memory that its addresses point to."""

    def __init__(self, slots: np.ndarray, isa: Isa, lora_type: type[np.floating]) -> None:
        self._slots = slots
        self._isa = isa
        self._lora_type = lora_type
        self._arrays = [slots]
        self._room = np.zeros(0, np.uint8)  # what is left of the last reservation
        self.address: Address = slots.ctypes.data
        self.rank_vectors = 0  # the most that any linear needs

    @classmethod
    def of_base(cls, sites: Sites, isa: Isa, lora_type: type[np.floating]) -> "Table":
        table = cls(np.zeros(sites.slot_count, dtype_of(Slot)), isa, lora_type)
        for site, first_slot in sites.items():
            if isinstance(site, Norm):
                table._set_vectors(first_slot, scale=site.weight, bias=site.bias)
            else:
                pairs = zip(site.parts, site.biases, strict=True)
                table._set_linear(first_slot, [PartPatch(matrix=matrix, bias=bias) for matrix, bias in pairs])
        return table

    def patched(self, patch: Patch, first_slots: Mapping[str, int]) -> "Table":
        table = Table(self._slots.copy(), self._isa, self._lora_type)
        for name, change in patch.items():
            if isinstance(change, Norm):
                table._set_vectors(first_slots[name], scale=change.weight, bias=change.bias)
            else:
                table._set_linear(first_slots[name], change)
        return table

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays)

    def _keep(self, array: np.ndarray) -> Address:
        self._arrays.append(array)
        return array.ctypes.data

    def _copy(self, array: np.ndarray) -> Address:
        """Into one block with the table's other arrays, in the order of their use, which can get huge pages."""
        needed_bytes = round_up(array.nbytes, CACHE_LINE_BYTES)
        if needed_bytes > len(self._room):
            memory = reserve_memory(max(needed_bytes, RESERVED_BYTES), huge_from=HUGE_PAGE_BYTES)
            self._room = np.frombuffer(memory, np.uint8)
        copy = copy_into(self._room, array)
        self._room = self._room[needed_bytes:]
        return self._keep(copy)

    def _set_vectors(self, slot: int, scale: np.ndarray | None, bias: np.ndarray | None) -> None:
        for field, vector in (("scale", scale), ("bias", bias)):
            if vector is not None:
                self._slots[slot][field] = self._copy(pad_rows(vector.astype(np.float32)))

    def _set_matrix(self, slot: int, matrix: Matrix) -> None:
        record = self._slots[slot]
        panel_count = round_up(matrix.outputs) // self._isa.panel_width
        record["matrix"] = self._keep(matrix.packed)
        record["kind"] = KINDS[matrix.kind]
        record["panel_bytes"] = matrix.packed.nbytes // panel_count
        record["levels"] = level_table(matrix.kind, self._isa).ctypes.data
        record["unit"] = 1 / LEVEL_UNITS.get(matrix.kind, 1)

    def _set_linear(self, first_slot: int, parts: list[PartPatch]) -> None:
        downs: list[np.ndarray] = []  # each [rank, inputs]
        for slot, part in enumerate(parts, first_slot):
            if part.matrix:
                self._set_matrix(slot, part.matrix)
            self._set_vectors(slot, scale=part.scale, bias=part.bias)
            if part.down is None or part.up is None:
                continue
            if not downs or downs[-1] is not part.down:  # the parts of a fused module share one
                downs.append(part.down)
            record = self._slots[slot]
            record["up"] = self._copy(dense_panels(pad_rows(part.up.astype(self._lora_type)), self._isa.panel_width))
            record["rank"] = len(part.down)
            record["first_rank"] = sum(len(down) for down in downs) - len(part.down)
        if downs:
            self._set_down(first_slot, np.concatenate(downs).astype(self._lora_type))

    def _set_down(self, slot: int, down: np.ndarray) -> None:
        padded = pad_rows(down.T).T  # [ranks, whole groups of inputs]
        vectors = dense_panels(padded, self._isa.lanes)
        self._slots[slot]["down"] = self._copy(vectors)
        self._slots[slot]["rank_vectors"] = len(vectors)
        self.rank_vectors = max(self.rank_vectors, len(vectors))
