"""One replica: a model and the server's routes, called through Ray in place of a socket."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

from prometheus_client import Metric
from ray import serve
from starlette.types import Message, Scope

from budwood.api.loading import load_with
from budwood.cluster.plan import Plan
from budwood.environment import log_to_stderr
from budwood.errors import BudwoodError
from budwood.server.app import make_app


class Replica:
    def __init__(self, plan: Plan) -> None:
        log_to_stderr()
        self._model = load_with(plan.model, plan.options, plan.adapters)
        self._app = make_app(self._model, None, plan.max_queue)
        self._advertise: Callable[[str], Awaitable[None]] | None = None

    def check_health(self) -> None:
        if failure := self._model.engine.failure:
            raise failure

    async def resident_names(self) -> list[str]:
        return self._model.adapters.resident_names()

    async def metrics(self) -> tuple[str, list[Metric]]:
        families = self._app.state.service.metrics.registry.collect()
        return serve.get_replica_context().replica_id.unique_id, list(families)

    async def _hold(self, name: str) -> None:
        """Tells Ray's router that the adapter is here. Its list drops the least recently used, as our memory does."""
        finetune = await self._app.state.service.finetune(name)
        if not self._advertise:

            async def held(_name: str) -> None:
                pass

            room = max(1, self._model.adapters.memory // max(1, finetune.adapter.nbytes))
            self._advertise = serve.multiplexed(held, max_num_models_per_replica=room)
        await self._advertise(name)

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        """The reply's ASGI messages, as many at once as are ready. Cancelling it is a hang-up."""
        if name := serve.get_multiplexed_model_id():
            with suppress(BudwoodError):  # the route reports it, in its own shape
                await self._hold(name)
        incoming: asyncio.Queue[Message] = asyncio.Queue()
        outgoing: asyncio.Queue[Message | None] = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": body})
        replying = asyncio.ensure_future(self._app(scope, incoming.get, outgoing.put))
        replying.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            while True:
                ready = [await outgoing.get(), *(outgoing.get_nowait() for _ in range(outgoing.qsize()))]
                if messages := [message for message in ready if message]:
                    yield messages
                if ready[-1] is None:
                    return
        finally:
            incoming.put_nowait({"type": "http.disconnect"})
