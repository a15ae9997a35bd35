"""The threads that walk plans. Native calls release the GIL; idle workers sleep.

Every plan brings a pool, but a run takes whichever free pool ran last. So plans that run in turn, such as a model and
its draft model, use the same threads while the others sleep, and plans that run at once do not wait for each other.
"""

import ctypes
import os
import threading
from collections import deque
from collections.abc import Sequence

import numpy as np

from budwood.backends.cpu.batch import Record
from budwood.backends.cpu.constants import CURSOR_BYTES
from budwood.backends.cpu.isa import Isa
from budwood.backends.cpu.layout import round_up
from budwood.backends.cpu.library import kernel_address
from budwood.backends.cpu.plan import Step, zeros
from budwood.backends.cpu.records import Address, PlanFields, PoolFields, RunningStep, StepFields, dtype_of

MOST_STEPS = 2**16  # of a plan: thousands of layers. Only the room that is used takes memory.
SCRATCH_ALIGNMENT_BYTES = 4096  # a core's prefetcher stays within as much, and so out of its neighbour's scratch

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)  # `lead` and `assist`, in walker.py


class _Pool:
    """The thread that calls `run` counts as one of `threads`."""

    def __init__(self, isa: Isa, threads: int) -> None:
        # A late worker may look at these after its run, so they belong to the pool and not to a plan.
        self._steps = zeros(MOST_STEPS * dtype_of(RunningStep).itemsize, dtype=np.uint8)
        self._cursors = zeros(threads, CURSOR_BYTES, dtype=np.uint8)
        self._state = zeros(dtype_of(PoolFields).itemsize, dtype=np.uint8).view(dtype_of(PoolFields))
        self._state["steps"] = self._steps.ctypes.data
        self._state["cursors"] = self._cursors.ctypes.data
        self._state["threads"] = threads
        self._address: Address = self._state.ctypes.data
        self._lead = _Entry(kernel_address(isa, "lead"))
        self._assist = _Entry(kernel_address(isa, "assist"))
        self._alarms = [threading.Event() for _ in range(threads - 1)]
        self._workers = [
            threading.Thread(target=self._work, args=(alarm, thread), name="budwood-worker", daemon=True)
            for thread, alarm in enumerate(self._alarms, start=1)
        ]
        for worker in self._workers:
            worker.start()

    def _work(self, alarm: threading.Event, thread: int) -> None:
        while alarm.wait() and not self._closed:
            self._assist(self._address, thread)
            alarm.clear()
            if self._closed:
                return
            self._assist(self._address, thread)  # a run may have begun just before the alarm was cleared

    @property
    def _closed(self) -> bool:
        return bool(self._state["closing"][0])

    def run(self, plan: Record) -> None:
        for alarm in self._alarms:
            if not alarm.is_set():
                alarm.set()
        self._lead(self._address, plan.address)

    def close(self) -> None:
        self._state["closing"] = 1
        for alarm, worker in zip(self._alarms, self._workers, strict=True):
            alarm.set()
            if worker is not threading.current_thread():  # a finaliser can run on any thread
                worker.join()


# One for each open plan that is not running, with the last to have run at the right. A finaliser may close a plan at
# any moment, so there is no lock. The key starts with the process's id, since threads do not survive a fork.
_free_pools: dict[tuple[int, Isa, int], deque[_Pool]] = {}


def _step_table(isa: Isa, steps: Sequence[Step]) -> np.ndarray:
    table = np.zeros(len(steps), dtype_of(StepFields))
    table["kernel"] = [kernel_address(isa, step.kernel) for step in steps]
    table["arguments"] = [step.arguments.address for step in steps]
    table["counter"] = [step.counter for step in steps]
    table["items_per_count"] = [step.items_per_count for step in steps]
    table["largest_claim"] = [step.largest_claim for step in steps]
    table["overlaps"] = [step.overlaps for step in steps]
    return table


class Walk:
    """A plan's steps, ready to be run on so many threads. One run at a time."""

    def __init__(self, isa: Isa, steps: Sequence[Step], threads: int, scratch_bytes: int) -> None:
        assert len(steps) <= MOST_STEPS
        self._steps = steps  # keeps their arguments alive
        scratch_bytes = round_up(scratch_bytes, SCRATCH_ALIGNMENT_BYTES)
        self._plan = Record(
            PlanFields,
            steps=_step_table(isa, steps),
            step_count=len(steps),
            scratches=zeros(threads, scratch_bytes, dtype=np.uint8),
            scratch_bytes=scratch_bytes,
        )
        self._pools = _free_pools.setdefault((os.getpid(), isa, threads), deque())
        self._pools.appendleft(_Pool(isa, threads))
        self._taking_pool = threading.Lock()  # held for a run, and for good once closed. Nobody waits for it.

    @property
    def closed(self) -> bool:
        return bool(self._plan["closing"])

    def run(self) -> None:
        if not self._taking_pool.acquire(blocking=False):
            assert self.closed, "one run at a time"
            return
        pool = self._pools.pop()
        try:
            pool.run(self._plan)
        finally:
            self._pools.append(pool)
            self._taking_pool.release()
            if self.closed:
                self.close()

    def close(self) -> None:
        """Also cuts short a run in progress, whose results are then worthless, and which ends a pool in its turn."""
        self._plan.set(closing=True)
        if self._taking_pool.acquire(blocking=False):
            self._pools.popleft().close()
