"""What clients talk to: it checks their keys, and passes each request to a replica that holds its adapter."""

import asyncio
import json
from collections.abc import Iterable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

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
from budwood.server.call import event
from budwood.server.errors import OVERLOADED, HttpError, describe_error, error_response
from budwood.server.exchange import until_hang_up

PASSED_ON = ("type", "http_version", "method", "scheme", "path", "raw_path", "query_string", TENANT)
PATIENCE_SECONDS = 30  # between looks at whether a waiting request has any replica to wait for
NO_REPLICA = "No replica is running. Try again shortly."


class Front:
    def __init__(self, replicas: DeploymentHandle, max_queue: int) -> None:
        self._replicas = replicas
        self._places = asyncio.Semaphore(max_queue)  # Ray's own bound on its queue lets a burst through
        self._resident: list[str] | None = None  # adapters that every replica holds

    async def health(self) -> Response:
        status = (await asyncio.to_thread(serve.status)).applications.get(self._replicas.app_name)
        deployment = status.deployments.get(self._replicas.deployment_name) if status else None
        if not (deployment and deployment.replica_states.get("RUNNING")):
            raise HttpError(503, NO_REPLICA)
        return PlainTextResponse("Ok")

    async def metrics(self) -> Response:
        await self.health()
        replies = await self._replicas.broadcast("metrics").results_async(timeout_s=10, return_exceptions=True)
        families = _labelled(reply for reply in replies if not isinstance(reply, BaseException))
        registry: Any = SimpleNamespace(collect=lambda: families)
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            body = await read_bytes(Request(scope, receive))
            if self._places.locked():
                raise HttpError(429, OVERLOADED)
            async with self._places:
                await until_hang_up(self._relay(scope, body, receive, send), receive)

    async def _next(self, awaitable: Any) -> Any:
        waiting = asyncio.ensure_future(awaitable)
        try:
            while not (await asyncio.wait([waiting], timeout=PATIENCE_SECONDS))[0]:
                await self.health()
            return waiting.result()
        finally:
            waiting.cancel()

    async def _relay(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        replies, streaming = None, False
        try:
            self._resident = self._resident or await self._next(self._replicas.resident_names.remote())
            name = _adapter_in(body)
            chosen = self._replicas.options(multiplexed_model_id="" if name in self._resident else name, stream=True)
            replies = chosen.answer.remote({key: scope[key] for key in PASSED_ON} | {"headers": []}, body)
            while messages := await self._next(anext(replies, None)):
                if not streaming:
                    await send(messages[0])
                await send(messages[-1] | {"body": b"".join(message.get("body", b"") for message in messages)})
                if not (streaming := messages[-1].get("more_body", False)):
                    replies = None
                    return
            raise RayServeException("The reply ended early.")
        except (RayError, RayServeException, HttpError) as cause:
            error = cause if isinstance(cause, HttpError) else HttpError(503, "The replica was lost. Try again.")
            if streaming:
                _, described = describe_error(error, scope["path"].startswith("/v1/"))
                await send({"type": "http.response.body", "body": event(described).encode()})
            else:
                await error_response(error, scope["path"])(scope, receive, send)
        finally:
            if replies is not None:
                replies.cancel()


def _adapter_in(body: bytes) -> str:
    """Only for routing: the replica reads the body for itself."""
    with suppress(ValueError, AttributeError, RecursionError):
        fields = json.loads(body)
        name = (fields.get("parameters") or {}).get("adapter_id") or fields.get("model")
        return name if isinstance(name, str) and len(name) <= 256 and name.isprintable() else ""
    return ""


def _labelled(replies: Iterable[tuple[str, list[Metric]]]) -> list[Metric]:
    merged: dict[str, Metric] = {}
    for replica, families in replies:
        for family in families:
            own = [sample._replace(labels=sample.labels | {"replica": replica}) for sample in family.samples]
            merged.setdefault(family.name, Metric(family.name, family.documentation, family.type)).samples += own
    return list(merged.values())


def make_front(replicas: DeploymentHandle, access: Access, max_queue: int) -> FastAPI:
    front, app = Front(replicas, max_queue), FastAPI(openapi_url=None, telemetry=NO_TELEMETRY)
    for path in HEALTH_PATHS:
        app.get(path)(front.health)
    app.get("/metrics")(front.metrics)
    app.mount("", front)
    add_error_replies(app)
    add_access_check(app, access)
    return app
