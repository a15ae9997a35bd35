"""An adapter as PEFT loads it, on a copy of the model that shares the base's weights."""

import copy
import json
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora.layer import LoraLayer, ParamWrapper

from budwood import cache
from budwood.checkpoints.ingredients import Ingredient, blend_digest
from budwood.checkpoints.locate import Source
from budwood.checkpoints.peft_config import LoraConfig
from budwood.checkpoints.tensors import Tensors
from budwood.errors import LoadError, RequestError
from budwood.fallback.classes import is_in_tower
from budwood.fallback.layouts import Layout, laid_out, trained_layout

PEFT_PREFIX = "base_model.model."
PEFT_WRAPPERS = (".token_adapter", ".base_layer", ".original_module")


@dataclass(eq=False)
class TorchAdapter:
    digest: str
    vocabulary: int
    module: Any  # the whole model, sharing the base's weights
    nbytes: int = 0


def load_adapter(source: Source, base: TorchAdapter, base_name: str, label: str = "default") -> TorchAdapter:
    """`label` is PEFT's name for it. `base` may have other adapters already."""
    config = LoraConfig(source)
    tensors = Tensors(source)
    nbytes = sum(tensors.floats(name).nbytes for name in tensors.stored_names)
    layout = trained_layout(base.module, [_plain_name(name) for name in tensors.stored_names])
    model, vocabulary = _copy_base(base, layout, config, tensors)
    with _private_copy(config, tensors) as folder, warnings.catch_warnings(action="ignore"):
        try:
            peft_config = peft.PeftConfig.from_pretrained(folder)
            peft_config.inference_mode = True
            with laid_out(model, layout) as as_trained:
                report = peft.PeftModel(as_trained, peft_config, label).load_adapter(folder, label)
        except Exception as error:
            cause = " ".join(str(error).split())
            raise LoadError(f"{source.name} does not fit {base_name}: {cause:.300}") from error
    for name in report.unexpected_keys:
        if ".modules_to_save." not in name and not is_in_tower(_plain_name(name)):
            raise LoadError(f"{source.name} holds {name}, which matches nothing that it targets in {base_name}.")
    for name in report.missing_keys:
        if not is_in_tower(_plain_name(name)):
            raise LoadError(f"{source.name} lacks the tensor {name}.")
    digest = cache.digest(tensors.digest, config.content, *_ambiguous_targets(model))
    return TorchAdapter(digest, vocabulary, model.eval(), nbytes)


def load_blend(ingredients: Sequence[Ingredient], base: TorchAdapter, base_name: str) -> TorchAdapter:
    strengths = {f"part{place}": ingredient.strength for place, ingredient in enumerate(ingredients)}
    blend = base
    nbytes = 0
    for label, ingredient in zip(strengths, ingredients, strict=True):
        if len(ingredients) > 1 and not _is_plain_lora(ingredient.source):
            message = f"On the transformers path, {ingredient.name} cannot join a blend: it is more than a plain LoRA."
            raise RequestError(message, "adapter")
        blend = load_adapter(ingredient.source, blend, base_name, label)
        ingredient.check(blend.digest)
        nbytes += blend.nbytes
    for layer in blend.module.modules():
        if isinstance(layer, LoraLayer):
            layer.set_adapter(list(strengths), inference_mode=True)
            for label, strength in strengths.items():
                layer.set_scale(label, strength)
    return TorchAdapter(blend_digest(ingredients), blend.vocabulary, blend.module, nbytes)


def _is_plain_lora(source: Source) -> bool:
    return (
        all(".lora_" in name for name in Tensors(source).stored_names) and not LoraConfig(source)["target_parameters"]
    )


def _plain_name(stored_name: str) -> str:
    """Without what PEFT adds to the model's own names."""
    name = stored_name.removeprefix(PEFT_PREFIX)
    for wrapper in PEFT_WRAPPERS:
        name = name.replace(wrapper, "")
    return name


def _ambiguous_targets(model: Any) -> list[str]:
    """Of `target_parameters`, those that the weights file leaves open: it names the module, but not the parameter."""
    found = []
    for path, module in model.named_modules():
        if isinstance(module, ParamWrapper):
            shapes = [weight.shape for weight in module.get_base_layer().parameters(recurse=False)]
            if shapes.count(module.get_param().shape) > 1:
                found.append(f"{path}.{module.parameter_name}")
    return found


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


def _copy_base(base: TorchAdapter, layout: Layout, config: LoraConfig, tensors: Tensors) -> tuple[Any, int]:
    """PEFT changes a model in place. The copy has its own of each weight that this adapter could overwrite."""
    module = base.module
    with laid_out(module, layout) as as_trained:
        weights = dict(as_trained.named_parameters(remove_duplicate=False))
    tables = [module.get_input_embeddings().weight, module.get_output_embeddings().weight]
    vocabulary = base.vocabulary
    own = [weight for weight in module.parameters() if weight.ndim == 1]
    for stored_name in tensors.stored_names:
        name = _plain_name(stored_name)
        if any(weights.get(name) is table for table in tables):
            vocabulary = tensors.shape(stored_name)[0]
            own += tables
        elif name in weights and not config.saves(name):  # PEFT copies a saved module by itself
            own.append(weights[name])
    if vocabulary != base.vocabulary:  # tables for each layer grow too
        own += [part.weight for part in module.modules() if isinstance(part, torch.nn.Embedding)]

    model = _copy_sharing(module, own)
    if vocabulary != base.vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return model, vocabulary


def _copy_sharing(module: Any, own: list[Any]) -> Any:
    """A deep copy, except of the weights that are not in `own`, and of bitsandbytes' states."""
    own_ids = {id(weight) for weight in own}
    shared = [weight for weight in chain(module.parameters(), module.buffers()) if id(weight) not in own_ids]
    shared += [getattr(part, name, None) for part in module.modules() for name in ("quant_state", "state")]
    return copy.deepcopy(module, {id(value): value for value in shared if value is not None})
