"""What a config's `quantization_config` says about how the weights are stored."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from budwood.errors import UnsupportedError

AWQ, GPTQ, COMPRESSED_TENSORS = INTEGER_METHODS = ("awq", "gptq", "compressed-tensors")
SELF_DESCRIBING_METHODS = (None, "bitsandbytes", "fp8", "mxfp4")  # their tensors' names tell all but a block's size
DEFAULT_FP8_BLOCK = (128, 128)
READ_BITS = (2, 4, 8)  # whole numbers of these fill a word
COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "dense")


class Packing(NamedTuple):
    method: str | None
    fp8_block: tuple[int, int] = DEFAULT_FP8_BLOCK  # outputs and inputs that share a scale
    zeros_are_one_less: bool = False  # as GPTQ's first format stores them


def read_packing(config: Mapping[str, Any]) -> Packing:
    """What our decoder cannot read is refused by its name."""
    method = config.get("quant_method")
    if method in SELF_DESCRIBING_METHODS:
        return Packing(method, _block(config.get("weight_block_size")))
    if method == COMPRESSED_TENSORS:
        return _compressed_tensors(config)
    if method not in (AWQ, GPTQ):
        raise UnsupportedError(f"{method} quantisation")
    bits = config.get("bits", config.get("w_bit", 4))
    if bits not in ((4,) if method == AWQ else READ_BITS):
        raise UnsupportedError(f"{method} quantisation to {bits} bits")
    names = ("version", "format") if method == AWQ else ("checkpoint_format", "format")
    layout = str(next((config[name] for name in names if config.get(name)), method)).lower()
    if layout not in ((AWQ, "gemm") if method == AWQ else (GPTQ, "gptq_v2")) or config.get("is_marlin_format"):
        raise UnsupportedError(f"{method} quantisation in the layout {layout}")
    return Packing(method, zeros_are_one_less=layout == GPTQ)


def _block(size: Any) -> tuple[int, int]:
    outputs, inputs = size or DEFAULT_FP8_BLOCK
    return max(1, int(outputs)), max(1, int(inputs))


def _compressed_tensors(config: Mapping[str, Any]) -> Packing:
    if config.get("transform_config"):
        raise UnsupportedError("compressed-tensors' transforms")
    if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise UnsupportedError(f"compressed-tensors' {config['sparsity_config']['format']} sparsity")
    blocks = set()
    for group in (config.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        stored_as = group.get("format") or config.get("format", "dense")
        if stored_as not in COMPRESSED_FORMATS:
            raise UnsupportedError(f"compressed-tensors' {stored_as} format")
        if weights and config.get("quantization_status", "compressed") != "compressed":
            raise UnsupportedError("compressed-tensors' weights that were saved without compressing them")
        bits = weights.get("num_bits", 8)
        if bits not in (READ_BITS if weights.get("type", "int") == "int" else (8,)):
            raise UnsupportedError(f"compressed-tensors' {bits}-bit {weights.get('type', 'int')} weights")
        if weights.get("strategy") == "block":
            blocks.add(_block(weights["block_structure"]))
    if len(blocks) > 1:
        raise UnsupportedError("compressed-tensors' blocks of several sizes")
    return Packing(COMPRESSED_TENSORS, blocks.pop() if blocks else DEFAULT_FP8_BLOCK)
