"""Follows a text, a byte at a time, against many words at once: Aho and Corasick's automaton, built as it is walked."""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field

from budwood.errors import RequestError

MAX_STATES = 50_000  # only long words that overlap each other, on a text that repeats them, come near it


@dataclass(eq=False, slots=True)
class State:
    """The longest end of the text that begins any word."""

    length: int  # of that end, in bytes
    begun: range  # the places of those words, in `Words.sorted`
    shorter: "State | None"  # the next longest such end
    matched_bytes: int = 0  # the length of the longest whole word that the text ends with
    after: dict[int, "State"] = field(default_factory=dict)  # by the next byte, where that has been worked out


class Words:
    def __init__(self, words: Iterable[str], setting: str) -> None:
        """`setting` is the name that an error gives them."""
        self.sorted = sorted({word.encode() for word in words})
        self.start = State(0, range(len(self.sorted)), None)
        self._setting = setting
        self._state_count = 0

    def after(self, state: State, byte: int) -> State:
        unknown = []  # longest first
        known: State | None = state
        while known and byte not in known.after:
            unknown.append(known)
            known = known.shorter
        found = known.after[byte] if known else self.start
        for before in reversed(unknown):
            found = self._longer(before, byte, shorter=found) or found
            before.after[byte] = found
        return found

    def _longer(self, state: State, byte: int, shorter: State) -> State | None:
        """The state one byte longer, if any of its words goes on with that byte."""

        def next_byte(word: bytes) -> int:
            return word[state.length] if len(word) > state.length else -1

        first = bisect.bisect_left(self.sorted, byte, state.begun.start, state.begun.stop, key=next_byte)
        end = bisect.bisect_right(self.sorted, byte, first, state.begun.stop, key=next_byte)
        if first == end:
            return None
        self._state_count += 1
        if self._state_count > MAX_STATES:
            raise RequestError(f"The strings of {self._setting} overlap too much to be followed.", self._setting)
        length = state.length + 1
        is_whole_word = len(self.sorted[first]) == length
        return State(length, range(first, end), shorter, length if is_whole_word else shorter.matched_bytes)
