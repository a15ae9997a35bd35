"""Each adapter's table on the card, with the weights that it points to. Its columns are in `records.py`."""

from dataclasses import replace

import numpy as np
import torch
from triton import cdiv

from budwood.backends.cuda import records
from budwood.backends.cuda.batch import TILE
from budwood.backends.cuda.gpu import Gpu
from budwood.backends.cuda.layout import upload_matrix
from budwood.backends.interface import PartPatch, Patch
from budwood.backends.operations import Linear
from budwood.backends.sites import Sites


class Table:
    def __init__(self, gpu: Gpu, dtype: torch.dtype, sites: Sites, slots: np.ndarray, patch: Patch) -> None:
        """A copy of `slots`, which is int64 [slots, SLOT_FIELDS], with `patch` applied to it."""
        self._gpu = gpu
        self._dtype = dtype
        self._sites = sites
        self._slots = slots.copy()
        self._tensors: list[torch.Tensor] = []
        self._uploaded: dict[int, int] = {}  # addresses by the id of an array, which holds only while `patch` lives
        for site, first_slot in sites.items():
            for slot, part in enumerate(patch.get(site.name, ()), first_slot):
                self._set_part(slot, part, inputs=site.inputs if isinstance(site, Linear) else 0)
        self._uploaded.clear()
        self.address = self._keep(gpu.upload(self._slots))
        self.nbytes: int = sum(tensor.nbytes for tensor in self._tensors)
        self.rank = int(self._slots[:, records.RANK.value].max(initial=0))  # the highest, padded

    @classmethod
    def of_base(cls, gpu: Gpu, dtype: torch.dtype, sites: Sites, base: Patch) -> "Table":
        """It holds the norms and biases. The base's matrices belong to the steps."""
        vectors = {name: [replace(part, matrix=None) for part in parts] for name, parts in base.items()}
        empty = np.zeros((sites.slot_count, records.SLOT_FIELDS.value), np.int64)
        return cls(gpu, dtype, sites, slots=empty, patch=vectors)

    def patched(self, patch: Patch) -> "Table":
        return Table(self._gpu, self._dtype, self._sites, slots=self._slots, patch=patch)

    def _keep(self, tensor: torch.Tensor) -> int:
        self._tensors.append(tensor)
        return tensor.data_ptr()

    def _address(self, array: np.ndarray, transposed: bool = False) -> int:
        """A vector stays in float32. A matrix becomes [rank padded to whole tiles, width]."""
        if id(array) not in self._uploaded:  # the parts of a fused module share their `down`
            values = (array.T if transposed else array).astype(np.float32)
            if values.ndim == 1:
                tensor = self._gpu.upload(values)
            else:
                missing_ranks = -len(values) % TILE
                tensor = self._gpu.upload(np.pad(values, ((0, missing_ranks), (0, 0)))).to(self._dtype)
            self._uploaded[id(array)] = self._keep(tensor)
        return self._uploaded[id(array)]

    def _set_vectors(self, slot: int, scale: np.ndarray | None, bias: np.ndarray | None) -> None:
        for field, vector in ((records.SCALE, scale), (records.BIAS, bias)):
            if vector is not None:
                self._slots[slot, field.value] = self._address(vector)

    def _set_part(self, slot: int, part: PartPatch, inputs: int) -> None:
        fields = self._slots[slot]
        if part.down is not None:
            fields[records.DOWN.value] = self._address(part.down)
        self._set_vectors(slot, scale=part.scale, bias=part.bias)
        if part.up is not None:
            _, rank = part.up.shape
            fields[records.UP.value] = self._address(part.up, transposed=True)
            fields[records.RANK.value] = cdiv(rank, TILE) * TILE
        if part.matrix:
            dense = upload_matrix(self._gpu, [part.matrix], inputs, self._dtype).dense(self._dtype)
            fields[records.MATRIX.value] = self._keep(dense)
