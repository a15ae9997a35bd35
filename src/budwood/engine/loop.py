"""The thread that runs steps. Other threads only hand it jobs and cancellations."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

import numpy as np

from budwood.engine.beams import BeamJob
from budwood.engine.jobs import Event, Job, SamplingJob, Task
from budwood.engine.runner import Runner
from budwood.engine.scheduler import Scheduler
from budwood.engine.speculation import Speculation
from budwood.errors import BudwoodError, EngineError, first_line

log = logging.getLogger("budwood")


def make_job(task: Task, deliver: Callable[[list[Event] | Exception], None]) -> Job:
    """`deliver` is called on the engine's thread, and must not block."""
    return (BeamJob if task.settings.num_beams > 1 else SamplingJob)(task, deliver)


class Engine:
    def __init__(self, runner: Runner, speculate: bool) -> None:
        self.runner, self.scheduler = runner, Scheduler(runner)
        self.failure: EngineError | None = None  # why it has stopped
        self.speculation = Speculation() if speculate and runner.speculates else None
        self.steps = self.batch_size = 0
        self._jobs: set[Job] = set()
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()  # safe to use in a finaliser
        self._intake = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="budwood-engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> Job:
        with self._intake:
            if self.failure:
                raise EngineError(str(self.failure))
            self._orders.put(partial(self._start, job))
        return job

    def cancel(self, job: Job) -> None:
        self._orders.put(partial(self._drop, job))

    def close(self) -> None:
        self._refuse("The model is closed.")
        self._orders.put(lambda: None)
        self.runner.close()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _refuse(self, reason: str) -> None:
        with self._intake:
            self.failure = self.failure or EngineError(reason)

    def _start(self, job: Job) -> None:
        if job.live:  # it was not cancelled first
            job.speculation = self.speculation
            self._jobs.add(job)
            self.scheduler.add(job.live[0])

    def _drop(self, job: Job) -> None:
        for sequence in job.live if job in self._jobs else ():
            self.scheduler.remove(sequence)
        job.live.clear()
        self._jobs.discard(job)

    def _take_orders(self) -> None:
        while not self._orders.empty():
            self._orders.get()()

    def _run(self) -> None:
        try:
            with np.errstate(all="ignore"):  # scores that are not finite are caught where they matter
                while not self.failure:
                    if not self._jobs:
                        self.batch_size = 0
                        self._orders.get()()
                    self._take_orders()
                    self._step()
        except Exception as error:
            if not self.failure:
                log.exception("The engine has stopped.")
            self._refuse(f"The engine has stopped: {first_line(error)}")
        self._take_orders()
        for job in self._jobs:
            job.deliver(EngineError(str(self.failure)))

    def _step(self) -> None:
        if not (batch := self.scheduler.schedule()):
            return
        self.steps, self.batch_size = self.steps + 1, len(batch)
        rows, needed = (
            sum(len(chunk.tokens) for _, chunk in batch),
            sum(min(s.pending, len(c.tokens)) for s, c in batch),
        )
        started = time.perf_counter()
        results = self.runner.forward([chunk for _, chunk in batch])
        if self.speculation:
            self.speculation.time_step(time.perf_counter() - started, len(batch), rows, rows - needed)
        for (sequence, _), logits in zip(batch, results, strict=True):
            if isinstance(logits, Exception):
                self._fail(sequence.job, logits)
            elif sequence.cache and len(logits):
                try:
                    sequence.job.advance(self.scheduler, sequence, logits)
                except Exception as error:
                    self._fail(sequence.job, error)
        for job in dict.fromkeys(sequence.job for sequence, _ in batch):
            if job.events:
                job.deliver(job.events)
                job.events = []
            if not job.live:
                self._jobs.discard(job)

    def _fail(self, job: Job, error: Exception) -> None:
        if not isinstance(error, BudwoodError):
            log.error("A request failed.", exc_info=error)
            error = EngineError(f"The request failed: {first_line(error)}")
        self._drop(job)
        job.events = []
        job.deliver(error)
