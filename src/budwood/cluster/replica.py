"""One replica: a model and the server's routes, called through Ray in place of a socket."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

from prometheus_client import Metric
from ray import serve
from starlette.types import Message, Scope

from budwood.cluster.plan import ReplicaPlan
from budwood.errors import BudwoodError
from budwood.loading.load import load
from budwood.logs import log_to_stderr
from budwood.server.app import make_app
from budwood.server.service import Service

# Passing a part of a stream through Ray takes a millisecond of CPU, so parts are spaced: more with more streams.
PAUSE_SECONDS = 0.1
STREAMS_A_PAUSE = 4
LONGEST_PAUSE_SECONDS = 0.25


class Replica:
    def __init__(self, plan: ReplicaPlan) -> None:
        log_to_stderr(plan.log_format)
        self._model = load(plan.model, **plan.options)
        self._app = make_app(self._model, access=None, max_queue=plan.max_queue)
        self._service: Service = self._app.state.service
        self._advertise: Callable[[str], Awaitable[None]] | None = None

    def check_health(self) -> None:
        self._model.check_health()

    async def resident_names(self) -> list[str]:
        return self._model.adapters.resident_names()

    async def metrics(self) -> tuple[str, list[Metric]]:
        families = self._service.metrics.registry.collect()
        return serve.get_replica_context().replica_id.unique_id, list(families)

    async def _hold(self, name: str) -> None:
        """Tells Ray's router that the adapter is here. Its list drops the least recently used, as our memory does."""
        finetune = await self._service.finetune(name)
        if not self._advertise:

            async def held(_name: str) -> None:
                pass

            adapters_that_fit = max(1, self._model.adapters.memory // max(1, finetune.adapter.nbytes))
            self._advertise = serve.multiplexed(held, max_num_models_per_replica=adapters_that_fit)
        await self._advertise(name)

    def _pause_seconds(self) -> float:
        pauses = max(1, len(self._service.capacity.seats) / STREAMS_A_PAUSE)
        return min(pauses * PAUSE_SECONDS, LONGEST_PAUSE_SECONDS)

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """The reply's ASGI messages, in lists that end with some of its body. Cancelling it is a hang-up."""
        if name := serve.get_multiplexed_model_id():
            with suppress(BudwoodError):  # the route reports it, in its own shape
                await self._hold(name)
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        outgoing: list[Message] = []
        has_body = asyncio.Event()

        async def send(message: Message) -> None:
            outgoing.append(message)
            if message["type"] == "http.response.body":
                has_body.set()

        incoming.put_nowait({"type": "http.request", "body": body})
        replying = asyncio.ensure_future(self._app(scope, incoming.get, send))
        replying.add_done_callback(lambda _: has_body.set())
        try:
            while await has_body.wait() and outgoing:
                ready = outgoing
                outgoing = []
                yield ready
                if not (outgoing or replying.done()):
                    has_body.clear()
                await asyncio.wait([replying], timeout=self._pause_seconds())
        finally:
            incoming.put_nowait({"type": "http.disconnect"})
