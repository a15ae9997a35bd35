"""Generated tokens to text, a token at a time."""

import codecs
from collections.abc import Container

from budwood.engine.tasks import Event
from budwood.text.codec import Codec


class Transcript:
    """Gives whole characters, and keeps back what the engine says may be a stop string."""

    def __init__(self, codec: Codec, shown_controls: Container[int] = ()) -> None:
        self._codec = codec
        self._shown_controls = shown_controls
        self._unshown = b""

    def add(self, event: Event) -> str:
        spell = self._codec.shown_bytes if event.token in self._shown_controls else self._codec.token_bytes
        data = b"" if event.token is None else spell(event.token)
        withheld_bytes = event.withheld_bytes
        if event.ended_by == "eos" and event.token in self._codec.controls:
            withheld_bytes = max(withheld_bytes, len(data))  # the end token is no part of the text
        unshown = self._unshown + data
        ready = unshown[: len(unshown) - withheld_bytes]
        text, used_bytes = codecs.utf_8_decode(ready, "replace", event.ended_by is not None)
        self._unshown = unshown[used_bytes:]
        return text
