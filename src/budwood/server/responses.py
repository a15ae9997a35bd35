"""OpenAI's Responses API, without stored state."""

import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from budwood.api import Stream
from budwood.errors import UnsafeError
from budwood.server.blocks import Block, BlockCall
from budwood.server.bodies import validate
from budwood.server.call import Json, named_event, new_id
from budwood.server.dialects import Dialect
from budwood.server.errors import describe_error
from budwood.server.responses_requests import ResponsesBody

ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
TEXT_EVENTS = {"reasoning": "reasoning_text", "content": "output_text", "call": "function_call_arguments"}


class ResponsesCall(BlockCall):
    dialect = Dialect.OPENAI
    field_names = {  # noqa: RUF012
        "inputs": "input", "messages": "input", "max_new_tokens": "max_output_tokens", "json_schema": "text.format",
        "reasoning_effort": "reasoning.effort",
    }  # fmt: skip

    def __init__(self, body: Json) -> None:
        self._body = validate(ResponsesBody, body)
        super().__init__(self._body.messages(), self._body.options())
        self.adapter = self._body.model
        self.is_streamed = bool(self._body.stream)
        self.fields = body
        self._id = f"resp_{new_id()}"
        self._created_at = int(time.time())
        self._event_numbers = count()

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event({"type": f"response.{kind}", "sequence_number": next(self._event_numbers), **fields})

    def _response(self, stream: Stream) -> Json:
        body = self._body
        settings = stream.request.settings
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created_at,
            "model": self.model_name,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            "store": False,
            "instructions": body.instructions,
            "max_output_tokens": body.max_output_tokens,
            "metadata": self.fields.get("metadata") or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "reasoning": body.reasoning,
            "temperature": settings.temperature if settings.do_sample else 0,
            "top_p": settings.top_p,
            "text": body.text or {"format": {"type": "text"}},
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
        }

    def whole(self, stream: Stream, refusal: UnsafeError | None) -> Json:
        response = self._response(stream)
        completion = None if refusal else stream.completion(0)
        prompt_tokens = len(stream.request.prompt.token_ids)
        response["usage"] = {
            "input_tokens": prompt_tokens,
            "input_tokens_details": {"cached_tokens": stream.progress.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": stream.progress.tokens,
            "output_tokens_details": {"reasoning_tokens": completion.reasoning_tokens if completion else 0},
            "total_tokens": prompt_tokens + stream.progress.tokens,
        }
        if completion and completion.finish_reason == "stop":
            return response | {"status": "completed", "output": [_item(block) for block in self.blocks]}
        output = [_item(block) for block in self.blocks]
        if refusal:
            content = [{"type": "refusal", "refusal": str(refusal)}]
            output = [_item(Block("content", 0, new_id())) | {"content": content}]
        reason = "content_filter" if refusal else "max_output_tokens"
        return response | {"status": "incomplete", "incomplete_details": {"reason": reason}, "output": output}

    def begun(self, stream: Stream) -> Iterator[str]:
        yield self._event("created", response=self._response(stream))
        yield self._event("in_progress", response=self._response(stream))

    def block_opened(self, block: Block) -> Iterator[str]:
        item = _item(block) | {"status": "in_progress"}
        if block.kind == "call":
            yield self._event("output_item.added", output_index=block.index, item=item)
        else:
            yield self._event("output_item.added", output_index=block.index, item=item | {"content": []})
            yield self._event("content_part.added", **_place(block), part=_part(block))

    def block_grown(self, block: Block, text: str) -> Iterator[str]:
        yield self._event(f"{TEXT_EVENTS[block.kind]}.delta", **_place(block), **_no_logprobs(block), delta=text)

    def block_closed(self, block: Block) -> Iterator[str]:
        done = f"{TEXT_EVENTS[block.kind]}.done"
        if block.kind == "call":
            yield self._event(done, **_place(block), name=block.name, arguments=block.text)
        else:
            yield self._event(done, **_place(block), **_no_logprobs(block), text=block.text)
            yield self._event("content_part.done", **_place(block), part=_part(block))
        yield self._event("output_item.done", output_index=block.index, item=_item(block))

    def ended(self, stream: Stream, refusal: UnsafeError | None) -> Iterator[str]:
        response = self.whole(stream, refusal)
        yield self._event(response["status"], response=response)

    def error_event(self, error: Exception) -> str:
        """The API's own fields, and `error`, on which OpenAI's clients raise."""
        _, described = describe_error(error, self.dialect)
        return named_event(
            described["error"] | described | {"type": "error", "sequence_number": next(self._event_numbers)}
        )


def _place(block: Block) -> Json:
    place = {"item_id": f"{ID_PREFIXES[block.kind]}_{block.id}", "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _no_logprobs(block: Block) -> Json:
    return {"logprobs": []} if block.kind == "content" else {}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _item(block: Block) -> Json:
    item = {"id": _place(block)["item_id"], "status": "completed"}
    if block.kind == "reasoning":
        return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
    if block.kind == "content":
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
    call = {"type": "function_call", "call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
    return item | call | {"status": "completed" if block.is_whole else "incomplete"}
