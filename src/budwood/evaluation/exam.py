"""The rows as every candidate that writes gets them: from a row to a trial, and from its outcome to an attempt."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from budwood.api import Finetune, Model, Request
from budwood.api.constraints import check_ids
from budwood.api.trials import Outcome, Trial
from budwood.data.examples import Example
from budwood.data.reader import Reader
from budwood.data.rows import Row
from budwood.errors import RequestError
from budwood.evaluation.answers import Answer
from budwood.evaluation.cases import Attempt, Case
from budwood.evaluation.metrics import Metric, find_labels, suitable_metrics
from budwood.evaluation.papers import Paper
from budwood.evaluation.references import encode_reference
from budwood.evaluation.scorers import Scorer
from budwood.text.tools import read_tools

GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
# By default an answer may be twice as long as the longest reference, and some more. A base often rambles on.
LENGTH_FACTOR = 2
SPARE_TOKENS = 16


class Exam(Paper):
    def __init__(
        self, reader: Reader, first: Finetune, *, settings: Mapping[str, Any], scorer: Scorer | None, limit: int | None
    ) -> None:
        """The `first` fine-tune's tokenizer decides how long answers get."""
        self._scorer = scorer
        self._settings = settings
        self._longest_reference = 0
        super().__init__(reader, first, limit)

    def _case(self, row: Row, first: Finetune) -> Case:
        example = self._example(row, first)
        self._longest_reference = max(self._longest_reference, _rough_tokens(example, first))
        return Case.of(example)

    def metrics(self) -> list[Metric]:
        return suitable_metrics(list(self.cases.values()))

    def labels(self) -> dict[str, str]:
        return find_labels(list(self.cases.values()))

    def _example(self, row: Row, finetune: Finetune) -> Example:
        example = self._reader.example(row, finetune)
        if self._scorer:  # it judges answers, so a `text` is a prompt
            return replace(example, whole_text=None)
        if not example.reference and example.whole_text is None:
            raise RequestError(f"{row.place} has no reference answer. Name its column with --column output=NAME.")
        return example

    def trial(self, model: Model, finetune: Finetune, index: int, row: Row) -> Trial:
        """Raises RequestError if this fine-tune cannot take the row."""
        example = self._example(row, finetune)
        case = self.cases[index]
        if Case.of(example).reference != case.reference:
            raise RequestError(f"{row.place} has another reference now. Was the file changed?")
        if example.whole_text is not None:
            first, *rest = _encode_whole_text(finetune, example.whole_text)
            trial = Trial(model.prepare([first], adapter=finetune.bare(), max_new_tokens=1), [rest])
        else:
            options = {**self._length_limit(finetune), **self._settings, **GREEDY, **example.options}
            request = model.prepare(
                example.input, adapter=finetune, raw=self._reader.raw, fit_to_context=True, **options
            )
            replies = [example.reference, example.rejected] if example.reference else []
            references = [encode_reference(model, request, reply, example.options) for reply in replies if reply]
            trial = Trial(_expecting_calls(request, case), references)
        for reference in trial.references:
            check_ids("The reference", reference, finetune.adapter.vocabulary)
            length = len(trial.request.prompt.token_ids) + len(reference)
            if not reference or length > model.context:
                raise RequestError(f"With its reference the row has {length} tokens, and {model.context} fit.")
        return trial

    def _length_limit(self, finetune: Finetune) -> dict[str, int]:
        """It is the same for all rows, so that it tells nothing of one row's reference."""
        has_own = "max_new_tokens" in finetune.recipe.generation
        if has_own or finetune.language.chat.can_think or not self._longest_reference:
            return {}
        return {"max_new_tokens": LENGTH_FACTOR * self._longest_reference + SPARE_TOKENS}

    def attempt(self, index: int, row: Row, trial: Trial, outcome: Outcome) -> Attempt:
        """Raises RequestError if the user's scorer fails."""
        case = self.cases[index]
        answer = Answer("") if case.is_whole_text else Answer.of_completion(outcome.completion)
        own_score = 0.0
        if self._scorer:
            own_score = self._scorer.score(answer.shown, case.reference.shown if case.reference else None, row.values)
        return Attempt(
            answer=answer,
            was_cut=outcome.completion.finish_reason == "length" and not case.is_whole_text,
            reference_tokens=len(trial.references[0]) if trial.references else 0,
            reference_logprob=outcome.logprobs[0] if trial.references else 0.0,
            rejected_logprob=outcome.logprobs[1] if case.has_rejected else 0.0,
            own_score=own_score,
        )


def _rough_tokens(example: Example, finetune: Finetune) -> int:
    """Of the reference, with its thinking and its calls, whatever a template makes of those."""
    parts = (value for key, value in (example.reference or {}).items() if key != "role")
    return sum(len(finetune.codec.encode(str(part))) for part in parts)


def _encode_whole_text(finetune: Finetune, text: str) -> list[int]:
    tokens = finetune.language.literal.encode_prompt(text)
    if len(tokens) < 2:
        raise RequestError("A text of one token has nothing to predict.")
    return tokens


def _expecting_calls(request: Request, case: Case) -> Request:
    """Where only the prompt's text describes the tools, the reply must still be searched for calls."""
    if request.plan.tools or not case.reference or not case.reference.calls:
        return request
    definitions = [{"type": "function", "function": {"name": call.name}} for call in case.reference.calls]
    return replace(request, plan=request.plan._replace(tools=read_tools(definitions, None)))
