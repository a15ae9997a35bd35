"""The routes."""

import os
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from budwood import __version__
from budwood.api import Model
from budwood.errors import BudwoodError, UnknownAdapterError, needs_extra
from budwood.server import anthropic, information, openai, pooled, responses, tgi
from budwood.server.access import PLAYGROUND, Access, AccessCheck, holds_key
from budwood.server.anthropic_requests import CountBody, MessagesBody
from budwood.server.bodies import TOP_LEVEL, documented, parse_body, read_bytes, validate
from budwood.server.call import Call, Json
from budwood.server.dialects import Dialect
from budwood.server.docs_page import add_docs_page
from budwood.server.errors import CLIENT_HUNG_UP, HttpError, error_response
from budwood.server.exchange import Exchange
from budwood.server.openai_requests import ChatBody, CompletionBody
from budwood.server.request_log import RequestLog
from budwood.server.responses_requests import ResponsesBody
from budwood.server.service import Service
from budwood.settings import MAX_QUEUE

if TYPE_CHECKING:
    from fastapi.telemetry import TelemetryConfig

HEALTH_PATHS = ("/health", "/ping", "/")
NO_TELEMETRY: "TelemetryConfig" = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}


class UnloadBody(BaseModel):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str
    load_inplace: bool = False


def import_playground() -> ModuleType:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    with needs_extra("playground", "The playground"):
        return import_module("budwood.playground.mounting")


def make_app(model: Model, access: Access | None, max_queue: int = MAX_QUEUE, with_playground: bool = False) -> FastAPI:
    """`access` is None for a replica, whose callers have been checked already."""
    app = FastAPI(title="budwood", version=__version__, docs_url=None, redoc_url=None, telemetry=NO_TELEMETRY)
    service = Service(model, max_queue)
    app.state.service = service
    _add_generation(app, service)
    _add_information(app, service)
    _add_administration(app, service, access.admin_key if access else None)
    add_docs_page(app, model)
    if with_playground:
        import_playground().mount(app, PLAYGROUND, model, needs_key=bool(access and access.api_keys))
    add_error_replies(app)
    if access:
        add_access_check(app, access)
    app.add_middleware(RequestLog, requests=service.metrics.requests)
    return app


def add_error_replies(app: FastAPI) -> None:
    async def answer_error(request: Request, error: Exception) -> Response:
        if isinstance(error, ClientDisconnect):
            return Response(status_code=CLIENT_HUNG_UP)
        return error_response(error, Dialect.of(request.scope["path"]))

    for kind in (BudwoodError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, answer_error)


def add_access_check(app: FastAPI, access: Access) -> None:
    app.add_middleware(AccessCheck, access=access)
    if access.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
        )


class Delegated(Response):
    """What a route returns to have an ASGI application read the request and answer it."""

    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


def _sagemaker_protocol(body: Json) -> type[Call]:
    if "inputs" in body:
        return tgi.PredictCall
    if "messages" in body:
        return openai.ChatCall
    return openai.CompletionCall if "prompt" in body else tgi.PredictCall


def _add_generation(app: FastAPI, service: Service) -> None:
    def add_choice(path: str, summary: str, protocol_for: Callable[[Json], type[Call]], body: Json) -> None:
        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            with service.capacity.seat() as seat:
                await Exchange(service, seat, scope, send).run(protocol_for, receive)

        async def route() -> Response:
            return Delegated(answer)

        app.post(path, summary=summary, openapi_extra=body)(route)

    def add(path: str, summary: str, protocol: type[Call], body: Json) -> None:
        add_choice(path, summary, lambda _: protocol, body)

    tgi_body = documented(tgi.GenerateBody, "parameters")
    add("/v1/completions", "OpenAI: complete a text", openai.CompletionCall, documented(CompletionBody, TOP_LEVEL))
    add("/v1/chat/completions", "OpenAI: answer a chat", openai.ChatCall, documented(ChatBody, TOP_LEVEL))
    add("/v1/responses", "OpenAI: the Responses API", responses.ResponsesCall, documented(ResponsesBody))
    add("/v1/messages", "Anthropic: answer a chat", anthropic.MessagesCall, documented(MessagesBody))
    add("/v1/messages/count_tokens", "Anthropic: count a chat's tokens", anthropic.CountCall, documented(CountBody))
    add("/v1/embeddings", "OpenAI: embed", pooled.EmbeddingsCall, documented(pooled.EmbeddingsBody))
    add("/classify", "vLLM: classify, or score", pooled.ClassifyCall, documented(pooled.PooledBody))
    add("/generate", "TGI: generate", tgi.GenerateCall, tgi_body)
    add("/generate_stream", "TGI: stream", tgi.GenerateStreamCall, tgi_body)
    add("/", "TGI: generate, in an array or as a stream", tgi.RootCall, tgi_body)
    add("/predict", "Inference Endpoints: generate, classify or embed", tgi.PredictCall, tgi_body)
    add_choice("/invocations", "SageMaker: the body of /, or of either OpenAI route", _sagemaker_protocol, tgi_body)
    add("/tokenize", "TGI: the tokens of a raw text", tgi.TokenizeCall, documented(tgi.TokenizeBody))


def _add_information(app: FastAPI, service: Service) -> None:
    model = service.model
    started = int(time.time())

    async def health() -> Response:
        model.check_health()
        return PlainTextResponse("Ok")

    for path in HEALTH_PATHS:
        app.get(path, summary="Whether the engine is running")(health)

    @app.get("/info", summary="TGI: the model, its identity and its limits")
    async def info() -> Response:
        return JSONResponse(information.info(model, service.capacity.max_queue))

    @app.get("/metrics", summary="Prometheus metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models", summary="OpenAI: the model, its base and every adapter")
    def models() -> Response:
        entries = information.model_entries(model, model.adapters.names(), started)
        return JSONResponse({"object": "list", "data": entries})

    @app.get("/v1/models/{name:path}", summary="OpenAI: one of them")
    def one_model(name: str) -> Response:
        if not model.adapters.has(name):
            raise UnknownAdapterError(f"There is no adapter {name!a:.80}.")
        loaded = model.adapters.ready(name)  # which may go by another name
        [entry] = information.model_entries(model, [loaded.name if loaded else name], started)
        return JSONResponse(entry)


def _add_administration(app: FastAPI, service: Service, admin_key: str | None) -> None:
    async def read_as_admin(request: Request) -> Json:
        if not admin_key:
            raise HttpError(403, "To load and unload adapters, start the server with --admin-key.")
        if not holds_key(request.headers, admin_key):
            raise HttpError(401, "Send the admin key in the header `Authorization: Bearer KEY`.")
        return parse_body(await read_bytes(request))

    @app.post("/v1/load_lora_adapter", summary="Load or replace an adapter", openapi_extra=documented(LoadBody))
    async def load_adapter(request: Request) -> Response:
        body = validate(LoadBody, await read_as_admin(request))
        await service.loads.run(
            partial(service.model.add_adapter, body.lora_name, body.lora_path, replace=body.load_inplace)
        )
        return PlainTextResponse(f"Loaded the adapter {body.lora_name}.")

    @app.post("/v1/unload_lora_adapter", summary="Unload an adapter", openapi_extra=documented(UnloadBody))
    async def unload_adapter(request: Request) -> Response:
        name = validate(UnloadBody, await read_as_admin(request)).lora_name
        service.model.remove_adapter(name)
        return PlainTextResponse(f"Unloaded the adapter {name}.")
