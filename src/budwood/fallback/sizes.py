"""The memory that a model's weights will take, and so the quantisation that it runs as."""

import math
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoHfQuantizer

from budwood.checkpoints.tensors import Tensors
from budwood.errors import LoadError
from budwood.machine import format_size

FLOAT_BYTES = 4
BYTES_PER_WEIGHT = {"none": FLOAT_BYTES, "int8": 1.1, "nf4": 0.6, "fp4": 0.6}  # roughly, with the scales
EXPANDED_ON_A_CPU = ("fp8", "mxfp4")  # transformers turns these into floats as it loads them
UNQUANTISED_SHARE = 0.8  # of the free memory, at most, for `auto` to leave the weights as floats


class WeightPlan(NamedTuple):
    quantize: str
    is_stored_so: bool
    sizes: dict[str, int]  # bytes, in each quantisation that it can run as


def plan_weights(outline: Any, tensors: Tensors, quantize: str, free_bytes: float) -> WeightPlan:
    """`outline` is the model with no weights."""
    source = tensors.source
    sizes = _sizes(outline)
    if stored := source.read_json("config.json").get("quantization_config"):
        kind = "int8" if stored.get("load_in_8bit") else stored.get("bnb_4bit_quant_type", stored.get("quant_method"))
        if not AutoHfQuantizer.supports_quant_method(stored):  # transformers would read its codes as floats
            raise LoadError(f"{source.name} is stored as {kind}, which neither budwood nor transformers can read.")
        if quantize not in ("auto", kind):
            raise LoadError(f"{source.name} is stored as {kind}, so it cannot run as {quantize}.")
        quantize = kind
        sizes = {kind: _stored_size(kind, sizes, tensors)}
    elif quantize == "auto":  # it passes over bitsandbytes' int8, which is slow and rough on a CPU
        quantize = "none" if sizes["none"] < UNQUANTISED_SHARE * free_bytes else "nf4"
    elif quantize not in sizes:
        raise LoadError(
            f"{source.name} runs through transformers, so it can be {', '.join(sizes)}, but not {quantize}."
        )
    if sizes[quantize] > free_bytes:
        needed = format_size(sizes[quantize])
        raise LoadError(f"{source.name} needs {needed} as {quantize}, but {format_size(free_bytes)} is free.")
    return WeightPlan(quantize, is_stored_so=bool(stored), sizes=sizes)


def _sizes(outline: Any) -> dict[str, int]:
    """bitsandbytes takes only plain linear layers. Embeddings, the head and fused experts stay floats."""
    head = outline.get_output_embeddings()
    linears = [module for module in outline.modules() if type(module) in (torch.nn.Linear, Conv1D)]
    quantised = sum(module.weight.numel() for module in linears if module is not head)
    floats = sum(weight.numel() for weight in outline.parameters()) - quantised
    return {kind: int(quantised * size) + floats * FLOAT_BYTES for kind, size in BYTES_PER_WEIGHT.items()}


def _stored_size(kind: str, sizes: dict[str, int], tensors: Tensors) -> int:
    if kind in sizes:
        return sizes[kind]
    if kind in EXPANDED_ON_A_CPU:
        return sizes["none"]
    names = tensors.stored_names
    return sum(math.prod(tensors.shape(name)) * getattr(torch, tensors.dtype(name)).itemsize for name in names)
