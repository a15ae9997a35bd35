"""A base or an adapter with all that belongs to it: its tokenizer, chat template, defaults and recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from budwood import cache
from budwood.checkpoints.kinds import Kind
from budwood.checkpoints.locate import Source
from budwood.engine.runner import Adapter
from budwood.errors import LoadError, RequestError
from budwood.finetunes.readouts import DECLARE_POOLING, Readout
from budwood.recipes.recipe import Recipe
from budwood.safety.gate import Guard
from budwood.settings import RULES, UNSUPPORTED, Settings, combine, read_settings
from budwood.text.codec import Codec
from budwood.text.language import Language
from budwood.text.messages import Message

# Most checkpoints carry transformers' old default of 20, or their context's length.
UNUSED_DEFAULTS = ("max_length",)
DESCRIPTIONS = {Kind.WRITER: "writes text", Kind.CLASSIFIER: "is a classifier", Kind.EMBEDDER: "gives embeddings"}
ROUTES = {Kind.WRITER: "/v1/chat/completions", Kind.CLASSIFIER: "/classify", Kind.EMBEDDER: "/v1/embeddings"}


@dataclass(frozen=True, eq=False)
class Finetune:
    name: str
    source: Source
    adapter: Adapter
    language: Language
    defaults: Mapping[str, Any]  # from generation_config.json
    recipe: Recipe
    guards: tuple[Guard, ...] = ()
    readout: Readout | None = None  # None for one that writes
    first_part: str | None = None  # of a blend

    @property
    def kind(self) -> Kind:
        return self.readout.kind if self.readout else Kind.WRITER

    @property
    def known_name(self) -> str:
        """For metrics and logs. Clients can make up any number of blends, so each counts as its first part."""
        return self.first_part or self.name

    @cached_property
    def digest(self) -> str:
        """Of all that its answers depend on, besides its base."""
        description = self.language.description
        recipe = self.recipe
        return cache.digest(
            self.adapter.digest,
            (description.key, description.chat_templates),
            sorted(self.defaults.items()),
            (recipe.source, sorted(recipe.generation.items()), sorted(recipe.limits.items())),
            self.readout and self.readout.content,
        )

    def require(self, kind: Kind) -> None:
        if kind is self.kind:
            return
        hint = f" {DECLARE_POOLING}" if kind is Kind.EMBEDDER and not self.readout else ""
        use = f"Use {self.kind.value}, or {ROUTES[self.kind]} on a server."
        raise RequestError(f"{self.name} {DESCRIPTIONS[self.kind]}, so it cannot {kind.value}. {use}{hint}", "adapter")

    @property
    def codec(self) -> Codec:
        return self.language.codec

    @property
    def end_ids(self) -> frozenset[int]:
        declared = (*self.defaults.get("eos_token_id", ()), *self.language.end_ids)
        return frozenset(token for token in declared if token < self.adapter.vocabulary)

    @property
    def chats(self) -> bool:
        """Whether what a person types is a turn of a conversation."""
        rules = self.recipe.prompt
        has_template = bool(self.language.chat.templates) and not self.readout
        return has_template and not (rules.raw or rules.string or rules.messages)

    def settings(self, asked: Mapping[str, Any]) -> Settings:
        """For a request that gives these, as `read_settings` checked them."""
        return combine(self.defaults, self.recipe.generation, asked, self.recipe.limits)

    def as_input(self, typed: str, before: list[Message], raw: bool = False) -> str | list[Message]:
        """What a person typed, after any earlier messages. A file's last newline counts only in raw text."""
        is_turn = self.chats or bool(before)
        if raw or not (is_turn or self.recipe.prompt.formats_strings or self.readout):
            return typed
        typed = typed.rstrip("\n")
        return [*before, {"role": "user", "content": typed}] if is_turn else typed

    def with_recipe_of(self, other: "Finetune") -> "Finetune":
        """For a comparison on the same prompt. It keeps its own checkers, bans and limits."""
        return replace(self, recipe=other.recipe.under(self.recipe))

    def bare(self) -> "Finetune":
        """For measuring, where no text is shown."""
        return replace(self, recipe=Recipe(), defaults={}, guards=())


def read_defaults(
    source: Source, config: Mapping[str, Any], inherited: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """From generation_config.json. `config` is the base's config.json. For an adapter, `inherited` are its base's."""
    stored = source.read_json("generation_config.json")
    if not stored and inherited is not None:
        return dict(inherited)
    for name, neutral in UNSUPPORTED.items():
        if stored.get(name) is not None and stored[name] != neutral:
            raise LoadError(f"The generation_config.json of {source.name} sets {name}, which budwood does not apply.")

    text_config = config.get("text_config") or {}
    more = {
        "stop_after": stored.get("stop_strings"),
        "eos_token_id": config.get("eos_token_id", text_config.get("eos_token_id")),
    }
    if inherited is not None and stored.get("eos_token_id") is not None:
        del more["eos_token_id"]  # an adapter's own end tokens replace its base's
    try:
        defaults = read_settings(
            {name: stored[name] for name in stored if name in RULES and name not in UNUSED_DEFAULTS}
        )
        for name, values in read_settings(more).items():
            defaults[name] = (*defaults.get(name, ()), *values)
    except RequestError as error:
        raise LoadError(f"In the generation_config.json of {source.name}: {error}") from error
    return defaults
