"""Structured output, through llguidance."""

import json
from functools import lru_cache
from typing import Any

import llguidance
import numpy as np

from budwood.errors import RequestError, first_line
from budwood.settings import Settings
from budwood.text.codec import Codec

JSON_STYLE: Any = {  # free whitespace lets a small model write nothing else
    "whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ",
}  # fmt: skip
# For each byte of a mask, what to add to its eight tokens' scores.
_PENALTIES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)


@lru_cache(8)
def _tokenizer(codec: Codec, vocabulary: int, end_ids: frozenset[int]) -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer(codec.definition, max(vocabulary, codec.size), sorted(end_ids) or None)


@lru_cache(32)
def _compiled(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    return llguidance.LLMatcher(tokenizer, grammar, log_level=0)


class Grammar:
    def __init__(self, matcher: llguidance.LLMatcher, field: str) -> None:
        self._matcher, self._field = matcher, field

    @classmethod
    def of(cls, settings: Settings, codec: Codec, vocabulary: int, end_ids: frozenset[int]) -> "Grammar":
        field = "regex" if settings.regex else "choice" if settings.choice else "json_schema"
        try:
            if settings.regex:
                source = llguidance.LLMatcher.grammar_from_regex(settings.regex)
            elif settings.choice:
                source = llguidance.LLMatcher.grammar_from_lark(
                    "start: " + " | ".join(map(json.dumps, settings.choice))
                )
            else:
                source = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(settings.json_schema), JSON_STYLE)
            grammar = cls(_compiled(_tokenizer(codec, vocabulary, end_ids), source).deep_copy(), field)
        except (ValueError, TypeError, RecursionError) as error:
            raise RequestError(f"The {field} cannot be used: {first_line(error):.300}", field) from error
        grammar._check()
        return grammar

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().partition("<state>")[0].split())
            raise RequestError(f"The {self._field} cannot be used: {cause:.300}", self._field)

    def restrict(self, scores: np.ndarray) -> None:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        scores += _PENALTIES.take(mask, axis=0).reshape(-1)[: len(scores)]

    def advance(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def fork(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._field)
