"""How far the draft model guesses before one step: as far as gives the most tokens a second.

The best fixed depth gives a rate. That rate prices time in tokens, and a pass of the draft model, or a guess's row, is
taken if the tokens that it is likely to give exceed its price.
"""

from collections.abc import Sequence
from itertools import accumulate

from budwood.engine.step_times import Curve

MAX_DEPTH = 8
LEAST_GAIN = 1.1  # the guesses that need no model give nearly as much, and times that were never taken flatter


class Depth:
    def __init__(self, *, steps: Curve, passes: Curve, sequences: int, guessing: int, hit_rate: float) -> None:
        """`guessing` of the step's `sequences` take guesses, of which `hit_rate` are right."""
        self._steps = steps
        self._passes = passes
        # The tokens that 1, 2, ... more guesses add to a sequence whose guesses so far are right
        self._gains = list(accumulate(hit_rate**depth for depth in range(1, MAX_DEPTH + 1)))
        pass_seconds = passes.seconds(guessing)
        plain_rate = sequences / steps.seconds(sequences)
        rates = [
            (sequences + guessing * gain) / (steps.seconds(sequences + guessing * depth) + depth * pass_seconds)
            for depth, gain in enumerate(self._gains, 1)
        ]
        self._rate = max(rates) if max(rates) > LEAST_GAIN * plain_rate else plain_rate  # tokens a second
        self.seconds_saved = (1 / plain_rate - 1 / self._rate) * sequences / guessing  # for each guessing one's token

    def worth_a_pass(self, chances: Sequence[float], rows: int) -> int:
        """How many sequences are worth another guess. `chances`, which fall, are that their guesses so far are right.

        It looks several passes ahead, since a second row can be dear where the next few are free.
        """
        step_seconds = self._steps.seconds(rows)
        best_count = 0
        best_profit = 0.0
        for count, chance in enumerate(accumulate(chances), 1):
            pass_seconds = self._passes.seconds(count)
            for depth, gain in enumerate(self._gains, 1):
                seconds = depth * pass_seconds + self._steps.seconds(rows + depth * count) - step_seconds
                profit = chance * gain - self._rate * seconds
                if profit > best_profit:
                    best_count = count
                    best_profit = profit
        return best_count

    def least_chance(self, chances: Sequence[float], rows: int) -> float:
        """Of guesses that are made, those at least this likely are worth adding to `rows` rows."""
        falling = sorted(chances, reverse=True)
        gains = accumulate(falling, initial=0.0)
        profits = [gain - self._rate * self._steps.seconds(rows + count) for count, gain in enumerate(gains)]
        best_count = profits.index(max(profits))
        return falling[best_count - 1] if best_count else float("inf")
