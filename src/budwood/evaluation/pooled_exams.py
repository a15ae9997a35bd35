"""The rows as a classifier or an embedding model gets them, and what its outputs are worth."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from budwood.api import Finetune, Input, Kind, Model, Request, Stream
from budwood.data.examples import Example
from budwood.data.reader import Reader
from budwood.data.rows import Row
from budwood.errors import RequestError
from budwood.evaluation.answers import Answer
from budwood.evaluation.cases import Attempt, Case, shown
from budwood.evaluation.metrics import ACCURACY, PREFERENCE, Metric, label_metrics
from budwood.evaluation.papers import Paper
from budwood.evaluation.pooled_metrics import MEAN_LOSS, MICRO_F1, PEARSON, RECALL_AT_1, RECALL_AT_10, RECIPROCAL_RANK
from budwood.evaluation.scorers import Scorer
from budwood.evaluation.targets import is_value, read_target, read_value
from budwood.finetunes.classifier import Classifier
from budwood.finetunes.embedder import Embedder
from budwood.text.json_text import as_text

DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # sentence-transformers takes the first that a model has
SHOWN_MATCH_CHARACTERS = 2000

Outcomes = Iterator[tuple[int, Attempt | RequestError]]  # each with its row's index


class _Asked(NamedTuple):
    row_index: int
    example: Example
    requests: list[Request]


class PooledExam(Paper):
    def __init__(self, reader: Reader, first: Finetune, *, scorer: Scorer | None, limit: int | None) -> None:
        self._scorer = scorer
        super().__init__(reader, first, limit)

    @abstractmethod
    def _requests(self, model: Model, finetune: Finetune, example: Example) -> list[Request]: ...

    @abstractmethod
    def _attempts(self, model: Model, finetune: Finetune, asked: list[_Asked]) -> Iterator[Attempt]: ...

    def labels(self) -> dict[str, str]:
        return {}

    def outcomes(self, model: Model, finetune: Finetune) -> Outcomes:
        asked = []
        for index, row in self.rows():
            try:
                if self._case(row, finetune).reference != self.cases[index].reference:
                    raise RequestError(f"{row.place} has another reference for this candidate. Do its labels differ?")
                example = self._reader.example(row, finetune)
                asked.append(_Asked(index, example, self._requests(model, finetune, example)))
            except RequestError as error:
                yield index, error
        for (index, example, _), attempt in zip(asked, self._attempts(model, finetune, asked), strict=True):
            try:
                yield index, self._with_own_score(attempt, self.cases[index], example.row)
            except RequestError as error:
                yield index, error

    def _with_own_score(self, attempt: Attempt, case: Case, row: Row) -> Attempt:
        if not self._scorer:
            return attempt
        reference = case.reference.shown if case.reference else None
        return replace(attempt, own_score=self._scorer.score(attempt.answer.shown, reference, row.values))

    def _request(self, model: Model, finetune: Finetune, example: Example, given: Input, **options: object) -> Request:
        options |= {"raw": self._reader.raw, **example.options}
        return model.pooled_request_maker(self.kind, finetune, options).make(given)


class ClassifierExam(PooledExam):
    """Rows have labels or values. For a reward model they may have a chosen and a rejected answer."""

    def __init__(self, reader: Reader, first: Finetune, *, scorer: Scorer | None, limit: int | None) -> None:
        self._classifier = _classifier_of(first)
        self._has_pairs: bool | None = None  # the first good row decides
        super().__init__(reader, first, scorer=scorer, limit=limit)

    def _case(self, row: Row, first: Finetune) -> Case:
        example = self._reader.example(row, first)
        classifier = _classifier_of(first)
        is_pair = example.rival is not None
        reference = "chosen" if is_pair else _spelt(classifier, np.array(read_target(example, classifier)), limit=0.5)
        self._has_pairs = is_pair if self._has_pairs is None else self._has_pairs
        if is_pair != self._has_pairs:
            raise RequestError(f"{row.place} is of another kind than the first: one has a label, and one two answers.")
        return replace(Case.of(example), reference=Answer(reference), has_rejected=is_pair)

    def labels(self) -> dict[str, str]:
        classifier = self._classifier
        return {Answer(label).label: label for label in classifier.labels} if classifier.chooses_one else {}

    def metrics(self) -> list[Metric]:
        if self._has_pairs:
            return [PREFERENCE, MEAN_LOSS]
        if self._classifier.gives_values:
            return [MEAN_LOSS, PEARSON]
        return [*(label_metrics(self.labels()) if self._classifier.chooses_one else [MICRO_F1, ACCURACY]), MEAN_LOSS]

    def _requests(self, model: Model, finetune: Finetune, example: Example) -> list[Request]:
        inputs = (given for given in (example.input, example.rival) if given is not None)
        return [self._request(model, finetune, example, given) for given in inputs]

    def _attempts(self, model: Model, finetune: Finetune, asked: list[_Asked]) -> Iterator[Attempt]:
        classifier = _classifier_of(finetune)
        results = model.run_all((request for one in asked for request in one.requests), Stream.classification)
        for _, example, requests in asked:
            logits, *rivals = (np.array(next(results).logits) for _ in requests)
            if rivals:
                yield _preference(chosen=float(logits[0]), rejected=float(rivals[0][0]))
                continue
            target = np.array(read_target(example, classifier))
            pairs = tuple(zip(logits.tolist(), target.tolist(), strict=True))
            answer = Answer(_spelt(classifier, logits, limit=0))
            yield Attempt(answer, loss=_loss(classifier, logits, target), pairs=pairs)


def _classifier_of(finetune: Finetune) -> Classifier:
    assert isinstance(finetune.readout, Classifier)
    return finetune.readout


def _spelt(classifier: Classifier, values: np.ndarray, limit: float) -> str:
    """Of several labels, those apply whose values reach the `limit`."""
    if classifier.gives_values:
        return ", ".join(f"{value:.4g}" for value in values)
    if classifier.chooses_one:
        return classifier.labels[values.argmax()]
    return ", ".join(label for label, value in zip(classifier.labels, values, strict=True) if value >= limit)


def _loss(classifier: Classifier, logits: np.ndarray, target: np.ndarray) -> float:
    """The one that transformers trains on."""
    if classifier.gives_values:
        return float(np.square(logits - target).mean())
    if classifier.chooses_one:
        return float(np.logaddexp.reduce(logits) - logits @ target)
    return float((np.logaddexp(0, logits) - logits * target).mean())


def _preference(chosen: float, rejected: float) -> Attempt:
    answer = Answer(f"{'chosen' if chosen > rejected else 'rejected'}, {chosen:.3g} against {rejected:.3g}")
    loss = float(np.logaddexp(0, rejected - chosen))
    return Attempt(answer, reference_logprob=chosen, rejected_logprob=rejected, loss=loss)


class EmbedderExam(PooledExam):
    """Rows are pairs. With scores, their cosines should follow those. Otherwise each match is sought among all."""

    def __init__(self, reader: Reader, first: Finetune, *, scorer: Scorer | None, limit: int | None) -> None:
        self._has_scores: bool | None = None  # found out for the first case, once the reader knows the table
        super().__init__(reader, first, scorer=scorer, limit=limit)

    def _case(self, row: Row, first: Finetune) -> Case:
        if self._has_scores is None:
            self._has_scores = any(_has_score(self._reader, other, first) for other in self._rows())
        example = self._reader.example(row, first)
        if example.match is None:
            raise RequestError(f"{row.place} has nothing to match. Name its column with --column positive=NAME.")
        score = _score_of(example)
        if self._has_scores and score is None:
            found = f"the score {example.targets[0]!r:.60}" if example.targets else "no score"
            raise RequestError(f"{row.place} has {found}, where other rows have a number.")
        match = shown(example.match)[:SHOWN_MATCH_CHARACTERS]
        return replace(Case.of(example), reference=Answer(f"{score:g} for: {match}" if self._has_scores else match))

    def metrics(self) -> list[Metric]:
        return [PEARSON] if self._has_scores else [RECIPROCAL_RANK, RECALL_AT_1, RECALL_AT_10]

    def _requests(self, model: Model, finetune: Finetune, example: Example) -> list[Request]:
        assert isinstance(finetune.readout, Embedder)
        prompts = {} if self._has_scores else finetune.readout.prompts
        query_prompt = "query" if "query" in prompts else None
        document_prompt = next((name for name in DOCUMENT_PROMPTS if name in prompts), None)
        documents = [given for given in (example.match, example.rival) if given is not None]
        return [
            self._request(model, finetune, example, given, prompt_name=name, normalize=True)
            for given, name in [(example.input, query_prompt), *((one, document_prompt) for one in documents)]
        ]

    def _attempts(self, model: Model, finetune: Finetune, asked: list[_Asked]) -> Iterator[Attempt]:
        documents: dict[str, Request] = {}  # by their text, so that one that recurs is no rival of itself
        for _, example, requests in asked:
            documents |= dict(zip(map(as_text, (example.match, example.rival)), requests[1:], strict=False))
        texts = list(documents)
        places = {text: place for place, text in enumerate(texts)}
        vectors = np.array(list(model.run_all(documents.values(), Stream.embedding)))
        queries = model.run_all((one.requests[0] for one in asked), Stream.embedding)
        for (_, example, _), query in zip(asked, queries, strict=True):
            own_place = places[as_text(example.match)]
            if self._has_scores:
                cosine = float(vectors[own_place] @ query)
                yield Attempt(Answer(f"{cosine:.3f}"), pairs=((cosine, _score_of(example) or 0),))
            else:
                cosines = vectors @ query
                best = Answer(texts[cosines.argmax()][:SHOWN_MATCH_CHARACTERS])
                yield Attempt(best, rank=int((cosines >= cosines[own_place]).sum()))


def _score_of(example: Example) -> float | None:
    values = (read_value(cell, example.row.place) for cell in example.targets)
    return next((value for value in values if value is not None), None)


def _has_score(reader: Reader, row: Row, finetune: Finetune) -> bool:
    with suppress(RequestError):  # the row is reported when it is made a case
        return any(map(is_value, reader.example(row, finetune).targets))
    return False


def pooled_exam(reader: Reader, first: Finetune, *, scorer: Scorer | None, limit: int | None) -> PooledExam:
    exam = ClassifierExam if first.kind is Kind.CLASSIFIER else EmbedderExam
    return exam(reader, first, scorer=scorer, limit=limit)
