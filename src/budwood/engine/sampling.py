"""From one row of scores to a token. Filters have transformers' meaning and order."""

import hashlib
import math
from typing import NamedTuple

import numpy as np

from budwood.settings import Settings

FOLDS = 64
LOWEST = np.finfo(np.float32).min
GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # these are SplitMix64's constants
MIXERS = ((np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB)))


class Score(NamedTuple):
    """Log-probabilities under the model itself, before any penalty or filter."""

    logprob: float
    top: tuple[tuple[int, float], ...]  # (token id, log-probability), likeliest first


def random_bits(seed: int, sequence: int, position: int) -> int:
    """64 bits that depend on nothing else, so a request's draws are the same in any batch."""
    return int.from_bytes(hashlib.blake2b(b"%d %d %d" % (seed, sequence, position), digest_size=8).digest())


def top_ids(scores: np.ndarray, count: int) -> np.ndarray:
    """In ascending order, the ids of the `count` highest scores, and of any that tie with the last."""
    width = len(scores) // FOLDS
    if count >= len(scores):
        return np.arange(len(scores))
    # At least `count` scores reach the count-th highest of the folded maxima, which are quick to find.
    maxima = scores[: FOLDS * width].reshape(FOLDS, width).max(axis=0) if 2 * count <= width else scores.copy()
    maxima.partition(-count)
    ids = (scores >= max(maxima[-count], LOWEST)).nonzero()[0]  # banned tokens need not tie
    if len(ids) <= count:
        return ids
    values = scores[ids]
    return ids[values >= np.partition(values, -count)[-count]]


def ranked_ids(scores: np.ndarray, count: int) -> np.ndarray:
    ids = top_ids(scores, count)
    return ids[(-scores[ids]).argsort(kind="stable")[:count]]


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted.clip(-80)).sum())


def score(logprobs: np.ndarray, token: int, alternatives: int) -> Score:
    ids = ranked_ids(logprobs, alternatives) if alternatives else np.zeros(0, int)
    return Score(float(logprobs[token]), tuple(zip(ids.tolist(), logprobs[ids].tolist(), strict=True)))


def candidates(scores: np.ndarray, settings: Settings, fewest: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The ids that the filters leave, ascending, and their relative probabilities. The highest of those is 1."""
    coldness = np.float32(min(1 / settings.temperature, 1e30))
    if settings.top_k > 0:
        ids = top_ids(scores, max(settings.top_k, fewest))
        values = scores[ids]
        weights = np.exp((values - values.max()) * coldness)
        total = weights.sum()
    else:
        exponents = (scores - scores.max()) * coldness
        weights = np.exp(exponents.clip(-80))  # the bound keeps slow subnormals away
        total = weights.sum()
        # Tokens under this floor cannot reach the nucleus, even all together.
        floor = math.log(max((1 - settings.top_p) * total / len(scores), 1e-34)) if fewest == 1 else -80
        ids = (exponents >= min(floor, 0)).nonzero()[0]
        weights = weights[ids]
    least = 0.0
    if settings.top_p < 1:
        descending = np.sort(weights)[::-1]
        kept = int(descending.cumsum(dtype=np.float64).searchsorted(settings.top_p * float(total))) + 1
        least = descending[min(max(kept, fewest), len(weights)) - 1]
    if settings.min_p > least:
        least = min(settings.min_p, np.sort(weights)[-fewest:][0] if fewest > 1 else 1)
    keep = weights >= least if least else weights > 0
    ids, weights = ids[keep], weights[keep]
    if settings.typical_p < 1:
        shares = weights / weights.sum()
        logs = np.log(shares)
        distances = np.abs(logs - (shares * logs).sum())
        order = distances.argsort()
        kept = shares[order].cumsum(dtype=np.float64).searchsorted(settings.typical_p) + 1
        keep = distances <= distances[order[min(max(kept, fewest), len(order)) - 1]]
        ids, weights = ids[keep], weights[keep]
    return ids, weights


def race(ids: np.ndarray, weights: np.ndarray, bits: int) -> np.ndarray:
    """Each token's weight over an exponential time of its own. The highest is a fair draw.

    A token's time depends on `bits` and its id alone, so a guess at the weights can often foresee the winner.
    """
    state = ids.astype(np.uint64) * GOLDEN + np.uint64(bits)
    for shift, factor in MIXERS:
        state ^= state >> shift
        state *= factor
    return weights / -np.log(((state >> np.uint64(12)) + 0.5) * 2.0**-52)


def draw(
    scores: np.ndarray, settings: Settings, bits: int, listed: np.ndarray | None = None
) -> tuple[int, np.ndarray, np.ndarray]:
    """A token, with the candidates and their weights. `listed` are the scores' ids, ascending, if not all are there."""
    ids, weights = candidates(scores, settings)
    ids = ids if listed is None else listed[ids]
    return int(ids[race(ids, weights, bits).argmax() if len(ids) > 1 else 0]), ids, weights
