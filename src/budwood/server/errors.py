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
    message, field = str(error), getattr(error, "field", None)
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    elif isinstance(error, HttpError):
        status = error.status
    elif isinstance(error, UnknownAdapterError):
        status, field = 404, "model"
    elif isinstance(error, RequestError | LoadError):
        status = 400 if is_openai else 422
    elif isinstance(error, EngineError):
        status = 503
    else:
        log.error("A request failed.", exc_info=error)
        status, message = 500, message if isinstance(error, BudwoodError) else "The server failed. Its log says why."
    message = message.encode(errors="backslashreplace").decode()
    if isinstance(error, UnsafeError) and not is_openai:
        verdicts = [asdict(verdict) for verdict in error.verdicts]
        return status, {"error": message, "error_type": "content_filter", "verdicts": verdicts}
    if not is_openai:
        return status, {"error": message, "error_type": TGI_TYPES.get(status, "validation")}
    kind = OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = "model_not_found" if isinstance(error, UnknownAdapterError) else None
    return status, {"error": {"message": message, "type": kind, "param": field, "code": code}}


def error_response(error: Exception, path: str) -> JSONResponse:
    status, body = describe_error(error, path.startswith("/v1/"))
    return JSONResponse(body, status, getattr(error, "headers", None))
