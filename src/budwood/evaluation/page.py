"""The report: one page with no scripts and no other files. The template escapes every text."""

from importlib.resources import files

import jinja2

from budwood.evaluation import curve, wording
from budwood.evaluation.metrics import LOSS
from budwood.evaluation.results import Evaluation

ROWS_IN_A_SECTION = 100
MOST_OTHER_ANSWERS = 24  # under each row: with more candidates, the page would grow too large to open


def render_page(evaluation: Evaluation) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    shown = evaluation.finetune or evaluation.winner
    side_by_side = [one for one in (evaluation.base, shown) if one]
    others = [one for one in evaluation.candidates if one.answers and not one.same_as and one not in side_by_side]
    curved = [metric for metric in evaluation.metrics if metric.name in (evaluation.metric, LOSS.name)]
    page = template.render(
        evaluation=evaluation,
        wording=wording,
        frame=curve,
        curves=[curve.draw_curve(evaluation, metric) for metric in curved],
        shown=shown,
        side_by_side=side_by_side,
        others=others if len(others) <= MOST_OTHER_ANSWERS else [],
        sections=_sections(evaluation),
        most_rows=ROWS_IN_A_SECTION,
    )
    return page.encode(errors="backslashreplace").decode()  # a data file may hold lone surrogates


def _sections(evaluation: Evaluation) -> list[tuple[str, list[int]]]:
    """Each has a heading, and indices in the evaluation's rows."""
    fixed, broke = wording.change_verbs(evaluation)
    sign = evaluation.metrics[0].sign
    unchanged = [index for index, row in enumerate(evaluation.rows) if not row.gain]
    unchanged.sort(key=lambda index: sign * (evaluation.rows[index].score or 0))
    sections = [
        (f"Rows that it {broke}", evaluation.changed_rows(is_better=False)),
        (f"Rows that it {fixed}", evaluation.changed_rows(is_better=True)),
        ("Rows that score as with the base, worst first" if evaluation.base else "Rows, worst first", unchanged),
    ]
    return [(heading, indices) for heading, indices in sections if indices]
