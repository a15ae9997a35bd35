"""A reference as the tokens that a fine-tune should write after a prompt."""

from typing import Any

from budwood.api import Model, Request
from budwood.errors import RequestError
from budwood.prefixes import shared_length
from budwood.text.chat import Message


def encode_reference(model: Model, request: Request, reply: Message, options: dict[str, Any]) -> list[int]:
    """With the token that ends it. `options` are the request's tools and template variables."""
    prompt = request.prompt
    if prompt.messages is None:
        if reply.get("tool_calls"):
            raise RequestError("The reference is a tool call, and this fine-tune's prompt format has no place for one.")
        return _as_plain_text(request, reply["content"])

    variables = {**options.get("chat_template_kwargs", {}), "add_generation_prompt": False}
    whole = _render(model, request, [*prompt.messages, reply], options | {"chat_template_kwargs": variables})
    opening = _render(model, request, prompt.messages, options) if prompt.trimmed_tokens else prompt.token_ids
    shared_tokens = shared_length(opening, whole)
    if shared_tokens < len(opening) and not reply.get("tool_calls"):  # the template writes a finished turn another way
        return _as_plain_text(request, reply["content"])
    tokens = whole[shared_tokens:]
    if not tokens:
        raise RequestError("The chat template leaves the reference out.")
    ends = (place + 1 for place, token in enumerate(tokens) if token in request.finetune.end_ids)
    return tokens[: next(ends, None)]


def _render(model: Model, request: Request, messages: list[Message], options: dict[str, Any]) -> list[int]:
    """The messages already hold all that the recipe adds."""
    try:
        return model.prepare(messages, adapter=request.finetune.bare(), **options).prompt.token_ids
    except RequestError as error:
        raise RequestError(f"With its reference: {error}") from error


def _as_plain_text(request: Request, text: str) -> list[int]:
    language = request.finetune.language
    literal = language.literal
    alone = literal.encode(request.prompt.text)
    joined = literal.encode(request.prompt.text + literal.protect(text))
    splits_cleanly = joined[: len(alone)] == alone  # no token spans the prompt's end and the answer's start
    tokens = joined[len(alone) :] if splits_cleanly else literal.encode(literal.protect(text))
    end_of_turn = language.chat.end_of_turn() if request.prompt.messages else []
    end_of_text = [] if language.codec.eos_id is None else [language.codec.eos_id]
    return tokens + (end_of_turn or end_of_text)
