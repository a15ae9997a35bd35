"""One row's way to a token. The whole vocabulary is searched once, and all else works on the few best scores."""

from collections import defaultdict
from functools import cached_property

import numpy as np

from budwood.backends.interface import SHORTLIST
from budwood.engine.rules import Rules
from budwood.engine.sampling import (
    LARGEST_SANE_SCORE,
    Candidates,
    Logprobs,
    Row,
    candidates,
    check_finite,
    coldness_of,
    draw,
    race,
)

CERTAIN = np.ones(1)
FEWEST_TOGETHER = 3  # fewer draws are quicker one by one
LONGEST_TOGETHER = 2 * SHORTLIST  # a longer row would make all the others as long


class Draw:
    def __init__(self, rules: Rules, tokens: list[int], row: Row, bits: int, least_listed: int = 1) -> None:
        """It overwrites the row's scores. `self.row` has at least the `least_listed` best, if nothing refuses them."""
        self.settings = rules.task.settings
        self.bits = bits
        self.row = row if row.ids is not None else rules.narrow(row.scores, tokens, least_listed)
        self.logprobs: Logprobs | None = None

    @classmethod
    def with_logprobs(cls, rules: Rules, tokens: list[int], scores: np.ndarray, bits: int) -> "Draw":
        alternatives = rules.task.settings.logprobs or 0
        if rules.changes_scores:
            logprobs = Logprobs(scores.copy(), alternatives)
            made = cls(rules, tokens, Row(scores), bits)
        else:  # one search serves both
            made = cls(rules, tokens, Row(scores), bits, least_listed=alternatives)
            logprobs = Logprobs(scores, alternatives, best=made.row if made.row.ids is not None else None)
        made.logprobs = logprobs
        return made

    @cached_property
    def candidates(self) -> Candidates:
        scores, ids = self.row
        best = check_finite(scores)
        places, weights = candidates(scores, self.settings) if self.settings.do_sample else (np.array([best]), CERTAIN)
        return Candidates(places if ids is None else ids[places], weights)

    @cached_property
    def token(self) -> int:
        return draw(self.candidates, self.bits)


def draw_together(draws: list[Draw]) -> None:
    """Works out the usual kind of draw for many rows at once, to the bit as each would by itself."""
    by_top_k: dict[int, list[Draw]] = defaultdict(list)
    for one in draws:
        settings = one.settings
        is_usual = settings.do_sample and settings.typical_p == 1 and one.row.ids is not None
        if is_usual and 0 < settings.top_k <= len(one.row.scores) <= LONGEST_TOGETHER:
            by_top_k[settings.top_k].append(one)
    for top_k, group in by_top_k.items():
        if len(group) >= FEWEST_TOGETHER:
            _finish(*_top_k_of(group, top_k))


def _top_k_of(draws: list[Draw], top_k: int) -> tuple[list[Draw], np.ndarray, np.ndarray]:
    """Those with no tie at the last place and no fault, with their scores and ids: [draws, top_k]."""
    lengths = np.array([len(one.row.scores) for one in draws])
    is_filled = np.arange(lengths.max()) < lengths[:, None]
    scores = np.full(is_filled.shape, -np.inf, np.float32)
    ids = np.zeros(is_filled.shape, np.int64)
    scores[is_filled] = np.concatenate([one.row.scores for one in draws])
    ids[is_filled] = np.concatenate([one.row.ids for one in draws])

    rising = np.sort(scores)
    last_scores = rising[:, -top_k]
    is_kept = scores >= last_scores[:, None]
    is_plain = (is_kept.sum(axis=1) == top_k) & (abs(rising[:, -1]) < LARGEST_SANE_SCORE) & np.isfinite(last_scores)
    is_kept &= is_plain[:, None]
    plain = [draws[place] for place in is_plain.nonzero()[0].tolist()]
    return plain, scores[is_kept].reshape(-1, top_k), ids[is_kept].reshape(-1, top_k)


def _finish(draws: list[Draw], scores: np.ndarray, ids: np.ndarray) -> None:
    """Temperature, top-p, min-p and the race. A token that is filtered out gets the weight 0."""
    coldness = np.array([coldness_of(one.settings) for one in draws], np.float32)
    top_p = np.array([one.settings.top_p for one in draws], np.float64)
    min_p = np.array([one.settings.min_p for one in draws], np.float32)
    bits = np.array([one.bits for one in draws], np.uint64)
    places = np.arange(len(draws))

    weights = np.exp((scores - scores.max(axis=1, keepdims=True)) * coldness[:, None])
    descending = np.sort(weights)[:, ::-1]
    is_short_of_nucleus = descending.cumsum(axis=1, dtype=np.float64) < (top_p * weights.sum(axis=1))[:, None]
    last_of_nucleus = descending[places, is_short_of_nucleus[:, :-1].sum(axis=1)]
    least_weights = np.maximum(np.where(top_p < 1, last_of_nucleus, 0), min_p)
    weights[weights < least_weights[:, None]] = 0

    tokens = ids[places, race(Candidates(ids, weights), bits[:, None]).argmax(axis=1)].tolist()
    for one, token, own_ids, own_weights in zip(draws, tokens, ids, weights, strict=True):
        one.token = token
        one.candidates = Candidates(own_ids, own_weights)
