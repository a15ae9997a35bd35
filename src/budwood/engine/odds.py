"""What a guess costs and what it is likely to gain, both measured while the engine runs."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from budwood.backends.interface import Chunk
from budwood.engine.runner import Cache
from budwood.engine.sequences import Sequence
from budwood.engine.step_times import StepTimes, rounded

LONG_STEP_ROWS = 24  # from here on arithmetic, and not memory, bounds a step
NEW_TIMING_WEIGHT = 0.3  # in the running means of seconds
ROWS_A_STEP_IS_WORTH = 6  # assumed until a long step has been timed
HIDDEN_SHARE = 0.6  # of a short step: it waits for memory so long, and the arithmetic of more rows hides behind that
HIDDEN_ROW_COST = 0.4  # of a full row's
GUESS_OVERHEAD = 1.4  # a guess costs its row, and also its drafting, its logits and its draw

PRIOR_TRIES = 4  # a kind's prior counts as this many guesses
KIND_MEMORY = 0.99  # what is left of a kind's counts after each new guess
RECENT_MEMORY = 0.97  # the same for the hit rate over all kinds
IDLE_MEMORY = 0.998  # the same after each step in which no guess was made
HOPELESS_HIT_RATE = 0.06  # under it, guessing from successors costs more than it saves


def _running_mean(mean: float, value: float) -> float:
    return mean + (value - mean) * NEW_TIMING_WEIGHT if mean else value


class RowCosts:
    """The price of one more row in a step, in tokens that the step would give anyway."""

    def __init__(self, second_row_share: float) -> None:
        """See `Runner.second_row_share`."""
        self._second_row_share = second_row_share
        self._row_seconds = 0.0
        self._step_seconds = 0.0  # of a step that only decodes
        self._hidden_rows = 0  # for each sequence
        self.break_even_chance = 1.0  # a guess that is less likely than this does not pay for a full row
        self._step_times = StepTimes()
        self._step = 0

    def time_step(self, chunks: list[Chunk[Cache]], seconds: float) -> None:
        self._step += 1
        self._step_times.record_step(chunks, seconds, self._step)
        sequences = len(chunks)
        rows = sum(chunk.row_count for chunk in chunks)
        guesses = sum(chunk.guessed_rows for chunk in chunks)
        if rows >= LONG_STEP_ROWS:
            self._row_seconds = _running_mean(self._row_seconds, seconds / rows)
        only_decodes = rows - guesses == sequences
        if only_decodes and guesses <= sequences * self._hidden_rows + 1:
            self._step_seconds = _running_mean(self._step_seconds, seconds)
        step_seconds = self._step_seconds or seconds
        row_seconds = self._row_seconds or step_seconds / ROWS_A_STEP_IS_WORTH
        rows_behind_the_wait = int(HIDDEN_SHARE * step_seconds / row_seconds / sequences)
        self._hidden_rows = 0 if self._second_row_share else max(0, rows_behind_the_wait - 1)
        self.break_even_chance = max(GUESS_OVERHEAD * row_seconds * sequences / step_seconds, self._second_row_share)

    @property
    def can_pay(self) -> bool:
        return self.pays(chance=1.0, earlier_guesses=0)

    def pays(self, chance: float, earlier_guesses: int) -> bool:
        cost = HIDDEN_ROW_COST if earlier_guesses < self._hidden_rows else 1
        return chance >= self.break_even_chance * cost

    def drafts_pay(self, running: list[Sequence], expected_tokens: float) -> bool:
        """Whether the next step gives more tokens a second with its drafts than without, by the times of such steps.

        `pays` takes every row to cost the same. But a second row can be dear, as where it needs another kernel.
        """
        steps = self._step_times.curve_of(running, self._step)
        if not steps or any(sequence.pending_tokens != 1 for sequence in running):
            return True
        sequences = len(running)
        rows = sequences + rounded(sum(len(sequence.draft) for sequence in running))
        return (sequences + expected_tokens) / steps.seconds(rows) > sequences / steps.seconds(sequences)


@dataclass
class _Counts:
    right: float = 0
    tried: float = 0


class HitRates:
    """How often each kind of guess has been right of late."""

    def __init__(self) -> None:
        self._by_kind: dict[Hashable, _Counts] = defaultdict(_Counts)
        self._overall = 2 * HOPELESS_HIT_RATE

    @property
    def is_hopeless(self) -> bool:
        return self._overall <= HOPELESS_HIT_RATE

    def chance(self, kind: Hashable, prior: float) -> float:
        counts = self._by_kind[kind]
        return (counts.right + PRIOR_TRIES * prior) / (counts.tried + PRIOR_TRIES)

    def fade(self) -> None:
        """Each kind's chance moves a little towards its prior."""
        for counts in self._by_kind.values():
            counts.right *= IDLE_MEMORY
            counts.tried *= IDLE_MEMORY

    def count(self, kind: Hashable, was_right: bool) -> None:
        hit = float(was_right)
        self._overall = RECENT_MEMORY * self._overall + (1 - RECENT_MEMORY) * hit
        counts = self._by_kind[kind]
        counts.right = KIND_MEMORY * counts.right + hit
        counts.tried = KIND_MEMORY * counts.tried + 1
