"""Where the marks of a score's curve over the candidates go, in the units of its SVG."""

import math
from pathlib import PurePath
from typing import NamedTuple

from budwood.evaluation import wording
from budwood.evaluation.metrics import LOSS, Metric
from budwood.evaluation.results import CandidateResult, Evaluation

WIDTH = 520
HEIGHT = 270
LEFT = 58
RIGHT = WIDTH - 14
TOP = 14
BOTTOM = HEIGHT - 32
SCORE_TICKS = 5  # about
MOST_NAMES = 10  # under the axis
LONGEST_NAME = 16
FAR_LOSS_FACTOR = 2  # a base whose loss is so many times the others' would flatten their curve


class Point(NamedTuple):
    x: float
    y: float
    low_y: float
    high_y: float
    hint: str
    is_best: bool


class Series(NamedTuple):
    quantize: str
    points: list[Point]
    line: list[Point]  # the checkpoints among them
    base_y: float | None


class Tick(NamedTuple):
    position: float
    text: str


class Curve(NamedTuple):
    title: str
    series: list[Series]
    name_ticks: list[Tick]
    score_ticks: list[Tick]


def draw_curve(evaluation: Evaluation, metric: Metric) -> Curve:
    scored = [candidate for candidate in evaluation.candidates if metric.name in candidate.scores]
    title = metric.title
    bases = [one for one in scored if one.is_base]
    tuned = [one for one in scored if not one.is_base]
    highest = max((one.scores[metric.name] for one in tuned), default=math.inf)
    if metric is LOSS and bases and bases[0].scores[metric.name] > FAR_LOSS_FACTOR * highest:
        title += f" (the base's is {wording.score(metric, bases[0].scores[metric.name])})"
        scored = tuned
    ticks = _round_values([bound for one in scored for bound in (*one.intervals[metric.name], one.scores[metric.name])])
    steps = {one.name: one.step for one in evaluation.candidates if not one.is_base}
    width = (RIGHT - LEFT) / max(len(steps), 1)
    x_of = {name: round(LEFT + (place + 0.5) * width, 1) for place, name in enumerate(steps)}

    def y_of(value: float) -> float:
        return round(BOTTOM - (value - ticks[0]) / (ticks[-1] - ticks[0]) * (BOTTOM - TOP), 1)

    def point(candidate: CandidateResult) -> Point:
        value = candidate.scores[metric.name]
        low, high = candidate.intervals[metric.name]
        hint = f"{wording.title(evaluation, candidate)}: {wording.score(metric, value)}"
        return Point(x_of[candidate.name], y_of(value), y_of(low), y_of(high), hint, candidate is evaluation.winner)

    series = []
    for quantize in dict.fromkeys(candidate.quantize for candidate in scored):
        own = [candidate for candidate in scored if candidate.quantize == quantize]
        points = [point(candidate) for candidate in own if not candidate.is_base]
        line = [point(candidate) for candidate in own if candidate.step is not None]
        base_y = next((y_of(candidate.scores[metric.name]) for candidate in own if candidate.is_base), None)
        series.append(Series(quantize, points, line, base_y))
    names = [Tick(x_of[name], _short_name(name, step)) for name, step in steps.items()]
    return Curve(
        title=title,
        series=series,
        name_ticks=names[:: math.ceil(len(names) / MOST_NAMES) or 1],
        score_ticks=[Tick(y_of(value), f"{100 * value:g}%" if metric.is_share else f"{value:g}") for value in ticks],
    )


def _short_name(name: str, step: int | None) -> str:
    if step is not None:
        return str(step)
    last_part = PurePath(name).name or name
    return last_part if len(last_part) <= LONGEST_NAME else f"…{last_part[-LONGEST_NAME:]}"


def _round_values(values: list[float]) -> list[float]:
    """Evenly spaced, from the lowest value or below to the highest or above. There are at least two."""
    least_step = (max(values) - min(values) or 1) / SCORE_TICKS
    power = 10 ** math.floor(math.log10(least_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least_step)
    last = math.ceil(max(values) / step)
    first = min(math.floor(min(values) / step), last - 1 if last else 0)
    return [multiple * step for multiple in range(first, max(last, first + 1) + 1)]
