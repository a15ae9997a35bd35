"""What clients talk to: it checks their keys, and passes each request to a replica that holds its adapter."""

import asyncio
import json
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from budwood.server.access import TENANT, Access
from budwood.server.app import HEALTH_PATHS, NO_TELEMETRY, add_access_check, add_error_replies
from budwood.server.bodies import read_bytes
from budwood.server.call import error_event
from budwood.server.dialects import Dialect
from budwood.server.errors import OVERLOADED, HttpError, error_response
from budwood.server.exchange import until_hang_up
from budwood.server.request_log import ID_IN_SCOPE, RequestLog

PASSED_ON = ("type", "http_version", "method", "scheme", "path", "raw_path", "query_string", TENANT, ID_IN_SCOPE)
PATIENCE_SECONDS = 30  # between looks at whether a waiting request has any replica to wait for
NO_REPLICA = "No replica is running. Try again shortly."
METRICS_SECONDS = 10  # a replica that takes longer is left out
LONGEST_ROUTED_NAME = 256  # no adapter has a longer one

Answer = TypeVar("Answer")


class Front:
    def __init__(self, replicas: DeploymentHandle, max_queue: int) -> None:
        self._replicas = replicas
        # A handle of its own, since every call renews its handle's counts of requests, even a wrong one.
        self._scraper: DeploymentHandle = DeploymentHandle(replicas.deployment_name, replicas.app_name)
        self._places = asyncio.Semaphore(max_queue)  # Ray's own bound on its queue lets a burst through
        self._resident: list[str] = []  # adapters that every replica holds

    async def health(self) -> Response:
        status = (await asyncio.to_thread(serve.status)).applications.get(self._replicas.app_name)
        deployment = status.deployments.get(self._replicas.deployment_name) if status else None
        if not (deployment and deployment.replica_states.get("RUNNING")):
            raise HttpError(503, NO_REPLICA)
        return PlainTextResponse("Ok")

    async def metrics(self) -> Response:
        await self.health()
        asked = self._scraper.broadcast("metrics")
        replies = await asked.results_async(timeout_s=METRICS_SECONDS, return_exceptions=True)
        merged = _MergedMetrics(reply for reply in replies if not isinstance(reply, BaseException))
        return Response(generate_latest(merged), media_type=CONTENT_TYPE_LATEST)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            body = await read_bytes(Request(scope, receive))
            if self._places.locked():
                raise HttpError(429, OVERLOADED)
            async with self._places:
                await until_hang_up(self._relay(scope, body, receive, send), receive)

    async def _wait_for(self, awaitable: Awaitable[Answer]) -> Answer:
        """For as long as any replica runs."""
        waiting = asyncio.ensure_future(awaitable)
        try:
            while True:
                done, _ = await asyncio.wait([waiting], timeout=PATIENCE_SECONDS)
                if done:
                    return waiting.result()
                await self.health()
        finally:
            waiting.cancel()
            await asyncio.gather(waiting, return_exceptions=True)  # an exception that nobody takes is logged

    async def _replicas_for(self, adapter: str) -> DeploymentHandle:
        if not self._resident:
            self._resident = await self._wait_for(self._replicas.resident_names.remote())
        is_everywhere = adapter in self._resident
        return self._replicas.options(multiplexed_model_id="" if is_everywhere else adapter, stream=True)

    async def _relay(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        replies = None  # while it is set, a replica is working on the request
        is_streaming = False
        try:
            chosen = await self._replicas_for(_adapter_in(body))
            passed_scope: Scope = {key: scope[key] for key in PASSED_ON} | {"headers": []}
            replies = chosen.answer.remote(passed_scope, body)
            while messages := await self._wait_for(anext(replies, None)):
                if not is_streaming:
                    await send(messages[0])  # the status and headers
                joined_body = b"".join(message.get("body", b"") for message in messages)
                await send(messages[-1] | {"body": joined_body})
                is_streaming = messages[-1].get("more_body", False)
                if not is_streaming:
                    replies = None
                    return
            raise RayServeException("The reply ended early.")
        except (RayError, RayServeException, HttpError) as cause:
            error = cause if isinstance(cause, HttpError) else HttpError(503, "The replica was lost. Try again.")
            dialect = Dialect.of(scope["path"])
            if is_streaming:
                await send({"type": "http.response.body", "body": error_event(error, dialect).encode()})
            else:
                await error_response(error, dialect)(scope, receive, send)
        finally:
            if replies is not None:
                replies.cancel()


def _adapter_in(body: bytes) -> str:
    """Only for routing: the replica reads the body for itself."""
    with suppress(ValueError, AttributeError, RecursionError):
        fields = json.loads(body)
        name = (fields.get("parameters") or {}).get("adapter_id") or fields.get("model")
        return name if isinstance(name, str) and len(name) <= LONGEST_ROUTED_NAME and name.isprintable() else ""
    return ""


class _MergedMetrics:
    """A Prometheus collector of every replica's samples, each labelled with its replica."""

    def __init__(self, replies: Iterable[tuple[str, list[Metric]]]) -> None:
        self._families: dict[str, Metric] = {}
        for replica, families in replies:
            for family in families:
                merged = self._families.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    merged.samples.append(sample._replace(labels=sample.labels | {"replica": replica}))

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


def make_front(replicas: DeploymentHandle, access: Access, max_queue: int) -> FastAPI:
    front = Front(replicas, max_queue)
    app = FastAPI(openapi_url=None, telemetry=NO_TELEMETRY)
    for path in HEALTH_PATHS:
        app.get(path)(front.health)
    app.get("/metrics")(front.metrics)
    app.mount("", front)
    add_error_replies(app)
    add_access_check(app, access)
    app.add_middleware(RequestLog)
    return app
