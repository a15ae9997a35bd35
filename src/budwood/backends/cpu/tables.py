"""Each adapter's table: where its weights lie, for every site in the plan."""

import numpy as np

from budwood.backends.cpu.constants import CACHE_LINE_BYTES, kind_of
from budwood.backends.cpu.isa import Isa
from budwood.backends.cpu.layout import copy_into, dense_panels, level_table, level_units, pad, round_up
from budwood.backends.cpu.records import Address, Slot, dtype_of
from budwood.backends.interface import Matrix, PartPatch, Patch
from budwood.backends.sites import Sites
from budwood.machine import reserve_memory

RESERVED_BYTES = 2**26  # at a time. Only what is written to takes memory.
HUGE_PAGE_BYTES = 2**21  # a table smaller than this should not take a whole one


class Table:
    """An array of `Slot`, and the memory that its addresses point to."""

    def __init__(self, slots: np.ndarray, sites: Sites, isa: Isa, lora_type: type[np.floating]) -> None:
        self._slots = slots
        self._sites = sites
        self._isa = isa
        self._lora_type = lora_type
        self._arrays = [slots]
        self._room = np.zeros(0, np.uint8)  # what is left of the last reservation
        self.address: Address = slots.ctypes.data
        self.rank_vectors = 0  # the most that any plain linear needs
        self.expert_rank_vectors = 0

    @classmethod
    def of_base(cls, base: Patch, sites: Sites, isa: Isa, lora_type: type[np.floating]) -> "Table":
        return cls(np.zeros(sites.slot_count, dtype_of(Slot)), sites, isa, lora_type).patched(base)

    def patched(self, patch: Patch) -> "Table":
        table = Table(self._slots.copy(), self._sites, self._isa, self._lora_type)
        for site, first_slot in self._sites.items():
            if site.name in patch:
                table._set_site(first_slot, patch[site.name])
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

    def _set_site(self, first_slot: int, parts: list[PartPatch]) -> None:
        downs: list[np.ndarray] = []  # each [..., rank, inputs]
        first_ranks: dict[int, int] = {}  # by the id of a `down`, since the parts of a fused module share one
        for slot, part in enumerate(parts, first_slot):
            record = self._slots[slot]
            if part.matrix:
                self._set_matrix(slot, part.matrix)
            for field, vector in (("scale", part.scale), ("bias", part.bias)):
                if vector is not None:
                    record[field] = self._copy(pad(vector.astype(np.float32), axis=-1))
            if part.down is None or part.up is None:
                continue
            if id(part.down) not in first_ranks:
                first_ranks[id(part.down)] = sum(down.shape[-2] for down in downs)
                downs.append(part.down)
            rank = part.up.shape[-1]
            up = pad(part.up.astype(self._lora_type), axis=-2).reshape(-1, rank)
            record["up"] = self._copy(dense_panels(up, self._isa.panel_width))
            record["rank"] = rank
            record["first_rank"] = first_ranks[id(part.down)]
        if downs:
            self._set_down(first_slot, np.concatenate(downs, axis=-2).astype(self._lora_type))

    def _set_matrix(self, slot: int, matrix: Matrix) -> None:
        record = self._slots[slot]
        panel_count = matrix.experts * round_up(matrix.outputs) // self._isa.panel_width
        record["matrix"] = self._keep(matrix.packed)
        record["kind"] = kind_of(matrix.format)
        record["panel_bytes"] = matrix.packed.nbytes // panel_count
        record["levels"] = level_table(matrix.format, self._isa).ctypes.data
        record["unit"] = 1 / level_units(matrix.format, self._isa)

    def _set_down(self, slot: int, down: np.ndarray) -> None:
        lanes = self._isa.lanes
        padded = pad(pad(down, axis=-1), axis=-2, multiple=lanes)  # [..., whole vectors of ranks, whole groups]
        *experts, ranks, inputs = padded.shape
        self._slots[slot]["down"] = self._copy(dense_panels(padded.reshape(-1, inputs), lanes))
        self._slots[slot]["rank_vectors"] = ranks // lanes
        if experts:
            self.expert_rank_vectors = max(self.expert_rank_vectors, ranks // lanes)
        else:
            self.rank_vectors = max(self.rank_vectors, ranks // lanes)
