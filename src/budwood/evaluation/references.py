"""A reference as the tokens that a fine-tune should write after a prompt."""

from typing import Any

from budwood.api import Model, Request
from budwood.errors import RequestError
from budwood.prefixes import shared_length
from budwood.text.codec import Codec
from budwood.text.messages import Message


def encode_reference(model: Model, request: Request, reply: Message, options: dict[str, Any]) -> list[int]:
    """With the token that ends it. `options` are the request's tools and template variables."""
    prompt = request.prompt
    if prompt.messages is None:
        if reply.get("tool_calls"):
            raise RequestError("The reference is a tool call, and this fine-tune's prompt format has no place for one.")
        return _as_plain_text(request, reply["content"], end_id=request.finetune.codec.eos_id)

    variables = {**options.get("chat_template_kwargs", {}), "add_generation_prompt": False}
    whole = _render(model, request, [*prompt.messages, reply], options | {"chat_template_kwargs": variables})
    opening = _render(model, request, prompt.messages, options) if prompt.trimmed_tokens else prompt.token_ids
    shared_tokens = shared_length(opening, whole)
    continuation = _continuation(request.finetune.codec, opening[shared_tokens:], whole[shared_tokens:])
    tokens = whole[shared_tokens:] if continuation is None else continuation
    end = next((place + 1 for place, token in enumerate(tokens) if token in request.finetune.end_ids), None)
    if continuation is None and not reply.get("tool_calls"):  # the template writes a finished turn another way
        return _as_plain_text(request, reply["content"], end_id=tokens[end - 1] if end else None)
    if not tokens:
        raise RequestError("The chat template leaves the reference out.")
    return tokens[:end]


def _continuation(codec: Codec, opening: list[int], whole: list[int]) -> list[int] | None:
    """What follows the opening's text, or None if the whole has another. A token that spans the boundary is split."""
    opening_bytes = b"".join(map(codec.shown_bytes, opening))
    spelt = b""
    count = 0
    while len(spelt) < len(opening_bytes) and count < len(whole):
        spelt += codec.shown_bytes(whole[count])
        count += 1
    if not spelt.startswith(opening_bytes):
        return None
    return codec.encode(spelt.removeprefix(opening_bytes).decode(errors="replace")) + whole[count:]


def _render(model: Model, request: Request, messages: list[Message], options: dict[str, Any]) -> list[int]:
    """The messages already hold all that the recipe adds."""
    try:
        return model.prepare(messages, adapter=request.finetune.bare(), **options).prompt.token_ids
    except RequestError as error:
        raise RequestError(f"With its reference: {error}") from error


def _as_plain_text(request: Request, text: str, end_id: int | None) -> list[int]:
    literal = request.finetune.language.literal
    alone = literal.encode(request.prompt.text)
    joined = literal.encode(request.prompt.text + literal.protect(text))
    splits_cleanly = joined[: len(alone)] == alone  # no token spans the prompt's end and the answer's start
    tokens = joined[len(alone) :] if splits_cleanly else literal.encode(literal.protect(text))
    return tokens if end_id is None else [*tokens, end_id]
