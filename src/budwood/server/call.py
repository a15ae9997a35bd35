"""What a protocol is: a translation from a body to requests, and from their streams to a reply. It never waits."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from budwood.api import Finetune, Model, Piece, Request, Stream
from budwood.errors import UnsafeError

Json = dict[str, Any]
NEGLIGIBLE_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks

encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, ensure_ascii=False).encode
_encode_ascii = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def event(data: Json) -> str:
    """In ASCII, since some clients break lines at U+2028 too."""
    return f"data: {_encode_ascii(data)}\n\n"


def array(items: Iterable[Json]) -> Iterator[str]:
    """A JSON array, an item at a time."""
    yield "["
    for place, item in enumerate(items):
        yield f",{encode(item)}" if place else encode(item)
    yield "]"


class Call:
    """One request's body, read by its protocol. The constructor only checks it, and is quick."""

    is_openai: ClassVar[bool] = False  # which shape its errors have
    adapter: Any = None  # the name, as the client gave it
    is_streamed = False
    has_grammar = False
    fields: Mapping[str, Any] = {}  # where the client may have given a salt for the caches

    def __init__(self, body: Json) -> None:
        raise NotImplementedError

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
