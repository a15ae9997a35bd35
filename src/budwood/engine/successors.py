"""A rough model of an adapter, learnt from its own predictions, for speculation to guess with."""

from budwood.engine.sampling import Candidates

CONTEXT_LENGTHS = (2, 1, 0)  # in tokens
MAX_CONTEXTS = 10_000  # then all are forgotten
LEARNT_AT_ONCE = 12  # the likeliest tokens of one prediction
MAX_SUCCESSORS = 48  # of one context, which then keeps the likelier half


def _context(tokens: list[int], length: int) -> tuple[int, ...]:
    return tuple(tokens[-length:]) if length else ()


class Successors:
    """What was predicted after each recent pair of tokens, after each token, and overall."""

    def __init__(self) -> None:
        self._after: dict[tuple[int, ...], dict[int, float]] = {}  # each successor's sum of probabilities

    def learn(self, tokens: list[int], predicted: Candidates) -> None:
        if len(self._after) > MAX_CONTEXTS:
            self._after.clear()
        likeliest = predicted.weights.argsort()[-LEARNT_AT_ONCE:]
        ids = predicted.ids[likeliest].tolist()
        probabilities = (predicted.weights[likeliest] / predicted.weights.sum()).tolist()
        for length in CONTEXT_LENGTHS:
            context = _context(tokens, length)
            sums = self._after.setdefault(context, {})
            for token, probability in zip(ids, probabilities, strict=True):
                sums[token] = sums.get(token, 0) + probability
            if len(sums) > MAX_SUCCESSORS:
                ranked = sorted(sums.items(), key=lambda item: -item[1])
                self._after[context] = dict(ranked[: MAX_SUCCESSORS // 2])

    def predict(self, tokens: list[int]) -> tuple[dict[int, float], int]:
        """Probabilities, and the length of the longest context that they rest on."""
        probabilities: dict[int, float] = {}
        unassigned = 1.0
        longest = 0
        for length in CONTEXT_LENGTHS:
            sums = self._after.get(_context(tokens, length))
            if not sums:
                continue
            longest = max(longest, length)
            total = sum(sums.values())
            trust = unassigned * total / (total + 1)  # a context seen more often leaves less to the shorter ones
            for token, weight in sums.items():
                probabilities[token] = probabilities.get(token, 0) + trust * weight / total
            unassigned -= trust
        return probabilities, longest
