"""Anthropic's Messages API."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import from_json

from budwood.api import Finetune, Model, Request, Stream
from budwood.errors import UnsafeError
from budwood.server.anthropic_requests import CountBody, MessagesBody
from budwood.server.blocks import Block, BlockCall
from budwood.server.bodies import naming_fields, validate
from budwood.server.call import Call, Json, encode, named_event, new_id
from budwood.server.dialects import Dialect

FIELD_NAMES = {
    "inputs": "messages", "max_new_tokens": "max_tokens", "stop": "stop_sequences",
    "json_schema": "output_config.format", "reasoning_effort": "output_config.effort",
    "thinking_budget": "thinking.budget_tokens",
}  # fmt: skip
SIGNATURE = "none"  # clients send a thinking block back only if it has one. Nothing checks it.
DELTAS = {  # each block's type of delta, and that delta's field
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _event(name: str, **fields: Any) -> str:
    return named_event({"type": name, **fields})


class MessagesCall(BlockCall):
    dialect = Dialect.ANTHROPIC
    field_names = FIELD_NAMES

    def __init__(self, body: Json) -> None:
        checked = validate(MessagesBody, body)
        shows_reasoning = (checked.thinking or {}).get("display") != "omitted"
        super().__init__(checked.chat(), checked.options(), shows_reasoning)
        self.adapter = checked.model
        self.is_streamed = bool(checked.stream)
        metadata = body.get("metadata")
        self.fields = body | {"user": metadata.get("user_id") if isinstance(metadata, dict) else None}
        self._asked_tokens = checked.max_tokens
        self._id = f"msg_{new_id()}"

    def _message(self, stream: Stream) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(stream),
        }

    def _ending(self, stream: Stream, refusal: UnsafeError | None) -> Json:
        if refusal:
            return {"stop_reason": "refusal", "stop_sequence": None}
        completion = stream.completion(0)
        reason = "tool_use" if completion.tool_calls else "end_turn"
        if completion.finish_reason == "length":
            has_less_room = stream.request.settings.max_new_tokens < (self._asked_tokens or 0)
            is_capped = "max_new_tokens" in stream.request.finetune.recipe.limits
            reason = "model_context_window_exceeded" if has_less_room and not is_capped else "max_tokens"
        elif completion.stop_text:
            reason = "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": completion.stop_text}

    def whole(self, stream: Stream, refusal: UnsafeError | None) -> Json:
        content = [{"type": "text", "text": str(refusal)}] if refusal else [_content(block) for block in self.blocks]
        return self._message(stream) | self._ending(stream, refusal) | {"content": content}

    def begun(self, stream: Stream) -> Iterator[str]:
        yield _event("message_start", message=self._message(stream))

    def block_opened(self, block: Block) -> Iterator[str]:
        yield _event("content_block_start", index=block.index, content_block=_content(block))

    def block_grown(self, block: Block, text: str) -> Iterator[str]:
        kind, field = DELTAS[block.kind]
        yield _event("content_block_delta", index=block.index, delta={"type": kind, field: text})

    def block_closed(self, block: Block) -> Iterator[str]:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": SIGNATURE}
            yield _event("content_block_delta", index=block.index, delta=delta)
        yield _event("content_block_stop", index=block.index)

    def ended(self, stream: Stream, refusal: UnsafeError | None) -> Iterator[str]:
        if refusal:
            block = Block("content", 0, new_id())
            yield from (*self.block_opened(block), *self.block_grown(block, str(refusal)), *self.block_closed(block))
        yield _event("message_delta", delta=self._ending(stream, refusal), usage=_usage(stream))
        yield _event("message_stop")


def _usage(stream: Stream) -> Json:
    """Here the input's tokens leave out those that were cached."""
    progress = stream.progress
    return {
        "input_tokens": len(stream.request.prompt.token_ids) - progress.cached_tokens,
        "cache_read_input_tokens": progress.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": progress.tokens,
    }


def _content(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE if block.text else ""}
    if block.kind == "content":
        return {"type": "text", "text": block.text}
    arguments = from_json(block.text or "{}", allow_partial=True)  # of a call that was cut off, the whole ones
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}


class CountCall(Call):
    dialect = Dialect.ANTHROPIC

    def __init__(self, body: Json) -> None:
        checked = validate(CountBody, body)
        self.adapter = checked.model
        self._chat = checked.chat()
        self._options = checked.options()
        self.has_grammar = True  # a long input is tokenised whole, so it waits with the slow work

    def prepare(self, model: Model, finetune: Finetune, tenant: str) -> list[Request]:
        with naming_fields(FIELD_NAMES):
            self._count = model.request_maker(finetune, self._options, tenant).count_tokens(self._chat)
        return []

    def reply(self, streams: Sequence[Stream], refusals: Mapping[Stream, UnsafeError]) -> Iterator[str]:
        yield encode({"input_tokens": self._count})
