"""Matrices on the card. A packed row is its codes, then its scales. Of two 4-bit codes, the first is the low half."""

from typing import NamedTuple

import numpy as np
import torch
from triton import cdiv

from budwood.backends.cuda.gpu import Gpu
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


class GpuMatrix(NamedTuple):
    inputs: int
    values: torch.Tensor  # [outputs, ...]: floats, int8 codes, or pairs of 4-bit codes
    scales: torch.Tensor | None = None  # float16 [outputs, groups], if quantised
    levels: torch.Tensor | None = None  # float32 [16], for 4-bit codes

    @property
    def outputs(self) -> int:
        return len(self.values)

    def rows(self, outputs: slice) -> "GpuMatrix":
        scales = None if self.scales is None else self.scales[outputs]
        return self._replace(values=self.values[outputs], scales=scales)

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        """[outputs, inputs], worked out in plain PyTorch."""
        if self.scales is None:
            return self.values.to(dtype)
        if self.levels is None:
            levels = self.values / INT8.units
        else:
            codes = torch.stack([self.values & 15, self.values >> 4], dim=2)
            levels = self.levels[codes.int()]
        groups = levels.reshape(self.outputs, -1, GROUP) * self.scales[:, :, None]
        return groups.flatten(start_dim=1)[:, : self.inputs].to(dtype).contiguous()


def upload_matrix(gpu: Gpu, parts: list[Matrix], inputs: int, dtype: torch.dtype) -> GpuMatrix:
    """The parts, which are of one format, one under another."""
    stored = parts[0].format
    packed = torch.cat([gpu.upload(part.packed).reshape(part.outputs, -1) for part in parts])  # uint8 [outputs, ...]
    if not stored.is_quantized:
        return GpuMatrix(inputs, values=packed.view(getattr(torch, stored.name)).to(dtype))
    scale_bytes = cdiv(inputs, GROUP) * torch.float16.itemsize
    code_bytes = packed.shape[1] - scale_bytes
    codes = packed[:, :code_bytes].contiguous()
    scales = packed[:, code_bytes:].contiguous().view(torch.float16)
    if not stored.levels:
        return GpuMatrix(inputs, values=codes.view(torch.int8), scales=scales)
    return GpuMatrix(inputs, values=codes, scales=scales, levels=gpu.upload(stored.level_array))
