"""Beam search as transformers does it. Each beam is a sequence, and a step waits until all have their logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from budwood.engine.jobs import Constraint, Event, Job, Task, no_token_error
from budwood.engine.sampling import Score, candidates, log_softmax, random_bits, ranked_ids, score
from budwood.engine.scheduler import Scheduler, Sequence


@dataclass
class Beam:
    total: float  # of its tokens' log-probabilities, after penalties
    steps: list[tuple[int, Score | None]]
    constraints: list[Constraint]


class Option(NamedTuple):
    key: float  # options are chosen by this: the total, plus noise when sampling
    total: float
    parent: Sequence
    token: int
    score: Score | None


class BeamJob(Job):
    def __init__(self, task: Task, deliver: Callable[[list[Event] | Exception], None]) -> None:
        super().__init__(task, deliver)
        self._beams = {self.live[0]: Beam(0, [], task.constraints)}
        self._options: dict[Sequence, list[Option]] = {}
        self._finished: list[tuple[float, Beam, str]] = []  # best first
        self._per_beam = max(2, 1 + len(task.end_ids))  # so that enough remain if every beam ends

    def generate(self, scheduler: Scheduler, sequence: Sequence, logits: np.ndarray) -> None:
        sequence.scored += 1
        self._options[sequence] = self._options_of(sequence, logits[0])
        if len(self._options) == len(self.live):
            options = [option for beam in self.live for option in self._options.pop(beam)]
            chosen = sorted(options, key=lambda option: -option.key)[: self._per_beam * self.settings.num_beams]
            self._step(scheduler, sorted(chosen, key=lambda option: -option.total))

    def _options_of(self, sequence: Sequence, logits: np.ndarray) -> list[Option]:
        settings, beam, logprobs = self.settings, self._beams[sequence], log_softmax(logits)
        keys = scores = logprobs.copy()
        self.shape(scores, sequence.tokens, beam.constraints)
        if not (peak := scores.max()) < np.inf:
            raise no_token_error(scores)
        if settings.do_sample and peak > -np.inf:  # the highest keys with Gumbel noise are a draw without replacement
            ids, _ = candidates(scores, settings, self._per_beam)
            scores /= settings.temperature
            bits = random_bits(settings.seed, self.live.index(sequence), len(sequence.tokens))
            keys = np.full_like(scores, -np.inf)
            keys[ids] = scores[ids] + np.random.default_rng(bits).gumbel(size=len(ids))
        return [
            Option(
                beam.total + float(keys[token]),
                beam.total + float(scores[token]),
                sequence,
                token,
                None if settings.logprobs is None else score(logprobs, token, settings.logprobs),
            )
            for token in ranked_ids(keys, self._per_beam * settings.num_beams).tolist()
            if keys[token] > -np.inf
        ]

    def _step(self, scheduler: Scheduler, options: list[Option]) -> None:
        settings, width = self.settings, self.settings.num_beams
        survivors: list[tuple[Sequence, Beam]] = []
        for rank, option in enumerate(options):
            if len(survivors) == width:
                break
            parent = self._beams[option.parent]
            constraints = [constraint.fork() for constraint in parent.constraints]
            beam = Beam(option.total, [*parent.steps, (option.token, option.score)], constraints)
            if not (ended_by := self.ending(option.token, len(beam.steps), constraints)):
                survivors.append((option.parent, beam))
            elif rank < width:
                self._finished.append((beam.total / len(beam.steps) ** settings.length_penalty, beam, ended_by))
        self._finished = sorted(self._finished, key=lambda entry: -entry[0])[:width]
        if survivors and self._is_settled(survivors[0][1]):
            survivors = []

        self._beams = {scheduler.fork(parent): beam for parent, beam in survivors}
        for sequence in self.live.copy():
            self.retire(scheduler, sequence)
        self.live += self._beams
        for sequence, beam in self._beams.items():
            sequence.tokens.append(beam.steps[-1][0])
        if not survivors:
            self._report()

    def _is_settled(self, best: Beam) -> bool:
        settings = self.settings
        if len(self._finished) < settings.num_beams:
            return False
        hopeful = settings.early_stopping == "never" and settings.length_penalty > 0
        reachable = best.total / (settings.max_new_tokens if hopeful else len(best.steps)) ** settings.length_penalty
        return settings.early_stopping is True or reachable <= self._finished[-1][0]

    def _report(self) -> None:
        if not self._finished:
            raise no_token_error(np.array([-np.inf]))
        for index in range(self.settings.num_return_sequences):  # a grammar may allow fewer texts than are asked for
            _, beam, ended_by = self._finished[min(index, len(self._finished) - 1)]
            self.events += [Event(index, *step, None) for step in beam.steps[:-1]]
            self.events.append(Event(index, *beam.steps[-1], ended_by))
