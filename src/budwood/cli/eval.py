"""`budwood eval`."""

import json
import logging
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from budwood.cli.options import (
    ADAPTERS,
    GENERATION,
    LOADING,
    read_generation,
    read_loading,
    read_pairs,
    with_options,
)
from budwood.cli.reading import FORMATS, Columns, Raw, System
from budwood.errors import BudwoodError
from budwood.evaluation import SETTINGS

if TYPE_CHECKING:
    from budwood.evaluation.results import Evaluation

log = logging.getLogger("budwood")

OWN_LOADING = {name: flag for name, flag in LOADING.items() if name not in ("safety", "speculate", "draft")} | {
    "quantize": LOADING["quantize"]._replace(meaning="One or several to compare, such as int8,nf4."),
    "base": LOADING["base"]._replace(meaning="Another copy of the adapters' base, or a whole model's base."),
    "adapter": ADAPTERS["adapter"],
}
PAGE_SUFFIXES = (".html", ".htm")


@with_options(loading=OWN_LOADING, generation={name: GENERATION[name] for name in SETTINGS})
def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="An adapter, a model or a trainer's output folder.")],
    data: Annotated[Path, typer.Argument(metavar="DATA", help=f"Held-out examples: {FORMATS}")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write a page with the answers.")] = None,
    scorer: Annotated[str | None, typer.Option(metavar="FILE.py:FUNCTION", help="Rank by your own score.")] = None,
    metric: Annotated[str | None, typer.Option(metavar="NAME", help="The score to rank by, such as loss.")] = None,
    fail_under: Annotated[
        float | None, typer.Option(metavar="X", help="Exit with 1 if the best fine-tune scores worse than this.")
    ] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="Use only the first rows.")] = None,
    column: Columns = None,
    system: System = None,
    raw: Raw = False,
    *,
    loading: dict[str, Any],
    generation: dict[str, Any],
) -> None:
    """Which checkpoint is best, and is it better than the base?"""
    from budwood.cli.eval_table import table_lines  # these import the engine
    from budwood.evaluation import evaluate as evaluating

    if report:
        _check_report_path(report)
    if fail_under is not None and not math.isfinite(fail_under):
        raise BudwoodError("--fail-under must be a finite number.")
    options, adapters = read_loading(loading)
    evaluation = evaluating.evaluate(
        model,
        data,
        adapters=adapters,
        scorer=scorer,
        metric=metric,
        columns=read_pairs("--column", column),
        system=system,
        raw=raw,
        limit=limit,
        progress=True,
        **options,
        **read_generation(generation),
    )
    print(json.dumps(evaluation.as_json(), indent=2) if as_json else "\n".join(table_lines(evaluation)), flush=True)
    _log_warnings(evaluation)
    if report:
        try:
            report.write_text(evaluation.as_html(), "utf-8")
        except OSError as error:
            raise BudwoodError(f"Cannot write {report}: {error.strerror}.") from error
        log.info("The report is in %s.", report)
    _judge(evaluation, fail_under)


def _check_report_path(path: Path) -> None:
    """Before the work, and so that a slip replaces no data file."""
    if path.suffix.lower() not in PAGE_SUFFIXES:
        raise BudwoodError(f"--report writes a web page, so its name must end in .html, which {path} does not.")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise BudwoodError(f"Cannot write {path}. Does its folder exist?")


def _log_warnings(evaluation: "Evaluation") -> None:
    from budwood.cli.eval_table import printable
    from budwood.evaluation.wording import warnings

    for warning in warnings(evaluation):
        log.warning("Warning: %s", printable(warning))


def _judge(evaluation: "Evaluation", threshold: float | None) -> None:
    finetune = evaluation.finetune
    if not finetune:
        raise BudwoodError("No fine-tune could be scored.")
    metric = evaluation.metrics[0]
    value = finetune.scores[metric.name]
    if threshold is not None and metric.sign * value < metric.sign * threshold:
        hint = " Shares go from 0 to 1." if metric.is_share and threshold > 1 else ""
        raise BudwoodError(f"{finetune.name} has {metric.name} {value:.4g}, which is worse than {threshold:g}.{hint}")
