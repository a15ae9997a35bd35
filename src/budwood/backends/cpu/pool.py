"""The threads that walk a plan. Native calls release the GIL; idle workers sleep."""

import ctypes
import threading
from collections.abc import Sequence

import numpy as np

from budwood.backends.cpu.isa import Isa
from budwood.backends.cpu.layout import aligned
from budwood.backends.cpu.library import kernel_address
from budwood.backends.cpu.plan import Step
from budwood.backends.cpu.records import Address, PoolFields, StepFields, dtype_of

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)  # `lead` and `assist`, in walker.py


def _step_table(isa: Isa, steps: Sequence[Step]) -> np.ndarray:
    table = np.zeros(len(steps), dtype_of(StepFields))
    table["kernel"] = [kernel_address(isa, step.kernel) for step in steps]
    table["arguments"] = [step.arguments.address for step in steps]
    table["counter"] = [step.counter for step in steps]
    table["items_per_count"] = [step.items_per_count for step in steps]
    table["largest_claim"] = [step.largest_claim for step in steps]
    table["overlaps"] = [step.overlaps for step in steps]
    return table


class Pool:
    """The thread that calls `run` counts as one of `threads`."""

    def __init__(self, isa: Isa, steps: Sequence[Step], threads: int, scratch_bytes: int) -> None:
        self._steps = steps  # keeps their arguments alive
        self._step_table = _step_table(isa, steps)
        self._state = aligned(np.zeros(1, dtype_of(PoolFields)))
        self._state["steps"] = self._step_table.ctypes.data
        self._state["step_count"] = len(steps)
        self._state["threads"] = threads
        self._address: Address = self._state.ctypes.data
        self._scratches = [aligned(np.zeros(scratch_bytes, np.uint8)) for _ in range(threads)]
        self._leader_scratch, *worker_scratches = (scratch.ctypes.data for scratch in self._scratches)
        self._lead = _Entry(kernel_address(isa, "lead"))
        self._assist = _Entry(kernel_address(isa, "assist"))
        self._alarms = [threading.Event() for _ in worker_scratches]
        self._workers = [
            threading.Thread(target=self._work, args=(alarm, scratch), name="budwood-worker", daemon=True)
            for alarm, scratch in zip(self._alarms, worker_scratches, strict=True)
        ]
        for worker in self._workers:
            worker.start()

    def _work(self, alarm: threading.Event, scratch: Address) -> None:
        while alarm.wait() and not self.closed:
            self._assist(self._address, scratch)
            alarm.clear()
            if self.closed:
                return
            self._assist(self._address, scratch)  # a run may have begun just before the alarm was cleared

    @property
    def closed(self) -> bool:
        return bool(self._state["closing"][0])

    def run(self) -> None:
        for alarm in self._alarms:
            if not alarm.is_set():
                alarm.set()
        self._lead(self._address, self._leader_scratch)

    def close(self) -> None:
        """Also cuts short a run in progress, whose results are then worthless."""
        self._state["closing"] = 1
        for alarm, worker in zip(self._alarms, self._workers, strict=True):
            alarm.set()
            if worker is not threading.current_thread():  # a finaliser can run on any thread
                worker.join()
