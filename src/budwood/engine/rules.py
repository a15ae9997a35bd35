"""A task's penalties, constraints and stops, as they stand for one sequence."""

import copy
import math
import time

import numpy as np

from budwood.engine.sampling import PackedScore, Row, shortlist
from budwood.engine.tasks import Constraint, Ending, Event, Sieve, Task

MOST_SIFTED = 64  # where more tokens than this can be drawn, a mask of all is quicker than asking about each
SPARE_CANDIDATES = 8  # a sieve gets twice as many tokens as can be drawn, and this many more
FIRST_ASKED = 8  # if a sieve refuses most of these, it is not asked about the others


class Rules:
    def __init__(self, task: Task) -> None:
        settings = task.settings
        self.task = task
        self.new_tokens = 0
        self.changes_scores = bool(task.constraints) or task.penalties.change_scores(len(task.prompt))
        self._constraints = [constraint.fork() for constraint in task.constraints]
        self._stops = task.stops
        self._deadline = math.inf if settings.max_time is None else time.monotonic() + settings.max_time
        self._drawn_from = settings.top_k if settings.do_sample else 1  # the best so many tokens; under 1 is all

    @property
    def tokens_left(self) -> int:
        return self.task.settings.max_new_tokens - self.new_tokens

    def fork(self) -> "Rules":
        twin = copy.copy(self)
        twin._constraints = [constraint.fork() for constraint in self._constraints]
        return twin

    def shape(self, scores: np.ndarray, tokens: list[int]) -> None:
        self._shape(scores, tokens, self._constraints)

    def _shape(self, scores: np.ndarray, tokens: list[int], constraints: list[Constraint]) -> None:
        self.task.penalties.apply(scores, tokens, len(self.task.prompt))
        for constraint in constraints:
            constraint.restrict(scores)

    def narrow(self, scores: np.ndarray, tokens: list[int], least_listed: int) -> Row:
        """Shapes the scores, and gives a part of them that has every token that can be drawn."""
        last = self._constraints[-1] if self._constraints else None
        if isinstance(last, Sieve) and 0 < self._drawn_from <= MOST_SIFTED:
            self._shape(scores, tokens, self._constraints[:-1])
            best = shortlist(scores, 2 * self._drawn_from + SPARE_CANDIDATES)
            if allowed := _sift(best, last, self._drawn_from):
                return allowed
            self._constraints[-1].restrict(scores)
        elif self.changes_scores:
            self.shape(scores, tokens)
        needs_only_the_best = not self.task.settings.do_sample and least_listed <= 1
        if self._drawn_from < 1 or needs_only_the_best:
            return Row(scores)
        return shortlist(scores, max(self._drawn_from, least_listed))

    def advance(self, index: int, token: int, token_score: PackedScore | None) -> Event:
        """`index` is the sequence's, among those that the task returns."""
        self.new_tokens += 1
        if self._stops:
            self._stops = self._stops.after(token)
        ended_by = self._ending(token)
        withheld_bytes = 0
        if self._stops and (self._stops.has_stopped or not ended_by):
            withheld_bytes = self._stops.withheld_bytes
        return Event(index, token, token_score, ended_by, withheld_bytes)

    def _ending(self, token: int) -> Ending | None:
        settings = self.task.settings
        if token in self.task.end_ids and not settings.ignore_eos:
            return "eos"
        completed = [constraint.advance(token) for constraint in self._constraints]
        if any(completed) or (self._stops and self._stops.has_stopped):
            return "stop"
        if self.new_tokens >= settings.max_new_tokens:
            return "length"
        return "time" if time.monotonic() > self._deadline else None


def _sift(best: Row, sieve: Sieve, count: int) -> Row | None:
    """The `count` best tokens that it allows. None if they are not all among `best`, or if the last has a tie."""
    assert best.ids is not None
    order = best.scores.argsort()[::-1]
    ranked = best.ids[order].tolist()
    verdicts: list[bool] = []
    asked = allowed = 0
    while allowed < count:
        end = asked + count - allowed if asked else min(count, FIRST_ASKED)
        refuses_most = 2 * (asked - allowed) > max(asked, FIRST_ASKED)
        if end >= len(ranked) or refuses_most:
            return None
        verdicts += sieve.allows(ranked[asked:end])
        asked = end
        allowed = verdicts.count(True)
    if best.scores[order[asked]] == best.scores[order[asked - 1]]:
        return None
    places = order[:asked] if allowed == asked else order[:asked][verdicts]
    places.sort()
    return Row(best.scores[places], best.ids[places])
