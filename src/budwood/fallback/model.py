"""A base and its adapters as transformers and PEFT load them, with every tensor accounted for."""

import copy
import json
import math
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

from budwood import cache
from budwood.checkpoints.locate import Source
from budwood.checkpoints.peft_config import PEFT_ONLY, LoraConfig
from budwood.checkpoints.pretrained import load_pretrained
from budwood.checkpoints.tensors import Tensors
from budwood.errors import LoadError, first_line
from budwood.machine import available_memory, format_size

BYTES = {"none": 4, "int8": 1.1, "nf4": 0.6, "fp4": 0.6}  # a weight, roughly
UNSTATED_CONTEXT = 4096


@dataclass(eq=False)
class TorchAdapter:
    digest: str
    vocabulary: int
    module: Any  # the whole model, sharing the base's weights
    nbytes: int = 0


@contextmanager
def _private_copy(config: LoraConfig, tensors: Tensors) -> Iterator[str]:
    """A folder with the adapter as we read it. PEFT takes only a folder, and maps what it finds there."""
    try:
        with tempfile.TemporaryDirectory(prefix="budwood-") as folder:
            Path(folder, "adapter_config.json").write_text(json.dumps(config.stored))
            for file in tensors.files:
                with Path(folder, file.path.name).open("wb") as target:
                    target.writelines(file.blocks())
            yield folder
    except OSError as error:
        raise LoadError(f"Cannot copy {config.name} to a temporary folder: {error.strerror}. Set TMPDIR.") from error


class TorchModel:
    def __init__(self, tensors: Tensors, quantize: str, on_gpu: bool, threads: int, remote_code: bool) -> None:
        torch.set_num_threads(threads)
        source = tensors.source
        self._name = source.name
        self.digest, self.device_name = tensors.digest, f"transformers on the {'GPU' if on_gpu else 'CPU'}"
        self._choose(source, tensors, quantize, math.inf if on_gpu else available_memory())
        options: dict[str, Any] = {"dtype": "auto", "device_map": "auto"} if on_gpu else {"dtype": torch.float32}
        if self.quantize == "int8" and len(self.sizes) > 1:
            options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_8bit=True)
        elif self.quantize != "none" and len(self.sizes) > 1:
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type=self.quantize,
                bnb_4bit_compute_dtype=torch.float16 if on_gpu else torch.float32,
            )
        try:
            model, report = load_pretrained(transformers.AutoModelForCausalLM, tensors, remote_code, **options)
        except LoadError:
            raise
        except Exception as error:
            raise LoadError(
                f"transformers cannot load {source.name} as a causal model: {first_line(error):.300}"
            ) from error
        for fault, key in (("lacks the tensor", "missing_keys"), ("holds the unused tensor", "unexpected_keys")):
            if report[key]:
                raise LoadError(f"{source.name} {fault} {min(report[key])}.")
        config = model.config.get_text_config()
        self.base, self.nbytes = TorchAdapter("", config.vocab_size, model.eval()), model.get_memory_footprint()
        self.context = getattr(config, "max_position_embeddings", None) or UNSTATED_CONTEXT
        heads = getattr(config, "num_attention_heads", 1)
        width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
        self.kv_bytes_per_token = 2 * config.num_hidden_layers * width * model.dtype.itemsize

    def _choose(self, source: Source, tensors: Tensors, quantize: str, memory: float) -> None:
        """bitsandbytes' int8 is slow and rough on a CPU, so `auto` passes over it."""
        count = sum(math.prod(tensors.shape(name)) for name in tensors.stored_names)
        self.sizes = {kind: int(count * size) for kind, size in BYTES.items()}
        if stored := source.read_json("config.json").get("quantization_config"):
            kind = (
                "int8" if stored.get("load_in_8bit") else stored.get("bnb_4bit_quant_type", stored.get("quant_method"))
            )
            if quantize not in ("auto", kind):
                raise LoadError(f"{source.name} is stored as {kind}, so it cannot run as {quantize}.")
            quantize, self.sizes = kind, {kind: count}
        self.quantize = quantize if quantize != "auto" else "none" if self.sizes["none"] < 0.8 * memory else "nf4"
        if (size := self.sizes[self.quantize]) > memory:
            raise LoadError(
                f"{source.name} needs {format_size(size)} as {self.quantize}, but {format_size(memory)} is free."
            )

    def load_adapter(self, source: Source) -> TorchAdapter:
        config, tensors = LoraConfig(source, PEFT_ONLY), Tensors(source)
        nbytes = sum(tensors.floats(name).nbytes for name in tensors.stored_names)
        model, vocabulary = self._copy_base(tensors)
        with _private_copy(config, tensors) as folder, warnings.catch_warnings(action="ignore"):
            try:
                peft_config = peft.PeftConfig.from_pretrained(folder)
                peft_config.inference_mode = True
                adapted = peft.PeftModel(model, peft_config)
                report = adapted.load_adapter(folder, "default")
            except Exception as error:
                cause = " ".join(str(error).split())
                raise LoadError(f"{source.name} does not fit {self._name}: {cause:.300}") from error
        if unused := [name for name in report.unexpected_keys if ".modules_to_save." not in name]:
            raise LoadError(f"{source.name} holds {unused[0]}, which matches nothing that it targets in {self._name}.")
        if report.missing_keys:
            raise LoadError(f"{source.name} lacks the tensor {report.missing_keys[0]}.")
        return TorchAdapter(
            cache.digest(tensors.digest, config.content), vocabulary, adapted.eval().get_base_model(), nbytes
        )

    def _copy_base(self, tensors: Tensors) -> tuple[Any, int]:
        """PEFT changes a model in place. The copy has its own of each weight that this adapter could overwrite."""
        base, vocabulary = self.base.module, self.base.vocabulary
        names = {module: name for name, module in base.named_modules()}
        tables = base.get_input_embeddings(), base.get_output_embeddings()
        own = {id(weight) for weight in base.parameters() if weight.ndim == 1}
        for name in tensors.stored_names:
            plain = name.removeprefix("base_model.model.")
            for wrapper in (".token_adapter", ".base_layer", ".original_module"):
                plain = plain.replace(wrapper, "")
            if plain in (f"{names[table]}.weight" for table in tables):
                vocabulary = tensors.shape(name)[0]
                own |= {id(table.weight) for table in tables}
        shared = {id(weight): weight for weight in chain(base.parameters(), base.buffers()) if id(weight) not in own}
        states = [getattr(module, name, None) for module in names for name in ("quant_state", "state")]
        model = copy.deepcopy(base, shared | {id(state): state for state in states if state is not None})
        if vocabulary != self.base.vocabulary:
            model.resize_token_embeddings(vocabulary, mean_resizing=False)
        return model, vocabulary
