"""The thread that runs steps. Other threads only hand it jobs and cancellations."""

import logging
import os
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np

from budwood.backends.interface import Logits
from budwood.engine.beams import BeamJob
from budwood.engine.drawing import DrawingJob
from budwood.engine.draws import FEWEST_TOGETHER, draw_together
from budwood.engine.excerpts import Draft
from budwood.engine.jobs import Job
from budwood.engine.pooling import PoolingJob
from budwood.engine.runner import Runner
from budwood.engine.scheduler import Scheduler
from budwood.engine.sequences import MAX_RUNNING, Origin, Party, Sequence
from budwood.engine.speculation import Speculation
from budwood.engine.tasks import Deliver, Task
from budwood.errors import BudwoodError, EngineError, first_line

log = logging.getLogger("budwood")

# Choosing one request's tokens may take this long in a step, or as long as the model took if that is more.
CHOOSING_SECONDS = 0.05
FORKED = (
    "This model was loaded before the process forked, and its threads stayed in the parent."
    " Load it in the child, or call the parent's from threads."
)

Outcome = TypeVar("Outcome")


def make_job(task: Task, deliver: Deliver) -> Job:
    if task.pooling:
        return PoolingJob(task, deliver)
    return BeamJob(task, deliver) if task.settings.num_beams > 1 else DrawingJob(task, deliver)


class Engine:
    def __init__(self, runner: Runner, speculate: bool, draft: Draft | None = None) -> None:
        self.runner = runner
        self.draft = draft
        self.scheduler = Scheduler(runner)
        self.speculation = Speculation(runner, draft) if speculate and runner.max_guesses else None
        self.failure: EngineError | None = None  # why it has stopped
        self.steps = 0
        self.batch_size = 0
        self._jobs: dict[Origin, Job] = {}
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()  # safe to use in a finaliser
        self._intake = threading.RLock()  # a finaliser may close the engine on a thread that holds this
        self._process_id = os.getpid()
        self._thread = threading.Thread(target=self._run, name="budwood-engine", daemon=True)
        self._thread.start()

    def check_process(self) -> None:
        """Call it before waiting for the engine, which a forked child would do for ever."""
        if os.getpid() != self._process_id:
            raise EngineError(FORKED)

    def submit(self, job: Job) -> None:
        with self._intake:
            if self.failure:
                raise EngineError(str(self.failure))
            job.steps_before = self.steps
            self._orders.put(partial(self._start, job))

    def cancel(self, job: Job) -> None:
        self._orders.put(partial(self._drop, job))

    def close(self) -> None:
        if os.getpid() != self._process_id:  # there is no thread to stop, and a lock may be held for ever
            return
        self._refuse("The model is closed.")
        self._orders.put(lambda: None)  # wakes the thread
        self.runner.close()
        if self.draft:
            self.draft.runner.close()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _refuse(self, reason: str) -> None:
        with self._intake:
            self.failure = self.failure or EngineError(reason)

    def _start(self, job: Job) -> None:
        if job.live:  # it was not cancelled first
            job.speculation = self.speculation
            self._jobs[job.origin] = job
            self.scheduler.add(job.live[0])

    def _drop(self, job: Job) -> None:
        if self._jobs.pop(job.origin, None):
            for sequence in job.live:
                self.scheduler.remove(sequence)
        job.live.clear()

    def _take_orders(self, wait: bool) -> None:
        while wait or not self._orders.empty():
            order = self._orders.get()
            order()
            wait = False

    def _run(self) -> None:
        try:
            with np.errstate(all="ignore"):  # scores that are not finite are caught where they matter
                while not self.failure:
                    if not self._jobs:
                        self.batch_size = 0
                    self._take_orders(wait=not self._jobs)
                    self._step()
        except Exception as error:
            if not self.failure:
                log.exception("The engine has stopped.")
            self._refuse(f"The engine has stopped: {first_line(error)}")
        self._take_orders(wait=False)
        for job in self._jobs.values():
            job.deliver(EngineError(str(self.failure)))

    def _step(self) -> None:
        batch = self.scheduler.schedule()
        if not batch:
            return
        self.steps += 1
        self.batch_size = len(batch)
        started = time.perf_counter()
        results = self.runner.forward(list(batch.values()))
        model_seconds = time.perf_counter() - started
        if self.speculation:
            self.speculation.time_step(batch, model_seconds)

        jobs = dict.fromkeys(self._jobs[sequence.origin] for sequence in batch)
        self._choose_tokens(dict(zip(batch, results, strict=True)), max(CHOOSING_SECONDS, model_seconds))
        for job in jobs:
            if job.events:
                job.first_token_steps = job.first_token_steps or self.steps - job.steps_before
                job.deliver(job.events)
                job.events = []
            if not job.live:
                self._jobs.pop(job.origin, None)
        if self.speculation:  # after the delivery, so that no token waits for the draft model
            self.speculation.guess(self.scheduler.running)

    def _choose_tokens(self, results: dict[Sequence, Logits | Exception], budget_seconds: float) -> None:
        """Also limits each party to the sequences for which it can choose within the budget."""
        parties = {sequence: self.scheduler.party_of(sequence) for sequence in results}
        seconds = dict.fromkeys(results, 0.0)
        if len(results) >= FEWEST_TOGETHER:
            draws = self._for_each(results, seconds, lambda job, sequence, logits: job.begin_draw(sequence, logits))
            draw_together([draw for draw in draws if draw])
        self._for_each(results, seconds, lambda job, sequence, logits: job.advance(self.scheduler, sequence, logits))

        by_party: dict[Party, list[float]] = defaultdict(list)
        for sequence, party in parties.items():
            by_party[party].append(seconds[sequence])
        for party, own_seconds in by_party.items():
            party.sequences_a_step = _affordable(own_seconds, budget_seconds)

    def _for_each(
        self,
        results: dict[Sequence, Logits | Exception],
        seconds: dict[Sequence, float],
        action: Callable[[Job, Sequence, Logits], Outcome],
    ) -> list[Outcome]:
        """For each sequence that has logits. Its time is added to `seconds`, and a failure is its job's alone."""
        outcomes = []
        started = time.thread_time()
        for sequence, logits in results.items():
            if not sequence.cache:  # its job has failed in this step
                continue
            job = self._jobs[sequence.origin]
            if isinstance(logits, Exception):
                self._fail(job, logits)
            elif len(logits.scores):
                try:
                    outcomes.append(action(job, sequence, logits))
                except Exception as error:
                    self._fail(job, error)
            ended = time.thread_time()
            seconds[sequence] += ended - started
            started = ended
        return outcomes

    def _fail(self, job: Job, error: Exception) -> None:
        if not isinstance(error, BudwoodError):
            log.error("A request failed.", exc_info=error)
            error = EngineError(f"The request failed: {first_line(error)}")
        self._drop(job)
        job.events = []
        job.deliver(error)


def _affordable(seconds: list[float], budget_seconds: float) -> int:
    """How many sequences fit in the budget, if each takes the mean of `seconds`."""
    mean = sum(seconds) / len(seconds)
    if mean * MAX_RUNNING <= budget_seconds:
        return MAX_RUNNING
    return max(1, int(budget_seconds / mean))
