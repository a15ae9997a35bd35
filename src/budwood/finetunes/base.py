"""A loaded base: its runner, and how adapters attach to it."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

import budwood
from budwood import cache
from budwood.checkpoints.description import CONFIG_FILES, TOKENIZER_FILES, describe
from budwood.checkpoints.files import unchanged
from budwood.checkpoints.ingredients import Ingredient
from budwood.checkpoints.kinds import Kind
from budwood.checkpoints.locate import MODULES_FILE, Source
from budwood.checkpoints.peft_config import LoraConfig
from budwood.engine.excerpts import Draft
from budwood.engine.runner import Adapter, Runner
from budwood.errors import LoadError, OtherBaseError
from budwood.finetunes.finetune import Finetune, read_defaults
from budwood.finetunes.identity import Identity
from budwood.finetunes.readouts import kind_of, read_readout
from budwood.recipes.recipe import Recipe, recipe_in
from budwood.text.language import Language

CHECKPOINT_FILES = (
    *CONFIG_FILES, *TOKENIZER_FILES, "adapter_config.json", "generation_config.json", "budwood.toml", "*.index.json",
    "*model*.safetensors", "*model*.bin", MODULES_FILE, "*sentence*.json",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Base:
    finetune: Finetune  # the base by itself
    runner: Runner
    load_adapter: Callable[[Source], Adapter]
    load_blend: Callable[[Sequence[Ingredient]], Adapter]
    digest: str  # of the stored weights
    quantize: str
    device: str
    arithmetic: str  # names all else that its logits depend on, such as the instruction set
    nbytes: int
    sizes: Mapping[str, int]  # bytes, in each quantisation that it can run as
    kv_bytes_per_token: int
    hidden: int | None  # the width of its states. None on the second runner, which gives none.
    has_head: bool
    remote_code: bool
    identity: Identity
    draft: Draft | None = None

    @property
    def is_fast_path(self) -> bool:
        return self.hidden is not None

    @cached_property
    def fingerprint(self) -> str:
        """Of all that its logits depend on. A version number would miss the changes between releases."""
        files = sorted(Path(budwood.__file__).parent.rglob("*.py"))
        code = hashlib.sha256(b"".join(map(Path.read_bytes, files))).digest(), np.__version__
        model = self.digest, self.finetune.language.description.key, self.quantize, self.runner.context
        return cache.digest(code, model, self.arithmetic)

    def close(self) -> None:
        self.runner.close()
        if self.draft:
            self.draft.runner.close()

    def attach(self, name: str, source: Source, recipe: Recipe | None = None) -> Finetune:
        with unchanged(source, CHECKPOINT_FILES):
            return self._attach(name, source, recipe)

    def _attach(self, name: str, source: Source, recipe: Recipe | None) -> Finetune:
        base = self.finetune
        if not source.is_adapter:
            raise LoadError(f"{source.name} is no adapter: it has no adapter_config.json.")
        recipe = recipe or recipe_in(source.folder)
        self._check_kind(source, kind_of(source, recipe, base.readout))
        try:
            adapter = self.load_adapter(source)
        except LoadError as error:
            if self.identity.is_named_by(LoraConfig(source)):
                raise
            raise OtherBaseError(str(error)) from error
        self.identity.check(LoraConfig(source))
        language = Language.of(describe(source, self.remote_code, base.language.description), base.language)
        codec, base_codec = language.codec, base.language.codec
        # A tokenizer's class may add a default token, for which the base has no embedding either.
        spare = map(base_codec.tokenizer.id_to_token, range(base.adapter.vocabulary, base_codec.size))
        never_embedded = {*spare, codec.special_tokens.get("pad_token")}
        for token in range(max(adapter.vocabulary, base_codec.size), codec.size):
            if (text := codec.tokenizer.id_to_token(token)) not in never_embedded:
                raise LoadError(
                    f"The tokenizer of {source.name} adds {text!r}, but the adapter holds no embedding for it."
                    " Save it again with save_embedding_layers=True."
                )
        defaults = read_defaults(source, base.language.description.config, base.defaults)
        readout = read_readout(source, recipe, language, hidden=self.hidden or 0, of_base=base.readout)
        return Finetune(name, source, adapter, language, defaults, recipe, readout=readout)

    def _check_kind(self, source: Source, kind: Kind) -> None:
        base_name = self.finetune.name
        if kind is Kind.WRITER and not self.has_head:
            raise LoadError(f"{source.name} writes text, but {base_name} has no output head to write with.")
        if kind is not Kind.WRITER and not self.is_fast_path:
            raise OtherBaseError(f"{source.name} cannot {kind.value} on {base_name}, which runs through transformers.")
