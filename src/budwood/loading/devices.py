"""Chooses the device, and with it the back end and the quantisation."""

import ctypes
import gc
import logging
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from budwood.backends.cpu.backend import CpuBackend
from budwood.backends.interface import Forward, Patch
from budwood.checkpoints.packing import INTEGER_METHODS
from budwood.checkpoints.quantize import NF4
from budwood.decoder.architecture import Architecture
from budwood.decoder.checkpoint import Checkpoint
from budwood.decoder.layers import Layer
from budwood.decoder.transformer import forward
from budwood.decoder.weights import Weights
from budwood.engine.sequences import MAX_RUNNING
from budwood.errors import BudwoodError, LoadError, UnsupportedError, first_line, needs_extra
from budwood.machine import available_memory

if TYPE_CHECKING:
    from budwood.backends.cuda.gpu import Gpu

log = logging.getLogger("budwood")

DEVICES = ("auto", "cpu", "cuda")
CPU_ROWS, GPU_ROWS = 256, 1024  # tokens in one step
CPU_KV_TOKENS = 16384  # held by default, or the model's context if that is longer
UNUSED_GPU = "There is a GPU, but the model runs on the CPU. %s"

Started = TypeVar("Started")


class Placement(NamedTuple):
    weights: Weights
    max_rows: int
    kv_tokens: int  # worth holding, where memory allows
    free_memory: Callable[[], int]  # once the weights are in place


def _gpu_is_present() -> bool:
    """Asks the driver, which is far quicker than importing PyTorch."""
    count = ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(count)) == 0 and count.value > 0


def find_gpu(device: str) -> "Gpu | None":
    """None stands for the CPU."""
    if device not in DEVICES:
        raise LoadError(f"There is no device {device!r}. Choose from {', '.join(DEVICES)}.")
    if device == "cpu" or (device == "auto" and not _gpu_is_present()):
        return None
    try:
        return _usable_gpu()
    except LoadError as error:
        if device == "cuda":
            raise
        log.warning(UNUSED_GPU, error)
        return None


def _usable_gpu() -> "Gpu":
    try:
        with needs_extra("cuda", "Running on a GPU"):
            from budwood.backends.cuda.gpu import OLDEST, Gpu
        gpu = Gpu.find()
    except LoadError:
        raise
    except Exception as error:
        raise LoadError(f"PyTorch and Triton cannot start on the GPU: {first_line(error):.300}") from error
    if not gpu:
        raise LoadError("PyTorch sees no GPU. It needs NVIDIA's driver, and must be a build for CUDA.")
    if gpu.capability < OLDEST:
        raise LoadError(f"{gpu.name} is too old: the GPU kernels need compute capability 7.5.")
    return gpu


def start_on_either(device: str, gpu: "Gpu | None", start: "Callable[[Gpu | None], Started]") -> Started:
    """Under `auto`, what cannot start on the GPU starts on the CPU."""
    if device != "auto" or not gpu:
        return start(gpu)
    try:
        return start(gpu)
    except BudwoodError as error:
        reason = str(error)  # the error itself would keep the weights on the card
    gc.collect()
    with suppress(RuntimeError):  # CUDA may be beyond use
        gpu.give_back_memory()
    try:
        started = start(None)
    except BudwoodError as error:
        if str(error) != reason:  # otherwise the GPU had no part in it
            log.warning("The model cannot run on the GPU, so the CPU was tried. %s", reason)
        raise
    log.warning(UNUSED_GPU, reason)
    return started


def on_cpu(checkpoint: Checkpoint, quantize: str, threads: int) -> Placement:
    """`quantize` is settled."""
    weights = Weights(checkpoint, quantize, CpuBackend(threads))
    kv_tokens = max(checkpoint.architecture.context, CPU_KV_TOKENS)
    return Placement(weights, CPU_ROWS, kv_tokens, lambda: available_memory() - weights.nbytes)


def sample_forward(architecture: Architecture, base: Patch) -> Forward:
    """The forward pass through the first layer, and through each that launches another kernel than those before it."""
    from budwood.backends.cuda.survey import Traits

    layers: list[Layer] = []
    known: set[Hashable] = set()
    for layer in architecture.layers:
        traits = Traits(base)
        forward(architecture, traits, [layer])
        if not traits.found <= known:
            layers.append(layer)
            known |= traits.found
    return partial(forward, architecture, layers=layers)


def on_gpu(checkpoint: Checkpoint, quantize: str, gpu: "Gpu") -> Placement:
    from budwood.backends.cuda.backend import CudaBackend
    from budwood.backends.cuda.selfcheck import check_against_pytorch
    from budwood.backends.cuda.survey import Survey

    try:
        forward(checkpoint.architecture, Survey())
    except UnsupportedError as lack:
        raise UnsupportedError(f"{lack}, for which budwood has no GPU kernels") from None
    if checkpoint.stored_quantization in INTEGER_METHODS and quantize != "none":
        raise UnsupportedError(f"{checkpoint.stored_quantization} weights, for which budwood has no GPU kernels")
    dtype = checkpoint.format(checkpoint.architecture.family.embedding, "none").name
    if dtype == "bfloat16" or (dtype == "float32" and quantize != "none"):
        dtype = "bfloat16" if gpu.is_modern else "float16"
    widest = np.dtype(dtype).itemsize
    free = gpu.free_memory()
    smallest = (checkpoint.stored_quantization or NF4.name) if quantize == "auto" else quantize
    if free < checkpoint.size(smallest, widest) < free + gpu.others_memory():
        raise UnsupportedError("more weights than one card holds")
    backend = CudaBackend(gpu, dtype)
    weights = Weights(checkpoint, checkpoint.choose(quantize, ["none"], free, widest), backend)
    if gpu.is_real:
        log.info("Checking the GPU kernels against PyTorch. On the first start they are compiled too.")
        base = weights.as_patch()
        check_against_pytorch(backend, sample_forward(checkpoint.architecture, base), base)
    return Placement(weights, GPU_ROWS, MAX_RUNNING * checkpoint.architecture.context, gpu.free_memory)
