"""Guesses the next tokens, with no draft model. A guess only saves a step: it never changes the text.

A guess copies what followed an earlier occurrence of the text's end, or replays the coming draw on what the adapter
predicted after the same last tokens before.
"""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from budwood.engine.odds import HitRates, RowCosts
from budwood.engine.sampling import Candidates, race
from budwood.engine.sequences import Origin
from budwood.engine.successors import Successors

MAX_DRAFT = 24
MAX_TENANTS = 256  # whose hit rates are kept
MAX_SUCCESSOR_TABLES = 8  # one for each tenant and adapter

INDEXED_LENGTHS = (3, 2, 1)  # of the runs of tokens by which earlier occurrences are found
LONGEST_MATCH = 8  # longer matches are not worth telling apart
TRUSTED_MATCH = 4  # from this length on a match is copied without asking the successors
EVEN_ODDS_MATCH = 2.5  # a copy's prior chance is a half at this length

DEAR_ROW = 0.4  # from this break-even chance on, only copies are worth guessing
HOPELESS_RETRY = 8  # while guesses are hopeless, successors are tried at one position in so many
LEAD_LEVELS = 8  # a winner's speed is told apart by powers of two, from 1/8 up
LEAD_OFFSET = 3
PRIOR_FOR_EACH_LEAD = 0.15
HIGHEST_PRIOR = 0.5


class Speculation:
    """What sequences share. All that is learnt from text is kept for each tenant, since timing would show it."""

    def __init__(self, second_row_share: float) -> None:
        self.costs = RowCosts(second_row_share)
        self.hit_rates: Callable[[str], HitRates] = lru_cache(MAX_TENANTS)(lambda _tenant: HitRates())
        self.successors: Callable[[str, str], Successors] = lru_cache(MAX_SUCCESSOR_TABLES)(
            lambda _tenant, _adapter_digest: Successors()
        )


class Guess(NamedTuple):
    token: int
    kind: Hashable  # guesses of one kind are about equally likely to be right
    prior: float  # its chance, until guesses of its kind have been counted


class Match(NamedTuple):
    source: int  # the position to copy from
    length: int  # how many tokens before it equal the text's end


class Drafter:
    """For one sequence."""

    def __init__(self, shared: Speculation, origin: Origin, bits_at: Callable[[int], int] | None) -> None:
        """`bits_at` gives a position's random bits. It is None for a greedy request."""
        self._costs = shared.costs
        self._hit_rates = shared.hit_rates(origin.tenant)
        self._successors = shared.successors(origin.tenant, origin.adapter.digest)
        self._bits_at = bits_at
        self._after_last: dict[tuple[int, ...], int] = {}  # the position after each short run's last occurrence
        self._indexed_up_to = 1
        self._guesses: list[Guess] = []  # the last is counted too, even if it was not worth a row

    def observe(self, tokens: list[int], token: int, predicted: Candidates) -> None:
        """`token` is about to follow `tokens`, and was drawn from `predicted`."""
        if self._guesses:
            guess = self._guesses.pop(0)
            self._hit_rates.count(guess.kind, was_right=guess.token == token)
        if self._uses_successors(len(tokens)):
            self._successors.learn(tokens, predicted)

    def draft(self, tokens: list[int], most: int) -> list[int]:
        self._index(tokens)
        self._guesses = []
        draft: list[int] = []
        chance = 1.0  # that all of the draft is right
        source = 0  # where the copy in progress goes on, if there is one
        while len(draft) < min(most, MAX_DRAFT):
            recent = (tokens[-LONGEST_MATCH:] + draft)[-LONGEST_MATCH:]
            match = self._match(tokens, recent, source)
            copied = tokens[match.source] if match.length else None
            guess = self._guess(recent, len(tokens) + len(draft), copied, match.length)
            if guess is None:
                break
            self._guesses.append(guess)
            chance *= self._hit_rates.chance(guess.kind, guess.prior)
            if not self._costs.pays(chance, earlier_guesses=len(draft)):
                break
            draft.append(guess.token)
            source = match.source + 1 if guess.token == copied else 0
        return draft

    def _uses_successors(self, position: int) -> bool:
        if self._costs.break_even_chance >= DEAR_ROW:
            return False
        return not self._hit_rates.is_hopeless or position % HOPELESS_RETRY == 0

    def _index(self, tokens: list[int]) -> None:
        for end in range(self._indexed_up_to, len(tokens)):
            for length in INDEXED_LENGTHS:
                if length <= end:
                    self._after_last[tuple(tokens[end - length : end])] = end
        self._indexed_up_to = len(tokens)

    def _match(self, tokens: list[int], recent: list[int], source: int) -> Match:
        if not 0 < source < len(tokens):
            found = (self._after_last.get(tuple(recent[-length:])) for length in INDEXED_LENGTHS)
            source = next(filter(None, found), 0)
        length = 0
        while length < min(source, len(recent)) and tokens[source - 1 - length] == recent[-1 - length]:
            length += 1
        return Match(source, length)

    def _guess(self, recent: list[int], position: int, copied: int | None, match_length: int) -> Guess | None:
        samples = self._bits_at is not None
        copy_prior = match_length / (match_length + EVEN_ODDS_MATCH)
        if match_length >= TRUSTED_MATCH or not self._uses_successors(position):
            return None if copied is None else Guess(copied, (samples, match_length), copy_prior)

        probabilities, context_length = self._successors.predict(recent)
        if copied is not None:
            probabilities[copied] = probabilities.get(copied, 0) + copy_prior
        if not probabilities:
            return None
        runners = Candidates(np.array(list(probabilities)), np.array(list(probabilities.values())))
        speeds = race(runners, self._bits_at(position)) if self._bits_at else runners.weights
        lead = float(speeds.max())
        level = min(max(int(np.log2(lead) + LEAD_OFFSET), 0), LEAD_LEVELS - 1)
        prior = min(HIGHEST_PRIOR, PRIOR_FOR_EACH_LEAD * lead)
        return Guess(int(runners.ids[speeds.argmax()]), (samples, context_length, level), prior)
