"""Request bodies: read within limits, and checked before anything else sees them."""

import asyncio
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import pydantic
from starlette.requests import Request

from budwood.errors import RequestError
from budwood.server.errors import HttpError
from budwood.settings import MEANINGS, Settings

MAX_BYTES = 2_000_000
MAX_DEPTH = 64
MAX_VALUES = 300_000
READ_SECONDS = 60
LONGEST_SHOWN_KEY = 60
TOP_LEVEL = ""  # in place of a field's name

Shape = TypeVar("Shape", bound=pydantic.BaseModel)


async def read_bytes(request: Request, note_size: Callable[[int], None] = lambda _: None) -> bytes:
    """`note_size` is told as the body grows, and may refuse it."""
    too_large = HttpError(413, f"The body is larger than {MAX_BYTES} bytes.")
    if int(request.headers.get("content-length", 0)) > MAX_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(READ_SECONDS):
            async for chunk in request.stream():
                data += chunk
                if len(data) > MAX_BYTES:
                    raise too_large
                note_size(len(data))
    except TimeoutError as error:
        raise HttpError(408, f"The body did not arrive within {READ_SECONDS} seconds.") from error
    return bytes(data)


def parse_body(data: bytes) -> dict[str, Any]:
    try:
        body = json.loads(data)
    except RecursionError as error:
        raise RequestError(f"The body nests deeper than {MAX_DEPTH} levels.") from error
    except ValueError as error:
        raise HttpError(400, f"The body is not JSON: {error}.") from error
    if not isinstance(body, dict):
        raise RequestError("The body must be a JSON object.")
    _check_values(body)
    return body


def _check_values(body: dict[str, Any]) -> None:
    """A level at a time."""
    level: list[tuple[str, Any]] = [(TOP_LEVEL, body)]  # each value, with the name of the field that it is in
    count = 0
    for depth in range(MAX_DEPTH + 1):
        below: list[tuple[str, Any]] = []
        for field, value in level:
            if not isinstance(value, list | dict):
                _check_scalar(field, value)
                continue
            count += len(value)
            if count > MAX_VALUES:
                raise RequestError(f"The body holds more than {MAX_VALUES} values.", field or None)
            if isinstance(value, list):
                below += [(field, item) for item in value if type(item) is not int]
                continue
            has_fields = depth == 0 or (depth == 1 and field == "parameters")
            below += [(field, key) for key in value]
            below += [(_printable(key) if has_fields else field, item) for key, item in value.items()]
        if not below:
            return
        level = below
    field, _ = level[0]
    raise RequestError(f"{field} nests deeper than {MAX_DEPTH} levels.", field)


def _printable(key: str) -> str:
    return key[:LONGEST_SHOWN_KEY].encode("unicode_escape").decode()


def _check_scalar(field: str, value: object) -> None:
    if isinstance(value, float) and not math.isfinite(value):
        raise RequestError(f"{field} must be a finite number.", field)
    if isinstance(value, str) and value.encode(errors="ignore").decode() != value:
        raise RequestError(f"{field or 'A key'} holds a lone surrogate, which is not Unicode text.", field or None)


def validate(shape: type[Shape], body: object) -> Shape:
    try:
        return shape.model_validate(body, strict=True)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        field = str(first["loc"][0]) if first["loc"] else None
        raise RequestError(f"{field}: {first['msg']}.", field) from error


def items_of(value: object, field: str) -> list[dict[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise RequestError(f"{field} needs a list of objects where it has {value!a:.60}.", field)
    return value


def text_in(content: object, text_fields: Mapping[str, str], field: str) -> str:
    """Of a string, or of a list of typed parts. `text_fields` says where each type has its text."""
    if isinstance(content, str):
        return content
    texts = []
    for part in items_of(content, field):
        text = part.get(text_fields.get(str(part.get("type")), ""))
        if not isinstance(text, str):
            message = f"{field} has a part of the type {part.get('type')!a:.60}, and this model reads only text."
            raise RequestError(message, field)
        texts.append(text)
    return "\n".join(texts)


@contextmanager
def naming_fields(their_names: Mapping[str, str]) -> Iterator[None]:
    """An error names a setting as the client spelt it."""
    try:
        yield
    except RequestError as error:
        if error.field and error.field in their_names:
            error.args = (re.sub(rf"\b{error.field}\b", their_names[error.field], str(error)),)
            error.field = their_names[error.field]
        raise


def documented(shape: type[pydantic.BaseModel], settings_in: str | None = None) -> dict[str, Any]:
    """A route's `openapi_extra`. The generation settings are listed at TOP_LEVEL or in the named field."""
    schema = shape.model_json_schema()
    if settings_in is not None:
        settings = pydantic.TypeAdapter(Settings).json_schema()["properties"]
        listed = {
            name: {key: value for key, value in entry.items() if key != "default"} | {"description": MEANINGS[name]}
            for name, entry in settings.items()
        }
        holder = schema["properties"][settings_in] if settings_in else schema
        holder["properties"] = listed | holder.get("properties", {})
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
