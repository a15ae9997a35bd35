"""The constraint of `allowed_token_ids`."""

from collections.abc import Sequence

import numpy as np


class AllowedTokens:
    def __init__(self, ids: Sequence[int]) -> None:
        self._ids = np.array(ids)

    def restrict(self, scores: np.ndarray) -> None:
        kept = scores[self._ids]
        scores.fill(-np.inf)
        scores[self._ids] = kept

    def advance(self, token: int) -> bool:
        return False

    def fork(self) -> "AllowedTokens":
        return self
