"""What a row says that a classifier should give, as a number for each of its outputs."""

import math
import re
from functools import partial
from typing import Any

from budwood.data.conversations import decoded, is_structured
from budwood.data.examples import Example
from budwood.data.pooled_examples import as_number
from budwood.errors import RequestError
from budwood.evaluation.answers import Answer
from budwood.finetunes.classifier import Classifier
from budwood.text.json_text import as_text

DECIMAL_COMMA = re.compile(r"\s*[-+]?\d+,\d+\s*")
THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*")


def read_target(example: Example, classifier: Classifier) -> list[float]:
    """From the first of its cells that fits. For labels, it is 1 where one applies and 0 elsewhere."""
    place = example.row.place
    if not example.targets:
        raise RequestError(f"{place} has no label. Name its column with --column label=NAME.")
    for cell in example.targets:
        if target := _read_cell(cell, classifier, place):
            return target
    found = f"{place} has the label {example.targets[0]!r:.60}"
    if classifier.gives_values:
        raise RequestError(f"{found}, where a number is needed for each of the model's {classifier.dimensions}.")
    hint = "" if classifier.has_named_labels else " A recipe's `labels` can name them."
    raise RequestError(f"{found}, and the model has {', '.join(classifier.labels):.200}.{hint}")


def read_value(cell: Any, place: str) -> float | None:
    """A measure, and not a label's number, so a comma in it is a decimal one."""
    if isinstance(cell, str) and DECIMAL_COMMA.fullmatch(cell):
        if THOUSANDS.fullmatch(cell):
            raise RequestError(f"{place} has {cell!r}, whose comma may mark thousands. Write decimals with a point.")
        cell = cell.replace(",", ".")
    return _finite_number(cell)


def is_value(cell: Any) -> bool:
    return _finite_number(cell) is not None or bool(DECIMAL_COMMA.fullmatch(str(cell)))


def _finite_number(cell: Any) -> float | None:
    number = as_number(cell)
    return number if number is not None and math.isfinite(number) else None


def _read_cell(cell: Any, classifier: Classifier, row_place: str) -> list[float] | None:
    items = decoded(cell, "the labels") if is_structured(cell) else [cell]
    if not isinstance(items, list):
        return None
    read = partial(read_value, place=row_place) if classifier.gives_values else _finite_number
    numbers = [number for number in map(read, items) if number is not None]
    has_one_for_each = len(numbers) == len(items) == classifier.dimensions
    if classifier.gives_values:
        return numbers if has_one_for_each else None
    if has_one_for_each and set(numbers) <= {0, 1} and not classifier.chooses_one:
        return numbers
    places = [_place(item, classifier) for item in items]
    if places == [None] and isinstance(cell, str) and not classifier.chooses_one:
        places = [_place(name, classifier) for name in re.split(r"[,;|]", cell)]
    if None in places or (classifier.chooses_one and len(places) != 1):
        return None
    return [float(place in places) for place in range(classifier.dimensions)]


def _place(item: Any, classifier: Classifier) -> int | None:
    """Of a label that is given by its name or its number."""
    spelt = Answer(as_text(item).strip()).label
    named = (place for place, label in enumerate(classifier.labels) if Answer(label).label == spelt)
    number = _finite_number(item)
    numbered = int(number) if number is not None and number in range(classifier.dimensions) else None
    return next(named, numbered)
