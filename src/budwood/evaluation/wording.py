"""An evaluation in words and formatted numbers, for the terminal and the page alike."""

from collections import defaultdict
from collections.abc import Iterator

from budwood.api import Kind
from budwood.evaluation.bootstrap import Difference, Interval
from budwood.evaluation.metrics import OTHER_LABEL, Metric
from budwood.evaluation.results import CandidateResult, Evaluation

LISTED_NAMES = 6
LISTED_CAUSES = 5


def score(metric: Metric, value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1%}" if metric.is_share else f"{value:.3f}"


def interval(metric: Metric, bounds: Interval) -> str:
    return " to ".join(score(metric, bound) for bound in bounds)


def _change(metric: Metric, value: float) -> str:
    return f"{100 * value:+.1f}" if metric.is_share else f"{value:+.3f}"


def _difference(metric: Metric, found: Difference) -> str:
    unit = " points" if metric.is_share else ""
    low, high = (_change(metric, bound) for bound in found.interval)
    return f"{_change(metric, found.value)}{unit} (95% interval {low} to {high})"


def _compares_formats(evaluation: Evaluation) -> bool:
    return len({candidate.quantize for candidate in evaluation.candidates if not candidate.error}) > 1


def title(evaluation: Evaluation, candidate: CandidateResult) -> str:
    return f"{candidate.name} as {candidate.quantize}" if _compares_formats(evaluation) else candidate.name


def remark(evaluation: Evaluation, candidate: CandidateResult) -> str:
    """For its row of the table."""
    if candidate.error:
        return "failed"
    if candidate is evaluation.winner:
        return "best"
    if candidate.same_as:
        return f"same as {candidate.same_as}"
    return "within chance" if candidate.versus_best and candidate.versus_best.could_be_chance else ""


def change_verbs(evaluation: Evaluation) -> tuple[str, str]:
    """A row is fixed or broken only where its score is all or nothing."""
    is_all_or_nothing = all(row.score in (0, 1, None) and row.gain in (-1, 0, 1) for row in evaluation.rows)
    return ("fixed", "broke") if is_all_or_nothing else ("improved", "worsened")


def rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count} rows"


def verdict(evaluation: Evaluation) -> Iterator[str]:
    metric = evaluation.metrics[0]
    winner = evaluation.winner
    value = score(metric, winner.scores[metric.name])
    yield f"Best: {title(evaluation, winner)}, with {metric.title} {value} on {rows(len(evaluation.rows))}."
    yield from _against_base(evaluation)

    rivals = [one for one in evaluation.candidates if one.versus_best and not one.same_as and not one.is_base]
    near = [
        one.name
        for one in rivals
        if one.quantize == winner.quantize and one.versus_best and one.versus_best.could_be_chance
    ]
    if near and not winner.is_base:
        yield f"Its lead over {_listed(near)} could be chance."
    for other in evaluation.candidates:
        if other.name == winner.name and other.versus_best:
            chance = ", which could be chance" if other.versus_best.could_be_chance else ""
            yield f"As {other.quantize} it scores {_difference(metric, other.versus_best)}{chance}."


def _against_base(evaluation: Evaluation) -> Iterator[str]:
    finetune = evaluation.finetune
    if not finetune:
        yield "No fine-tune could be scored."
        return
    found = finetune.versus_base
    if not found:
        has_no_base = not any(candidate.is_base for candidate in evaluation.candidates)
        if has_no_base and evaluation.kind is not Kind.CLASSIFIER:  # whose base has no head to compare with
            yield "A whole model does not name its base. To compare with it, give --base."
        return
    metric = evaluation.metrics[0]
    subject = "It" if finetune is evaluation.winner else f"The best fine-tune, {title(evaluation, finetune)},"
    if found.could_be_chance:
        yield f"{subject} differs from the base by {_difference(metric, found)}, which could be chance."
    else:
        relation = "better" if metric.sign * found.value > 0 else "worse"
        yield f"{subject} is {relation} than the base: {_difference(metric, found)}."
    fixed, broke = change_verbs(evaluation)
    if any(row.score is not None for row in evaluation.rows):  # a correlation has no value for one row
        yield f"It {fixed} {rows(found.better_rows)} and {broke} {found.worse_rows}."


def warnings(evaluation: Evaluation) -> Iterator[str]:
    for candidate in evaluation.candidates:
        if candidate.error:
            yield f"{candidate.name} as {candidate.quantize} has no scores. {candidate.error}"
    if evaluation.failed_rows:
        yield f"Every candidate's scores leave out {rows(len(evaluation.failed_rows))} that failed."
    places_by_cause = defaultdict(list)
    for row in evaluation.failed_rows:
        cause = row.error.replace(row.place, "It")
        places_by_cause[f"{cause} (with {_listed(row.candidates)})" if row.candidates else cause].append(row.place)
    for cause, places in list(places_by_cause.items())[:LISTED_CAUSES]:
        yield f"{_listed(places)}: {cause}"
    if evaluation.finetune and evaluation.finetune.cut_answers:
        yield (
            f"The limit on length cut {evaluation.finetune.cut_answers} of the answers of"
            f" {title(evaluation, evaluation.finetune)}. They are scored as they stand. --max-new-tokens raises it."
        )


def confusion_rows(candidate: CandidateResult) -> list[list[str]]:
    """With a header: a row for each reference, and a column for each answer."""
    table = candidate.confusion or {}
    answers = [*table, *([OTHER_LABEL] if any(OTHER_LABEL in counts for counts in table.values()) else [])]
    body = [[label, *(str(counts.get(answer, 0)) for answer in answers)] for label, counts in table.items()]
    return [["", *answers], *body]


def _listed(names: list[str]) -> str:
    if len(names) > LISTED_NAMES:
        return f"{', '.join(names[:LISTED_NAMES])} and {len(names) - LISTED_NAMES} more"
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
