"""The routes."""

import asyncio
import os
import time
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from budwood import __version__
from budwood.api import Model
from budwood.errors import BudwoodError, EngineError, UnknownAdapterError, needs_extra
from budwood.server import openai, tgi
from budwood.server.bodies import documented, read_body, validate
from budwood.server.errors import HttpError, error_response
from budwood.server.guard import PLAYGROUND, Access, Guard, holds_key
from budwood.server.metrics import RequestLog
from budwood.server.openai_requests import ChatBody, CompletionBody
from budwood.server.service import Exchange, Service

HEALTH_PATHS = ("/health", "/ping", "/")
NO_TELEMETRY: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)


class UnloadBody(BaseModel):
    lora_name: str


class LoadBody(UnloadBody):
    lora_path: str
    load_inplace: bool = False


def import_playground() -> ModuleType:
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    with needs_extra("playground", "The playground"):
        return import_module("budwood.playground.mounting")


def make_app(model: Model, access: Access | None, max_queue: int = 512, with_playground: bool = False) -> FastAPI:
    """`access` is None for a replica, whose callers have been checked already."""
    app = FastAPI(title="budwood", version=__version__, redoc_url=None, telemetry=NO_TELEMETRY)
    app.state.service = service = Service(model, max_queue)
    _add_generation(app, service)
    _add_information(app, service, max_queue)
    _add_administration(app, service, access.admin_key if access else None)
    if with_playground:
        import_playground().mount(app, PLAYGROUND, model, needs_key=bool(access and access.api_key))
    add_error_replies(app)
    if access:
        add_guard(app, access)
    app.add_middleware(RequestLog, metrics=service.metrics)
    return app


def add_error_replies(app: FastAPI) -> None:
    async def answer_error(request: Request, error: Exception) -> Response:
        return (
            Response(status_code=499)
            if isinstance(error, ClientDisconnect)
            else error_response(error, request.scope["path"])
        )

    for kind in (BudwoodError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, answer_error)


def add_guard(app: FastAPI, access: Access) -> None:
    app.add_middleware(Guard, access=access)
    if access.origins:
        everything = {"allow_methods": ["*"], "allow_headers": ["*"], "expose_headers": ["*"]}
        app.add_middleware(CORSMiddleware, allow_origins=access.origins, **everything)  # type: ignore[arg-type]


async def _invoke(exchange: Exchange, body: dict[str, Any]) -> Any:
    if "inputs" not in body and ("messages" in body or "prompt" in body):
        return await openai.complete(exchange, body, is_chat="messages" in body)
    return await tgi.generate(exchange, body, in_array=True)


def _add_generation(app: FastAPI, service: Service) -> None:
    def add(path: str, summary: str, handler: Any, body: dict[str, Any]) -> None:
        async def route() -> Response:
            return Exchange(service, handler)

        app.post(path, summary=summary, openapi_extra=body)(route)

    completion, chat = documented(CompletionBody, ""), documented(ChatBody, "")
    body = documented(tgi.GenerateBody, "parameters")
    add("/v1/completions", "OpenAI: complete a text", partial(openai.complete, is_chat=False), completion)
    add("/v1/chat/completions", "OpenAI: answer a chat", partial(openai.complete, is_chat=True), chat)
    add("/generate", "TGI: generate", partial(tgi.generate, in_array=False), body)
    add("/generate_stream", "TGI: stream", partial(tgi.generate, in_array=False, streams=True), body)
    add("/", "TGI: generate, in an array or as a stream", partial(tgi.generate, in_array=True), body)
    add("/predict", "Inference Endpoints: the same as /", partial(tgi.generate, in_array=True), body)
    add("/invocations", "SageMaker: the body of /, or of either OpenAI route", _invoke, body)

    async def tokenize(_: Exchange, given: dict[str, Any]) -> Any:
        body = validate(tgi.TokenizeBody, given)
        finetune = await service.finetune((body.parameters or {}).get("adapter_id"))
        return await asyncio.to_thread(tgi.tokenize, finetune, body.inputs)

    add("/tokenize", "TGI: the tokens of a raw text", tokenize, documented(tgi.TokenizeBody))


def _add_information(app: FastAPI, service: Service, max_queue: int) -> None:
    model, started = service.model, int(time.time())

    async def health() -> Response:
        if model.engine.failure:
            raise EngineError(str(model.engine.failure))
        return PlainTextResponse("Ok")

    for path in HEALTH_PATHS:
        app.get(path, summary="Whether the engine is running")(health)

    @app.get("/info", summary="TGI: the model and its limits")
    async def info() -> Response:
        return JSONResponse(tgi.info(model, max_queue))

    @app.get("/metrics", summary="Prometheus metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def card(name: str) -> dict[str, Any]:
        parent = None if name == model.base.finetune.name else model.base.finetune.name
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "budwood",
            "root": name,
            "parent": parent,
        }

    @app.get("/v1/models", summary="OpenAI: the model, its base and every adapter")
    def models() -> Response:
        return JSONResponse({"object": "list", "data": [card(name) for name in model.adapters.names()]})

    @app.get("/v1/models/{name:path}", summary="OpenAI: one of them")
    def one_model(name: str) -> Response:
        if name not in model.adapters.names():
            raise UnknownAdapterError(f"There is no adapter {name!a:.80}.")
        return JSONResponse(card(name))


def _add_administration(app: FastAPI, service: Service, admin_key: str | None) -> None:
    async def read_as_admin(request: Request) -> dict[str, Any]:
        if not admin_key:
            raise HttpError(403, "To load and unload adapters, start the server with --admin-key.")
        if not holds_key(request.headers, admin_key):
            raise HttpError(401, "Send the admin key in the header `Authorization: Bearer KEY`.")
        return await read_body(request)

    @app.post("/v1/load_lora_adapter", summary="Load or replace an adapter", openapi_extra=documented(LoadBody))
    async def load_adapter(request: Request) -> Response:
        body = validate(LoadBody, await read_as_admin(request))
        await service.load(
            partial(service.model.add_adapter, body.lora_name, body.lora_path, replace=body.load_inplace)
        )
        return PlainTextResponse(f"Loaded the adapter {body.lora_name}.")

    @app.post("/v1/unload_lora_adapter", summary="Unload an adapter", openapi_extra=documented(UnloadBody))
    async def unload_adapter(request: Request) -> Response:
        name = validate(UnloadBody, await read_as_admin(request)).lora_name
        service.model.remove_adapter(name)
        return PlainTextResponse(f"Unloaded the adapter {name}.")
