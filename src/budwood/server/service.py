"""What every generating route shares: a bounded queue, work off the event loop, and an end when the client hangs up."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from budwood.api import Model, Stream
from budwood.api.adapters import LOADS_AT_ONCE
from budwood.api.finetune import Finetune
from budwood.api.request import Request
from budwood.errors import RequestError
from budwood.server.bodies import read_body
from budwood.server.errors import OVERLOADED, HttpError, describe_error, error_response
from budwood.server.metrics import Metrics

MAX_SEQUENCES_A_REQUEST = 256
EVENT_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-cache", "x-accel-buffering": "no"}

Events = AsyncIterator[list[Any]]  # each list is written at once; an item is JSON, or a string to send as it is
Value = TypeVar("Value")
encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Service:
    def __init__(self, model: Model, max_queue: int) -> None:
        self.model, self.metrics, self._max_queue = model, Metrics(model), max_queue
        self.exchanges: set[Exchange] = set()
        self._loader = ThreadPoolExecutor(2 * LOADS_AT_ONCE, "budwood-load")  # apart, so that loads delay no others

    def admit(self, exchange: "Exchange") -> None:
        if sum(other.weight for other in self.exchanges) >= self._max_queue:
            raise HttpError(429, OVERLOADED)
        self.exchanges.add(exchange)

    async def load(self, work: Callable[..., Value], *arguments: Any) -> Value:
        return await asyncio.get_running_loop().run_in_executor(self._loader, work, *arguments)

    async def finetune(self, name: Any) -> Finetune:
        adapters, name = self.model.adapters, None if name == "" else name
        return adapters.ready(name) or await self.load(adapters.get, name)


class Exchange(Response):
    """One generating request, from its body to the last byte of its reply. `handler` gives JSON, or Events."""

    def __init__(self, service: Service, handler: Callable[["Exchange", dict[str, Any]], Awaitable[Any]]) -> None:
        super().__init__()
        self.service, self._handler = service, handler
        self.streams: list[Stream] = []
        self.is_openai = False
        self._extra_headers: dict[str, str] = {}

    @property
    def weight(self) -> int:
        """Places in the queue. A finished request that is only being read slowly takes none."""
        return sum(_sequences(stream.request) for stream in self.streams if stream.running) if self.streams else 1

    def start(self, requests: list[Request]) -> list[Stream]:
        if sum(map(_sequences, requests)) > MAX_SEQUENCES_A_REQUEST:
            raise RequestError(f"A request may have at most {MAX_SEQUENCES_A_REQUEST} sequences over all its prompts.")
        self.streams.extend(map(self.service.model.submit, requests))
        if trimmed := sum(request.prompt.trimmed for request in requests):
            self._extra_headers["x-budwood-trimmed-tokens"] = str(trimmed)
        return self.streams

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.is_openai = scope["path"].startswith("/v1/")
        try:
            body = await read_body(HttpRequest(scope, receive))
            self.service.admit(self)
            await until_hang_up(self._reply(body, scope, receive, send), receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            await error_response(error, "/v1/" if self.is_openai else "/")(scope, receive, send)
        finally:
            self._finish(scope)

    def _finish(self, scope: Scope) -> None:
        self.service.exchanges.discard(self)
        for stream in self.streams:
            stream.close()
            self.service.metrics.record(stream)
        if self.streams:
            prompt = sum(len(stream.request.prompt.token_ids) for stream in self.streams)
            new, name = sum(stream.progress.tokens for stream in self.streams), self.streams[0].request.finetune.name
            scope["budwood.note"] = f" adapter={name} prompt_tokens={prompt} new_tokens={new}"

    async def _reply(self, body: dict[str, Any], scope: Scope, receive: Receive, send: Send) -> None:
        reply = await self._handler(self, body)
        if not isinstance(reply, AsyncIterator):
            return await JSONResponse(reply, headers=self._extra_headers)(scope, receive, send)
        headers = [(name.encode(), value.encode()) for name, value in (EVENT_HEADERS | self._extra_headers).items()]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        last = []
        try:
            async for events in reply:
                await send({"type": "http.response.body", "body": frames(events), "more_body": True})
        except Exception as error:
            last = [describe_error(error, self.is_openai)[1]]
        await send({"type": "http.response.body", "body": frames(last)})


async def until_hang_up(work: Awaitable[None], receive: Receive) -> None:
    """With the body read, the only message left to receive is that the client has gone."""
    tasks: list[asyncio.Future[Any]] = [asyncio.ensure_future(work), asyncio.ensure_future(receive())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if tasks[0].done():
            tasks[0].result()
    finally:
        for task in tasks:
            task.cancel()


def _sequences(request: Request) -> int:
    return max(request.task.settings.num_return_sequences, request.task.settings.num_beams)


def frames(events: list[Any]) -> bytes:
    return "".join(f"data: {event if isinstance(event, str) else encode(event)}\n\n" for event in events).encode()
