"""Beam search as transformers does it. Each beam is a sequence, and a step waits until all have their logits."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from budwood.backends.interface import Logits
from budwood.engine.jobs import Job
from budwood.engine.rules import Rules
from budwood.engine.sampling import (
    NO_TOKEN_LEFT,
    Logprobs,
    PackedScore,
    candidates,
    check_finite,
    log_softmax,
    random_bits,
    ranked_ids,
)
from budwood.engine.scheduler import Scheduler
from budwood.engine.sequences import Sequence
from budwood.engine.tasks import Deliver, Event, Task
from budwood.errors import RequestError

# transformers weighs one option for each beam and end token, so that enough go on if every end is taken. With more
# end tokens than this, we get the same beams by adding the best options that go on.
MAX_OPTIONS_A_BEAM = 8

OPTION = np.dtype(
    [
        ("key", np.float64),  # options are chosen by this: the total, plus noise when sampling
        ("total", np.float64),
        ("parent", np.int32),  # a place in `live`
        ("token", np.int32),
        ("logprob", np.float32),  # the model's own, where it is reported
    ]
)


@dataclass
class Beam:
    total: float  # of its tokens' log-probabilities, after penalties
    events: list[Event]
    rules: Rules


class Outlook(NamedTuple):
    """What may follow one beam."""

    options: np.ndarray  # OPTION, by falling key
    best: PackedScore | None  # it has the likeliest tokens, where they are reported


class Finished(NamedTuple):
    merit: float  # the total, with the length penalty
    beam: Beam


class BeamJob(Job):
    def __init__(self, task: Task, deliver: Deliver) -> None:
        super().__init__(task, deliver)
        [sequence] = self.live
        self._beams = {sequence: Beam(0, [], Rules(task))}
        self._outlooks: dict[Sequence, Outlook] = {}
        self._finished: list[Finished] = []  # best first
        self._end_ids = np.array([] if task.settings.ignore_eos else list(task.end_ids), int)
        self._options_a_beam = max(2, 1 + len(task.end_ids))
        self._weighed = min(self._options_a_beam, MAX_OPTIONS_A_BEAM) * task.settings.num_beams

    def generate(self, scheduler: Scheduler, sequence: Sequence, logits: Logits) -> None:
        sequence.first_unscored += 1
        self._outlooks[sequence] = self._look_ahead(sequence, logits.scores[0])
        if len(self._outlooks) == len(self.live):
            self._step(scheduler)
            self._outlooks.clear()

    def _look_ahead(self, sequence: Sequence, logits: np.ndarray) -> Outlook:
        settings = self.settings
        beam = self._beams[sequence]
        place = self.live.index(sequence)
        scores = log_softmax(logits)
        beam.rules.shape(scores, sequence.tokens)
        if scores.max() == -np.inf:  # this beam ends here, and others may go on
            return Outlook(np.zeros(0, OPTION), None)
        check_finite(scores)

        keys = scores
        if settings.do_sample:  # the highest keys with Gumbel noise are a draw without replacement
            ids, _ = candidates(scores, settings, fewest=min(self._options_a_beam, len(scores)))
            scores /= settings.temperature
            random = np.random.default_rng(random_bits(settings.seed, place, len(sequence.tokens)))
            keys = np.full_like(scores, -np.inf)
            keys[ids] = scores[ids] + random.gumbel(size=len(ids))

        tokens = self._worth_weighing(keys)
        options = np.zeros(len(tokens), OPTION)
        options["key"] = beam.total + keys[tokens].astype(np.float64)
        options["total"] = beam.total + scores[tokens].astype(np.float64)
        options["parent"] = place
        options["token"] = tokens
        if settings.logprobs is None:
            return Outlook(options, None)
        logprobs = Logprobs(logits, settings.logprobs)
        options["logprob"] = logprobs.of(tokens)
        return Outlook(options, logprobs.score(int(tokens[0])))

    def _worth_weighing(self, keys: np.ndarray) -> np.ndarray:
        tokens = ranked_ids(keys, self._weighed)
        if self._options_a_beam > MAX_OPTIONS_A_BEAM:
            others = keys.copy()
            others[tokens] = others[self._end_ids] = -np.inf
            going_on = ranked_ids(others, self.settings.num_beams)
            tokens = np.concatenate([tokens, going_on[others[going_on] > -np.inf]])
        return tokens[keys[tokens] > -np.inf]

    def _best_options(self) -> np.ndarray:
        """Of all beams together, by falling total."""
        options = np.concatenate([self._outlooks[sequence].options for sequence in self.live])
        order = np.argsort(-options["key"], kind="stable")
        chosen, others = order[: self._weighed], order[self._weighed :]
        if self._options_a_beam > MAX_OPTIONS_A_BEAM:
            going_on = others[~np.isin(options["token"][others], self._end_ids)]
            chosen = np.concatenate([chosen, going_on[: self.settings.num_beams]])
        return options[chosen[np.argsort(-options["total"][chosen], kind="stable")]]

    def _step(self, scheduler: Scheduler) -> None:
        settings = self.settings
        survivors: list[tuple[Sequence, Beam]] = []  # each with its parent; best first
        for rank, (_, total, place, token, logprob) in enumerate(self._best_options().tolist()):
            if len(survivors) == settings.num_beams:
                break
            parent = self.live[place]
            beam = self._extended(parent, token, logprob, total)
            if not beam.events[-1].ended_by:
                survivors.append((parent, beam))
            elif rank < settings.num_beams:
                self._finished.append(Finished(total / len(beam.events) ** settings.length_penalty, beam))
        self._finished.sort(key=lambda finished: -finished.merit)
        del self._finished[settings.num_beams :]
        if survivors and self._is_settled(best=survivors[0][1]):
            survivors = []

        self._beams = {scheduler.fork(parent): beam for parent, beam in survivors}
        for sequence in self.live.copy():
            self.retire(scheduler, sequence)
        for sequence, beam in self._beams.items():
            token = beam.events[-1].token
            assert token is not None
            sequence.tokens.append(token)
            self.live.append(sequence)
        if not survivors:
            self._report()

    def _extended(self, parent: Sequence, token: int, logprob: float, total: float) -> Beam:
        before = self._beams[parent]
        best = self._outlooks[parent].best
        rules = before.rules.fork()
        event = rules.advance(0, token, best._replace(logprob=logprob) if best else None)
        return Beam(total, [*before.events, event], rules)

    def _is_settled(self, best: Beam) -> bool:
        """Whether no beam that goes on could still be among the finished."""
        settings = self.settings
        if len(self._finished) < settings.num_beams:
            return False
        if settings.early_stopping is True:
            return True
        gains_by_length = settings.early_stopping == "never" and settings.length_penalty > 0
        length = settings.max_new_tokens if gains_by_length else len(best.events)
        return best.total / length**settings.length_penalty <= self._finished[-1].merit

    def _report(self) -> None:
        if not self._finished:
            raise RequestError(NO_TOKEN_LEFT)
        for index in range(self.settings.num_return_sequences):  # a grammar may allow fewer texts than are asked for
            beam = self._finished[min(index, len(self._finished) - 1)].beam
            self.events += [event._replace(sequence=index) for event in beam.events]
