"""The log of a process that is budwood's own. A command's lines are plain, and a server's have a time."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any

REQUEST_ID: ContextVar[str | None] = ContextVar("request_id", default=None)
FIELDS = "fields"  # in a record's `extra`: values that its line ends with, by name
SUMMARY = "summary"  # the same for values that its message already shows


class _ServerLines(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        fields: dict[str, Any] = {"request_id": REQUEST_ID.get(), **getattr(record, FIELDS, {})}
        fields = {name: value for name, value in fields.items() if value is not None}
        message = super().format(record)  # with any traceback
        if self._as_json:
            head = {"time": time, "level": record.levelname, "message": message}
            return json.dumps(head | getattr(record, SUMMARY, {}) | fields)
        first_line, *others = message.splitlines() or [""]
        ending = "".join(f" {name}={_as_word(value)}" for name, value in fields.items())
        return "\n".join([f"{time} {record.levelname} {first_line}{ending}", *others])


def _as_word(value: object) -> str:
    text = str(value)
    return text if text.isprintable() and " " not in text else json.dumps(text)


def log_to_stderr(server_format: str | None = None) -> None:
    """`server_format` is text or json. A later call replaces an earlier one."""
    handler = logging.StreamHandler()
    if server_format:
        handler.setFormatter(_ServerLines(as_json=server_format == "json"))
    for name, level in (("budwood", logging.INFO), ("uvicorn", logging.WARNING)):
        log = logging.getLogger(name)
        log.handlers = [handler]
        log.setLevel(level)
        log.propagate = False
