"""Greedy answers together with the log-probabilities of given ones, with no token computed twice.

What a group of prompts begins with is computed once, and each prompt forks from it. As long as an answer equals a
reference, its own steps score that reference. Where the two part, a fork reads the rest of the reference.
"""

import queue
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from budwood.api.model import Model
from budwood.api.pieces import complete
from budwood.api.request import Request
from budwood.api.results import Completion
from budwood.backends.interface import Logits
from budwood.engine.jobs import Job
from budwood.engine.rules import Rules
from budwood.engine.sampling import Logprobs, check_finite
from budwood.engine.scheduler import Scheduler
from budwood.engine.sequences import MAX_RUNNING, Sequence
from budwood.engine.tasks import Event
from budwood.errors import RequestError
from budwood.prefixes import shared_length

GROUP_SIZE = 32  # a larger group shares little more, and waits longer for room
ADAPTERS_AT_ONCE = 4  # so that memory does not grow with their number


@dataclass(eq=False)
class Trial:
    request: Request  # its answer is greedy, and no safety checker sees it
    references: list[list[int]]  # token ids that might follow the prompt. None is empty, and each fits the context.


class Outcome(NamedTuple):
    completion: Completion
    logprobs: list[float]  # of each reference: the sum over its tokens


class _Progress:
    """Of one trial."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.prompt = trial.request.task.prompt
        self.rules = Rules(trial.request.task)
        self.events: list[Event] = []
        self.logprobs = [0.0] * len(trial.references)
        self.followed = list(range(len(trial.references)))  # the references that the answer equals so far
        self.sequences: dict[Sequence, int | None] = {}  # the reference that each reads; None for the answer's


_Report = Callable[[tuple[_Progress, Exception | None]], None]


class _GroupJob(Job):
    """Trials of one adapter, whose prompts have at least their first token in common."""

    def __init__(self, trials: list[Trial], report: _Report) -> None:
        unfinished = [_Progress(trial) for trial in trials]

        def fail(error: list[Event] | Exception) -> None:
            assert isinstance(error, Exception)  # the job has no events of its own
            while unfinished:
                report((unfinished.pop(), error))

        prompts = [progress.prompt for progress in unfinished]
        shared = prompts[0][: shared_length(*prompts)]
        super().__init__(replace(trials[0].request.task, prompt=shared), fail)
        self._unfinished = unfinished
        self._report = report
        self._owners: dict[Sequence, _Progress] = {}

    def advance(self, scheduler: Scheduler, sequence: Sequence, logits: Logits) -> None:
        if sequence in self._owners:
            self._advance_trial(scheduler, sequence, logits.scores)
            return
        for progress in self._unfinished.copy():
            rest = progress.prompt[len(sequence.tokens) :]
            child = self._fork(scheduler, sequence, progress, reference=None)
            child.tokens += rest
            child.first_unscored = len(child.tokens) - 1
            if not rest:
                self._advance_trial(scheduler, child, logits.scores.copy())
        self.retire(scheduler, sequence)

    def _fork(self, scheduler: Scheduler, parent: Sequence, progress: _Progress, reference: int | None) -> Sequence:
        child = scheduler.fork(parent)
        self.live.append(child)
        self._owners[child] = progress
        progress.sequences[child] = reference
        return child

    def _end(self, scheduler: Scheduler, sequence: Sequence) -> None:
        del self._owners.pop(sequence).sequences[sequence]
        self.retire(scheduler, sequence)

    def _advance_trial(self, scheduler: Scheduler, sequence: Sequence, rows: np.ndarray) -> None:
        """A failure here is the trial's alone."""
        progress = self._owners[sequence]
        reference = progress.sequences[sequence]
        failure = None
        try:
            if reference is None:
                self._answer(scheduler, sequence, progress, rows[0])
            else:
                self._read(scheduler, sequence, progress, reference, rows)
        except RequestError as error:
            failure = error.with_traceback(None)  # which would keep the step's logits
            for other in list(progress.sequences):
                self._end(scheduler, other)
        if not progress.sequences:
            self._unfinished.remove(progress)
            self._report((progress, failure))

    def _answer(self, scheduler: Scheduler, sequence: Sequence, progress: _Progress, scores: np.ndarray) -> None:
        position = len(sequence.tokens) - len(progress.prompt)
        remaining = {index: progress.trial.references[index][position:] for index in progress.followed}
        if remaining:
            logprobs = Logprobs(scores, alternatives=0)
            for index, rest in remaining.items():
                progress.logprobs[index] += float(logprobs.of(rest[0]))

        progress.rules.shape(scores, sequence.tokens)
        token = check_finite(scores)
        event = progress.rules.advance(0, token, None)
        progress.events.append(event)

        progress.followed = []
        for index, rest in remaining.items():
            if len(rest) == 1:
                continue
            if rest[0] == token and not event.ended_by:
                progress.followed.append(index)
            else:
                reader = self._fork(scheduler, sequence, progress, index)
                reader.first_unscored = len(reader.tokens)
                reader.tokens += rest[:-1]  # nothing is scored after the last
        if event.ended_by:
            self._end(scheduler, sequence)
        else:
            sequence.first_unscored = len(sequence.tokens)
            sequence.tokens.append(token)

    def _read(self, scheduler: Scheduler, reader: Sequence, progress: _Progress, index: int, rows: np.ndarray) -> None:
        position = reader.first_unscored + 1 - len(progress.prompt)  # of the token that the first row predicts
        for scores, token in zip(rows, progress.trial.references[index][position:], strict=False):
            progress.logprobs[index] += float(Logprobs(scores, alternatives=0).of(token))
        reader.first_unscored += len(rows)
        if reader.is_idle:
            self._end(scheduler, reader)


def run_trials(model: Model, trials: Iterator[Trial]) -> Iterator[tuple[Trial, Outcome | Exception]]:
    """Gives each as it ends. It takes the next ones only as there is room, so they can be made on demand."""
    finished: queue.SimpleQueue[tuple[_Progress, Exception | None]] = queue.SimpleQueue()
    running: dict[Trial, Job] = {}
    upcoming = next(trials, None)
    try:
        while upcoming or running:
            group: list[Trial] = []
            has_places = len(running) + GROUP_SIZE <= MAX_RUNNING
            while upcoming and has_places and _may_join(upcoming, group) and _fits(model, [*running, *group, upcoming]):
                group.append(upcoming)
                upcoming = next(trials, None)
            if group:
                job = _GroupJob(group, finished.put)
                model.engine.submit(job)
                running |= dict.fromkeys(group, job)
                continue
            progress, error = finished.get()
            del running[progress.trial]
            yield progress.trial, error or _outcome(progress)
    finally:
        for unfinished in set(running.values()):
            model.engine.cancel(unfinished)


def _may_join(trial: Trial, group: list[Trial]) -> bool:
    if not group:
        return True
    own = trial.request.task
    first = group[0].request.task
    return len(group) < GROUP_SIZE and own.adapter is first.adapter and own.prompt[0] == first.prompt[0]


def _fits(model: Model, trials: Collection[Trial]) -> bool:
    """More than the KV memory holds would push each other out, and be computed again. One alone always fits."""
    adapters = {trial.request.task.adapter.digest for trial in trials}
    lengths = (len(trial.request.task.prompt) + sum(map(len, trial.references)) for trial in trials)
    return len(trials) == 1 or (len(adapters) <= ADAPTERS_AT_ONCE and model.engine.runner.can_hold(lengths))


def _outcome(progress: _Progress) -> Outcome | RequestError:
    try:
        return Outcome(complete(progress.trial.request, progress.events), progress.logprobs)
    except RequestError as error:
        return error
