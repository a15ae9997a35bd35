"""How far one model's predictions are from another's."""

import numpy as np

from budwood.engine.sampling import LOWEST_EXPONENT, log_softmax


def divergence(reference: np.ndarray, other: np.ndarray) -> float:
    """Mean KL between rows of logits, over the tokens that both have."""
    size = min(reference.shape[1], other.shape[1])
    pairs = ((log_softmax(p[:size]), log_softmax(q[:size])) for p, q in zip(reference, other, strict=False))
    return max(0.0, float(np.mean([(np.exp(p.clip(LOWEST_EXPONENT)) * (p - q)).sum() for p, q in pairs])))
