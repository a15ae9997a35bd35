"""What an evaluation finds. The fields' names are the keys of `eval --json`, where a candidate's scores are its own."""

from dataclasses import dataclass, field
from typing import Any

from budwood.api import Kind
from budwood.evaluation.bootstrap import Difference, Interval
from budwood.evaluation.metrics import Metric
from budwood.finetunes.adapters import BASE_NAME

ALWAYS_LISTED = ("loss", "exact_match")  # as null, where they were not measured


@dataclass(eq=False)
class CandidateResult:
    name: str
    quantize: str
    step: int | None = None
    error: str | None = None  # why it has no scores
    same_as: str | None = None  # an earlier candidate with the same content
    scores: dict[str, float] = field(default_factory=dict)
    intervals: dict[str, Interval] = field(default_factory=dict)  # 95%, of each score
    versus_base: Difference | None = None  # in the ranking score, and in the same quantisation
    versus_best: Difference | None = None
    cut_answers: int = 0  # by the limit on their length
    failed_rows: int = 0
    confusion: dict[str, dict[str, int]] | None = None  # for labels: how often each reference got each answer
    answers: list[str] = field(default_factory=list, repr=False)  # one for each of the evaluation's `rows`

    @property
    def is_base(self) -> bool:
        return self.name == BASE_NAME

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "quantize": self.quantize,
            **dict.fromkeys(ALWAYS_LISTED),
            **self.scores,
            "intervals": self.intervals,
            "versus_base": self.versus_base._asdict() if self.versus_base else None,
            "versus_best": self.versus_best._asdict() if self.versus_best else None,
            "cut_answers": self.cut_answers,
            "failed_rows": self.failed_rows,
            "confusion": self.confusion,
            "step": self.step,
            "same_as": self.same_as,
            "error": self.error,
        }


@dataclass(frozen=True, slots=True)
class ScoredRow:
    place: str
    prompt: str
    reference: str | None
    score: float | None  # the best fine-tune's, in the ranking score
    gain: float  # of that over the base's. Positive is better.


@dataclass(frozen=True)
class FailedRow:
    place: str
    error: str
    candidates: list[str]  # those on which it failed. Empty if it could not be read.


@dataclass
class Evaluation:
    model: str
    data: str
    kind: Kind
    reading: str  # how the data was read
    metrics: list[Metric] = field(repr=False)  # the first ranks the candidates
    candidates: list[CandidateResult]
    winner: CandidateResult = field(repr=False)
    finetune: CandidateResult | None = field(repr=False)  # the best that is not the base
    rows: list[ScoredRow] = field(repr=False)  # those that every candidate with scores finished
    failed_rows: list[FailedRow]

    @property
    def best(self) -> str:
        return self.winner.name

    @property
    def metric(self) -> str:
        return self.metrics[0].name

    @property
    def base(self) -> CandidateResult | None:
        """In the best fine-tune's quantisation."""
        if not self.finetune or not self.finetune.versus_base:
            return None
        return next(one for one in self.candidates if one.is_base and one.quantize == self.finetune.quantize)

    def changed_rows(self, is_better: bool) -> list[int]:
        """The indices in `rows` of those that the best fine-tune fixed, or broke. The largest change comes first."""
        indices = [index for index, row in enumerate(self.rows) if row.gain and (row.gain > 0) == is_better]
        return sorted(indices, key=lambda index: -abs(self.rows[index].gain))

    def as_json(self) -> dict[str, Any]:
        return {
            "best": self.best,
            "best_quantize": self.winner.quantize,
            "metric": self.metric,
            "reading": self.reading,
            "scored_rows": len(self.rows),
            "candidates": [candidate.as_json() for candidate in self.candidates],
            "fixed": [self._row_as_json(index) for index in self.changed_rows(is_better=True)],
            "broke": [self._row_as_json(index) for index in self.changed_rows(is_better=False)],
            "failed_rows": [vars(row) for row in self.failed_rows],
        }

    def _row_as_json(self, index: int) -> dict[str, Any]:
        assert self.finetune and self.base
        row = self.rows[index]
        return {
            "place": row.place,
            "prompt": row.prompt,
            "reference": row.reference,
            "answer": self.finetune.answers[index],
            "base_answer": self.base.answers[index],
        }

    def as_html(self) -> str:
        """One page that needs no other file."""
        from budwood.evaluation.page import render_page

        return render_page(self)
