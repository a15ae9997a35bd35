"""Structured output, through llguidance."""

import json
from functools import lru_cache
from typing import Any

import llguidance
import numpy as np

from budwood.engine.sampling import ranked_ids
from budwood.errors import RequestError, first_line
from budwood.settings import Settings
from budwood.text.codec import Codec

FEW = 64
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
    restricts = True

    def __init__(self, matcher: llguidance.LLMatcher, field: str, wanted: int) -> None:
        """Only the `wanted` best of the allowed tokens can be chosen; 0 is any. It must be the last constraint."""
        self._matcher, self._field, self._wanted = matcher, field, wanted

    @classmethod
    def of(cls, settings: Settings, codec: Codec, vocabulary: int, end_ids: frozenset[int]) -> "Grammar":
        field = "regex" if settings.regex else "choice" if settings.choice else "json_schema"
        wanted = 0 if settings.num_beams > 1 else settings.top_k if settings.do_sample else 1
        try:
            if settings.regex:
                source = llguidance.LLMatcher.grammar_from_regex(settings.regex)
            elif settings.choice:
                source = llguidance.LLMatcher.grammar_from_lark(
                    "start: " + " | ".join(map(json.dumps, settings.choice))
                )
            else:
                source = llguidance.LLMatcher.grammar_from_json_schema(json.dumps(settings.json_schema), JSON_STYLE)
            grammar = cls(_compiled(_tokenizer(codec, vocabulary, end_ids), source).deep_copy(), field, wanted)
        except (ValueError, TypeError, RecursionError) as error:
            raise RequestError(f"The {field} cannot be used: {first_line(error):.300}", field) from error
        grammar._check()
        return grammar

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().partition("<state>")[0].split())
            raise RequestError(f"The {self._field} cannot be used: {cause:.300}", self._field)

    def _restrict_the_best(self, scores: np.ndarray) -> bool:
        """Asking about a few tokens is much quicker than a mask of all, and enough if most are allowed."""
        allowed, last = 0, np.inf
        ids = ranked_ids(scores, 2 * self._wanted + 8)
        for tried, (token, score) in enumerate(zip(ids.tolist(), scores[ids].tolist(), strict=True)):
            if allowed >= self._wanted and score < last:
                return True
            if self._matcher.validate_tokens([token]):
                allowed, last = allowed + 1, score
            elif tried > 2 * allowed + 4:
                break
            else:
                scores[token] = -np.inf
        return False

    def restrict(self, scores: np.ndarray) -> None:
        if 0 < self._wanted <= FEW and self._restrict_the_best(scores):
            return
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        scores += _PENALTIES.take(mask, axis=0).reshape(-1)[: len(scores)]

    def advance(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def fork(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._field, self._wanted)
