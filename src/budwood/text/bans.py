"""Bans on text, however tokens would spell it."""

import bisect
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from budwood.text.codec import Codec


class _Index:
    """Finds tokens by their bytes."""

    def __init__(self, codec: Codec) -> None:
        self._tokens = codec.all_bytes
        self._order = np.array(sorted(range(codec.size), key=self._tokens.__getitem__))
        self._sorted = [self._tokens[token] for token in self._order.tolist()]
        self._joined, self._ends = b"".join(self._tokens), list(accumulate(map(len, self._tokens)))

    def starting_with(self, data: bytes) -> np.ndarray:
        first = bisect.bisect_left(self._sorted, data)
        return self._order[first : bisect.bisect_right(self._sorted, data, first, key=lambda token: token[: len(data)])]

    def containing(self, data: bytes) -> list[int]:
        found, start = [], self._joined.find(data)
        while start >= 0:
            token = bisect.bisect_right(self._ends, start)
            if start + len(data) <= self._ends[token]:
                found.append(token)
            start = self._joined.find(data, self._ends[token])
        return found


class _Words:
    def __init__(self, codec: Codec, words: tuple[str, ...]) -> None:
        self.codec, self.index = codec, _index(codec)
        spelt = [word.encode() for word in set(words)]
        self.always = np.array([token for word in spelt for token in self.index.containing(word)], int)
        self.longest = max(map(len, spelt))
        self.by_first_byte: dict[int, list[bytes]] = defaultdict(list)
        for word in spelt:
            self.by_first_byte[word[0]].append(word)


_index, _words = lru_cache(8)(_Index), lru_cache(64)(_Words)


class Bans:
    """Follows the bytes of the text. `_owed` holds what would complete each word that the text's end has begun."""

    restricts = True

    def __init__(self, words: _Words, owed: frozenset[bytes] = frozenset()) -> None:
        self._words, self._owed = words, owed

    @classmethod
    def after(cls, prompt: Sequence[int], codec: Codec, words: tuple[str, ...]) -> "Bans":
        bans = cls(_words(codec, words))
        for token in prompt[-bans._words.longest :]:
            bans.advance(token)
            if token in codec.controls:  # a word does not run on into the next turn
                bans._owed = frozenset()
        return bans

    def restrict(self, scores: np.ndarray) -> None:
        for ids in (self._words.always, *map(self._words.index.starting_with, self._owed)):
            scores[ids[ids < len(scores)]] = -np.inf

    def advance(self, token: int) -> bool:
        data = self._words.codec.token_bytes(token)
        owed = [rest[len(data) :] for rest in self._owed if rest.startswith(data)]
        for start, byte in enumerate(data):
            begun = data[start:]
            owed += [word[len(begun) :] for word in self._words.by_first_byte.get(byte, ()) if word.startswith(begun)]
        self._owed = frozenset(filter(None, owed))
        return False

    def fork(self) -> "Bans":
        return Bans(self._words, self._owed)
