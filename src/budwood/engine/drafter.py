"""One sequence's draft, and the guesses that need no model.

Such a guess copies what followed an earlier occurrence of the text's end, or replays the coming draw on what the
adapter predicted after the same last tokens before.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from budwood.engine.odds import HitRates, RowCosts
from budwood.engine.rules import Rules
from budwood.engine.sampling import Candidates, race
from budwood.engine.sequences import Sequence
from budwood.engine.successors import Successors

MAX_DRAFT = 24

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


@dataclass
class GuessCount:
    checked: int = 0  # each took a row in a step
    accepted: int = 0

    def add(self, checked: int, accepted: int) -> None:
        self.checked += checked
        self.accepted += accepted


@dataclass
class GuessCounts:
    from_model: GuessCount = field(default_factory=GuessCount)
    from_text: GuessCount = field(default_factory=GuessCount)


class Draws(NamedTuple):
    """How a sequence's tokens are drawn."""

    rules: Rules
    bits_at: Callable[[int], int]  # a position's random bits


class Memory(NamedTuple):
    """What a tenant's earlier text has taught."""

    hit_rates: HitRates
    successors: Successors


class Guess(NamedTuple):
    token: int
    hit_rates: HitRates  # that count it
    kind: Hashable  # guesses of one kind are about equally likely to be right
    prior: float  # its chance, until guesses of its kind have been counted

    @property
    def chance(self) -> float:
        return self.hit_rates.chance(self.kind, self.prior)


class Match(NamedTuple):
    source: int  # the position to copy from
    length: int  # how many tokens before it equal the text's end


class Drafter:
    def __init__(self, sequence: Sequence, draws: Draws, memory: Memory, costs: RowCosts, counts: GuessCounts) -> None:
        self.sequence = sequence
        self.draws = draws
        self.samples = draws.rules.task.settings.do_sample
        self._hit_rates = memory.hit_rates
        self._successors = memory.successors
        self._costs = costs
        self._counts = counts
        self._after_last: dict[tuple[int, ...], int] = {}  # the position after each short run's last occurrence
        self._indexed_up_to = 1
        self._guesses: list[list[Guess]] = []  # for each coming position. Those not worth a row are counted too.
        self._from_model = 0  # how many of the draft's first tokens are the draft model's
        self.expected_tokens = 0.0  # how many of the others are likely to be accepted

    @property
    def most_guesses(self) -> int:
        return min(self.draws.rules.tokens_left - 1, MAX_DRAFT)  # a step gives one more

    def observe(self, token: int, predicted: Candidates) -> None:
        """`token` is about to follow the sequence's, and was drawn from `predicted`."""
        if self._guesses:
            for guess in self._guesses.pop(0):
                guess.hit_rates.count(guess.kind, was_right=guess.token == token)
        if self._uses_successors(len(self.sequence.tokens)):
            self._successors.learn(self.sequence.tokens, predicted)

    def count(self, checked: int, accepted: int) -> None:
        """Of the draft's first tokens."""
        checked_of_model = min(checked, self._from_model)
        accepted_of_model = min(accepted, self._from_model)
        self._counts.from_model.add(checked_of_model, accepted_of_model)
        self._counts.from_text.add(checked - checked_of_model, accepted - accepted_of_model)

    def draft(self) -> None:
        """With no guess from the draft model."""
        self.start_with([], kept=0)
        if self._costs.can_pay:
            self.extend(chance=1.0)

    def start_with(self, guesses: list[list[Guess]], kept: int) -> None:
        """At each position the draft model's guess comes first, and the others are only counted."""
        self._guesses = guesses
        self._from_model = kept
        self.expected_tokens = 0.0
        self.sequence.draft = [own.token for own, *_ in guesses[:kept]]

    def extend(self, chance: float) -> None:
        """While guesses pay. `chance` is that the draft so far is right."""
        tokens = self.sequence.tokens
        draft = self.sequence.draft
        source = 0  # where the copy in progress goes on, if there is one
        for _ in range(len(draft), self.most_guesses):
            recent = self._recent(draft)
            match = self._match(recent, source)
            guess = self._guess(recent, len(tokens) + len(draft), match)
            if guess is None:
                break
            self._guesses.append([guess])
            chance *= guess.chance
            if not self._costs.pays(chance, earlier_guesses=len(draft)):
                break
            draft.append(guess.token)
            self.expected_tokens += chance
            source = match.source + 1 if match.length and guess.token == tokens[match.source] else 0

    def copy_after(self, draft: list[int]) -> tuple[Guess | None, bool]:
        """Also whether its match is long enough to trust."""
        match = self._match(self._recent(draft), source=0)
        return self._copy(match), match.length >= TRUSTED_MATCH

    def _recent(self, draft: list[int]) -> list[int]:
        return (self.sequence.tokens[-LONGEST_MATCH:] + draft)[-LONGEST_MATCH:]

    def _uses_successors(self, position: int) -> bool:
        if self._from_model or self._costs.break_even_chance >= DEAR_ROW:
            return False
        return not self._hit_rates.is_hopeless or position % HOPELESS_RETRY == 0

    def _index(self, tokens: list[int]) -> None:
        for end in range(self._indexed_up_to, len(tokens)):
            for length in INDEXED_LENGTHS:
                if length <= end:
                    self._after_last[tuple(tokens[end - length : end])] = end
        self._indexed_up_to = len(tokens)

    def _match(self, recent: list[int], source: int) -> Match:
        tokens = self.sequence.tokens
        if not 0 < source < len(tokens):
            self._index(tokens)
            found = (self._after_last.get(tuple(recent[-length:])) for length in INDEXED_LENGTHS)
            source = next(filter(None, found), 0)
        length = 0
        while length < min(source, len(recent)) and tokens[source - 1 - length] == recent[-1 - length]:
            length += 1
        return Match(source, length)

    def _copy(self, match: Match) -> Guess | None:
        if not match.length:
            return None
        prior = match.length / (match.length + EVEN_ODDS_MATCH)
        return Guess(self.sequence.tokens[match.source], self._hit_rates, (self.samples, match.length), prior)

    def _guess(self, recent: list[int], position: int, match: Match) -> Guess | None:
        copy = self._copy(match)
        if match.length >= TRUSTED_MATCH or not self._uses_successors(position):
            return copy

        probabilities, context_length = self._successors.predict(recent)
        if copy:
            probabilities[copy.token] = probabilities.get(copy.token, 0) + copy.prior
        if not probabilities:
            return None
        runners = Candidates(np.array(list(probabilities)), np.array(list(probabilities.values())))
        speeds = race(runners, self.draws.bits_at(position)) if self.samples else runners.weights
        lead = float(speeds.max())
        level = min(max(int(np.log2(lead) + LEAD_OFFSET), 0), LEAD_LEVELS - 1)
        prior = min(HIGHEST_PRIOR, PRIOR_FOR_EACH_LEAD * lead)
        return Guess(int(runners.ids[speeds.argmax()]), self._hit_rates, (self.samples, context_length, level), prior)
