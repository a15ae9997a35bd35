"""Carries a request's events from the engine's thread to a thread or event loop that waits for them."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from budwood.engine.jobs import Event


class Mailbox:
    """It never makes the engine wait."""

    def __init__(self, sequences: int) -> None:
        self.events: deque[Event] = deque()
        self.error: Exception | None = None
        self.unfinished, self.tokens = sequences, 0
        self.first_at = self.last_at = 0.0
        self.wake: Callable[[], object] | None = None
        self.wakes_for_each = False

    @property
    def closed(self) -> bool:
        return not self.unfinished or self.error is not None

    @property
    def has_news(self) -> bool:
        return self.closed or (self.wakes_for_each and bool(self.events))

    def put(self, delivery: list[Event] | Exception) -> None:
        self.last_at = time.perf_counter()
        self.first_at = self.first_at or self.last_at
        if isinstance(delivery, Exception):
            self.error = delivery
        else:
            self.events += delivery
            self.tokens += sum(event.token is not None for event in delivery)
            self.unfinished -= sum(event.ended_by is not None for event in delivery)
        if (wake := self.wake) and self.has_news:
            wake()

    def wait(self, for_each: bool) -> None:
        woken = threading.Event()
        self.wakes_for_each, self.wake = for_each, woken.set
        if not self.has_news:
            woken.wait()
        self.wake = None

    async def await_news(self, for_each: bool) -> None:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(woken.set)

        self.wakes_for_each, self.wake = for_each, wake
        if not self.has_news:
            await woken.wait()
        self.wake = None
