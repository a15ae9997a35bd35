"""What all requests share: the model, the server's capacity, its metrics, and threads for work off the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, TypeVar

from budwood.api import Finetune, Model
from budwood.server.capacity import Capacity
from budwood.server.metrics import Metrics

Value = TypeVar("Value")


class Lane:
    """Threads for one kind of work, which delays only its own kind. A hang-up cancels what has not begun."""

    def __init__(self, name: str, threads: int) -> None:
        self._threads = ThreadPoolExecutor(threads, f"budwood-{name}")

    async def run(self, work: Callable[[], Value]) -> Value:
        """With the request's id, for whatever the work logs."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, copy_context().run, work)


class Service:
    def __init__(self, model: Model, max_queue: int) -> None:
        self.model = model
        self.metrics = Metrics(model)
        self.capacity = Capacity(max_queue)
        self.ordinary_bodies = Lane("bodies", threads=4)
        self.large_bodies = Lane("large-bodies", threads=1)  # each may take 100 MB for a while
        self.grammars = Lane("grammars", threads=2)
        self.large_replies = Lane("large-replies", threads=1)
        self.loads = Lane("loads", threads=4)
        self.blends = Lane("blends", threads=1)  # clients can make up any number of them

    async def finetune(self, name: Any) -> Finetune:
        """`name` is as a client gave it."""
        name = None if name == "" else name
        adapters = self.model.adapters
        if finetune := adapters.ready(name):
            return finetune
        lane = self.blends if adapters.is_blend(name) else self.loads
        return await lane.run(lambda: adapters.get(name))
