"""What a protocol is: a translation from a body to requests, and from their streams to a reply. It never waits."""

import json
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from budwood.api import Finetune, Model, Piece, Request, Stream
from budwood.errors import UnsafeError
from budwood.server.dialects import Dialect
from budwood.server.errors import describe_error

Json = dict[str, Any]
NEGLIGIBLE_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks

encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, ensure_ascii=False).encode
_encode_ascii = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def event(data: Json) -> str:
    """In ASCII, since some clients break lines at U+2028 too."""
    return f"data: {_encode_ascii(data)}\n\n"


def named_event(data: Json) -> str:
    """With its `type` as the event's name."""
    return f"event: {data['type']}\n{event(data)}"


def error_event(error: Exception, dialect: Dialect) -> str:
    _, described = describe_error(error, dialect)
    return named_event(described) if dialect is Dialect.ANTHROPIC else event(described)


def new_id() -> str:
    return secrets.token_hex(12)


def array(items: Iterable[Any]) -> Iterator[str]:
    """A JSON array, an item at a time."""
    yield "["
    for place, item in enumerate(items):
        yield f",{encode(item)}" if place else encode(item)
    yield "]"


class Call:
    """One request's body, read by its protocol. The constructor only checks it, and is quick."""

    dialect: ClassVar[Dialect] = Dialect.TGI
    adapter: Any = None  # the name, as the client gave it
    is_streamed = False
    has_grammar = False
    fields: Mapping[str, Any] = {}  # where the client may have given a salt for the caches

    def __init__(self, body: Json) -> None:
        raise NotImplementedError

    def meant_for(self, finetune: Finetune) -> "Call":
        """The call that goes on, once its fine-tune is known."""
        return self

    def prepare(self, model: Model, finetune: Finetune, tenant: str) -> list[Request]:
        raise NotImplementedError

    def reply(self, streams: Sequence[Stream], refusals: Mapping[Stream, UnsafeError]) -> Iterator[str]:
        """The whole JSON reply, in parts, once every stream has ended or been refused."""
        raise NotImplementedError

    def events(self, stream: Stream, place: int, pieces: list[Piece]) -> Iterator[str]:
        """For the next pieces of the stream with this place among the call's."""
        raise NotImplementedError

    def refusal_events(self, stream: Stream, place: int, refusal: UnsafeError) -> Iterator[str]:
        """By default, a refusal is an error like any other."""
        raise refusal

    def last_events(self, streams: Sequence[Stream]) -> Iterator[str]:
        return iter(())

    def error_event(self, error: Exception) -> str:
        """It ends a stream that has begun."""
        return error_event(error, self.dialect)
