"""Errors in each protocol's own shape."""

import logging
import traceback
from dataclasses import asdict
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from budwood.errors import (
    AdapterFolderError,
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
from budwood.settings import RULES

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
LOG_FIELDS = "budwood.log_fields"  # in a request's scope: what its line in the log ends with
STATUS_REASONS = {400: "the body is not JSON", 401: "wrong or missing key", 404: "no such route", 429: "overloaded"}
REASONS = {  # the first that fits
    UnknownAdapterError: "no such adapter",
    ContextError: "too long for the context",
    BusyError: "no memory for another blend",
    RequestError: "invalid request",
    LoadError: "the adapter cannot be loaded",
}
KNOWN_FIELDS = {  # an error's field may be any key that a client made up
    *RULES, "model", "adapter", "input", "inputs", "prompt", "messages", "tools", "tool_choice", "max_tokens", "n",
    "max_completion_tokens", "max_output_tokens", "response_format", "parameters", "stream", "dimensions",
}  # fmt: skip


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
    if isinstance(error, AdapterFolderError):
        return 500, str(error)
    if isinstance(error, BusyError):
        return 429, str(error)
    if isinstance(error, RequestError | LoadError):
        return (422 if dialect is Dialect.TGI else 400), str(error)
    if isinstance(error, EngineError):
        return 503, str(error)
    frames = "".join(traceback.format_tb(error.__traceback__))  # without the message, which may quote the request
    log.error("A request failed with %s.\n%s", type(error).__name__, frames.rstrip())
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


def note_error(scope: Scope, error: Exception) -> None:
    """For the request's line in the log. Messages quote the client, so only the server's own faults give theirs."""
    field = getattr(error, "field", None)
    scope.setdefault(LOG_FIELDS, {}).update(error=_reason(error), field=field if field in KNOWN_FIELDS else None)


def _reason(error: Exception) -> str:
    if isinstance(error, AdapterFolderError | EngineError):
        return str(error)
    if isinstance(error, HTTPException | HttpError):
        status = error.status if isinstance(error, HttpError) else error.status_code
        return STATUS_REASONS.get(status) or HTTPStatus(status).phrase.lower()
    if isinstance(error, UnsafeError):
        return f"the {error.stage} did not pass the safety checks"
    return next((reason for kind, reason in REASONS.items() if isinstance(error, kind)), type(error).__name__)


class _ErrorResponse(JSONResponse):
    def __init__(self, error: Exception, dialect: Dialect) -> None:
        status, body = describe_error(error, dialect)
        super().__init__(body, status, RETRY if isinstance(error, BusyError) else getattr(error, "headers", None))
        self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        note_error(scope, self._error)
        await super().__call__(scope, receive, send)


def error_response(error: Exception, dialect: Dialect) -> JSONResponse:
    return _ErrorResponse(error, dialect)
