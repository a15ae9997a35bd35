"""Matrices on the card. A packed row is its codes, then its scales. Of two 4-bit codes, the first is the low half."""

from typing import NamedTuple

import numpy as np
import torch

from budwood.backends.cuda.card import Card
from budwood.backends.interface import Matrix
from budwood.checkpoints.quantize import GROUP, LEVELS, Quantized

VERSION = 1


def pack(weights: np.ndarray | Quantized) -> np.ndarray:
    if not isinstance(weights, Quantized):
        return np.ascontiguousarray(weights).reshape(-1).view(np.uint8)
    codes: np.ndarray = weights.codes.view(np.uint8)
    codes = codes[:, ::2] | codes[:, 1::2] << 4 if weights.kind in LEVELS else codes
    return np.concatenate([codes, weights.scales.view(np.uint8)], axis=1).reshape(-1)


class CardMatrix(NamedTuple):
    inputs: int
    values: torch.Tensor  # [outputs, ...]: floats, int8 codes, or pairs of 4-bit codes
    scales: torch.Tensor | None = None  # float16 [outputs, groups]
    levels: torch.Tensor | None = None  # of the 4-bit codes

    def rows(self, span: slice) -> "CardMatrix":
        return self._replace(values=self.values[span], scales=None if self.scales is None else self.scales[span])

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        """In plain PyTorch."""
        if self.scales is None:
            return self.values.to(dtype)
        if self.levels is None:
            levels = self.values / 127
        else:
            levels = self.levels[torch.stack([self.values & 15, self.values >> 4], dim=2).int()]
        weights = levels.reshape(len(self.values), -1, GROUP) * self.scales[:, :, None]
        return weights.flatten(1)[:, : self.inputs].to(dtype).contiguous()


def upload_matrix(card: Card, parts: list[Matrix], inputs: int, dtype: torch.dtype) -> CardMatrix:
    """The parts, which are of one kind, one under another."""
    kind, rows = parts[0].kind, torch.cat([card.upload(part.packed).reshape(part.outputs, -1) for part in parts])
    if "float" in kind:
        return CardMatrix(inputs, rows.view(getattr(torch, kind)).to(dtype))
    scale_bytes = 2 * -(-inputs // GROUP)
    codes, scales = (rows[:, span].contiguous() for span in (slice(-scale_bytes), slice(-scale_bytes, None)))
    if kind == "int8":
        return CardMatrix(inputs, codes.view(torch.int8), scales.view(torch.float16))
    return CardMatrix(inputs, codes, scales.view(torch.float16), card.upload(LEVELS[kind]))
