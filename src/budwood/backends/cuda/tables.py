"""Each adapter's table on the card, with the weights that it points to. Its columns are in `records.py`."""

from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional
from triton import cdiv

from budwood.backends.cuda import records
from budwood.backends.cuda.batch import TILE
from budwood.backends.cuda.gpu import Gpu
from budwood.backends.cuda.layout import upload_matrix
from budwood.backends.interface import Patch
from budwood.backends.operations import Linear
from budwood.backends.sites import Sites

ALIGNMENT_BYTES: int = records.ALIGNMENT_BYTES.value


def _aligned(size_bytes: int) -> int:
    return cdiv(size_bytes, ALIGNMENT_BYTES) * ALIGNMENT_BYTES


class _Parcel:
    """Tensors laid end to end on the host, so that they reach the card in one copy."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._pieces: dict[int, torch.Tensor] = {}  # as bytes, by their offsets
        self._offsets: dict[int, int] = {}  # by the id of an array, which holds only while the array lives
        self.nbytes = 0

    def add(self, array: np.ndarray, transposed: bool = False) -> int:
        """Gives its offset. A vector stays in float32. A matrix becomes [rank padded to whole tiles, width]."""
        if id(array) not in self._offsets:  # the parts of a fused module share their `down`
            values = torch.from_numpy((array.T if transposed else array).astype(np.float32, order="C"))
            if values.ndim > 1:
                missing_ranks = -len(values) % TILE
                values = functional.pad(values, (0, 0, 0, missing_ranks)).to(self._dtype)
            self._offsets[id(array)] = self.append(values)
        return self._offsets[id(array)]

    def append(self, values: torch.Tensor) -> int:
        offset = self.nbytes
        self._pieces[offset] = values.flatten().view(torch.uint8)
        self.nbytes += _aligned(values.nbytes)
        return offset

    def joined(self) -> torch.Tensor:
        whole = torch.zeros(self.nbytes, dtype=torch.uint8)
        for offset, piece in self._pieces.items():
            whole[offset : offset + len(piece)] = piece
        return whole


class Table:
    def __init__(self, gpu: Gpu, dtype: torch.dtype, sites: Sites, slots: np.ndarray, patch: Patch) -> None:
        """A copy of `slots`, which is int64 [slots, SLOT_FIELDS], with `patch` applied to it."""
        self._gpu = gpu
        self._dtype = dtype
        self._sites = sites
        self._slots = slots.copy()
        self._matrices: list[torch.Tensor] = []  # in place of the base's
        parcel = _Parcel(dtype)
        offsets: dict[tuple[int, int], int] = {}  # in the parcel, by slot and field
        for site, first_slot in sites.items():
            for slot, part in enumerate(patch.get(site.name, ()), first_slot):
                arrays = ((records.DOWN, part.down), (records.SCALE, part.scale), (records.BIAS, part.bias))
                offsets |= {(slot, field.value): parcel.add(array) for field, array in arrays if array is not None}
                if part.up is not None:
                    _, rank = part.up.shape
                    offsets[slot, records.UP.value] = parcel.add(part.up, transposed=True)
                    self._slots[slot, records.RANK.value] = cdiv(rank, TILE) * TILE
                if part.matrix and isinstance(site, Linear):
                    dense = upload_matrix(gpu, [part.matrix], site.inputs, dtype).dense(dtype)
                    self._matrices.append(dense)
                    self._slots[slot, records.MATRIX.value] = dense.data_ptr()

        # The table goes in the parcel too, once it is known where that will lie.
        self._memory = gpu.empty(parcel.nbytes + _aligned(self._slots.nbytes), dtype=torch.uint8)
        start = self._memory.data_ptr()
        for place, offset in offsets.items():
            self._slots[place] = start + offset
        self.address = start + parcel.append(torch.from_numpy(self._slots))
        self._memory.copy_(parcel.joined())
        self.nbytes: int = sum(tensor.nbytes for tensor in (self._memory, *self._matrices))
        self.rank = int(self._slots[:, records.RANK.value].max(initial=0))  # the highest, padded

    @classmethod
    def of_base(cls, gpu: Gpu, dtype: torch.dtype, sites: Sites, base: Patch) -> "Table":
        """It holds the norms and biases. The base's matrices belong to the steps."""
        vectors = {name: [replace(part, matrix=None) for part in parts] for name, parts in base.items()}
        empty = np.zeros((sites.slot_count, records.SLOT_FIELDS.value), np.int64)
        return cls(gpu, dtype, sites, slots=empty, patch=vectors)

    def patched(self, patch: Patch) -> "Table":
        return Table(self._gpu, self._dtype, self._sites, slots=self._slots, patch=patch)
