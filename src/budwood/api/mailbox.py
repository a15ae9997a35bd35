"""Carries a request's events from the engine's thread to a thread or event loop that waits for them."""

import asyncio
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from budwood.engine.tasks import Event

THE_END = math.inf  # as a number of events to wait for


class Mailbox:
    """It never makes the engine wait. It keeps every event, since they take far less room than their text would."""

    def __init__(self, sequences: int) -> None:
        self.events: list[Event] = []
        self.by_sequence: list[list[Event]] = [[] for _ in range(sequences)]
        self.error: Exception | None = None
        self.token_count = 0
        self.first_at = 0.0
        self.last_at = 0.0
        self._unfinished = sequences
        self._awaited_events = THE_END
        self._wake: Callable[[], object] | None = None

    @property
    def closed(self) -> bool:
        return not self._unfinished or self.error is not None

    def _has(self, event_count: float) -> bool:
        return self.closed or len(self.events) >= event_count

    def put(self, delivery: list[Event] | Exception) -> None:
        self.last_at = time.perf_counter()
        self.first_at = self.first_at or self.last_at
        if isinstance(delivery, Exception):
            self.error = delivery
        else:
            for event in delivery:
                self.by_sequence[event.sequence].append(event)
            self.events += delivery
            self.token_count += sum(event.token is not None for event in delivery)
            self._unfinished -= sum(event.ended_by is not None for event in delivery)
        wake = self._wake
        if wake and self._has(self._awaited_events):
            wake()

    def wait(self, event_count: float = THE_END) -> None:
        """Until it holds so many, or is closed."""
        woken = threading.Event()
        self._awaited_events = event_count
        self._wake = woken.set
        if not self._has(event_count):
            woken.wait()
        self._wake = None

    async def await_events(self, event_count: float = THE_END) -> None:
        loop = asyncio.get_running_loop()
        woken = asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(woken.set)

        self._awaited_events = event_count
        self._wake = wake
        if not self._has(event_count):
            await woken.wait()
        self._wake = None
