"""Generated tokens to text, a token at a time."""

import codecs
import copy
from collections.abc import Sequence

import numpy as np

from budwood.text.codec import Codec


def unfinished(text: str, words: Sequence[str]) -> int:
    """How many of the last characters could be the beginning of one of the words."""
    longest = 0
    for word in words:
        start = text.find(word[0], max(0, len(text) - len(word) + 1))
        while start >= 0 and not word.startswith(text[start:]):
            start = text.find(word[0], start + 1)
        longest = max(longest, len(text) - start if start >= 0 else 0)
    return longest


class Transcript:
    """Gives whole characters, and holds back what may become a stop string. It is also the stops' constraint."""

    restricts = False

    def __init__(self, codec: Codec, stop: Sequence[str] = (), stop_after: Sequence[str] = ()) -> None:
        self._codec, self._stop, self._stop_after = codec, stop, stop_after
        self._control_stops = (
            {token for token, text in codec.controls.items() if text in (*stop, *stop_after)}
            if stop or stop_after
            else set()
        )
        self._bytes, self._held, self._recent = b"", "", ""
        self.stopped = False

    def add(self, token: int) -> str:
        data = self._bytes + self._codec.token_bytes(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._bytes, self.stopped = data[used:], token in self._control_stops
        if self._stop_after:
            recent = self._recent + text
            self.stopped |= any(word in recent for word in self._stop_after)
            self._recent = recent[len(recent) - unfinished(recent, self._stop_after) :]
        if not self._stop:
            return text
        text = self._held + text
        if starts := [start for word in self._stop if (start := text.find(word)) >= 0]:
            self.stopped, self._bytes, self._held = True, b"", ""
            return text[: min(starts)]
        ready = len(text) - unfinished(text, self._stop)
        self._held = text[ready:]
        return text[:ready]

    def finish(self) -> str:
        return self._held + self._bytes.decode(errors="replace")

    def restrict(self, scores: np.ndarray) -> None:
        pass

    def advance(self, token: int) -> bool:
        self.add(token)
        return self.stopped

    def fork(self) -> "Transcript":
        return copy.copy(self)
