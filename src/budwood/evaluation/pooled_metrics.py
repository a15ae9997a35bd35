"""The scores of classifiers and embedding models."""

from collections.abc import Sequence

import numpy as np

from budwood.evaluation.metrics import LOSS, Metric, Observation

LEAST_VARIANCE = 1e-12


def _label_sets(seen: Observation) -> Sequence[float]:
    """F1's numerator and denominator, over all labels. A logit of 0 or more says that its label applies."""
    decisions = [(logit >= 0, truth > 0.5) for logit, truth in seen.attempt.pairs]
    return 2 * sum(given and true for given, true in decisions), sum(map(sum, decisions))


def _moments(seen: Observation) -> Sequence[float]:
    x, y = np.array(seen.attempt.pairs).T
    return [len(x), x.sum(), y.sum(), x @ x, y @ y, x @ y]


def _correlation(totals: np.ndarray) -> np.ndarray:
    x, y, xx, yy, xy = totals[:, 1:].T / totals[:, 0]
    variances = (xx - x * x) * (yy - y * y)
    return np.where(variances > LEAST_VARIANCE, (xy - x * y) / np.sqrt(variances.clip(LEAST_VARIANCE)), np.nan)


MEAN_LOSS = Metric(LOSS.name, LOSS.title, lambda seen: (seen.attempt.loss, 1), is_share=False, sign=-1)
MICRO_F1 = Metric("micro_f1", "micro-F1", _label_sets)
PEARSON = Metric("pearson", "Pearson", _moments, _correlation, is_share=False)
RECIPROCAL_RANK = Metric("mrr", "MRR", lambda seen: (1 / seen.attempt.rank, 1))
RECALL_AT_1 = Metric("recall_at_1", "recall@1", lambda seen: (seen.attempt.rank == 1, 1))
RECALL_AT_10 = Metric("recall_at_10", "recall@10", lambda seen: (seen.attempt.rank <= 10, 1))
