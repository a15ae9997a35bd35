"""Bans on text, however tokens would spell it."""

import bisect
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate

import numpy as np

from budwood.text.codec import Codec
from budwood.text.words import State, Words

REMEMBERED_LISTS = 8  # of words, for each tokenizer
REMEMBERED_STATES = 32  # whose banned ids are at hand, for each request


class TokenIndex:
    """Finds tokens by their bytes. It is built on first use."""

    def __init__(self, codec: Codec, shows_controls: bool) -> None:
        self.codec = codec
        self.spell = codec.shown_bytes if shows_controls else codec.token_bytes
        self._remembered: dict[tuple[str, tuple[bytes, ...]], np.ndarray] = {}

    @cached_property
    def _tokens(self) -> list[bytes]:
        return [self.spell(token) for token in range(self.codec.size)]

    @cached_property
    def order(self) -> np.ndarray:
        """The ids, sorted by their bytes."""
        return np.array(sorted(range(self.codec.size), key=self._tokens.__getitem__), np.int32)

    @cached_property
    def longest_bytes(self) -> int:
        return max(map(len, self._tokens))

    @cached_property
    def _sorted(self) -> list[bytes]:
        return sorted(self._tokens)

    @cached_property
    def _joined(self) -> tuple[bytes, list[int]]:
        """All tokens in a row, and where each ends."""
        return b"".join(self._tokens), list(accumulate(map(len, self._tokens)))

    def starting_with(self, data: bytes) -> range:
        """Places in `order`."""
        first = bisect.bisect_left(self._sorted, data)
        return range(first, bisect.bisect_right(self._sorted, data, first, key=lambda token: token[: len(data)]))

    def containing_any(self, words: Sequence[bytes], tenant: str) -> np.ndarray:
        """A recipe's words come with every request, so the answer is kept: for its tenant, since timing shows it."""
        short = tuple(word for word in words if len(word) <= self.longest_bytes)
        found = self._remembered.get((tenant, short))
        if found is None:
            found = np.array(list({token for word in short for token in self._containing(word)}), np.int32)
            if len(self._remembered) >= REMEMBERED_LISTS:
                self._remembered.clear()
            self._remembered[tenant, short] = found
        return found

    def _containing(self, data: bytes) -> list[int]:
        joined, ends = self._joined
        found = []
        start = joined.find(data)
        while start >= 0:
            token = bisect.bisect_right(ends, start)
            if start + len(data) <= ends[token]:
                found.append(token)
            start = joined.find(data, ends[token])
        return found


class BannedWords:
    """For all the sequences of one request."""

    def __init__(self, index: TokenIndex, words: Sequence[str], subject: np.ndarray, tenant: str) -> None:
        """`subject` says, for each id of the tokenizer, whether it may be banned."""
        self._index = index
        self._words = Words(words, "bad_words")
        self._subject = subject
        self._always = index.containing_any(self._words.sorted, tenant)
        self._completing: dict[State, frozenset[range]] = {self._words.start: frozenset()}
        self.ids_banned_in: Callable[[State], np.ndarray] = lru_cache(REMEMBERED_STATES)(self._ids_banned_in)

    def after_prompt(self, prompt: Sequence[int]) -> "Bans":
        """A prompt's end may begin a word."""
        longest_word = max(map(len, self._words.sorted))
        end = b""
        for token in reversed(prompt):
            if token in self._index.codec.controls or len(end) >= longest_word:  # no word runs on into the next turn
                break
            end = self._index.spell(token) + end
        return Bans(self, self._after_bytes(self._words.start, end))

    def after_token(self, state: State, token: int) -> State:
        return self._after_bytes(state, self._index.spell(token))

    def _after_bytes(self, state: State, data: bytes) -> State:
        for byte in data:
            state = self._words.after(state, byte)
        return state

    def _ids_banned_in(self, state: State) -> np.ndarray:
        completing = [self._index.order[places.start : places.stop] for places in self._completing_in(state)]
        ids = np.concatenate([self._always, *completing])
        return ids[self._subject[ids]]

    def _completing_in(self, state: State) -> frozenset[range]:
        """The tokens that would complete a word that the text's end has begun, as places in the index's order."""
        unknown = []  # longest first
        while state not in self._completing:
            assert state.shorter
            unknown.append(state)
            state = state.shorter
        found = self._completing[state]
        for longer in reversed(unknown):
            own = self._completing_own(longer)
            found = found if own <= found else found | own
            self._completing[longer] = found
        return found

    def _completing_own(self, state: State) -> set[range]:
        begun = self._words.sorted[state.begun.start : state.begun.stop]
        within_reach = state.length + self._index.longest_bytes
        rests = [word[state.length :] for word in begun if state.length < len(word) <= within_reach]
        return {places for places in map(self._index.starting_with, rests) if places}


class Bans:
    """The constraint on one sequence."""

    def __init__(self, words: BannedWords, state: State) -> None:
        self._words = words
        self._state = state

    def restrict(self, scores: np.ndarray) -> None:
        scores[self._words.ids_banned_in(self._state)] = -np.inf

    def advance(self, token: int) -> bool:
        self._state = self._words.after_token(self._state, token)
        return False

    def fork(self) -> "Bans":
        return Bans(self._words, self._state)
