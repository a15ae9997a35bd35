"""A request as the engine sees it, and what it makes of each step's logits."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from budwood.backends.interface import SHORTLIST
from budwood.engine.penalties import Penalties
from budwood.engine.sampling import Score, draw, log_softmax, random_bits, score
from budwood.engine.scheduler import Scheduler, Sequence
from budwood.engine.speculation import Drafter, Speculation
from budwood.errors import RequestError
from budwood.settings import Settings


class Constraint(Protocol):
    """A rule on one sequence, which follows its tokens."""

    restricts: bool  # False if it only ends sequences

    def restrict(self, scores: np.ndarray) -> None: ...

    def advance(self, token: int) -> bool:
        """True if the sequence ends with this token."""

    def fork(self) -> "Constraint": ...


@dataclass
class Task:
    prompt: list[int]
    adapter: Any
    settings: Settings  # with max_new_tokens within the context
    end_ids: frozenset[int] = frozenset()
    constraints: list[Constraint] = field(default_factory=list)
    prompt_logits: np.ndarray | None = None  # [prompt, vocabulary], to be filled


class Event(NamedTuple):
    sequence: int
    token: int | None
    score: Score | None
    ended_by: str | None  # eos, stop, length or time


class Job:
    """Reads the prompt. A subclass generates. All but the constructor runs on the engine's thread."""

    def __init__(self, task: Task, deliver: Callable[[list[Event] | Exception], None]) -> None:
        self.task, self.settings, self.deliver = task, task.settings, deliver
        self.events: list[Event] = []  # not yet delivered
        self.prompt_scores: list[Score] = []  # from the second token on
        self.reused = 0
        self.speculation: Speculation | None = None
        scores_prompt = self.settings.prompt_logprobs or task.prompt_logits is not None
        self.live = [Sequence(task.prompt.copy(), 0 if scores_prompt else len(task.prompt) - 1, task.adapter, self)]
        self._penalties = Penalties(self.settings, len(task.prompt), task.end_ids)
        self._deadline = time.monotonic() + (np.inf if self.settings.max_time is None else self.settings.max_time)

    def advance(self, scheduler: Scheduler, sequence: Sequence, logits: np.ndarray) -> None:
        """`logits` are for `sequence.scored` and the positions after it."""
        prompt, first = self.task.prompt, sequence.scored
        if first < len(prompt):
            self.reused = min(sequence.reused, len(prompt))
            if self.task.prompt_logits is not None:
                self.task.prompt_logits[first : first + len(logits)] = logits
            inside = len(prompt) - 1 - first
            for row, token in zip(logits, prompt[first + 1 :] if self.settings.prompt_logprobs else (), strict=False):
                self.prompt_scores.append(score(log_softmax(_finite(row)), token, self.settings.logprobs or 0))
            sequence.scored, logits = first + min(inside, len(logits)), logits[inside:]
        if len(logits) and self.settings.max_new_tokens:
            self.generate(scheduler, sequence, logits)
        elif len(logits):
            self.events += [Event(index, None, None, "length") for index in range(self.settings.num_return_sequences)]
            self.retire(scheduler, sequence)

    def generate(self, scheduler: Scheduler, sequence: Sequence, logits: np.ndarray) -> None:
        raise NotImplementedError

    def retire(self, scheduler: Scheduler, sequence: Sequence) -> None:
        self.live.remove(sequence)
        scheduler.remove(sequence)

    def shape(self, scores: np.ndarray, tokens: list[int], constraints: list[Constraint]) -> None:
        self._penalties.apply(scores, tokens)
        for constraint in constraints:
            constraint.restrict(scores)

    def ending(self, token: int, count: int, constraints: list[Constraint]) -> str | None:
        """Why the sequence ends with this, its `count`-th new token. It advances the constraints."""
        if token in self.task.end_ids and not self.settings.ignore_eos:
            return "eos"
        if sum(constraint.advance(token) for constraint in constraints):
            return "stop"
        if count >= self.settings.max_new_tokens:
            return "length"
        return "time" if time.monotonic() > self._deadline else None


def _finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits.max()):
        raise no_token_error(logits)
    return logits


def no_token_error(scores: np.ndarray) -> RequestError:
    if np.isneginf(scores).all():
        return RequestError("The request's bans and constraints leave no token to write.")
    return RequestError("The model's scores overflow. Check the adapter's weights and the request's penalties.")


class SamplingJob(Job):
    """Greedy or sampled, with `num_return_sequences` forks of the prompt."""

    def __init__(self, task: Task, deliver: Callable[[list[Event] | Exception], None]) -> None:
        super().__init__(task, deliver)
        self._states = {self.live[0]: (0, task.constraints)}
        self._drafters: dict[int, Drafter] = {}
        settings, changes_scores = self.settings, any(constraint.restricts for constraint in task.constraints)
        reads_all = settings.logprobs is not None or settings.prompt_logprobs or task.prompt_logits is not None
        draws_few = not settings.do_sample or 0 < settings.top_k <= SHORTLIST // 2  # the other half is for ties
        self.live[0].brief = draws_few and self._penalties.are_idle and not (reads_all or changes_scores)

    def generate(self, scheduler: Scheduler, sequence: Sequence, logits: np.ndarray) -> None:
        while len(self._states) < self.settings.num_return_sequences:
            self.live.append(child := scheduler.fork(sequence))
            self._states[child] = len(self._states), [constraint.fork() for constraint in self.task.constraints]
            self._extend(scheduler, child, logits[:1].copy())
        self._extend(scheduler, sequence, logits)

    def _extend(self, scheduler: Scheduler, sequence: Sequence, logits: np.ndarray) -> None:
        """Each row after the first holds only if the token just chosen is the one that was drafted."""
        settings, tokens, (index, constraints) = self.settings, sequence.tokens, self._states[sequence]
        draft, sequence.draft, drafter = sequence.draft, [], self._drafter(index)
        for row, drafted in zip(logits, [*draft, None], strict=False):
            scores, listed = (row["score"], row["id"]) if row.dtype.names else (row, None)
            logprobs = None if settings.logprobs is None else log_softmax(scores)
            self.shape(scores, tokens, constraints)
            token = int(scores.argmax())
            if not -1e38 < scores[token] < 1e38:
                raise no_token_error(scores)
            if settings.do_sample:
                token, ids, weights = draw(scores, settings, random_bits(settings.seed, index, len(tokens)), listed)
            else:
                token = token if listed is None else int(listed[token])
                ids, weights = np.array([token]), np.ones(1)
            if drafter:
                drafter.observe(tokens, token, ids, weights)
            tokens.append(token)
            ended_by = self.ending(token, len(tokens) - len(self.task.prompt), constraints)
            scored = None if logprobs is None else score(logprobs, token, settings.logprobs or 0)
            self.events.append(Event(index, token, scored, ended_by))
            if ended_by:
                self.retire(scheduler, sequence)
                return
            if token != drafted:
                break
        sequence.scored = len(tokens) - 1
        scheduler.drop_rejected(sequence)
        if drafter:
            sequence.draft = drafter.draft(tokens, len(self.task.prompt) + settings.max_new_tokens - len(tokens) - 1)

    def _drafter(self, index: int) -> Drafter | None:
        if self.speculation and index not in self._drafters:
            bits = partial(random_bits, self.settings.seed, index) if self.settings.do_sample else None
            self._drafters[index] = Drafter(self.speculation, self.task.adapter, bits)
        return self._drafters.get(index)
