"""The GPU that the back end runs on, and all that it asks of CUDA besides kernels."""

import gc
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import triton

from budwood.errors import BudwoodError, EngineError, LoadError, StepError, first_line
from budwood.machine import available_memory

log = logging.getLogger("budwood")

INTERPRETED = bool(triton.knobs.runtime.interpret)
OLDEST = (7, 5)  # compute capability, as of a T4
OLDEST_MODERN = (8, 0)  # as of an A100

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton's own default differs between versions

_capturing = threading.Lock()  # PyTorch allows one capture at a time in a process


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@cache
def _side_stream() -> torch.cuda.Stream:
    """PyTorch deals out the same few streams in turn. Those that capture are of another priority."""
    return torch.cuda.Stream(priority=-1)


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
        triton.runtime.driver.active.get_current_device()  # builds Triton's link to CUDA, which needs a C compiler
        found = torch.cuda.get_device_properties(0)
        capability = (found.major, found.minor)
        return cls(name=found.name, device="cuda:0", capability=capability, processors=found.multi_processor_count)

    @property
    def is_real(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def is_modern(self) -> bool:
        """It has bfloat16, and Triton uses its tensor cores."""
        return self.capability >= OLDEST_MODERN

    def free_memory(self) -> int:
        if not self.is_real:
            return available_memory()
        with self.loading("the count of its memory"):
            self.give_back_memory()
            free_bytes, _total_bytes = torch.cuda.mem_get_info(self.device)
        return free_bytes

    def give_back_memory(self) -> None:
        """What PyTorch keeps of dropped tensors."""
        with _capturing:
            torch.cuda.empty_cache()

    def others_memory(self) -> int:
        """The size of the machine's other cards."""
        others = range(1, torch.cuda.device_count()) if self.is_real else ()
        return sum(torch.cuda.get_device_properties(index).total_memory for index in others)

    def upload(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.array(array, order="C")).to(self.device)  # a copy, since the cache is read-only

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def wait(self) -> None:
        """For the work on this thread's stream."""
        if self.is_real:
            torch.cuda.current_stream().synchronize()

    @contextmanager
    def beside_steps(self) -> Iterator[None]:
        """Work in here does not queue behind the engine's, and is complete on leaving."""
        with torch.cuda.stream(_side_stream() if self.is_real else None):
            yield
            self.wait()

    def capture(self, launch: Callable[[], None]) -> Callable[[], None]:
        """Gives what replays the launches, with the arguments that they have now."""
        if not self.is_real:
            return launch
        launch()  # compiles kernels and sets cuBLAS up, which a capture does not allow
        graph = torch.cuda.CUDAGraph()
        # A collection could destroy an old graph, which spoils a capture. Other threads may go on with their steps.
        with _capturing, _no_garbage_collection(), torch.cuda.graph(graph, capture_error_mode="thread_local"):
            launch()
        return graph.replay

    @contextmanager
    def loading(self, what: str) -> Iterator[None]:
        """Turns any failure into a LoadError."""
        try:
            yield
        except BudwoodError:
            raise
        except Exception as error:
            raise LoadError(_explain(error, what)) from error

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """A failure is the step's alone, unless it has spoilt CUDA for the whole process."""
        try:
            yield
        except BudwoodError:
            raise
        except Exception as error:
            message = _explain(error, "a step")
            try:
                self.wait()  # after a fault in a kernel, every call fails
            except RuntimeError:
                raise EngineError(f"{message} Only a new process can use it again.") from error
            if not isinstance(error, torch.OutOfMemoryError):
                log.error("A step failed on the GPU.", exc_info=error)
            raise StepError(message) from None


def _explain(error: Exception, what: str) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return f"The GPU has no memory left for {what}. A smaller --kv-memory leaves more."
    return f"The GPU failed on {what}: {type(error).__name__}: {first_line(error).rstrip('.'):.300}."
