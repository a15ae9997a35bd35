"""A base as transformers loads it, with every tensor accounted for."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import peft
import torch
import transformers

from budwood.checkpoints.ingredients import Ingredient
from budwood.checkpoints.locate import Source
from budwood.checkpoints.pretrained import fill_outline
from budwood.checkpoints.tensors import Tensors
from budwood.errors import LoadError, first_line
from budwood.fallback.adapters import TorchAdapter, load_adapter, load_blend
from budwood.fallback.classes import is_in_tower, outline_for_text
from budwood.fallback.sizes import WeightPlan, plan_weights
from budwood.fallback.state import measure_state
from budwood.machine import available_memory

UNSTATED_CONTEXT = 4096


class TorchModel:
    def __init__(self, tensors: Tensors, quantize: str, on_gpu: bool, threads: int, remote_code: bool) -> None:
        torch.set_num_threads(threads)
        source = tensors.source
        self._name = source.name
        self.digest = tensors.digest
        self.device_name = f"transformers on the {'GPU' if on_gpu else 'CPU'}"
        has_card = on_gpu and torch.cuda.is_available()  # Triton's interpreter passes for a GPU without one
        hardware = torch.cuda.get_device_name() if has_card else (torch.backends.cpu.get_cpu_capability(), threads)
        self.arithmetic = repr((hardware, torch.__version__, peft.__version__))

        with _reporting(source):
            outline = outline_for_text(source, remote_code)
            plan = plan_weights(outline, tensors, quantize, free_bytes=math.inf if on_gpu else available_memory())
            model, report = fill_outline(outline, tensors, **_loading_options(plan, on_gpu))
            _check_report(source, report)
            _forbid_repacking(model)
            state_size = measure_state(model.eval())

        config = model.config.get_text_config()
        self.base = TorchAdapter(digest="", vocabulary=config.vocab_size, module=model)
        self.quantize = plan.quantize
        self.sizes = plan.sizes
        self.nbytes: int = model.get_memory_footprint()
        self.context: int = getattr(config, "max_position_embeddings", None) or UNSTATED_CONTEXT
        self.kv_bytes_per_token = state_size.bytes_per_token
        self.state_tokens = state_size.fixed_tokens  # what each sequence takes beyond its length

    def load_adapter(self, source: Source) -> TorchAdapter:
        return load_adapter(source, self.base, self._name)

    def load_blend(self, ingredients: Sequence[Ingredient]) -> TorchAdapter:
        return load_blend(ingredients, self.base, self._name)


@contextmanager
def _reporting(source: Source) -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except Exception as error:
        cause = first_line(error)
        raise LoadError(f"transformers cannot load {source.name} as a causal model: {cause:.300}") from error


def _loading_options(plan: WeightPlan, on_gpu: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"dtype": "auto", "device_map": "auto"} if on_gpu else {"dtype": torch.float32}
    if plan.quantize == "mxfp4" and not on_gpu:  # or transformers would fetch a kernel's code from the Hub
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    if plan.is_stored_so or plan.quantize == "none":
        return options
    if plan.quantize == "int8":
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_8bit=True)
    else:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=plan.quantize,
            bnb_4bit_compute_dtype=torch.float16 if on_gpu else torch.float32,
        )
    return options


def _forbid_repacking(model: Any) -> None:
    """On a CPU with AVX-512's bfloat16, bitsandbytes would rearrange 4-bit weights in their first pass.

    That fails on some shapes. And loading an adapter undoes it only in part, which leaves the base's scales shuffled.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def _check_report(source: Source, report: dict[str, Any]) -> None:
    for fault, key in (("lacks the tensor", "missing_keys"), ("holds the unused tensor", "unexpected_keys")):
        if names := [name for name in report[key] if not is_in_tower(name)]:
            raise LoadError(f"{source.name} {fault} {min(names)}.")
