"""Training examples, and a fine-tune's loss on them."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from budwood.api import Finetune, Model
from budwood.data.examples import Example
from budwood.data.reader import Reader
from budwood.engine.sampling import log_softmax
from budwood.errors import BudwoodError, RequestError
from budwood.evaluation.references import encode_reference

MAX_EXAMPLES = 32
KEPT_ROWS = 512  # of log-probabilities, to compare two models by


class EncodedExample(NamedTuple):
    token_ids: list[int]
    prompt_tokens: int  # the rest are scored


class Examples:
    """A file's first rows. What each gives as a prompt depends on the fine-tune's recipe."""

    def __init__(self, reader: Reader, main: Finetune) -> None:
        self._reader = reader
        self.description = reader.survey(main, MAX_EXAMPLES).describe(reader.name)
        try:
            examples = [reader.example(row, main) for row in islice(reader.rows(), MAX_EXAMPLES)]
        except RequestError as error:
            raise BudwoodError(f"In {reader.name}: {error}") from error
        self._usable = [example for example in examples if example.reference or example.whole_text is not None]
        if not self._usable:
            raise BudwoodError(f"{reader.name} has no answers to score. Name their column with --column output=NAME.")

    def questions(self) -> list[Example]:
        return [example for example in self._usable if example.reference]

    def encode(self, model: Model, finetune: Finetune) -> list[EncodedExample]:
        return [_encode(model, finetune, self._reader.example(one.row, finetune)) for one in self._usable]


def _encode(model: Model, finetune: Finetune, example: Example) -> EncodedExample:
    """Without the answer's end token, whose probability is reported by itself."""
    if example.whole_text is not None:
        token_ids = finetune.language.literal.encode_prompt(example.whole_text)
        return EncodedExample(token_ids[: model.context], prompt_tokens=1)
    if not example.reference:
        raise RequestError(f"{example.row.place} has no answer in this prompt format.")
    request = model.prepare(example.input, adapter=finetune, max_new_tokens=1, **example.options)
    answer_ids = encode_reference(model, request, example.reference, example.options)
    if answer_ids and answer_ids[-1] in finetune.end_ids:
        answer_ids.pop()
    token_ids = request.prompt.token_ids + answer_ids
    return EncodedExample(token_ids[: model.context], prompt_tokens=len(request.prompt.token_ids))


class Choices(NamedTuple):
    """What a model would write at each position of an answer, and after it."""

    likeliest: np.ndarray  # token ids
    leads: np.ndarray  # of those over the second likeliest, in nats

    @classmethod
    def of(cls, rows: np.ndarray) -> "Choices":
        second, first = np.partition(rows, -2, axis=1)[:, -2:].T
        return cls(rows.argmax(axis=1), first - second)


class ExampleScores(NamedTuple):
    loss: float  # mean, over the answers' tokens
    logprobs: np.ndarray  # [the first KEPT_ROWS of those, vocabulary]
    end_probability: float  # mean, of an end token right after an answer
    choices: list[Choices]  # for each example


def answer_logits(model: Model, finetune: Finetune, example: EncodedExample) -> np.ndarray:
    """A row for each token of the answer, and one for what follows it."""
    return model.logits(example.token_ids, finetune)[example.prompt_tokens - 1 :]


def score_examples(model: Model, finetune: Finetune, examples: Sequence[EncodedExample]) -> ExampleScores:
    losses = []
    end_probabilities = []
    choices = []
    kept: list[np.ndarray] = []
    for example in examples:
        logits = answer_logits(model, finetune, example)
        rows = [log_softmax(row) for row in logits]
        losses += [-row[token] for row, token in zip(rows, example.token_ids[example.prompt_tokens :], strict=False)]
        end_probabilities.append(np.exp(rows[-1][list(finetune.end_ids)]).sum())
        choices.append(Choices.of(logits))
        kept += rows[: KEPT_ROWS - len(kept)]
    if not losses:
        raise RequestError("The examples have no answers to score.")
    return ExampleScores(float(np.mean(losses)), np.array(kept), float(np.mean(end_probabilities)), choices)
