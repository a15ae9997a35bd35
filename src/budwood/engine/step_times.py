"""How long a model's steps take, by their number of rows. Nothing is assumed of the curve's shape."""

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Hashable
from statistics import median_low
from typing import TYPE_CHECKING

from budwood.backends.interface import Chunk
from budwood.engine.runner import Cache

if TYPE_CHECKING:
    from budwood.engine.sequences import Sequence

SAMPLES_KEPT = 5  # for each number of rows. Their median is used, so one disturbed step changes nothing.
SAMPLES_NEEDED = 2
FRESH_STEPS = 300  # a time that was not taken again for so many steps is forgotten
CONTEXT_UNIT_TOKENS = 512  # steps are timed apart by the tokens that they attend to: under this, twice this, and so on
GUESS_COUNT_BITS = 3  # and by so many leading bits of their number of guesses


def _load(sequences: int, context_tokens: int) -> tuple[int, int]:
    return sequences, (context_tokens // CONTEXT_UNIT_TOKENS).bit_length()


def rounded(guesses: int) -> int:
    """So that a large batch soon meets a number again."""
    unit = 1 << max(0, guesses.bit_length() - GUESS_COUNT_BITS)
    return round(guesses / unit) * unit


class _Timing:
    def __init__(self) -> None:
        self.samples: deque[float] = deque(maxlen=SAMPLES_KEPT)
        self.seconds = 0.0
        self.last_step = 0

    def is_known(self, step: int) -> bool:
        return len(self.samples) >= SAMPLES_NEEDED and step - self.last_step <= FRESH_STEPS

    def add(self, seconds: float, step: int) -> None:
        if step - self.last_step > FRESH_STEPS:
            self.samples.clear()
        self.samples.append(seconds)
        self.seconds = median_low(self.samples)
        self.last_step = step


class Curve:
    """Seconds by rows. Outside what was timed it gives the least that could be, so that those rows get tried."""

    def __init__(self, known: dict[int, float], least_row_seconds: float = 0.0, longest_rows: int = 0) -> None:
        """No step of up to `longest_rows` is quicker than `least_row_seconds` for each row."""
        self._rows = sorted(known)
        self._known = known
        self._least_row_seconds = least_row_seconds
        self._longest_rows = longest_rows

    def __bool__(self) -> bool:
        return bool(self._known)

    def seconds(self, rows: int) -> float:
        known = self._known
        if rows in known:
            return known[rows]
        place = bisect_left(self._rows, rows)
        if place == len(self._rows):
            of_fewer_rows = known[self._rows[-1]] if known else 0.0
            return max(of_fewer_rows, min(rows, self._longest_rows) * self._least_row_seconds)
        above = self._rows[place]
        below = self._rows[place - 1] if place else 0
        seconds_below = known.get(below, 0.0)
        return seconds_below + (known[above] - seconds_below) * (rows - below) / (above - below)


class StepTimes:
    """A `load` is whatever else decides a step's time. `step` counts the engine's steps."""

    def __init__(self) -> None:
        self._timings: dict[Hashable, dict[int, _Timing]] = defaultdict(lambda: defaultdict(_Timing))
        self.least_row_seconds = 0.0  # of the step that was quickest for each row
        self.rows_of_least = 0

    def record_step(self, chunks: list[Chunk[Cache]], seconds: float, step: int) -> None:
        """One of the engine's."""
        rows = sum(chunk.row_count for chunk in chunks)
        guesses = sum(chunk.guessed_rows for chunk in chunks)
        if rows - guesses == len(chunks):
            load = _load(len(chunks), context_tokens=sum(chunk.first_position for chunk in chunks))
            self.record(load, len(chunks) + rounded(guesses), seconds, step)
        else:
            self.record_prompt(rows, seconds)

    def curve_of(self, running: "list[Sequence]", step: int) -> Curve:
        """For a step in which these decode."""
        load = _load(len(running), context_tokens=sum(sequence.computed_tokens for sequence in running))
        return self.curve(load, step)

    def record(self, load: Hashable, rows: int, seconds: float, step: int) -> None:
        self._timings[load][rows].add(seconds, step)
        self.record_prompt(rows, seconds)

    def record_prompt(self, rows: int, seconds: float) -> None:
        """Such a step shows only how cheap a row can be."""
        if not self.rows_of_least or seconds / rows < self.least_row_seconds:
            self.least_row_seconds = seconds / rows
            self.rows_of_least = rows

    def curve(self, load: Hashable, step: int) -> Curve:
        known = {rows: timing.seconds for rows, timing in self._timings[load].items() if timing.is_known(step)}
        return Curve(known, self.least_row_seconds, self.rows_of_least)
