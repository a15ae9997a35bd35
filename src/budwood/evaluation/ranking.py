"""From the candidates' attempts to their scores and the best. All are scored on the same rows."""

import math

import numpy as np

from budwood.errors import BudwoodError
from budwood.evaluation.bootstrap import Estimate, difference, estimate, gains_by_row
from budwood.evaluation.metrics import LOSS, Metric, Observation, confusion_table
from budwood.evaluation.papers import Paper
from budwood.evaluation.results import CandidateResult, Evaluation, FailedRow, ScoredRow
from budwood.evaluation.running import Run
from budwood.finetunes.adapters import BASE_NAME


def rank(runs: list[Run], exam: Paper, metrics: list[Metric], *, model: str, data: str) -> Evaluation:
    _disqualify(runs)
    sound = [run for run in runs if not run.error]
    if not sound:
        raise BudwoodError(f"No candidate could be scored. {runs[0].candidate.name}: {runs[0].error}")
    indices = [index for index in exam.cases if all(index in run.attempts for run in sound)]
    failed_rows = _failed_rows(exam, sound)
    if not indices:
        raise BudwoodError(f"No row was finished by every candidate. {failed_rows[0].place}: {failed_rows[0].error}")

    ranking = metrics[0]
    labels = exam.labels()
    bases = {run.quantize: run for run in sound if run.candidate.name == BASE_NAME}
    results = {run: _unscored(run) for run in runs}
    estimates: dict[Run, Estimate] = {}  # of the ranking score
    for run in sound:
        base_attempts = bases[run.quantize].attempts if run.quantize in bases else {}
        observations = [Observation(exam.cases[at], run.attempts[at], base_attempts.get(at)) for at in indices]
        own = estimate(metrics, observations)
        if ranking.name not in own:
            raise BudwoodError(
                f"No row gives {run.candidate.name} a score for {ranking.name}. Choose another --metric."
            )
        estimates[run] = own[ranking.name]
        _fill(results[run], own, observations, labels)

    def merit(run: Run) -> tuple[float, float]:
        """The loss breaks a tie. After that, the earliest wins."""
        return ranking.sign * estimates[run].value, -results[run].scores.get(LOSS.name, math.inf)

    winner = max(sound, key=merit)
    finetune = max((run for run in sound if run not in bases.values()), key=merit, default=None)
    for run in sound:
        if run is not winner:
            results[run].versus_best = difference(ranking, estimates[run], estimates[winner])
        if bases.get(run.quantize, run) is not run:
            results[run].versus_base = difference(ranking, estimates[run], estimates[bases[run.quantize]])

    shown = finetune or winner
    gains = gains_by_row(ranking, estimates[shown], estimates[bases.get(shown.quantize, shown)])
    return Evaluation(
        model=model,
        data=data,
        kind=exam.kind,
        reading=exam.description,
        metrics=[metric for metric in metrics if any(metric.name in result.scores for result in results.values())],
        candidates=list(results.values()),
        winner=results[winner],
        finetune=results[finetune] if finetune else None,
        rows=_scored_rows(exam, indices, estimates[shown].by_row, gains),
        failed_rows=failed_rows,
    )


def _disqualify(runs: list[Run]) -> None:
    """One that fails on most rows would leave few on which to compare the others."""
    finished_by_any = set().union(*(run.attempts for run in runs))
    for run in runs:
        if not run.error and 2 * len(run.attempts) <= len(finished_by_any) and run.failures:
            row_count = len(run.attempts) + len(run.failures)
            run.error = f"{len(run.failures)} of {row_count} rows failed, like this: {run.failures[min(run.failures)]}"


def _unscored(run: Run) -> CandidateResult:
    return CandidateResult(
        name=run.candidate.name,
        quantize=run.quantize,
        step=run.candidate.step,
        error=run.error,
        same_as=run.same_as,
        failed_rows=len(run.failures),
    )


def _fill(
    result: CandidateResult, estimates: dict[str, Estimate], observations: list[Observation], labels: dict[str, str]
) -> None:
    result.scores = {name: one.value for name, one in estimates.items()}
    result.intervals = {name: one.interval for name, one in estimates.items()}
    result.cut_answers = sum(seen.attempt.was_cut for seen in observations)
    result.answers = [seen.attempt.answer.shown for seen in observations]
    result.confusion = confusion_table(labels, observations) if labels else None


def _scored_rows(exam: Paper, indices: list[int], scores: np.ndarray, gains: np.ndarray) -> list[ScoredRow]:
    rows = []
    for index, score, gain in zip(indices, scores.tolist(), gains.tolist(), strict=True):
        case = exam.cases[index]
        reference = case.reference.shown if case.reference else None
        rows.append(ScoredRow(case.place, case.prompt, reference, None if math.isnan(score) else score, gain))
    return rows


def _failed_rows(exam: Paper, runs: list[Run]) -> list[FailedRow]:
    rows = []
    for index, place in enumerate(exam.places):
        failures = {run.candidate.name: run.failures[index] for run in runs if index in run.failures}
        if index in exam.unreadable:
            rows.append(FailedRow(place, exam.unreadable[index], candidates=[]))
        elif failures:
            rows.append(FailedRow(place, next(iter(failures.values())), candidates=list(failures)))
    return rows
