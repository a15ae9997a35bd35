"""A job that generates nothing: it reads a prompt, and pools its last hidden states."""

import numpy as np

from budwood.backends.interface import Logits
from budwood.engine.jobs import Job
from budwood.engine.scheduler import Scheduler
from budwood.engine.sequences import Sequence
from budwood.engine.tasks import Deliver, Event, Task
from budwood.errors import RequestError


class PoolingJob(Job):
    """Its modes have sentence-transformers' names. Rows are taken one by one, so chunks do not show in the sums."""

    def __init__(self, task: Task, deliver: Deliver) -> None:
        super().__init__(task, deliver)
        assert task.pooling
        self._modes = task.pooling.modes
        self._first_position = task.pooling.first_position
        self._gathered: dict[str, np.ndarray] = {}  # float64, by mode
        if self._modes != ("lasttoken",):  # which needs no other row, and so can use the prefix cache
            self.live[0].first_unscored = self._first_position

    def advance(self, scheduler: Scheduler, sequence: Sequence, logits: Logits) -> None:
        self.cached_tokens = min(sequence.cached_tokens, len(self.task.prompt))
        for position, state in enumerate(logits.scores.astype(np.float64), sequence.first_unscored):
            for mode in set(self._modes):
                self._gather(mode, position, state)
        sequence.first_unscored += len(logits.scores)
        if not sequence.is_idle:
            return
        self.pooled = np.concatenate([self._gathered[mode] / self._divisor(mode) for mode in self._modes])
        if not np.isfinite(self.pooled).all():
            raise RequestError("The model's states overflow. Check the adapter's weights.")
        self.events.append(Event(0, token=None, ended_by="length"))
        self.retire(scheduler, sequence)

    def _gather(self, mode: str, position: int, state: np.ndarray) -> None:
        if mode == "weightedmean":
            state = state * (position + 1)
        so_far = self._gathered.get(mode)
        if so_far is None or mode == "lasttoken":
            self._gathered[mode] = state
        elif mode == "max":
            self._gathered[mode] = np.maximum(so_far, state)
        elif mode != "cls":
            self._gathered[mode] = so_far + state

    def _divisor(self, mode: str) -> float:
        weights = range(self._first_position + 1, len(self.task.prompt) + 1)
        divisors = {"mean": len(weights), "mean_sqrt_len_tokens": len(weights) ** 0.5, "weightedmean": sum(weights)}
        return divisors.get(mode, 1)
