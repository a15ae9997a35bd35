"""From one row of scores to a token. Filters have transformers' meaning and order."""

import hashlib
import math
from typing import NamedTuple

import numpy as np

from budwood.errors import RequestError
from budwood.settings import Settings

FOLDS = 64  # `top_ids` first takes the maximum of this many scores at a time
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


class Candidates(NamedTuple):
    ids: np.ndarray  # ascending
    weights: np.ndarray  # relative probabilities


def random_bits(seed: int, sequence: int, position: int) -> int:
    """64 bits that depend on nothing else, so a request's draws are the same in any batch."""
    return int.from_bytes(hashlib.blake2b(b"%d %d %d" % (seed, sequence, position), digest_size=8).digest())


def check_finite(scores: np.ndarray) -> int:
    """Gives the place of the highest score."""
    best = int(scores.argmax())
    if scores[best] == -np.inf:
        raise RequestError(NO_TOKEN_LEFT)
    if not abs(scores[best]) < LARGEST_SANE_SCORE:
        raise RequestError("The model's scores overflow. Check the adapter's weights and the request's penalties.")
    return best


def top_ids(scores: np.ndarray, count: int) -> np.ndarray:
    """In ascending order, the ids of the `count` highest scores, and of any that tie with the last."""
    if count >= len(scores):
        return np.arange(len(scores))
    # At least `count` scores reach the count-th highest of the folded maxima, which are quick to find.
    width = len(scores) // FOLDS
    maxima = scores[: FOLDS * width].reshape(FOLDS, width).max(axis=0) if 2 * count <= width else scores.copy()
    maxima.partition(-count)
    ids = (scores >= max(maxima[-count], LOWEST_FINITE)).nonzero()[0]  # banned tokens need not tie
    if len(ids) <= count:
        return ids
    values = scores[ids]
    return ids[values >= np.partition(values, -count)[-count]]


def ranked_ids(scores: np.ndarray, count: int) -> np.ndarray:
    ids = top_ids(scores, count)
    return ids[(-scores[ids]).argsort(kind="stable")[:count]]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted.clip(LOWEST_EXPONENT)).sum())


def score(logprobs: np.ndarray, token: int, alternatives: int) -> PackedScore:
    if not alternatives:
        return PackedScore(float(logprobs[token]), b"")
    ids = ranked_ids(logprobs, alternatives)
    top = np.empty(len(ids), ALTERNATIVE)
    top["token"] = ids
    top["logprob"] = logprobs[ids]
    return PackedScore(float(logprobs[token]), top.tobytes())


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
    coldness = np.float32(min(1 / settings.temperature, LARGEST_COLDNESS))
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


def race(among: Candidates, bits: int) -> np.ndarray:
    """Each token's speed: its weight over an exponential time of its own. The fastest is a fair draw.

    A token's time depends on `bits` and its id alone, so a guess at the weights can often foresee the winner.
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
