"""Greedy and sampled generation, with `num_return_sequences` forks of the prompt."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from budwood.backends.interface import SHORTLIST, Logits
from budwood.engine.jobs import Job, Rules
from budwood.engine.sampling import Candidates, candidates, check_finite, draw, log_softmax, random_bits, score
from budwood.engine.scheduler import Scheduler
from budwood.engine.sequences import Sequence
from budwood.engine.speculation import Drafter
from budwood.engine.tasks import Deliver, Task

LARGEST_SHORT_TOP_K = SHORTLIST // 2  # the other half of a shortlist is for ties
CERTAIN = np.ones(1)


@dataclass
class Branch:
    index: int  # among the sequences that the task returns
    rules: Rules
    drafter: Drafter | None = None


class Prediction(NamedTuple):
    candidates: Candidates
    logprobs: np.ndarray | None  # the model's own, where they are reported


class DrawingJob(Job):
    def __init__(self, task: Task, deliver: Deliver) -> None:
        super().__init__(task, deliver)
        settings = task.settings
        [sequence] = self.live
        self._branches = {sequence: Branch(0, Rules(task))}
        draws_from_few = not settings.do_sample or 0 < settings.top_k <= LARGEST_SHORT_TOP_K
        reports_scores = settings.logprobs is not None or self.scores_prompt
        changes_scores = bool(task.constraints) or task.penalties.change_scores(len(task.prompt))
        sequence.needs_only_top_scores = draws_from_few and not reports_scores and not changes_scores

    def generate(self, scheduler: Scheduler, sequence: Sequence, logits: Logits) -> None:
        """Each row after the first holds only if the token just chosen is the one that was guessed."""
        guesses = sequence.draft
        for row in range(len(logits.scores)):
            prediction = self._predict(sequence, logits, row)
            while len(self._branches) < self.settings.num_return_sequences:
                self._branch_off(scheduler, sequence, prediction)
            if not self._extend(scheduler, sequence, prediction):
                return
            if row == len(guesses) or guesses[row] != sequence.tokens[-1]:
                break
        self._prepare_next_step(scheduler, sequence)

    def _branch_off(self, scheduler: Scheduler, parent: Sequence, prediction: Prediction) -> None:
        child = scheduler.fork(parent)
        self.live.append(child)
        self._branches[child] = Branch(len(self._branches), self._branches[parent].rules.fork())
        if self._extend(scheduler, child, prediction):
            self._prepare_next_step(scheduler, child)

    def _predict(self, sequence: Sequence, logits: Logits, row: int) -> Prediction:
        scores = logits.scores[row]
        logprobs = None if self.settings.logprobs is None else log_softmax(scores)
        self._branches[sequence].rules.shape(scores, sequence.tokens)
        best = check_finite(scores)
        if self.settings.do_sample:
            places, weights = candidates(scores, self.settings)
        else:
            places, weights = np.array([best]), CERTAIN
        ids = places if logits.ids is None else logits.ids[row][places]
        return Prediction(Candidates(ids, weights), logprobs)

    def _extend(self, scheduler: Scheduler, sequence: Sequence, prediction: Prediction) -> bool:
        """Adds one token. False if the sequence has ended."""
        settings = self.settings
        branch = self._branches[sequence]
        token = draw(prediction.candidates, random_bits(settings.seed, branch.index, len(sequence.tokens)))
        if self.speculation and not branch.drafter:
            bits = partial(random_bits, settings.seed, branch.index) if settings.do_sample else None
            branch.drafter = Drafter(self.speculation, self.origin, bits)
        if branch.drafter:
            branch.drafter.observe(sequence.tokens, token, prediction.candidates)
        sequence.tokens.append(token)

        token_score = None
        if prediction.logprobs is not None:
            token_score = score(prediction.logprobs, token, settings.logprobs or 0)
        event = branch.rules.advance(branch.index, token, token_score)
        self.events.append(event)
        if event.ended_by:
            self.retire(scheduler, sequence)
        return not event.ended_by

    def _prepare_next_step(self, scheduler: Scheduler, sequence: Sequence) -> None:
        sequence.first_unscored = len(sequence.tokens) - 1
        scheduler.drop_rejected(sequence)
        if drafter := self._branches[sequence].drafter:
            tokens_left = len(self.task.prompt) + self.settings.max_new_tokens - len(sequence.tokens)
            sequence.draft = drafter.draft(sequence.tokens, most=tokens_left - 1)  # a step gives one more
