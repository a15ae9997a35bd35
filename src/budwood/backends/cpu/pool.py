"""The threads that walk a plan. Native calls release the GIL; idle workers sleep."""

import ctypes
import threading
from collections.abc import Sequence

import numpy as np

from budwood.backends.cpu import records
from budwood.backends.cpu.isa import Isa
from budwood.backends.cpu.layout import aligned
from budwood.backends.cpu.library import kernel_address
from budwood.backends.cpu.recorder import Step

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


class Pool:
    def __init__(self, isa: Isa, steps: Sequence[Step], threads: int, scratch_bytes: int) -> None:
        table = [(kernel_address(isa, step.kernel), step.arguments.address, *step[2:], 0, 0) for step in steps]
        self._steps, self._table = steps, np.array(table, records.STEP)
        self._state = aligned(np.zeros(1, records.POOL))
        self._state[["steps", "step_count", "threads"]] = self._table.ctypes.data, len(steps), threads
        self._scratch = [aligned(np.zeros(scratch_bytes, np.uint8)) for _ in range(threads)]
        self._arguments = [(self._state.ctypes.data, scratch.ctypes.data) for scratch in self._scratch]
        self._lead, self._assist = (_Entry(kernel_address(isa, name)) for name in ("lead", "assist"))
        self._alarms = [threading.Event() for _ in range(1, threads)]
        self._workers = [
            threading.Thread(target=self._work, args=pair, name="budwood-worker", daemon=True)
            for pair in zip(self._alarms, self._arguments[1:], strict=True)
        ]
        for worker in self._workers:
            worker.start()

    def _work(self, alarm: threading.Event, arguments: tuple[int, int]) -> None:
        while alarm.wait() and not self.closed:
            self._assist(*arguments)
            alarm.clear()
            if self.closed:
                return
            self._assist(*arguments)  # a run may have begun just before the alarm was cleared

    @property
    def closed(self) -> bool:
        return bool(self._state["closing"][0])

    def run(self) -> None:
        for alarm in self._alarms:
            if not alarm.is_set():
                alarm.set()
        self._lead(*self._arguments[0])

    def close(self) -> None:
        """Also cuts short a run in progress, whose results are then worthless."""
        self._state["closing"] = 1
        for alarm, worker in zip(self._alarms, self._workers, strict=True):
            alarm.set()
            if worker is not threading.current_thread():  # a finaliser can run on any thread
                worker.join()
