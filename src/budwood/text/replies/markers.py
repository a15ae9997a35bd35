"""A reply format as one tokenizer spells it."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property

from budwood.text.codec import Codec
from budwood.text.replies.formats import ReplyFormat

# Goes into a marker that the model spelt out with ordinary tokens, so that it stays text. It is a noncharacter.
DEFUSER = "\ufdd0"
REAL = b"\xff"  # goes before a real marker's bytes. It is no part of any UTF-8.


class Markers:
    """A marker is a control token that structures a reply. Unlike other control tokens, it shows in the text."""

    def __init__(self, codec: Codec, reply_format: ReplyFormat) -> None:
        self.codec = codec
        self.format = reply_format
        self.texts: Mapping[int, str] = {
            token: text for token, text in codec.controls.items() if reply_format.mentions(text)
        }
        self.longest = max(map(len, self.texts.values()), default=0)
        self.pattern = _any_of(self.texts.values())
        turn_ends = reply_format.calls.turn_ends
        self.end_ids = {token for token, text in codec.controls.items() if text in turn_ends}

    @cached_property
    def _added_tokens(self) -> re.Pattern[str]:
        added = (entry.content for entry in self.codec.added.values())
        return _any_of([text for text in added if text.strip() and self.format.mentions(text) and len(text) > 2])

    def split(self, text: str) -> list[int | str]:
        """A piece of the format, as its added tokens and the text between them."""
        pieces = self._added_tokens.split(text)
        return [self.codec.tokenizer.token_to_id(one) if place % 2 else one for place, one in enumerate(pieces) if one]

    def token_bytes(self, token: int) -> bytes:
        return REAL + self.texts[token].encode() if token in self.texts else self.codec.token_bytes(token)

    def format_bytes(self, text: str) -> bytes:
        """What `token_bytes` gives when the model writes this piece of the format."""
        return b"".join(self.token_bytes(one) if isinstance(one, int) else one.encode() for one in self.split(text))


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    alternatives = "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    return re.compile(f"({alternatives or '(?!)'})")
