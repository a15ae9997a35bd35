"""An adapter names modules as they lay in the class that it was trained through, which need not be the served one.

Its config holds names and patterns too. So nothing is renamed: PEFT is shown the model in the layout of training.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformers


class Layout(NamedTuple):
    """The paths of the two parts that text runs through."""

    decoder: str
    head: str


TEXT_MODEL_ALONE = Layout(decoder="", head="lm_head")
TRAINING_LAYOUTS = (
    Layout(decoder="model.language_model", head="lm_head"),  # a wrapper
    Layout(decoder="language_model.model", head="language_model.lm_head"),  # Llama 4, and wrappers in transformers 4
    Layout(decoder="language_model", head="lm_head"),  # a wrapper with no head
    Layout(decoder="model", head="lm_head"),  # a causal class
    TEXT_MODEL_ALONE,
)
QUANTISATION_MARKS = ("is_loaded_in_4bit", "is_loaded_in_8bit", "quantization_method", "hf_quantizer")  # PEFT's cues


def _path_of(model: Any, part: Any) -> str:
    return next((path for path, module in model.named_modules() if module is part), "")


def served_layout(model: Any) -> Layout:
    """The decoder is the innermost model that holds the embedding."""
    embedding = _path_of(model, model.get_input_embeddings())
    holders = [
        path
        for path, module in model.named_modules()
        if isinstance(module, transformers.PreTrainedModel) and embedding.startswith(f"{path}.")
    ]
    return Layout(decoder=max(holders, key=len, default=""), head=_path_of(model, model.get_output_embeddings()))


def trained_layout(model: Any, names: Sequence[str]) -> Layout:
    """The one that explains most of an adapter's tensors. Of equals, the served one."""
    served = served_layout(model)
    if not served.decoder or not served.head:
        return served
    children = [name for name, _ in model.get_submodule(served.decoder).named_children()]

    def explained(layout: Layout) -> int:
        starts = [f"{layout.decoder}.{child}.".lstrip(".") for child in children]
        return sum(name.startswith((*starts, f"{layout.head}.")) for name in names)

    return max((served, *TRAINING_LAYOUTS), key=explained)


@contextmanager
def laid_out(model: Any, layout: Layout) -> Iterator[Any]:
    """The model's own modules, under the names of `layout`. What is done to them is done to the model."""
    served = served_layout(model)
    is_wrapper = "language_model" in served.decoder  # its towers are hidden, since PEFT cannot adapt them all
    if layout == served and not is_wrapper:
        yield model
    elif layout == TEXT_MODEL_ALONE:
        decoder = model.get_submodule(served.decoder)
        _copy_marks(model, decoder)
        yield decoder
    else:
        view = _View(model, served, layout)
        yield view
        model.set_submodule(served.head, view.get_output_embeddings())  # PEFT may have wrapped it


def _copy_marks(model: Any, target: Any) -> None:
    for mark in QUANTISATION_MARKS:
        if hasattr(model, mark):
            setattr(target, mark, getattr(model, mark))


class _View(torch.nn.Module):
    """A decoder and a head at other paths, with as much of a transformers model as PEFT asks for."""

    base_model_prefix = ""

    def __init__(self, model: Any, served: Layout, layout: Layout) -> None:
        super().__init__()
        self._layout = layout
        self._place(layout.decoder, model.get_submodule(served.decoder))
        self._place(layout.head, model.get_submodule(served.head))
        self.config = copy.copy(model.config)
        self.config.model_type = ""  # or PEFT would rename the adapter's tensors for the served class
        _copy_marks(model, self)
        embedding = self.get_input_embeddings()
        self.config.tie_word_embeddings = embedding.weight is self.get_output_embeddings().weight
        self._tied_weights_keys = {f"{layout.head}.weight": f"{_path_of(self, embedding)}.weight"}

    def _place(self, path: str, module: torch.nn.Module) -> None:
        parent, _, _ = path.rpartition(".")
        if parent and not hasattr(self, parent):
            self.add_module(parent, torch.nn.Module())
        self.set_submodule(path, module)

    def get_input_embeddings(self) -> Any:
        decoder: Any = self.get_submodule(self._layout.decoder)
        return decoder.get_input_embeddings()

    def get_output_embeddings(self) -> Any:
        return self.get_submodule(self._layout.head)
