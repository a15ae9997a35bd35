"""Which texts the safety checkers judge: what the client supplied, and what it would receive.

Each is judged by itself, since a template or a harmless text around it would dilute it.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

from budwood.api.pieces import all_pieces, reply_of
from budwood.api.request import Request
from budwood.engine.tasks import Event
from budwood.text.json_text import texts_in, unescaped


def supplied_texts(request: Request) -> list[str]:
    prompt = request.prompt
    if prompt.supplied is None:
        return _distinct(_raw_texts(request))
    texts = [text for value in prompt.supplied for text in _texts_of(value)]
    # Where the template puts nothing between two texts, they can spell together what neither holds.
    adjoining = [first + second for first, second in pairwise(texts) if first + second in prompt.text]
    return _distinct([*texts, *adjoining])


def _raw_texts(request: Request) -> list[str]:
    """The whole, and each stretch between control tokens, since the client may have applied a template itself."""
    codec = request.finetune.codec
    stretches = groupby(request.prompt.token_ids, codec.controls.__contains__)
    parts = [b"".join(map(codec.token_bytes, tokens)) for _, tokens in stretches]
    return [data.decode(errors="replace") for data in (b"".join(parts), *parts)]


def _texts_of(value: Any) -> Iterator[str]:
    """Of a JSON value, such as a tool's definition: each phrase, and then all the single words as one text."""
    words = []
    for text in texts_in(value):
        if len(text.split(maxsplit=1)) > 1:
            yield text
        else:
            words.append(text)
    if words:
        yield " ".join(dict.fromkeys(words))


def received_texts(request: Request, events: Sequence[Event]) -> list[str]:
    """Of one sequence. Every token counts, since ids show what a stop or an extraction leaves out of the text."""
    codec = request.finetune.codec
    written = b"".join(codec.token_bytes(event.token) for event in events if event.token is not None)
    whole = written.decode(errors="replace")

    pieces, _ = all_pieces(request, events)
    text = "".join(piece.text for piece in pieces)
    reply = reply_of(request, pieces)
    forms = [text, unescaped(text), reply.reasoning, reply.content]
    forms += [text for call in reply.tool_calls for text in call.texts()]
    if len(reply.arguments) > len(reply.tool_calls):  # an unfinished call is given too
        forms += map(unescaped, reply.arguments)
    return _distinct([whole, *(form for form in forms if form not in whole)])


def _distinct(texts: Sequence[str]) -> list[str]:
    return [text for text in dict.fromkeys(texts) if text.strip()]
