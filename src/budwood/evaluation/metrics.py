"""The scores, and which of them suit the data.

A score is worked out from sums of what it counts in each row. So it can be had for any resample of the rows.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from sacrebleu.metrics import CHRF

from budwood.errors import BudwoodError
from budwood.evaluation.answers import as_json, by_value
from budwood.evaluation.cases import Attempt, Case

MAX_LABELS = 200
SHORT_WORDS = 4  # an answer up to this length can be expected word for word
SHORT_CHARACTERS = 40  # the same, also for scripts with no spaces
OTHER_LABEL = "(other)"  # stands for every answer that is no label
NOT_COUNTED = (0, 0)  # for a row to which a share does not apply
_CHRF = CHRF()


class Observation(NamedTuple):
    case: Case
    attempt: Attempt
    of_base: Attempt | None


def _ratio(totals: np.ndarray) -> np.ndarray:
    return totals[:, 0] / totals[:, 1]


@dataclass(frozen=True)
class Metric:
    name: str
    title: str
    count: Callable[[Observation], Sequence[float]]
    value: Callable[[np.ndarray], np.ndarray] = _ratio  # from [samples, counts] to [samples]. NaN if no row counts.
    is_share: bool = True  # from 0 to 1
    sign: int = 1  # -1 where lower is better


def _loss(seen: Observation) -> Sequence[float]:
    return -seen.attempt.reference_logprob, seen.attempt.reference_tokens


def _exact_match(seen: Observation) -> Sequence[float]:
    answer = seen.attempt.answer
    reference = seen.case.reference
    if not reference:
        return NOT_COUNTED
    if reference.calls or answer.calls:
        return answer.has_calls_of(reference), 1
    expected = as_json(reference.text)
    if expected is None:
        return answer.text == reference.text, 1
    return by_value(as_json(answer.text)) == by_value(expected), 1


def _field_match(seen: Observation) -> Sequence[float]:
    expected = as_json(seen.case.reference.text) if seen.case.reference else None
    if not isinstance(expected, dict):
        return NOT_COUNTED
    given = as_json(seen.attempt.answer.text)
    if not isinstance(given, dict):
        return 0, len(expected)
    return sum(key in given and by_value(given[key]) == by_value(expected[key]) for key in expected), len(expected)


def _tool_calls(seen: Observation) -> Sequence[float]:
    """Where the reference calls nothing, neither should the answer."""
    return (seen.attempt.answer.has_calls_of(seen.case.reference), 1) if seen.case.reference else NOT_COUNTED


def _tool_names(seen: Observation) -> Sequence[float]:
    if not seen.case.reference:
        return NOT_COUNTED
    own, expected = (sorted(call.name for call in one.calls) for one in (seen.attempt.answer, seen.case.reference))
    return own == expected, 1


def _accuracy(seen: Observation) -> Sequence[float]:
    return (seen.attempt.answer.label == seen.case.reference.label, 1) if seen.case.reference else NOT_COUNTED


def _label_counts(labels: dict[str, int], seen: Observation) -> Sequence[float]:
    """For each label, F1's numerator. Then its denominator."""
    counts = [0.0] * (2 * len(labels))
    if seen.case.reference:
        expected = labels[seen.case.reference.label]
        given = labels.get(seen.attempt.answer.label)
        counts[len(labels) + expected] += 1
        if given is not None:
            counts[len(labels) + given] += 1
        if given == expected:
            counts[expected] = 2
    return counts


def _macro_f1(totals: np.ndarray) -> np.ndarray:
    """Over the labels that occur."""
    numerators, denominators = np.hsplit(totals, 2)
    return (numerators / denominators.clip(1)).sum(axis=1) / (denominators > 0).sum(axis=1)


def _character_ngrams(seen: Observation) -> Sequence[float]:
    """sacrebleu's own bootstrap is built on these two methods too. The first count is of the rows."""
    reference = seen.case.reference
    if not reference or reference.calls:
        return [0] * (1 + 3 * _CHRF.order)
    [counts] = _CHRF._extract_corpus_statistics([seen.attempt.answer.shown], [[reference.text]])
    return [1, *counts]


def _chrf(totals: np.ndarray) -> np.ndarray:
    scores = [_CHRF._compute_score_from_stats(counts).score if rows else np.nan for rows, *counts in totals.tolist()]
    return np.array(scores) / 100


def _margin(attempt: Attempt) -> float:
    return attempt.reference_logprob - attempt.rejected_logprob


def _wins(margin: float) -> Sequence[float]:
    """A tie counts half."""
    return (np.sign(margin) + 1) / 2, 1


def _preference(seen: Observation) -> Sequence[float]:
    return _wins(_margin(seen.attempt)) if seen.case.has_rejected else NOT_COUNTED


def _reward(seen: Observation) -> Sequence[float]:
    if not seen.case.has_rejected or not seen.of_base:
        return NOT_COUNTED
    return _wins(_margin(seen.attempt) - _margin(seen.of_base))


LOSS = Metric("loss", "loss", _loss, is_share=False, sign=-1)
EXACT_MATCH = Metric("exact_match", "exact match", _exact_match)
FIELD_MATCH = Metric("field_match", "fields", _field_match)
ACCURACY = Metric("accuracy", "accuracy", _accuracy)
CHARACTER_F = Metric("chrf", "chrF", _character_ngrams, _chrf)
TOOL_CALLS = Metric("tool_calls", "tool calls", _tool_calls)
TOOL_NAMES = Metric("tool_names", "tool names", _tool_names)
PREFERENCE = Metric("preference_accuracy", "preference", _preference)
REWARD = Metric("reward_accuracy", "reward", _reward)


def _is_short(text: str) -> bool:
    return len(text.split()) <= SHORT_WORDS and len(text) <= SHORT_CHARACTERS


def find_labels(cases: Sequence[Case]) -> dict[str, str]:
    """Each as it is compared, and as it is first spelt. Empty unless they are a label column's, or few and short."""
    references = [case.reference for case in cases if case.reference]
    labels: dict[str, str] = {}
    for reference in references:
        labels.setdefault(reference.label, reference.text)
    if len(labels) > MAX_LABELS or any(one.calls or as_json(one.text) is not None for one in references):
        return {}
    are_short = all(map(_is_short, labels))
    each_recurs = 2 * len(labels) <= len(references)  # on average
    are_labels = any(case.is_label for case in cases) or (are_short and each_recurs)
    return dict(sorted(labels.items())) if are_labels else {}


def label_metrics(labels: dict[str, str]) -> list[Metric]:
    places = {label: place for place, label in enumerate(labels)}
    return [ACCURACY, Metric("macro_f1", "macro-F1", partial(_label_counts, places), _macro_f1)]


def suitable_metrics(cases: Sequence[Case]) -> list[Metric]:
    """The first is the best to rank by."""
    references = [case.reference for case in cases if case.reference]
    if not references:
        return [LOSS] if any(case.is_whole_text for case in cases) else []
    texts = [reference.text for reference in references if not reference.calls]
    values = [value for value in map(as_json, texts) if value is not None]
    metrics = [PREFERENCE, REWARD] if any(case.has_rejected for case in cases) else []
    if len(texts) < len(references):
        metrics += [TOOL_CALLS, TOOL_NAMES, EXACT_MATCH, *([CHARACTER_F] if texts else [])]
    elif labels := find_labels(cases):
        metrics += [*label_metrics(labels), EXACT_MATCH]
    elif 2 * len(values) > len(texts):
        metrics += [EXACT_MATCH, *([FIELD_MATCH] if any(isinstance(value, dict) for value in values) else [])]
    elif 2 * sum(map(_is_short, texts)) > len(texts):
        metrics += [EXACT_MATCH, CHARACTER_F]
    else:
        metrics += [CHARACTER_F, EXACT_MATCH]
    return [*metrics, LOSS]


def own_metric(name: str) -> Metric:
    return Metric(name, name, lambda seen: (seen.attempt.own_score, 1), is_share=False)


def ranked_first(metrics: list[Metric], name: str | None) -> list[Metric]:
    if name is None:
        return metrics
    wanted = name.strip().lower().replace("-", "_")
    chosen = [metric for metric in metrics if metric.name.lower() == wanted]
    if not chosen:
        raise BudwoodError(f"This data has no score {name!r}. It has: {', '.join(one.name for one in metrics)}.")
    return chosen + [metric for metric in metrics if metric not in chosen]


def confusion_table(labels: dict[str, str], observations: Sequence[Observation]) -> dict[str, dict[str, int]]:
    """How often each reference got each answer."""
    table: dict[str, Counter[str]] = {spelling: Counter() for spelling in labels.values()}
    for case, attempt, _ in observations:
        if case.reference:
            table[labels[case.reference.label]][labels.get(attempt.answer.label, OTHER_LABEL)] += 1
    return {label: dict(counts) for label, counts in table.items()}
