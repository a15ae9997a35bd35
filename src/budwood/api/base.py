"""A loaded base: its runner, and how adapters attach to it."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from budwood.api.finetune import Finetune, Language, read_defaults
from budwood.checkpoints.description import describe
from budwood.checkpoints.locate import Source
from budwood.engine.runner import Runner
from budwood.errors import LoadError
from budwood.recipes.recipe import Recipe, recipe_in

log = logging.getLogger("budwood")


class Adaptable(Protocol):
    base: Any  # the adapter that changes nothing

    def load_adapter(self, source: Source) -> Any: ...


@dataclass(frozen=True)
class Base:
    finetune: Finetune  # the base by itself
    runner: Runner
    weights: Adaptable
    digest: str  # of the stored weights
    quantize: str
    device: str
    nbytes: int
    sizes: Mapping[str, int]  # bytes, in each quantisation that it can run as
    kv_bytes_per_token: int
    is_fast_path: bool
    remote_code: bool

    def attach(self, name: str, source: Source, recipe: Recipe | None = None) -> Finetune:
        base = self.finetune
        if not source.is_adapter:
            raise LoadError(f"{source.name} is no adapter: it has no adapter_config.json.")
        recipe = recipe or recipe_in(source.folder)
        adapter = self.weights.load_adapter(source)
        language = Language.of(describe(source, self.remote_code), base.language)
        codec = language.codec
        for token in range(max(adapter.vocabulary, base.language.codec.size), codec.size):
            if (text := codec.tokenizer.id_to_token(token)) != codec.special_tokens.get("pad_token"):
                raise LoadError(
                    f"The tokenizer of {source.name} adds {text!r}, but the adapter holds no embedding for it."
                    " Save it again with save_embedding_layers=True."
                )
        named = source.read_json("adapter_config.json").get("base_model_name_or_path")
        if named and named != base.name and Path(named).resolve() != base.source.folder:
            log.warning("%s names the base %s. It fits %s, and runs on that.", source.name, named, base.name)
        defaults = read_defaults(source, base.language.description.config, base.defaults)
        return Finetune(name, source, adapter, language, defaults, recipe)
