"""Errors in each protocol's own shape."""

import logging
from dataclasses import asdict
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from budwood.errors import BudwoodError, EngineError, LoadError, RequestError, UnknownAdapterError, UnsafeError

log = logging.getLogger("budwood")

RETRY = {"Retry-After": "1"}
CLIENT_HUNG_UP = 499  # as nginx logs it
OVERLOADED = "The server is overloaded. Try again shortly."
TGI_TYPES = {401: "unauthorized", 403: "forbidden", 429: "overloaded", 500: "incomplete_generation", 503: "unhealthy"}
OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class HttpError(RequestError):
    def __init__(self, status: int, message: str, field: str | None = None, scheme: str = "Bearer") -> None:
        super().__init__(message, field)
        self.status = status
        self.headers = {429: RETRY, 503: RETRY, 401: {"WWW-Authenticate": scheme}}.get(status)


def describe_error(error: Exception, is_openai: bool) -> tuple[int, dict[str, Any]]:
    """Its status, and the body of the reply."""
    status, message = _status_and_message(error, is_openai)
    message = message.encode(errors="backslashreplace").decode()
    body = _openai_body(error, status, message) if is_openai else _tgi_body(error, status, message)
    return status, body


def _status_and_message(error: Exception, is_openai: bool) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, HttpError):
        return error.status, str(error)
    if isinstance(error, UnknownAdapterError):
        return 404, str(error)
    if isinstance(error, RequestError | LoadError):
        return (400 if is_openai else 422), str(error)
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
    return {"error": details}


def _tgi_body(error: Exception, status: int, message: str) -> dict[str, Any]:
    if isinstance(error, UnsafeError):
        verdicts = [asdict(verdict) for verdict in error.verdicts]
        return {"error": message, "error_type": "content_filter", "verdicts": verdicts}
    return {"error": message, "error_type": TGI_TYPES.get(status, "validation")}


def error_response(error: Exception, path: str) -> JSONResponse:
    status, body = describe_error(error, is_openai=path.startswith("/v1/"))
    return JSONResponse(body, status, getattr(error, "headers", None))
