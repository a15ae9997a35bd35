"""The thread that runs steps. Other threads only hand it jobs and cancellations."""

import logging
import os
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from budwood.backends.interface import Chunk, Logits
from budwood.engine.beams import BeamJob
from budwood.engine.drawing import DrawingJob
from budwood.engine.jobs import Job
from budwood.engine.runner import Cache, Runner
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


def make_job(task: Task, deliver: Deliver) -> Job:
    return BeamJob(task, deliver) if task.settings.num_beams > 1 else DrawingJob(task, deliver)


class Engine:
    def __init__(self, runner: Runner, speculate: bool) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner)
        self.speculation = Speculation(runner.second_row_share) if speculate and runner.max_guesses else None
        self.failure: EngineError | None = None  # why it has stopped
        self.steps = 0
        self.batch_size = 0
        self._jobs: dict[Origin, Job] = {}
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()  # safe to use in a finaliser
        self._intake = threading.Lock()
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
        jobs = {sequence: self._jobs[sequence.origin] for sequence in batch}
        parties = {sequence: self.scheduler.party_of(sequence) for sequence in batch}

        results, model_seconds = self._forward(batch)
        choosing_seconds: dict[Party, list[float]] = defaultdict(list)
        for sequence, logits in zip(batch, results, strict=True):
            started = time.thread_time()
            self._advance(jobs[sequence], sequence, logits)
            choosing_seconds[parties[sequence]].append(time.thread_time() - started)
        for party, seconds in choosing_seconds.items():
            party.sequences_a_step = _affordable(seconds, max(CHOOSING_SECONDS, model_seconds))

        for job in dict.fromkeys(jobs.values()):
            if job.events:
                job.first_token_steps = job.first_token_steps or self.steps - job.steps_before
                job.deliver(job.events)
                job.events = []
            if not job.live:
                self._jobs.pop(job.origin, None)

    def _forward(self, batch: dict[Sequence, Chunk[Cache]]) -> tuple[list[Logits | Exception], float]:
        """Also gives the seconds that it took."""
        rows = sum(len(chunk.tokens) for chunk in batch.values())
        guesses = sum(chunk.guessed_rows for chunk in batch.values())
        started = time.perf_counter()
        results = list(self.runner.forward(list(batch.values())))
        seconds = time.perf_counter() - started
        if self.speculation:
            self.speculation.costs.time_step(seconds, sequences=len(batch), rows=rows, guesses=guesses)
        return results, seconds

    def _advance(self, job: Job, sequence: Sequence, logits: Logits | Exception) -> None:
        """A failure here is the job's alone."""
        if not sequence.cache:  # its job has failed in this step
            return
        if isinstance(logits, Exception):
            self._fail(job, logits)
        elif len(logits.scores):
            try:
                job.advance(self.scheduler, sequence, logits)
            except Exception as error:
                self._fail(job, error)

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
