"""A batch on one of OpenAI's Batch files. Each request gets the server's reply, in OpenAI's output format."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from http import HTTPStatus
from typing import Any

from budwood.api import Finetune, Model, Stream
from budwood.cli.batch.runner import Work
from budwood.data.reader import Reader
from budwood.data.rows import Row
from budwood.errors import BudwoodError, RequestError, UnsafeError
from budwood.server.bodies import parse_body
from budwood.server.call import Call, new_id
from budwood.server.dialects import Dialect
from budwood.server.errors import describe_error
from budwood.server.openai import ChatCall, CompletionCall
from budwood.server.pooled import EmbeddingsCall
from budwood.server.responses import ResponsesCall

CALLS: dict[str, type[Call]] = {
    "/v1/chat/completions": ChatCall,
    "/v1/completions": CompletionCall,
    "/v1/embeddings": EmbeddingsCall,
    "/v1/responses": ResponsesCall,
}


class OpenAiRows:
    def __init__(self, model: Model, reader: Reader, options: Mapping[str, Any]) -> None:
        """`options` are defaults for what a body does not set."""
        if reader.columns or reader.system is not None:
            raise BudwoodError(f"{reader.name} holds whole requests, so it takes neither --column nor --system.")
        self._model = model
        self._defaults = {**options, "max_output_tokens": options.get("max_new_tokens")}  # its name in /v1/responses
        self._name = reader.name
        self.row_count = 0
        seen = set()
        for row in reader.rows():
            self.row_count += 1
            custom_id = row.values.get("custom_id")
            if isinstance(custom_id, str):
                if custom_id in seen:
                    raise BudwoodError(f"{row.place} of {reader.name} repeats the custom_id {custom_id!r:.60}.")
                seen.add(custom_id)
        self.description = f"Read {reader.name} as an OpenAI Batch file. Requests: {self.row_count}."

    def adapter_name(self, row: Row) -> Any:
        body = row.values.get("body")
        return (body.get("model") or None) if isinstance(body, dict) else None

    def prepare(self, row: Row, finetune: Finetune) -> Work:
        values = row.values
        if not isinstance(values.get("custom_id"), str) or not isinstance(values.get("body"), dict):
            raise RequestError(f"{row.place} needs a custom_id, which is a string, and a body, which is an object.")
        url = str(values.get("url"))
        if url not in CALLS or str(values.get("method", "POST")).upper() != "POST":
            raise RequestError(f"{row.place} must be a POST to {' or '.join(CALLS)}.", "url")
        call = CALLS[url](parse_body(json.dumps({**self._defaults, **values["body"]}).encode()))
        if call.is_streamed:
            raise RequestError("A batch cannot stream.", "stream")
        return Work(call.prepare(self._model, finetune, tenant=""), partial(_finish, row, call))

    def failed_line(self, row: Row, error: BudwoodError) -> dict[str, Any]:
        status, body = describe_error(error, Dialect.OPENAI)
        details = body["error"]
        return _line(row, status, body) | {
            "error": {"code": details["code"] or details["type"], "message": details["message"]}
        }

    def output_columns(self) -> list[str]:
        raise BudwoodError(f"{self._name} is an OpenAI Batch file, whose answers are JSON Lines. Name OUT .jsonl.")

    def was_misread(self, row: Row) -> bool:
        return False  # those versions refused such files


def _finish(row: Row, call: Call, streams: Sequence[Stream]) -> dict[str, Any]:
    refusals = {}
    for stream in streams:
        try:
            stream.wait()
        except UnsafeError as refusal:
            refusals[stream] = refusal
    return _line(row, HTTPStatus.OK.value, json.loads("".join(call.reply(streams, refusals))))


def _line(row: Row, status: int, body: dict[str, Any]) -> dict[str, Any]:
    suffix = new_id()
    return {
        "id": f"batch_req_{suffix}",
        "custom_id": row.values.get("custom_id"),
        "response": {"status_code": status, "request_id": f"req_{suffix}", "body": body},
        "error": None,
    }
