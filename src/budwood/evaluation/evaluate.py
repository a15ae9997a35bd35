"""`evaluate`: from a trainer's output and a data file to the candidates' scores."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any

from budwood.api import Finetune
from budwood.checkpoints.quantize import read_quantization
from budwood.data.reader import Data, Reader
from budwood.errors import BudwoodError
from budwood.evaluation import SETTINGS
from budwood.evaluation.candidates import find_teams
from budwood.evaluation.exam import Exam
from budwood.evaluation.metrics import Metric, own_metric, ranked_first
from budwood.evaluation.papers import Paper
from budwood.evaluation.pooled_exams import PooledExam, pooled_exam
from budwood.evaluation.ranking import rank
from budwood.evaluation.results import CandidateResult, Evaluation
from budwood.evaluation.running import Runner
from budwood.evaluation.scorers import Scorer
from budwood.options import Name
from budwood.settings import POSITIVE, read_settings, read_value

log = logging.getLogger("budwood")

# No text is served, and a full batch has no spare rows for guesses.
FIXED_OPTIONS = {"safety": "none", "speculate": False, "draft": "none"}


def evaluate(
    model: Name,
    data: Data,
    *,
    adapters: Mapping[str, Name] | None = None,
    quantize: str | Sequence[str] | None = None,
    scorer: str | Callable[..., Any] | None = None,
    metric: str | None = None,
    columns: Mapping[str, str] | None = None,
    system: str | None = None,
    raw: bool = False,
    limit: int | None = None,
    progress: bool = False,
    **options: Any,
) -> Evaluation:
    """`model` is an adapter, a whole model or a trainer's output folder. `data` is a file, or its rows.

    The other options are those of `load`, and the generation settings in `SETTINGS`.
    """
    # What is quick to check comes before any model is loaded.
    settings = read_settings({name: options.pop(name, None) for name in SETTINGS})
    if "max_new_tokens" in settings:
        read_value("max_new_tokens", settings["max_new_tokens"], POSITIVE)
    limit = None if limit is None else read_value("limit", limit, POSITIVE)
    quantisations = _read_quantisations(quantize)
    reader = Reader(data, columns=columns, system=system, raw=raw)
    own_scorer = Scorer(scorer) if scorer else None
    teams = find_teams(model, adapters or {}, options)
    metrics: list[Metric] = []

    def make_exam(first: Finetune) -> Exam | PooledExam:
        if first.readout and settings:
            raise BudwoodError(f"{min(settings)} is for a fine-tune that writes, which {first.name} does not.")
        exam: Exam | PooledExam
        if first.readout:
            exam = pooled_exam(reader, first, scorer=own_scorer, limit=limit)
        else:
            exam = Exam(reader, first, settings=settings, scorer=own_scorer, limit=limit)
        metrics.extend(ranked_first(_metrics(exam, own_scorer), metric))
        log.info("%s", exam.description)
        return exam

    run_count = len(quantisations) * sum(len(team.members) for team in teams)
    with closing(Runner(make_exam, run_count, shows_progress=progress)) as runner:
        for kind in quantisations:
            for team in teams:
                runner.run_team(team, options | FIXED_OPTIONS | {"quantize": kind})
    if not runner.exam:
        raise BudwoodError(runner.runs[0].error)
    return rank(runner.runs, runner.exam, metrics, model=str(model), data=reader.name)


def _read_quantisations(given: str | Sequence[str] | None) -> list[str | None]:
    """None leaves the choice to the recipe."""
    names = given.split(",") if isinstance(given, str) else given or ()
    return list(dict.fromkeys(read_quantization(name.strip()) for name in names if name.strip())) or [None]


def _metrics(exam: Paper, scorer: Scorer | None) -> list[Metric]:
    metrics = exam.metrics()
    if not scorer:
        return metrics
    taken = {*(metric.name for metric in metrics), *CandidateResult("", "").as_json()}
    return [own_metric(f"scorer_{scorer.name}" if scorer.name in taken else scorer.name), *metrics]
