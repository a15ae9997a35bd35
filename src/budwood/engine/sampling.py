"""From one row of scores to a token. Filters have transformers' meaning and order."""

import hashlib
import math
from typing import NamedTuple

import numpy as np

from budwood.engine.exponentials import sum_of_exponentials
from budwood.errors import RequestError
from budwood.settings import Settings

FOLDS = 64  # `shortlist` first takes the maximum of this many scores at a time
LOWEST_FINITE = np.finfo(np.float32).min
LARGEST_SANE_SCORE = 1e38
LOWEST_EXPONENT = -80  # below it, exp gives subnormal numbers, which are slow
SMALLEST_WEIGHT = 1e-34  # just above exp(LOWEST_EXPONENT)
LARGEST_COLDNESS = 1e30  # of 1 / temperature, so that it fits a float32
GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # these are SplitMix64's constants
MIXERS = ((np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB)))
FRACTION_BITS = 52  # of a float64
ALTERNATIVE = np.dtype([("token", np.int32), ("logprob", np.float32)])
NO_TOKEN_LEFT = "The request's bans and constraints leave no token to write."


class PackedScore(NamedTuple):
    """Log-probabilities under the model itself, before any penalty or filter. A long reply holds many."""

    logprob: float
    packed_top: bytes  # an array of ALTERNATIVE, likeliest first

    @property
    def top(self) -> tuple[tuple[int, float], ...]:
        return tuple(np.frombuffer(self.packed_top, ALTERNATIVE).tolist()) if self.packed_top else ()


class Row(NamedTuple):
    """The scores of all tokens, or of some."""

    scores: np.ndarray
    ids: np.ndarray | None = None  # ascending. None stands for all.


class Candidates(NamedTuple):
    ids: np.ndarray  # ascending
    weights: np.ndarray  # relative probabilities


def random_bits(seed: int, sequence: int, position: int) -> int:
    """64 bits that depend on nothing else, so a request's draws are the same in any batch."""
    return int.from_bytes(hashlib.blake2b(b"%d %d %d" % (seed, sequence, position), digest_size=8).digest())


def check_finite(scores: np.ndarray) -> int:
    """Gives the place of the highest score."""
    best = int(scores.argmax()) if len(scores) else None
    if best is None or scores[best] == -np.inf:
        raise RequestError(NO_TOKEN_LEFT)
    if not abs(scores[best]) < LARGEST_SANE_SCORE:
        raise RequestError("The model's scores overflow. Check the adapter's weights and the request's penalties.")
    return best


def shortlist(scores: np.ndarray, count: int) -> Row:
    """The `count` highest scores, any that tie with the last or are no number, and perhaps more."""
    if count >= len(scores):
        return Row(scores.copy(), np.arange(len(scores)))
    # At least `count` scores reach the count-th highest of the folded maxima, which are quick to find.
    width = len(scores) // FOLDS
    maxima = np.maximum.reduce(scores[: FOLDS * width].reshape(FOLDS, width)) if 2 * count <= width else scores.copy()
    maxima.partition(-count)
    is_below = scores < max(maxima[-count], LOWEST_FINITE)  # banned tokens need not tie
    ids = np.logical_not(is_below, out=is_below).nonzero()[0]
    return Row(scores[ids], ids)


def top_ids(scores: np.ndarray, count: int) -> np.ndarray:
    """In ascending order, the ids of the `count` highest scores, and of any that tie with the last."""
    values, ids = shortlist(scores, count)
    assert ids is not None
    if len(ids) <= count:
        return ids
    return ids[values >= np.partition(values, -count)[-count]]


def ranked_ids(scores: np.ndarray, count: int) -> np.ndarray:
    ids = top_ids(scores, count)
    return ids[(-scores[ids]).argsort(kind="stable")[:count]]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted.clip(LOWEST_EXPONENT)).sum())


class Logprobs:
    """Of one row of logits, which must stay as it is. Only those that are reported are worked out."""

    def __init__(self, logits: np.ndarray, alternatives: int, best: Row | None = None) -> None:
        """`best` is a shortlist that has the alternatives, if the caller has one."""
        scores, ids = best or shortlist(logits, max(alternatives, 1))
        assert ids is not None
        self._logits = logits
        self._highest = scores[check_finite(scores)]
        self._log_of_sum = math.log(sum_of_exponentials(logits, float(self._highest)))
        likeliest = ids[(-scores).argsort(kind="stable")[:alternatives]]
        top = np.empty(len(likeliest), ALTERNATIVE)
        top["token"] = likeliest
        top["logprob"] = self.of(likeliest)
        self._packed_top = top.tobytes()

    def of(self, tokens: np.ndarray | int) -> np.ndarray:
        return self._logits[tokens] - self._highest - self._log_of_sum

    def score(self, token: int) -> PackedScore:
        return PackedScore(float(self.of(token)), self._packed_top)


def coldness_of(settings: Settings) -> float:
    return min(1 / settings.temperature, LARGEST_COLDNESS)


def candidates(scores: np.ndarray, settings: Settings, fewest: int = 1) -> Candidates:
    """The tokens that the filters leave: at least `fewest`. The likeliest of all has the weight 1."""
    (ids, weights), total = _heated(scores, settings, fewest)
    least_weight = 0.0
    if settings.top_p < 1:
        descending = np.sort(weights)[::-1]
        nucleus = int(descending.cumsum(dtype=np.float64).searchsorted(settings.top_p * total)) + 1
        least_weight = descending[min(max(nucleus, fewest), len(weights)) - 1]
    if settings.min_p > least_weight:
        weight_of_last_needed = np.sort(weights)[-fewest:][0] if fewest > 1 else 1
        least_weight = min(settings.min_p, weight_of_last_needed)
    is_kept = weights >= least_weight if least_weight else weights > 0
    kept = Candidates(ids[is_kept], weights[is_kept])
    return _most_typical(kept, settings.typical_p, fewest) if settings.typical_p < 1 else kept


def _heated(scores: np.ndarray, settings: Settings, fewest: int) -> tuple[Candidates, float]:
    """Temperature and top-k. Also the sum of the weights, which counts tokens too unlikely to be listed."""
    coldness = np.float32(coldness_of(settings))
    if settings.top_k > 0:
        ids = top_ids(scores, max(settings.top_k, fewest))
        values = scores[ids]
        weights = np.exp((values - values.max()) * coldness)
        return Candidates(ids, weights), float(weights.sum())
    exponents = (scores - scores.max()) * coldness
    weights = np.exp(exponents.clip(LOWEST_EXPONENT))
    total = weights.sum()
    floor: float = LOWEST_EXPONENT
    if fewest == 1:  # tokens under this floor cannot reach the nucleus, even all together
        floor = math.log(max((1 - settings.top_p) * total / len(scores), SMALLEST_WEIGHT))
    ids = (exponents >= min(floor, 0)).nonzero()[0]
    return Candidates(ids, weights[ids]), float(total)


def _most_typical(among: Candidates, mass: float, fewest: int) -> Candidates:
    shares = among.weights / among.weights.sum()
    logs = np.log(shares)
    distances = np.abs(logs - (shares * logs).sum())  # of each token's surprise from the mean
    order = distances.argsort()
    count = shares[order].cumsum(dtype=np.float64).searchsorted(mass) + 1
    last = order[min(max(count, fewest), len(order)) - 1]
    is_kept = distances <= distances[last]
    return Candidates(among.ids[is_kept], among.weights[is_kept])


def race(among: Candidates, bits: int | np.ndarray) -> np.ndarray:
    """Each token's speed: its weight over an exponential time of its own. The fastest is a fair draw.

    A token's time depends on `bits` and its id alone, so a guess at the weights can often foresee the winner.
    Many races run at once if the arrays have a row for each.
    """
    state = among.ids.astype(np.uint64) * GOLDEN + np.uint64(bits)
    for shift, factor in MIXERS:
        state ^= state >> shift
        state *= factor
    uniform = ((state >> np.uint64(64 - FRACTION_BITS)) + 0.5) * 2.0**-FRACTION_BITS
    return among.weights / -np.log(uniform)


def draw(among: Candidates, bits: int) -> int:
    winner = race(among, bits).argmax() if len(among.ids) > 1 else 0
    return int(among.ids[winner])
