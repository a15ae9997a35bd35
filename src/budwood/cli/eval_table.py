"""An evaluation as text for the terminal."""

from collections.abc import Iterator

from budwood.evaluation import wording
from budwood.evaluation.results import CandidateResult, Evaluation

ROWS_SHOWN = 3  # of those fixed, and of those broken
SHOWN_CHARACTERS = 100
MOST_LABELS = 12  # a larger confusion table is left to the report
GAP = "  "


def table_lines(evaluation: Evaluation) -> Iterator[str]:
    ranking, *others = evaluation.metrics
    header = ["", "format", ranking.title, "95% interval", *(metric.title for metric in others), "cut"]
    lines = _aligned([header, *(_cells(evaluation, candidate) for candidate in evaluation.candidates)])
    remarks = ["", *(wording.remark(evaluation, candidate) for candidate in evaluation.candidates)]
    for line, remark in zip(lines, remarks, strict=True):
        yield f"{line}{GAP}{remark}".rstrip()

    shown = evaluation.finetune or evaluation.winner
    if shown.confusion and len(shown.confusion) <= MOST_LABELS:
        yield f"\nWhat {wording.title(evaluation, shown)} answers for each label:"
        yield from _aligned(wording.confusion_rows(shown))
    fixed, broke = wording.change_verbs(evaluation)
    yield from _row_lines(evaluation, fixed, evaluation.changed_rows(is_better=True))
    yield from _row_lines(evaluation, broke, evaluation.changed_rows(is_better=False))
    yield ""
    yield from wording.verdict(evaluation)


def _cells(evaluation: Evaluation, candidate: CandidateResult) -> list[str]:
    ranking = evaluation.metrics[0]
    first, *others = (wording.score(metric, candidate.scores.get(metric.name)) for metric in evaluation.metrics)
    interval = "-" if candidate.error else wording.interval(ranking, candidate.intervals[ranking.name])
    cut = "-" if candidate.error else str(candidate.cut_answers)
    return [candidate.name, candidate.quantize, first, interval, *others, cut]


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    """The first column to the left, and the others to the right."""
    rows = [list(map(printable, row)) for row in rows]
    first_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for first, *cells in rows:
        yield GAP.join([first.ljust(first_width), *map(str.rjust, cells, widths)])


def _row_lines(evaluation: Evaluation, verb: str, indices: list[int]) -> Iterator[str]:
    if not indices or not evaluation.finetune or not evaluation.base:
        return
    yield f"\n{verb.capitalize()}, {min(len(indices), ROWS_SHOWN)} of {len(indices)}:"
    for index in indices[:ROWS_SHOWN]:
        row = evaluation.rows[index]
        prompt = printable(row.prompt)
        yield f"  {row.place:<12}{prompt if len(prompt) <= SHOWN_CHARACTERS else '…' + prompt[-SHOWN_CHARACTERS:]}"
        texts = {
            "reference": row.reference,
            "base": evaluation.base.answers[index],
            "fine-tune": evaluation.finetune.answers[index],
        }
        if any(texts.values()):
            for name, text in texts.items():
                line = printable(text or "")
                yield f"    {name:<10}{line if len(line) <= SHOWN_CHARACTERS else line[:SHOWN_CHARACTERS] + '…'}"


def printable(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return "".join(one if one.isprintable() else ascii(one)[1:-1] for one in " ".join(text.split()))
