"""The constraint on a chat reply: it lets the model think, within a budget, and then holds it to a grammar."""

import copy
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from budwood.engine.tasks import Sieve
from budwood.text.grammar import Grammar
from budwood.text.replies.thought import Phase, Thought


class Trigger(NamedTuple):
    """Makes the grammar wait until the model begins a call by itself."""

    written: bytes
    ids: tuple[int, ...]  # as the grammar takes it
    tokenize: Callable[[bytes], list[int]]


class Guidance(Sieve):
    def __init__(
        self,
        thought: Thought,
        grammar: Grammar | None,
        end_ids: frozenset[int],
        trigger: Trigger | None,
        owes_answer: bool,
    ) -> None:
        """If it `owes_answer`, the reply cannot end within its thinking, or right after it."""
        self._owes_answer = owes_answer
        self._thought = thought
        self._grammar = grammar
        self._end_ids = np.array(list(end_ids), int)
        self._trigger = trigger
        self._recent = b""  # the answer's end, while the trigger is awaited

    def _active_grammar(self) -> Grammar | None:
        return self._grammar if self._thought.phase is Phase.ANSWER and not self._trigger else None

    def restrict(self, scores: np.ndarray) -> None:
        thought = self._thought
        if grammar := self._active_grammar():
            grammar.restrict(scores)
        elif thought.forced:
            token = thought.forced[0]
            scores[:token] = -np.inf
            scores[token + 1 :] = -np.inf
        elif self._may_not_end():
            scores[self._end_ids] = -np.inf

    def allows(self, tokens: list[int]) -> list[bool]:
        if grammar := self._active_grammar():
            return grammar.allows(tokens)
        if self._thought.forced:
            return [token == self._thought.forced[0] for token in tokens]
        refused = self._end_ids.tolist() if self._may_not_end() else ()
        return [token not in refused for token in tokens]

    def _may_not_end(self) -> bool:
        return self._owes_answer and self._thought.phase in (Phase.THINKING, Phase.LEAD_IN)

    def advance(self, token: int) -> bool:
        if grammar := self._active_grammar():
            return grammar.advance(token)
        self._thought = self._thought.after(token)
        if self._trigger and self._thought.phase is not Phase.THINKING:
            self._await_call(self._trigger, token)
        return False

    def _await_call(self, trigger: Trigger, token: int) -> None:
        assert self._grammar
        recent = self._recent + self._thought.rules.markers.token_bytes(token)
        _, found, following = recent.partition(trigger.written)
        self._recent = b"" if found else recent[-len(trigger.written) :]
        if found and self._grammar.skip([*trigger.ids, *trigger.tokenize(following)]):
            self._trigger = None
            self._thought = self._thought._replace(phase=Phase.ANSWER)

    def fork(self) -> "Guidance":
        twin = copy.copy(self)
        twin._grammar = self._grammar and self._grammar.fork()
        return twin
