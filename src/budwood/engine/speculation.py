"""Guesses the next tokens, with no draft model. A guess only saves a step: it never changes the text.

A guess continues an earlier occurrence of the text's end, or replays the coming draw on the distribution that
followed the last tokens before. How often each kind of guess is right is counted, and so is what a row costs.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import numpy as np

from budwood.engine.sampling import race

MAX_DRAFT = 24
MATCHED = 8  # tokens of a match that are worth telling apart
REMEMBERED = 12  # successors of one context
MAX_ADAPTERS, MAX_CONTEXTS = 8, 10_000  # whose successors are kept, and how many for each
MEMORY_BAR = 0.4  # where a row costs more than this many tokens, only copies are worth guessing
HOPELESS = 0.06  # with less luck than this, guessing costs more than it saves, and is tried only now and then
LONG_STEP = 24  # rows at which arithmetic, and not memory, bounds a step


class Successors:
    """What one adapter predicted after each of its recent tokens and pairs of tokens, and overall."""

    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], dict[int, float]] = {}

    def learn(self, tokens: list[int], ids: np.ndarray, weights: np.ndarray) -> None:
        if len(self._after) > MAX_CONTEXTS:
            self._after.clear()
        likeliest = weights.argsort()[-REMEMBERED:]
        seen = list(zip(ids[likeliest].tolist(), (weights[likeliest] / weights.sum()).tolist(), strict=True))
        for context in (), tuple(tokens[-1:]), tuple(tokens[-2:]):
            sums = self._after.setdefault(context, {})
            for token, share in seen:
                sums[token] = sums.get(token, 0) + share
            if len(sums) > 4 * REMEMBERED:
                self._after[context] = dict(sorted(sums.items(), key=lambda item: -item[1])[: 2 * REMEMBERED])

    def predict(self, tokens: list[int]) -> tuple[dict[int, float], int]:
        """Probabilities, and the length of the longest context that they rest on."""
        shares: dict[int, float] = {}
        left, longest = 1.0, 0
        for length in (2, 1, 0):
            if sums := self._after.get(tuple(tokens[-length:]) if length else ()):
                total = sum(sums.values())
                trust, longest = left * total / (total + 1), max(longest, length)
                for token, weight in sums.items():
                    shares[token] = shares.get(token, 0) + trust * weight / total
                left -= trust
        return shares, longest


class Speculation:
    """What all sequences share."""

    def __init__(self) -> None:
        self.successors: Callable[[str], Successors] = lru_cache(MAX_ADAPTERS)(lambda _digest: Successors())
        self._record: dict[Hashable, list[float]] = defaultdict(lambda: [0.0, 0.0])  # by kind: right, tried
        self._row_seconds = self._step_seconds = 0.0
        self.luck = 2 * HOPELESS  # the share of recent guesses that were right
        self.bar, self.cheap_rows = 1.0, 0  # the tokens that a row's time is worth; rows that cost a part of that

    def time_step(self, seconds: float, sequences: int, rows: int, drafted: int) -> None:
        if rows >= LONG_STEP:
            self._row_seconds += (seconds / rows - self._row_seconds) * (0.3 if self._row_seconds else 1)
        if rows - drafted == sequences and drafted <= sequences * self.cheap_rows + 1:
            self._step_seconds += (seconds - self._step_seconds) * (0.3 if self._step_seconds else 1)
        step = self._step_seconds or seconds
        row = self._row_seconds or step / 6
        # While a step waits for memory anyway, the arithmetic of more rows hides behind that wait.
        self.cheap_rows = max(0, int(0.6 * step / row / sequences) - 1)
        self.bar = 1.4 * row * sequences / step

    def remembers(self, position: int) -> bool:
        """Whether successors are worth learning and asking at this position."""
        return self.bar < MEMORY_BAR and (self.luck > HOPELESS or position % 8 == 0)

    def chance(self, kind: Hashable, prior: float) -> float:
        right, tried = self._record[kind]
        return (right + 4 * prior) / (tried + 4)

    def judge(self, kind: Hashable, was_right: bool) -> None:
        record, self.luck = self._record[kind], 0.97 * self.luck + 0.03 * was_right
        record[:] = 0.99 * record[0] + was_right, 0.99 * record[1] + 1


class Drafter:
    """For one sequence. `bits` gives a position's random bits, or None for a greedy request."""

    def __init__(self, shared: Speculation, adapter: Any, bits: Callable[[int], int] | None) -> None:
        self._shared, self._successors, self._bits = shared, shared.successors(adapter.digest), bits
        self._follows: dict[tuple[int, ...], int] = {}  # for 1 to 3 tokens, the position after their last occurrence
        self._indexed = 1
        self._guesses: list[tuple[int, Hashable]] = []  # the last is judged even though it is not drafted

    def observe(self, tokens: list[int], token: int, ids: np.ndarray, weights: np.ndarray) -> None:
        """`token` is about to follow `tokens`, and was drawn from `ids`."""
        if self._guesses:
            guess, kind = self._guesses.pop(0)
            self._shared.judge(kind, guess == token)
        if self._shared.remembers(len(tokens)):
            self._successors.learn(tokens, ids, weights)

    def draft(self, tokens: list[int], room: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            for length in range(1, min(3, end) + 1):
                self._follows[tuple(tokens[end - length : end])] = end
        shared, self._indexed, self._guesses = self._shared, len(tokens), []
        draft: list[int] = []
        chance, source = 1.0, 0
        while len(draft) < min(room, MAX_DRAFT):
            recent = (tokens[-MATCHED:] + draft)[-MATCHED:]
            source, matched = self._match(tokens, recent, source)
            copied = tokens[source] if matched else None
            if not (guess := self._guess(recent, len(tokens) + len(draft), copied, matched)):
                break
            token, kind, prior = guess
            self._guesses.append((token, kind))
            chance *= shared.chance(kind, prior)
            if chance < shared.bar * (0.4 if len(draft) < shared.cheap_rows else 1):
                break
            draft.append(token)
            source = source + 1 if token == copied else 0
        return draft

    def _match(self, tokens: list[int], recent: list[int], source: int) -> tuple[int, int]:
        """Where in `tokens` to copy from, and how many tokens before that are the recent ones."""
        if not 0 < source < len(tokens):
            source = next(filter(None, (self._follows.get(tuple(recent[-length:])) for length in (3, 2, 1))), 0)
        matched = 0
        while matched < min(source, len(recent)) and tokens[source - 1 - matched] == recent[-1 - matched]:
            matched += 1
        return source, matched

    def _guess(
        self, recent: list[int], position: int, copied: int | None, matched: int
    ) -> tuple[int, Hashable, float] | None:
        """A token, its kind, and its chance before any guess of that kind has been judged."""
        samples, copy_share = self._bits is not None, matched / (matched + 2.5)
        if matched >= 4 or not self._shared.remembers(position):
            return None if copied is None else (copied, (samples, matched), copy_share)
        shares, context = self._successors.predict(recent)
        if copied is not None:
            shares[copied] = shares.get(copied, 0) + copy_share
        if not shares:
            return None
        ids, weights = np.array(list(shares)), np.array(list(shares.values()))
        speeds = race(ids, weights, self._bits(position)) if self._bits else weights
        token, lead = int(ids[speeds.argmax()]), float(speeds.max())
        level = min(max(int(np.log2(lead) + 3), 0), 7)
        return token, (samples, context, level), min(0.5, 0.15 * lead)
