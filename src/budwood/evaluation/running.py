"""Runs every candidate on every row. Those that share a base share its batches, and only a few are loaded at once."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tqdm import tqdm

from budwood.api import Finetune, Kind, Model
from budwood.api.trials import Outcome, Trial, run_trials
from budwood.data.rows import Row
from budwood.errors import LoadError, RequestError
from budwood.evaluation.candidates import Candidate, Team
from budwood.evaluation.cases import Attempt
from budwood.evaluation.exam import Exam
from budwood.evaluation.pooled_exams import PooledExam


@dataclass(eq=False)
class Run:
    """One candidate in one quantisation."""

    candidate: Candidate
    quantize: str
    error: str | None = None  # why it has no scores
    attempts: dict[int, Attempt] = field(default_factory=dict)  # by the row's index
    failures: dict[int, str] = field(default_factory=dict)
    same_as: str | None = None  # an earlier candidate with the same content, whose attempts it shares


class _Origin(NamedTuple):
    run: Run
    row_index: int
    row: Row


class Runner:
    def __init__(
        self, make_exam: Callable[[Finetune], Exam | PooledExam], run_count: int, shows_progress: bool
    ) -> None:
        """The exam is made when the first model has loaded. `run_count` is how many runs there will be."""
        self._make_exam = make_exam
        self._shows_progress = shows_progress
        self._progress = tqdm(disable=True)  # until there is an exam to count
        self._run_count = run_count
        self._by_content: dict[str, Run] = {}
        self._origins: dict[Trial, _Origin] = {}  # of those in flight
        self.exam: Exam | PooledExam | None = None
        self.runs: list[Run] = []

    def close(self) -> None:
        self._progress.close()

    def run_team(self, team: Team, options: Mapping[str, Any]) -> None:
        runs = {member: Run(member, options.get("quantize") or "auto") for member in team.members}
        self.runs += runs.values()
        for host in team.hosts:
            self._progress.clear()  # loading writes to the log
            try:
                model = host.open(options)
            except LoadError as error:
                runs[host].error = str(error)
                continue
            with model:
                self._run_on(model, host, list(runs.values()))
            return
        for run in runs.values():
            run.error = run.error or runs[team.hosts[0]].error

    def _run_on(self, model: Model, host: Candidate, runs: list[Run]) -> None:
        if not self.exam:
            self.exam = self._make_exam(model.adapters.main)
            if self._shows_progress:
                total = self._run_count * len(self.exam.cases)
                self._progress = tqdm(total=total, unit="answer", leave=False, smoothing=0, disable=None)
        if isinstance(self.exam, PooledExam):
            self._run_pooled(self.exam, model, host, runs)
        else:
            self._run_writers(self.exam, model, host, runs)

    def _run_pooled(self, exam: PooledExam, model: Model, host: Candidate, runs: list[Run]) -> None:
        for run in runs:
            run.quantize = model.quantize
            if exam.kind is Kind.CLASSIFIER and run.candidate.location is None:  # a base has no such head
                self.runs.remove(run)
            elif finetune := self._finetune(model, host, run):
                for index, outcome in exam.outcomes(model, finetune):
                    if isinstance(outcome, Attempt):
                        run.attempts[index] = outcome
                    else:
                        run.failures[index] = str(outcome)
                    self._count(run)
                continue
            self._progress.update(len(exam.cases))

    def _count(self, run: Run) -> None:
        self._progress.set_description(f"{run.candidate.name}, {run.quantize}", refresh=False)
        self._progress.update()

    def _run_writers(self, exam: Exam, model: Model, host: Candidate, runs: list[Run]) -> None:
        for trial, outcome in run_trials(model, self._trials(exam, model, host, runs)):
            run, index, row = self._origins.pop(trial)
            try:
                if not isinstance(outcome, Outcome):
                    raise RequestError(str(outcome))
                run.attempts[index] = exam.attempt(index, row, trial, outcome)
            except RequestError as error:
                run.failures[index] = str(error)
            self._count(run)

    def _trials(self, exam: Exam, model: Model, host: Candidate, runs: list[Run]) -> Iterator[Trial]:
        for run in runs:
            run.quantize = model.quantize
            finetune = self._finetune(model, host, run)
            if not finetune:
                self._progress.update(len(exam.cases))
                continue
            for index, row in exam.rows():
                try:
                    trial = exam.trial(model, finetune, index, row)
                except RequestError as error:
                    run.failures[index] = str(error)
                    self._progress.update()
                    continue
                self._origins[trial] = _Origin(run, index, row)
                yield trial

    def _finetune(self, model: Model, host: Candidate, run: Run) -> Finetune | None:
        """None if there is nothing to run: it cannot be loaded, or has run under another name."""
        if run.error:
            return None
        try:
            finetune = model.adapters.main if run.candidate is host else run.candidate.attach_to(model)
            assert self.exam
            finetune.require(self.exam.kind)
        except (LoadError, RequestError) as error:
            run.error = str(error)
            return None
        # A trainer's final weights are usually those of its last checkpoint.
        first = self._by_content.setdefault(model.fingerprint(finetune), run)
        if first is run:
            return finetune
        run.same_as = first.candidate.name
        run.attempts = first.attempts
        run.failures = first.failures
        return None
