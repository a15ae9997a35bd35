"""Greedy and sampled generation, with `num_return_sequences` forks of the prompt."""

from dataclasses import dataclass
from functools import partial

from budwood.backends.interface import SHORTLIST, Logits
from budwood.engine.drafter import Drafter, Draws
from budwood.engine.draws import Draw
from budwood.engine.jobs import Job
from budwood.engine.rules import Rules
from budwood.engine.sampling import Row, draw, random_bits
from budwood.engine.scheduler import Scheduler
from budwood.engine.sequences import Sequence
from budwood.engine.tasks import Deliver, Task

LARGEST_SHORT_TOP_K = SHORTLIST // 2  # the other half of a shortlist is for ties


@dataclass
class Branch:
    index: int  # among the sequences that the task returns
    rules: Rules
    drafter: Drafter | None = None
    begun: Draw | None = None  # for this step's first row


class DrawingJob(Job):
    def __init__(self, task: Task, deliver: Deliver) -> None:
        super().__init__(task, deliver)
        settings = task.settings
        [sequence] = self.live
        rules = Rules(task)
        self._branches = {sequence: Branch(0, rules)}
        draws_from_few = not settings.do_sample or 0 < settings.top_k <= LARGEST_SHORT_TOP_K
        reports_scores = settings.logprobs is not None or self.scores_prompt
        sequence.needs_only_top_scores = draws_from_few and not reports_scores and not rules.changes_scores

    def begin_draw(self, sequence: Sequence, logits: Logits) -> Draw | None:
        if sequence.first_unscored < len(self.task.prompt):  # those rows may have other uses
            return None
        branch = self._branches[sequence]
        branch.begun = self._draw(sequence, logits, row=0)
        return branch.begun

    def generate(self, scheduler: Scheduler, sequence: Sequence, logits: Logits) -> None:
        """Each row after the first holds only if the token just chosen is the one that was guessed."""
        branch = self._branches[sequence]
        guesses = sequence.draft[: len(logits.scores) - 1]
        accepted = 0
        while True:
            drawn = branch.begun or self._draw(sequence, logits, row=accepted)
            branch.begun = None
            while len(self._branches) < self.settings.num_return_sequences:
                self._branch_off(scheduler, sequence, drawn)
            goes_on = self._extend(scheduler, sequence, drawn, drawn.token)
            if not goes_on or accepted == len(guesses) or guesses[accepted] != drawn.token:
                break
            accepted += 1
        if guesses and branch.drafter:
            branch.drafter.count(checked=len(guesses), accepted=accepted)
        if goes_on:
            self._prepare_next_step(scheduler, sequence)

    def _branch_off(self, scheduler: Scheduler, parent: Sequence, drawn: Draw) -> None:
        child = scheduler.fork(parent)
        self.live.append(child)
        branch = self._branches[child] = Branch(len(self._branches), self._branches[parent].rules.fork())
        token = draw(drawn.candidates, random_bits(self.settings.seed, branch.index, len(child.tokens)))
        if self._extend(scheduler, child, drawn, token):
            self._prepare_next_step(scheduler, child)

    def _draw(self, sequence: Sequence, logits: Logits, row: int) -> Draw:
        branch = self._branches[sequence]
        scores = logits.scores[row]
        bits = random_bits(self.settings.seed, branch.index, len(sequence.tokens))
        if self.settings.logprobs is not None:
            return Draw.with_logprobs(branch.rules, sequence.tokens, scores, bits)
        return Draw(branch.rules, sequence.tokens, Row(scores, None if logits.ids is None else logits.ids[row]), bits)

    def _extend(self, scheduler: Scheduler, sequence: Sequence, drawn: Draw, token: int) -> bool:
        """False if the sequence has ended."""
        branch = self._branches[sequence]
        if self.speculation and not branch.drafter:
            bits_at = partial(random_bits, self.settings.seed, branch.index)
            branch.drafter = self.speculation.drafter_for(sequence, Draws(branch.rules, bits_at))
        if branch.drafter:
            branch.drafter.observe(token, drawn.candidates)
        sequence.tokens.append(token)

        event = branch.rules.advance(branch.index, token, drawn.logprobs.score(token) if drawn.logprobs else None)
        self.events.append(event)
        if event.ended_by:
            self.retire(scheduler, sequence)
        return not event.ended_by

    def _prepare_next_step(self, scheduler: Scheduler, sequence: Sequence) -> None:
        sequence.first_unscored = len(sequence.tokens) - 1
        scheduler.drop_rejected(sequence)
        drafter = self._branches[sequence].drafter
        if self.speculation and drafter:
            self.speculation.waiting.append(drafter)
