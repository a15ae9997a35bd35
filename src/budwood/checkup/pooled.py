"""The checks of a classifier or an embedding model."""

import logging
from collections import Counter
from dataclasses import replace

import numpy as np

from budwood.api import Finetune, Input, Kind, Model, Stream
from budwood.checkup.description import PROBES, describe, probe
from budwood.checkup.examples import MAX_EXAMPLES
from budwood.checkup.quantisations import Opener
from budwood.checkup.report import PooledScores, Report, ShownReadout
from budwood.data.reader import Reader
from budwood.errors import BudwoodError, LoadError
from budwood.evaluation.bootstrap import estimate
from budwood.evaluation.cases import Attempt
from budwood.evaluation.metrics import Observation
from budwood.evaluation.pooled_exams import PooledExam, pooled_exam
from budwood.finetunes.classifier import Classifier

log = logging.getLogger("budwood")

DEAD_CHANGE = 1e-6
AS_GOOD_SHARE = 0.02  # of the finest format's score, or of 1 if that is more
FEWEST_TO_JUDGE = 8  # examples

Attempts = dict[int, Attempt]  # by the row's index


def check_pooled(model: Model, open_model: Opener, data: Reader | None, prompt: str | None) -> Report:
    """It closes the `model` before it opens any other."""
    main = model.adapters.main
    exam = pooled_exam(data, main, scorer=None, limit=MAX_EXAMPLES) if data else None
    inputs = [probe(main, text) for text in ([prompt] if prompt else PROBES)]
    if data and exam:
        log.info("%s", exam.description)
        inputs.insert(1 if prompt else 0, data.example(next(exam.rows())[1], main).input)
    report = _describe(model, inputs)
    if exam:
        _check_answers(exam, _attempts(exam, model), report)
        model.close()
        _compare_quantisations(open_model, exam, report)
    return report


def _describe(model: Model, inputs: list[Input]) -> Report:
    main = model.adapters.main
    readout = main.readout
    assert readout
    first = _submit(model, main, inputs[0])
    if isinstance(readout, Classifier):
        answer = ", ".join(f"{label} {score:.3g}" for label, score in first.classification().scores.items())
        shown = ShownReadout(main.kind.value, ["lasttoken"], readout.dimensions, list(readout.labels))
    else:
        answer = f"a vector of length {np.linalg.norm(first.embedding()):.3g}"
        shown = ShownReadout(main.kind.value, list(readout.modes), readout.dimensions, labels=None)
    report = describe(model, prompt=first.request.prompt.text, token_ids=first.request.prompt.token_ids, answer=answer)
    report.readout = shown
    if isinstance(readout, Classifier) and readout.dimensions > 1 and not readout.has_named_labels:
        report.warnings.append("Its labels have no names. Give them in its recipe, as `labels = [...]`.")
    if main.source.is_adapter and main.adapter.vocabulary == model.base.finetune.adapter.vocabulary:
        shown.state_change = _state_change(model, inputs)
        if shown.state_change < DEAD_CHANGE:
            report.faults.append("The adapter is dead: its states are its base's. Was it saved before training?")
    return report


def _submit(model: Model, finetune: Finetune, given: Input) -> Stream:
    return model.submit(model.pooled_request_maker(finetune.kind, finetune, {"truncate": True}).make(given))


def _state_change(model: Model, inputs: list[Input]) -> float:
    main = model.adapters.main
    without = replace(main, adapter=model.base.finetune.adapter)
    own, of_base = (np.array([_submit(model, one, given).pooled() for given in inputs]) for one in (main, without))
    return float(np.linalg.norm(own - of_base) / np.linalg.norm(of_base))


def _attempts(exam: PooledExam, model: Model) -> Attempts:
    attempts = {}
    for index, outcome in exam.outcomes(model, model.adapters.main):
        if not isinstance(outcome, Attempt):
            raise BudwoodError(f"{exam.places[index]}: {outcome}")
        attempts[index] = outcome
    return attempts


def _scores(exam: PooledExam, attempts: Attempts) -> dict[str, float]:
    observations = [Observation(exam.cases[index], attempt, None) for index, attempt in attempts.items()]
    return {name: found.value for name, found in estimate(exam.metrics(), observations).items()}


def _check_answers(exam: PooledExam, attempts: Attempts, report: Report) -> None:
    if exam.unreadable:
        report.warnings.append(f"{len(exam.unreadable)} examples are left out. {next(iter(exam.unreadable.values()))}")
    scores = _scores(exam, attempts)
    references = Counter(case.reference for case in exam.cases.values())
    chance = {"pearson": 0, "preference_accuracy": 0.5, "recall_at_1": 1 / len(references)}
    if exam.labels() and len(references) > 1:
        chance["accuracy"] = max(references.values()) / references.total()
    if len(attempts) >= FEWEST_TO_JUDGE and any(scores[name] <= chance[name] for name in chance.keys() & scores):
        suspects = "the order of its labels, and the prompt format" if exam.kind is Kind.CLASSIFIER else "its pooling"
        report.faults.append(f"It does no better than guessing on this data. Check {suspects}.")


def _compare_quantisations(open_model: Opener, exam: PooledExam, report: Report) -> None:
    """Each is held against the first, and finest, that fits in memory."""
    rows = {}
    finest: Attempts = {}
    for kind in report.memory.weights:
        try:
            with open_model(kind) as model:
                attempts = _attempts(exam, model)
        except LoadError as error:
            report.warnings.append(f"{kind} was not measured: {error}")
            continue
        finest = finest or attempts
        changed = sum(_decision(attempts[index], exam) != _decision(finest[index], exam) for index in finest)
        rows[kind] = PooledScores(_scores(exam, attempts), changed_answers=changed, compared_answers=len(finest))
    best, *_ = (row.scores for row in rows.values())
    signs = {metric.name: metric.sign for metric in exam.metrics()}

    def holds(row: PooledScores) -> bool:
        losses = (signs[name] * (best[name] - row.scores.get(name, 0)) / max(1, abs(best[name])) for name in best)
        return not row.changed_answers and max(losses, default=0) <= AS_GOOD_SHARE

    report.pooled_scores = rows
    report.recommended = min((kind for kind in rows if holds(rows[kind])), key=report.memory.weights.__getitem__)


def _decision(attempt: Attempt, exam: PooledExam) -> object:
    """What rounding should not change. Values change a little, and their scores show by how much."""
    names = {metric.name for metric in exam.metrics()}
    if "preference_accuracy" in names:
        return attempt.reference_logprob > attempt.rejected_logprob
    return None if "pearson" in names else attempt.answer
