"""Structured output, through llguidance."""

import copy
import threading
import weakref
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, partial
from typing import Any, TypeVar

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from budwood.engine.tasks import Sieve
from budwood.errors import RequestError
from budwood.text.codec import Codec
from budwood.text.grammar_source import GrammarSource, unusable
from budwood.text.grammar_tokens import matching_tokenizer, with_control_ids
from budwood.text.grammar_trial import LIMITS, Trial

REMEMBERED_GRAMMARS = 16
# For each byte of a mask, what to add to its eight tokens' scores.
_PENALTIES = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)

Answer = TypeVar("Answer")


class Compiled:
    """A matcher at the start of the text. Its copies share one lexer, which grows as they work, and fails for all."""

    def __init__(self, tokenizer: LLTokenizer, source: GrammarSource) -> None:
        self.tokenizer = tokenizer
        self.source = source
        self.renew()

    def renew(self) -> None:
        matcher = LLMatcher(self.tokenizer, self.source.lark, log_level=0, limits=LIMITS)
        self.check(matcher)
        self.start = matcher

    def check(self, matcher: LLMatcher) -> None:
        if matcher.is_error():
            cause = matcher.get_error().partition("<non-verbose/>")[0]
            raise unusable(self.source.setting, " ".join(cause.split()))


class Compiler:
    """For one tokenizer. It compiles one grammar at a time, which bounds its memory."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec
        self._lock = threading.Lock()
        self._trial = Trial()
        weakref.finalize(self, self._trial.close)

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return matching_tokenizer(self._codec)

    @cached_property
    def _remembered(self) -> Callable[[GrammarSource, str], Compiled]:
        return lru_cache(REMEMBERED_GRAMMARS)(partial(_compile, self._codec, self._tokenizer, self._trial))

    def tokenize(self, data: bytes) -> list[int]:
        """As the continuation of a text, so with no space put before it."""
        return self._tokenizer.tokenize_bytes(data)

    def validate(self, json_text: str, schema: Mapping[str, Any], subject: str, setting: str) -> None:
        """`subject` begins the error's sentence."""
        if fault := self._trial.fault(json_text, schema):
            raise RequestError(f"{subject} withheld: {fault}", setting)

    def compile(self, source: GrammarSource, tenant: str) -> Compiled:
        """Tenants share nothing, since timing would show that another had sent the same grammar."""
        with self._lock:
            return self._remembered(source, tenant)


def _compile(codec: Codec, tokenizer: LLTokenizer, trial: Trial, source: GrammarSource, _tenant: str) -> Compiled:
    if source.setting == "ebnf":
        source = source._replace(lark=with_control_ids(source.lark, codec))
    if objection := trial.objection(source.lark):
        raise unusable(source.setting, objection)
    return Compiled(tokenizer, source)


class Grammar(Sieve):
    """The constraint on one sequence. As the last, it is mostly asked only about the best tokens."""

    def __init__(self, compiled: Compiled, end_ids: frozenset[int]) -> None:
        self._compiled = compiled
        self._end_ids = end_ids
        self._end_array = np.array(list(end_ids), int)
        self._tokens: list[int] = []
        self._copied_from = compiled.start
        self._matcher = compiled.start.deep_copy()

    def restrict(self, scores: np.ndarray) -> None:
        mask = np.frombuffer(self._ask(LLMatcher.compute_bitmask), np.uint8)
        end_scores = scores[self._end_array]
        known = min(len(scores), self._compiled.tokenizer.eos_token)
        scores[:known] += _PENALTIES.take(mask, axis=0).reshape(-1)[:known]
        scores[known:] = -np.inf
        if self._matcher.is_accepting():
            scores[self._end_array] = end_scores

    def allows(self, tokens: list[int]) -> list[bool]:
        made_up_id = self._compiled.tokenizer.eos_token

        def question(matcher: LLMatcher) -> list[bool]:
            validate = matcher.validate_tokens
            ends = self._end_ids if matcher.is_accepting() else ()
            return [token in ends or (token < made_up_id and validate([token]) > 0) for token in tokens]

        return self._ask(question)

    def advance(self, token: int) -> bool:
        if token in self._end_ids and self._matcher.is_accepting():
            return True
        self._ask(lambda matcher: matcher.consume_token(token))
        self._tokens.append(token)
        return self._matcher.is_stopped()

    def skip(self, tokens: list[int]) -> bool:
        """Takes tokens that were written without it, if it allows them all."""
        if self._ask(lambda matcher: matcher.validate_tokens(tokens)) < len(tokens):
            return False
        self._ask(lambda matcher: matcher.consume_tokens(tokens))
        self._tokens += tokens
        return True

    def fork(self) -> "Grammar":
        twin = copy.copy(self)
        twin._tokens = self._tokens.copy()
        twin._matcher = self._matcher.deep_copy()
        return twin

    def _ask(self, question: Callable[[LLMatcher], Answer]) -> Answer:
        """The shared lexer may be full of other sequences' states. Only a failure on a fresh one is this one's."""
        compiled = self._compiled
        if self._copied_from is not compiled.start:
            self._catch_up()
        answer = question(self._matcher)
        if self._matcher.is_error():
            compiled.renew()
            self._catch_up()
            answer = question(self._matcher)
            compiled.check(self._matcher)
        return answer

    def _catch_up(self) -> None:
        self._copied_from = self._compiled.start
        self._matcher = self._copied_from.deep_copy()
        self._matcher.consume_tokens(self._tokens)
