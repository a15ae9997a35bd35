"""Each adapter's table on the card, with the weights that it points to."""

from collections.abc import Mapping

import numpy as np
import torch

from budwood.backends.cuda import records
from budwood.backends.cuda.card import Card
from budwood.backends.cuda.layout import upload_matrix
from budwood.backends.interface import Norm, PartPatch, Patch
from budwood.backends.sites import Sites

TILE = records.TILE.value


class Table:
    def __init__(self, card: Card, dtype: torch.dtype, slots: np.ndarray, changes: Mapping[int, tuple]) -> None:
        """`changes` gives, by its first slot, a site and what it becomes."""
        self._card, self._dtype, self._slots = card, dtype, slots.copy()
        self._tensors: dict[int, tuple[object, torch.Tensor]] = {}
        for slot, (site, change) in changes.items():
            if isinstance(change, Norm):
                self._set_part(slot, PartPatch(scale=change.weight, bias=change.bias), 0)
            else:
                for index, part in enumerate(change, slot):
                    self._set_part(index, part, site.inputs)
        self._kept = [card.upload(self._slots), *(tensor for _, tensor in self._tensors.values())]
        self._tensors.clear()
        self.address, self.nbytes = self._kept[0].data_ptr(), sum(tensor.nbytes for tensor in self._kept)
        self.rank = int(self._slots[:, records.RANK.value].max(initial=0))  # the highest, padded

    @classmethod
    def of_base(cls, card: Card, dtype: torch.dtype, sites: Sites) -> "Table":
        changes = {
            slot: (site, site if isinstance(site, Norm) else [PartPatch(bias=bias) for bias in site.biases])
            for site, slot in sites.items()
        }
        return cls(card, dtype, np.zeros((sites.slot_count, records.SLOT_FIELDS.value), np.int64), changes)

    def patched(self, patch: Patch, sites: Sites) -> "Table":
        changes = {slot: (site, patch[site.name]) for site, slot in sites.items() if site.name in patch}
        return Table(self._card, self._dtype, self._slots, changes)

    def _address(self, array: np.ndarray, transposed: bool = False) -> int:
        """A vector stays in float32. A matrix becomes [rank padded to whole tiles, width]."""
        if id(array) not in self._tensors:  # the parts of a fused module share their `down`
            values = (array.T if transposed else array).astype(np.float32)
            if values.ndim == 1:
                tensor = self._card.upload(values)
            else:
                tensor = self._card.upload(np.pad(values, ((0, -len(values) % TILE), (0, 0)))).to(self._dtype)
            self._tensors[id(array)] = array, tensor
        return self._tensors[id(array)][1].data_ptr()

    def _set_part(self, slot: int, part: PartPatch, inputs: int) -> None:
        fields = self._slots[slot]
        for field, array in ((records.DOWN, part.down), (records.SCALE, part.scale), (records.BIAS, part.bias)):
            if array is not None:
                fields[field.value] = self._address(array)
        if part.up is not None:
            fields[records.UP.value] = self._address(part.up, transposed=True)
            fields[records.RANK.value] = -(-part.up.shape[1] // TILE) * TILE
        if part.matrix:
            dense = upload_matrix(self._card, [part.matrix], inputs, self._dtype).dense(self._dtype)
            self._tensors[id(part.matrix)], fields[records.MATRIX.value] = (part.matrix, dense), dense.data_ptr()
