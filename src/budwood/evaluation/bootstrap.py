"""How far a score could be moved by the luck of the rows. Every candidate gets the same resamples, so they pair."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from budwood.evaluation.metrics import Metric, Observation

RESAMPLES = 2000
RESAMPLES_AT_ONCE = 100  # each takes a number for every row
PERCENTILES = (2.5, 97.5)
# So few rows fall the same way by chance more than one time in twenty, whatever their resamples say.
MOST_DIFFERING_ROWS_BY_CHANCE = 5

Interval = tuple[float, float]


class Estimate(NamedTuple):
    value: float
    resampled: np.ndarray  # [RESAMPLES]. NaN where a resample has no row that counts.
    by_row: np.ndarray  # [rows]. NaN for a row that does not count.

    @property
    def interval(self) -> Interval:
        return _interval(self.resampled)


class Difference(NamedTuple):
    value: float
    interval: Interval
    could_be_chance: bool
    better_rows: int
    worse_rows: int


def estimate(metrics: Sequence[Metric], observations: Sequence[Observation]) -> dict[str, Estimate]:
    """By the metric's name. One that applies to no row is left out."""
    row_count = len(observations)
    counts = [np.array([metric.count(seen) for seen in observations], np.float64) for metric in metrics]
    totals: list[list[np.ndarray]] = [[] for _ in metrics]
    random = np.random.default_rng(0)
    for _ in range(RESAMPLES // RESAMPLES_AT_ONCE):
        times_drawn = random.multinomial(row_count, np.full(row_count, 1 / row_count), RESAMPLES_AT_ONCE)
        for own_totals, own_counts in zip(totals, counts, strict=True):
            own_totals.append(times_drawn @ own_counts)

    estimates = {}
    with np.errstate(invalid="ignore"):
        for metric, own_totals, own_counts in zip(metrics, totals, counts, strict=True):
            [value] = metric.value(own_counts.sum(axis=0, keepdims=True))
            if not np.isnan(value):
                resampled = metric.value(np.vstack(own_totals))
                estimates[metric.name] = Estimate(float(value), resampled, by_row=metric.value(own_counts))
    return estimates


def gains_by_row(metric: Metric, own: Estimate, other: Estimate) -> np.ndarray:
    """Positive where `own` did better."""
    return np.nan_to_num(metric.sign * (own.by_row - other.by_row))


def difference(metric: Metric, own: Estimate, other: Estimate) -> Difference:
    low, high = _interval(own.resampled - other.resampled)
    gains = gains_by_row(metric, own, other)
    has_row_scores = not np.isnan(own.by_row).all()
    few_rows_differ = has_row_scores and np.count_nonzero(gains) <= MOST_DIFFERING_ROWS_BY_CHANCE
    return Difference(
        value=own.value - other.value,
        interval=(low, high),
        could_be_chance=bool(low <= 0 <= high or few_rows_differ),
        better_rows=int((gains > 0).sum()),
        worse_rows=int((gains < 0).sum()),
    )


def _interval(resampled: np.ndarray) -> Interval:
    low, high = np.nanpercentile(resampled, PERCENTILES)
    return float(low), float(high)
