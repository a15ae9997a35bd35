"""A loaded base: its runner, and how adapters attach to it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from budwood.checkpoints.description import CONFIG_FILES, TOKENIZER_FILES, describe
from budwood.checkpoints.files import unchanged
from budwood.checkpoints.locate import Source
from budwood.checkpoints.peft_config import LoraConfig
from budwood.engine.excerpts import Draft
from budwood.engine.runner import Adapter, Runner
from budwood.errors import LoadError
from budwood.finetunes.finetune import Finetune, read_defaults
from budwood.finetunes.identity import Identity
from budwood.recipes.recipe import Recipe, recipe_in
from budwood.text.language import Language

CHECKPOINT_FILES = (
    *CONFIG_FILES, *TOKENIZER_FILES, "adapter_config.json", "generation_config.json", "budwood.toml", "*.index.json",
    "*model*.safetensors", "*model*.bin",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Base:
    finetune: Finetune  # the base by itself
    runner: Runner
    load_adapter: Callable[[Source], Adapter]
    digest: str  # of the stored weights
    quantize: str
    device: str
    nbytes: int
    sizes: Mapping[str, int]  # bytes, in each quantisation that it can run as
    kv_bytes_per_token: int
    is_fast_path: bool
    remote_code: bool
    identity: Identity
    draft: Draft | None = None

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
        adapter = self.load_adapter(source)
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
        return Finetune(name, source, adapter, language, defaults, recipe)
