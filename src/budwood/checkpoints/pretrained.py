"""A model as transformers builds it, from tensors that we read. By itself it maps the files, and keeps them mapped."""

from typing import Any

import torch
import transformers

from budwood.checkpoints.locate import Source
from budwood.checkpoints.tensors import Tensors


class _Unread:
    """Stands where transformers takes a slice of a safetensors file, which it reads when the weight's turn comes."""

    def __init__(self, tensors: Tensors, name: str) -> None:
        self._tensors, self._name = tensors, name
        self.dtype = getattr(torch, tensors.dtype(name))

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __getitem__(self, index: Any) -> torch.Tensor:
        values = self._tensors.read(self._name)
        if not values.size:
            return torch.empty(values.shape, dtype=self.dtype)[index]
        data = torch.from_numpy(values.reshape(-1).view("uint8"))  # PyTorch takes no short floats from NumPy
        return data.view(self.dtype).reshape(values.shape)[index]


def read_config(source: Source, remote_code: bool) -> Any:
    return transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=remote_code)


def outline_of(auto_class: Any, config: Any, remote_code: bool) -> Any:
    """The model with no weights. It shows the class, the shapes, and which part of the config the class takes."""
    with torch.device("meta"):
        return auto_class.from_config(config, trust_remote_code=remote_code)


def load_pretrained(auto_class: Any, tensors: Tensors, remote_code: bool = False, **options: Any) -> tuple[Any, Any]:
    outline = outline_of(auto_class, read_config(tensors.source, remote_code), remote_code)
    return fill_outline(outline, tensors, **options)


def fill_outline(outline: Any, tensors: Tensors, **options: Any) -> tuple[Any, Any]:
    """The model, and transformers' report on its tensors. `options` are those of `from_pretrained`."""
    transformers.logging.disable_progress_bar()
    folder = tensors.source.folder
    if outline.can_generate() and (folder / "generation_config.json").is_file():
        options["generation_config"] = transformers.GenerationConfig.from_pretrained(folder)
    else:
        options["generation_config"] = getattr(outline, "generation_config", None)
    unread = {name: _Unread(tensors, name) for name in tensors.stored_names}
    try:
        return type(outline).from_pretrained(
            None, config=outline.config, state_dict=unread, output_loading_info=True, **options
        )
    finally:
        tensors.check()  # transformers may have put the error of a read among its own
