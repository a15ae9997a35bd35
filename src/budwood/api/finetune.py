"""A base or an adapter with all that belongs to it: its tokenizer, chat template, defaults and recipe."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from budwood import cache
from budwood.checkpoints.description import Description
from budwood.checkpoints.locate import Source
from budwood.errors import LoadError, RequestError
from budwood.recipes.prompts import Prompter
from budwood.recipes.recipe import Recipe
from budwood.safety.gate import Guard
from budwood.settings import RULES, read_settings
from budwood.text.chat import ChatFormat, Message
from budwood.text.codec import Codec
from budwood.text.literal import Literal

# transformers' settings that change the text and that we lack, each with the value at which it does nothing.
UNSUPPORTED: dict[str, Any] = {
    "forced_bos_token_id": None, "forced_eos_token_id": None, "begin_suppress_tokens": [], "sequence_bias": [],
    "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None, "exponential_decay_length_penalty": None, "guidance_scale": 1,
    "penalty_alpha": 0, "dola_layers": None, "num_beam_groups": 1, "diversity_penalty": 0, "force_words_ids": [],
    "watermarking_config": None, "token_healing": False, "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0, "renormalize_logits": False,
}  # fmt: skip


def _content(description: Description) -> tuple[object, ...]:
    """What a `Language` is made from, beyond what its base's key covers."""
    return description.tokenizer, description.special_tokens, description.chat_templates, description.config


class Language:
    """A tokenizer with its chat templates. Adapters that carry equal copies share one."""

    _known: ClassVar[weakref.WeakValueDictionary[str, "Language"]] = weakref.WeakValueDictionary()

    def __init__(self, description: Description, base: "Language | None") -> None:
        self.description = description
        self.codec: Codec = Codec(description, base.codec if base else None)
        self.chat, self.literal = ChatFormat(description.chat_templates, self.codec), Literal(self.codec)
        self.end_ids = {*self.chat.end_of_turn(), *([] if self.codec.eos_id is None else [self.codec.eos_id])}

    @classmethod
    def of(cls, description: Description, base: "Language | None" = None) -> "Language":
        """What an adapter lacks comes from `base`."""
        if base:
            if not description.key:
                return base
            templates = description.chat_templates or base.description.chat_templates
            description = (description if description.tokenizer else base.description)._replace(
                chat_templates=templates
            )
            if _content(description) == _content(base.description):
                return base
        key = cache.digest(_content(description), (base.description if base else description).key, base is None)
        return cls._known.get(key) or cls._known.setdefault(key, cls(description, base))


@dataclass(frozen=True, eq=False)
class Finetune:
    name: str
    source: Source
    adapter: Any  # the runner's, with `vocabulary` and `nbytes`
    language: Language
    defaults: Mapping[str, Any]  # from generation_config.json
    recipe: Recipe
    guards: tuple[Guard, ...] = ()

    @property
    def prompter(self) -> Prompter:
        return Prompter(self.recipe, self.language.codec, self.language.chat, self.language.literal)

    @property
    def end_ids(self) -> frozenset[int]:
        declared = (*self.defaults.get("eos_token_id", ()), *self.language.end_ids)
        return frozenset(token for token in declared if token < self.adapter.vocabulary)

    @property
    def chats(self) -> bool:
        """Whether what a person types is a turn of a conversation."""
        rules = self.recipe.prompt
        return bool(self.language.chat.templates) and not (rules.raw or rules.string or rules.messages)

    def as_input(self, typed: str, before: list[Message], raw: bool = False) -> str | list[Message]:
        """What a person typed, after any earlier messages. A file's last newline counts only in raw text."""
        if raw or not (self.chats or before or self.prompter.formats_strings):
            return typed
        typed = typed.rstrip("\n")
        return [*before, {"role": "user", "content": typed}] if self.chats or before else typed

    def bare(self) -> "Finetune":
        """For measuring, where no text is shown."""
        return replace(self, recipe=Recipe(), defaults={}, guards=())


def read_defaults(
    source: Source, config: Mapping[str, Any], inherited: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """`config` is the base's config.json, and `inherited` its defaults."""
    stored = source.read_json("generation_config.json")
    if not stored and inherited is not None:
        return dict(inherited)
    for name, neutral in UNSUPPORTED.items():
        if stored.get(name) is not None and stored[name] != neutral:
            raise LoadError(f"The generation_config.json of {source.name} sets {name}, which budwood does not apply.")
    try:
        defaults = read_settings({name: stored[name] for name in stored.keys() & RULES.keys()})
        others = read_settings(
            {
                "stop_after": stored.get("stop_strings"),
                "eos_token_id": config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id")),
                "bad_words_ids": [[token] for token in stored.get("suppress_tokens") or ()],
            }
        )
    except (RequestError, TypeError) as error:
        raise LoadError(f"In the generation_config.json of {source.name}: {error}") from error
    if inherited is not None and "eos_token_id" in defaults:
        others.pop("eos_token_id", None)
    return defaults | {name: (*defaults.get(name, ()), *values) for name, values in others.items()}
