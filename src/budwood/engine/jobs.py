"""A task in progress, and what it makes of each step's logits."""

import numpy as np

from budwood.backends.interface import Logits
from budwood.engine.draws import Draw
from budwood.engine.sampling import Logprobs, PackedScore
from budwood.engine.scheduler import Scheduler
from budwood.engine.sequences import Origin, Sequence
from budwood.engine.speculation import Speculation
from budwood.engine.tasks import Deliver, Event, Task


class Job:
    """Reads the prompt. A subclass generates. All but the constructor runs on the engine's thread."""

    def __init__(self, task: Task, deliver: Deliver) -> None:
        self.task = task
        self.settings = task.settings
        self.deliver = deliver
        self.origin = Origin(task.adapter, task.tenant, task.party, needs_states=task.pooling is not None)
        self.speculation: Speculation | None = None
        self.events: list[Event] = []  # not yet delivered
        self.prompt_scores: list[PackedScore] = []  # from the second token on
        self.pooled: np.ndarray | None = None  # a task with `pooling` leaves its vector here
        self.cached_tokens = 0
        self.steps_before = 0  # the engine's count when it was submitted
        self.first_token_steps = 0  # how many it then waited for its first event
        self.scores_prompt = task.settings.prompt_logprobs or task.prompt_logits is not None
        first_unscored = 0 if self.scores_prompt else len(task.prompt) - 1
        self.live = [Sequence(task.prompt.copy(), first_unscored, self.origin)]

    def begin_draw(self, sequence: Sequence, logits: Logits) -> Draw | None:
        """The draw that `advance` will need first, if it can be made together with other sequences'."""
        return None

    def advance(self, scheduler: Scheduler, sequence: Sequence, logits: Logits) -> None:
        """`logits` are for `sequence.first_unscored` and the positions after it."""
        if sequence.first_unscored < len(self.task.prompt):
            self.cached_tokens = min(sequence.cached_tokens, len(self.task.prompt))
            if self.scores_prompt:
                logits = self._score_prompt(sequence, logits.scores)
        if not len(logits.scores):
            return
        if self.settings.max_new_tokens:
            self.generate(scheduler, sequence, logits)
            return
        for index in range(self.settings.num_return_sequences):
            self.events.append(Event(index, token=None, ended_by="length"))
        self.retire(scheduler, sequence)

    def _score_prompt(self, sequence: Sequence, rows: np.ndarray) -> Logits:
        """Gives the rows that are left: the one after the prompt's last token, if it is among them."""
        first = sequence.first_unscored
        if self.task.prompt_logits is not None:
            self.task.prompt_logits[first : first + len(rows)] = rows
        following = self.task.prompt[first + 1 : first + 1 + len(rows)]
        if self.settings.prompt_logprobs:
            for row, token in zip(rows, following, strict=False):
                self.prompt_scores.append(Logprobs(row, self.settings.logprobs or 0).score(token))
        sequence.first_unscored += len(following)
        return Logits(rows[len(following) :])

    def generate(self, scheduler: Scheduler, sequence: Sequence, logits: Logits) -> None:
        raise NotImplementedError

    def retire(self, scheduler: Scheduler, sequence: Sequence) -> None:
        self.live.remove(sequence)
        scheduler.remove(sequence)
