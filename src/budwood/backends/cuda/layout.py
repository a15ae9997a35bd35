"""Matrices in the cache and on the card.

A packed row is its codes, then its scales. Of two 4-bit codes, the first is the low half. On the card, codes go group
by group, so that what a program reads at once lies together.
"""

from typing import NamedTuple

import numpy as np
import torch
from triton import cdiv

from budwood.backends.cuda.gpu import Gpu
from budwood.backends.cuda.levels import planes_of
from budwood.backends.interface import Matrix
from budwood.checkpoints.quantize import GROUP, INT8, Quantized

VERSION = 1


def pack(weights: np.ndarray | Quantized) -> np.ndarray:
    if not isinstance(weights, Quantized):
        return np.ascontiguousarray(weights).reshape(-1).view(np.uint8)
    codes: np.ndarray = weights.codes.view(np.uint8)
    if weights.format.levels:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    return np.concatenate([codes, weights.scales.view(np.uint8)], axis=1).reshape(-1)


class Floats(NamedTuple):
    values: torch.Tensor  # [outputs, inputs]

    @property
    def outputs(self) -> int:
        return len(self.values)

    def rows(self, outputs: slice) -> "Floats":
        return Floats(self.values[outputs])

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        return self.values.to(dtype)


class Codes(NamedTuple):
    inputs: int
    codes: torch.Tensor  # [groups, outputs, ...]: GROUP of int8, or GROUP of 4 bits in int32 words
    scales: torch.Tensor  # float16 [groups, outputs]
    levels: torch.Tensor | None = None  # float32 [16], for 4-bit codes
    planes: torch.Tensor | None = None  # the levels as kernels take them: see `levels.py`

    @property
    def outputs(self) -> int:
        return self.scales.shape[1]

    @property
    def groups(self) -> int:
        return len(self.scales)

    def rows(self, outputs: slice) -> "Codes":
        return self._replace(codes=self.codes[:, outputs], scales=self.scales[:, outputs])

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        """[outputs, inputs], worked out in plain PyTorch."""
        if self.levels is None:
            levels = self.codes / INT8.units
        else:
            pairs = self.codes.view(torch.uint8)
            codes = torch.stack([pairs & 15, pairs >> 4], dim=3).flatten(start_dim=2)
            levels = self.levels[codes.int()]
        by_output = (levels * self.scales[:, :, None]).transpose(0, 1)
        return by_output.flatten(start_dim=1)[:, : self.inputs].to(dtype).contiguous()


def upload_matrix(gpu: Gpu, parts: list[Matrix], inputs: int, dtype: torch.dtype) -> Floats | Codes:
    """The parts, which are of one format, one under another."""
    stored = parts[0].format
    packed = torch.cat([gpu.upload(part.packed).reshape(part.outputs, -1) for part in parts])  # uint8 [outputs, ...]
    if not stored.is_quantized:
        return Floats(packed.view(getattr(torch, stored.name)).to(dtype))
    groups = cdiv(inputs, GROUP)
    code_bytes = packed.shape[1] - groups * torch.float16.itemsize
    codes = packed[:, :code_bytes].unflatten(1, (groups, -1)).transpose(0, 1).contiguous()
    scales = packed[:, code_bytes:].contiguous().view(torch.float16).T.contiguous()
    if not stored.levels:
        return Codes(inputs, codes.view(torch.int8), scales)
    levels = stored.level_array
    return Codes(inputs, codes.view(torch.int32), scales, gpu.upload(levels), gpu.upload(planes_of(levels, dtype)))
