"""Errors in each protocol's own shape."""

import logging
from dataclasses import asdict
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from budwood.errors import (
    BudwoodError,
    BusyError,
    ContextError,
    EngineError,
    LoadError,
    RequestError,
    UnknownAdapterError,
    UnsafeError,
)
from budwood.server.dialects import Dialect

log = logging.getLogger("budwood")

RETRY = {"Retry-After": "1"}
CLIENT_HUNG_UP = 499  # as nginx logs it
OVERLOADED = "The server is overloaded. Try again shortly."
TGI_TYPES = {401: "unauthorized", 403: "forbidden", 429: "overloaded", 500: "incomplete_generation", 503: "unhealthy"}
OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
ANTHROPIC_TYPES = OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
# Clients such as LiteLLM know by these words that they should shorten the conversation.
TOO_LONG = {
    Dialect.OPENAI: "This model's maximum context length is exceeded.",
    Dialect.ANTHROPIC: "The prompt is too long.",
}


class HttpError(RequestError):
    def __init__(self, status: int, message: str, field: str | None = None, scheme: str = "Bearer") -> None:
        super().__init__(message, field)
        self.status = status
        self.headers = {429: RETRY, 503: RETRY, 401: {"WWW-Authenticate": scheme}}.get(status)


def describe_error(error: Exception, dialect: Dialect) -> tuple[int, dict[str, Any]]:
    """Its status, and the body of the reply."""
    status, message = _status_and_message(error, dialect)
    message = message.encode(errors="backslashreplace").decode()
    if isinstance(error, ContextError) and dialect in TOO_LONG:
        message = f"{TOO_LONG[dialect]} {message}"
    make_body = {Dialect.TGI: _tgi_body, Dialect.OPENAI: _openai_body, Dialect.ANTHROPIC: _anthropic_body}[dialect]
    return status, make_body(error, status, message)


def _status_and_message(error: Exception, dialect: Dialect) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, HttpError):
        return error.status, str(error)
    if isinstance(error, UnknownAdapterError):
        return 404, str(error)
    if isinstance(error, BusyError):
        return 429, str(error)
    if isinstance(error, RequestError | LoadError):
        return (422 if dialect is Dialect.TGI else 400), str(error)
    if isinstance(error, EngineError):
        return 503, str(error)
    log.error("A request failed.", exc_info=error)
    message = str(error) if isinstance(error, BudwoodError) else "The server failed. Its log says why."
    return 500, message


def _openai_body(error: Exception, status: int, message: str) -> dict[str, Any]:
    kind = OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    details = {"message": message, "type": kind, "param": getattr(error, "field", None), "code": None}
    if isinstance(error, UnknownAdapterError):
        details |= {"param": "model", "code": "model_not_found"}
    if isinstance(error, ContextError):
        details["code"] = "context_length_exceeded"
    return {"error": details}


def _anthropic_body(_error: Exception, status: int, message: str) -> dict[str, Any]:
    kind = ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _tgi_body(error: Exception, status: int, message: str) -> dict[str, Any]:
    if isinstance(error, UnsafeError):
        verdicts = [asdict(verdict) for verdict in error.verdicts]
        return {"error": message, "error_type": "content_filter", "verdicts": verdicts}
    return {"error": message, "error_type": TGI_TYPES.get(status, "validation")}


def error_response(error: Exception, dialect: Dialect) -> JSONResponse:
    status, body = describe_error(error, dialect)
    return JSONResponse(body, status, RETRY if isinstance(error, BusyError) else getattr(error, "headers", None))
