"""A request's settings as the rules that the engine follows: end tokens, penalties, stops and bans."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from budwood.engine.penalties import Penalties
from budwood.engine.tasks import Constraint
from budwood.errors import RequestError
from budwood.finetunes.finetune import Finetune
from budwood.settings import Settings
from budwood.text.allowed_tokens import AllowedTokens
from budwood.text.bans import BannedWords
from budwood.text.json_text import json_spellings
from budwood.text.stops import start_stops


def check_ids(field: str, ids: Iterable[int], vocabulary: int) -> None:
    highest = max(ids, default=0)
    if highest >= vocabulary:
        message = f"{field} holds the token id {highest}, but this model's ids end at {vocabulary - 1}."
        raise RequestError(message, field)


class Constraints:
    """They are built once, for all the prompts of a request."""

    def __init__(
        self, finetune: Finetune, settings: Settings, asked: Mapping[str, Any], has_tools: bool, tenant: str
    ) -> None:
        """`asked` are the settings that the request itself gave."""
        self._finetune = finetune
        self._settings = settings
        language = finetune.language
        vocabulary = finetune.adapter.vocabulary
        check_ids("bad_words_ids", (token for ids in settings.bad_words_ids for token in ids), vocabulary)
        check_ids("logit_bias", settings.logit_bias or (), vocabulary)
        check_ids("allowed_token_ids", settings.allowed_token_ids, vocabulary)
        for name in ("eos_token_id", "suppress_tokens"):  # a checkpoint's own may name tokens that it lacks
            check_ids(name, asked.get(name, ()), vocabulary)

        self.end_ids = finetune.end_ids | {token for token in settings.eos_token_id if token < vocabulary}
        suppressed = tuple(token for token in settings.suppress_tokens if token < vocabulary)
        self.penalties = Penalties(
            replace(settings, bad_words_ids=self._banned_ids(), suppress_tokens=suppressed), self.end_ids
        )
        self.stops = start_stops(language.codec, settings)
        self._banned_words = self._ban_words(has_tools, tenant) if settings.bad_words else []

    def after_prompt(self, prompt: Sequence[int]) -> list[Constraint]:
        constraints: list[Constraint] = [words.after_prompt(prompt) for words in self._banned_words]
        if self._settings.allowed_token_ids:
            constraints.append(AllowedTokens(self._settings.allowed_token_ids))
        return constraints

    def _banned_ids(self) -> tuple[tuple[int, ...], ...]:
        """As in transformers, a ban on an end token alone is dropped. But a request undoes only its own bans."""
        if self._settings.ignore_eos:
            return self._settings.bad_words_ids
        recipe, defaults = self._finetune.recipe.generation, self._finetune.defaults
        fixed_bans = {*recipe.get("bad_words_ids", ()), *defaults.get("bad_words_ids", ())}
        fixed_ends = {*recipe.get("eos_token_id", ()), *self._finetune.end_ids}
        dropped = {(token,) for token in self.end_ids if token in fixed_ends or (token,) not in fixed_bans}
        return tuple(ids for ids in self._settings.bad_words_ids if ids not in dropped)

    def _ban_words(self, has_tools: bool, tenant: str) -> list[BannedWords]:
        settings = self._settings
        language = self._finetune.language
        words = list(settings.bad_words)
        if has_tools or settings.json_schema is not None:  # also as JSON would spell them
            words += [spelling for word in settings.bad_words for spelling in json_spellings(word)]
        may_be_banned = np.arange(language.codec.size) < self._finetune.adapter.vocabulary
        if not settings.ignore_eos:  # an end token is never shown
            may_be_banned[list(self.end_ids & language.codec.controls.keys())] = False
        indexes = (
            [language.tokens] if settings.skip_special_tokens else [language.tokens, language.tokens_with_controls]
        )
        return [BannedWords(index, words, may_be_banned, tenant) for index in indexes]
