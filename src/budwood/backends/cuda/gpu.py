"""The GPU that the back end runs on."""

import os
from dataclasses import dataclass

import numpy as np
import torch
import triton

from budwood.machine import available_memory

INTERPRETED = bool(triton.knobs.runtime.interpret)
OLDEST = (7, 5)  # compute capability, as of a T4
OLDEST_MODERN = (8, 0)  # as of an A100

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton's own default differs between versions


@dataclass(frozen=True)
class Gpu:
    name: str
    device: str
    capability: tuple[int, int]
    processors: int  # streaming multiprocessors

    @classmethod
    def find(cls) -> "Gpu | None":
        if INTERPRETED:
            return cls(name="Triton's interpreter", device="cpu", capability=OLDEST_MODERN, processors=2)
        if not torch.cuda.is_available():
            return None
        found = torch.cuda.get_device_properties(0)
        capability = (found.major, found.minor)
        return cls(name=found.name, device="cuda:0", capability=capability, processors=found.multi_processor_count)

    @property
    def is_real(self) -> bool:
        return self.device != "cpu"

    @property
    def is_modern(self) -> bool:
        """It has bfloat16, and Triton uses its tensor cores."""
        return self.capability >= OLDEST_MODERN

    def free_memory(self) -> int:
        if not self.is_real:
            return available_memory()
        torch.cuda.empty_cache()
        free_bytes, _total_bytes = torch.cuda.mem_get_info(self.device)
        return free_bytes

    def others_memory(self) -> int:
        """The size of the machine's other cards."""
        others = range(1, torch.cuda.device_count()) if self.is_real else ()
        return sum(torch.cuda.get_device_properties(index).total_memory for index in others)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.array(array, order="C")).to(self.device)  # a copy, since the cache is read-only

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)
