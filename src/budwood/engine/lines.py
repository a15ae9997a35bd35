"""The draft model's guesses for one sequence, before one step. It draws as the request would, with the same bits."""

import numpy as np

from budwood.backends.interface import Logits
from budwood.engine.drafter import Drafter, Guess
from budwood.engine.draws import Draw
from budwood.engine.odds import HitRates
from budwood.engine.sampling import Row, race

PRIOR_HIT_RATE = 0.6  # of a draft model, until its guesses have been counted
CONFIDENCE_LEVELS = 8  # and one more for a guess that has no rival
HIGHEST_PRIOR = 0.95
GREEDY_RIVALS = 8  # a greedy guess's confidence is its share among so many tokens


class Line:
    def __init__(self, drafter: Drafter, hit_rates: HitRates) -> None:
        self.drafter = drafter
        self.sequence = drafter.sequence
        self.hit_rate = hit_rates.chance(drafter.samples, PRIOR_HIT_RATE)
        self.tokens: list[int] = []  # those that could take a row
        self.chances: list[float] = []  # for each, that it and all before it are right
        self.chance = 1.0
        self._hit_rates = hit_rates
        self._guesses: list[list[Guess]] = []  # as `Drafter.start_with` takes them
        self._rules = drafter.draws.rules
        self._has_ended = False
        self._copy: Guess | None = None  # for the next position

    @property
    def has_guessed(self) -> bool:
        return bool(self._guesses)

    def wants_guess(self) -> bool:
        """Not where a copy, which costs no pass, is as good. Ask it before each guess."""
        if self._has_ended or len(self.tokens) >= self.drafter.most_guesses:
            return False
        self._copy, is_trusted = self.drafter.copy_after(self.tokens)
        return not (self._copy and is_trusted and self._copy.chance >= self.hit_rate)

    def guess(self, logits: Logits, shared_tokens: int) -> None:
        """`logits` are the draft model's, after the tokens so far."""
        if not self.tokens:
            self._rules = self._rules.fork()
        try:
            token, confidence = self._draw(self._fit(logits, shared_tokens))
            self._has_ended = self._rules.advance(index=0, token=token, token_score=None).ended_by is not None
        except Exception:  # such as a grammar's dead end. If the real text meets it too, that fails the request.
            self._has_ended = True
            return

        samples = self.drafter.samples
        is_copy_too = self._copy is not None and self._copy.token == token
        kind = (samples, int(confidence * CONFIDENCE_LEVELS), is_copy_too)
        guess = Guess(token, self._hit_rates, kind, prior=min(confidence, HIGHEST_PRIOR))
        overall = Guess(token, self._hit_rates, samples, PRIOR_HIT_RATE)
        self._guesses.append([guess, overall, self._copy] if self._copy else [guess, overall])
        if not self._has_ended:  # nothing follows a last token, so it needs no row
            self.chance *= guess.chance
            self.tokens.append(token)
            self.chances.append(self.chance)

    def _fit(self, logits: Logits, shared_tokens: int) -> Row:
        """To the vocabulary of the sequence's adapter."""
        vocabulary = self.sequence.origin.adapter.vocabulary
        known = min(shared_tokens, vocabulary)
        [scores] = logits.scores
        if logits.ids is not None:
            [ids] = logits.ids
            return Row(scores[ids < known], ids[ids < known])
        if len(scores) < vocabulary:
            scores = np.pad(scores, (0, vocabulary - len(scores)))
        scores[known:] = -np.inf
        return Row(scores[:vocabulary])

    def _draw(self, row: Row) -> tuple[int, float]:
        """Also the confidence: the winner's share of all speeds. The large model seldom undoes a wide lead."""
        tokens = self.sequence.tokens + self.tokens
        bits = self.drafter.draws.bits_at(len(tokens))
        draw = Draw(self._rules, tokens, row, bits, least_listed=GREEDY_RIVALS)
        candidates = draw.candidates
        if self.drafter.samples:
            speeds = race(candidates, bits)
            winner = speeds.argmax()
            return int(candidates.ids[winner]), float(speeds[winner] / speeds.sum())
        rivals = draw.row.scores
        return int(candidates.ids[0]), float(1 / np.exp(rivals - rivals.max()).sum())

    def hand_over(self, least_chance: float) -> None:
        """Makes the sequence's draft. A copy may carry it on, if none of it was too unlikely."""
        kept = sum(chance >= least_chance for chance in self.chances)
        self.drafter.start_with(self._guesses, kept)
        if kept == len(self._guesses):
            self.drafter.extend(self.chance)
