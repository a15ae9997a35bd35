"""Training examples, and a fine-tune's loss on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from budwood.api import Finetune, Input, Model
from budwood.engine.sampling import log_softmax
from budwood.errors import RequestError

ANSWER_COLUMNS = ("output", "completion", "response", "answer", "target")
INPUT_COLUMNS = ("inputs", "messages", "prompt", "instruction", "question", "input", "text")
KEPT_ROWS = 512  # of log-probabilities, to compare two models by
LOWEST_LOGPROB = -80  # far lower ones underflow as float32 probabilities


class EncodedExample(NamedTuple):
    token_ids: list[int]
    prompt_tokens: int  # the rest are scored


@dataclass(frozen=True)
class Example:
    columns: Mapping[str, Any]  # by their names in lower case
    answer: str | None  # None where the whole text is scored

    @classmethod
    def of(cls, columns: Mapping[str, Any]) -> "Example":
        messages = columns.get("messages")
        if isinstance(messages, list) and len(messages) > 1 and isinstance(messages[-1], Mapping):
            *conversation, reply = messages
            return cls({"messages": conversation}, str(reply.get("content") or ""))
        answers = _filled(columns, ANSWER_COLUMNS)
        if answers:
            return cls(columns, str(answers[0]))
        if not isinstance(columns.get("text"), str):
            raise RequestError(
                f"An example needs messages, a text, or an input and one of {', '.join(ANSWER_COLUMNS)}."
            )
        return cls(columns, answer=None)

    def as_input(self, finetune: Finetune) -> Input:
        fields = {name: self.columns[name.lower()] for name in finetune.recipe.fields if name.lower() in self.columns}
        if fields:
            return fields
        parts = _filled(self.columns, INPUT_COLUMNS)
        if not parts:
            raise RequestError(f"An example needs the recipe's fields, or one of {', '.join(INPUT_COLUMNS)}.")
        if not isinstance(parts[0], str):
            return parts[0]
        return finetune.as_input("\n\n".join(map(str, parts)), before=[])

    def encode(self, model: Model, finetune: Finetune) -> EncodedExample:
        if self.answer is None:
            token_ids = finetune.language.literal.encode_prompt(self.columns["text"])
            return EncodedExample(token_ids[: model.context], prompt_tokens=1)
        prompt = model.prepare(self.as_input(finetune), adapter=finetune, max_new_tokens=1).prompt
        alone = finetune.codec.encode(prompt.text)
        joined = finetune.codec.encode(prompt.text + self.answer)
        splits_cleanly = joined[: len(alone)] == alone  # no token spans the prompt's end and the answer's start
        answer_ids = joined[len(alone) :] if splits_cleanly else finetune.codec.encode(self.answer)
        token_ids = prompt.token_ids + answer_ids
        return EncodedExample(token_ids[: model.context], prompt_tokens=len(prompt.token_ids))


def _filled(columns: Mapping[str, Any], names: Sequence[str]) -> list[Any]:
    return [columns[name] for name in names if columns.get(name) not in (None, "")]


class ExampleScores(NamedTuple):
    loss: float  # mean, over the answers' tokens
    logprobs: np.ndarray  # [the first KEPT_ROWS of those, vocabulary]
    end_probability: float  # mean, of an end token right after an answer


def score_examples(model: Model, finetune: Finetune, examples: Sequence[Example]) -> ExampleScores:
    losses = []
    end_probabilities = []
    kept: list[np.ndarray] = []
    for example in examples:
        token_ids, prompt_tokens = example.encode(model, finetune)
        # A row for each token of the answer, and one for what follows it
        rows = [log_softmax(row) for row in model.logits(token_ids, finetune)[prompt_tokens - 1 :]]
        losses += [-row[token] for row, token in zip(rows, token_ids[prompt_tokens:], strict=False)]
        end_probabilities.append(np.exp(rows[-1][list(finetune.end_ids)]).sum())
        kept += rows[: KEPT_ROWS - len(kept)]
    if not losses:
        raise RequestError("The examples have no answers to score.")
    return ExampleScores(float(np.mean(losses)), np.array(kept), float(np.mean(end_probabilities)))


def divergence(reference: np.ndarray, other: np.ndarray) -> float:
    """Mean KL between rows of log-probabilities, over the tokens that both have."""
    size = min(reference.shape[1], other.shape[1])
    pairs = ((log_softmax(p[:size]), log_softmax(q[:size])) for p, q in zip(reference, other, strict=False))
    return max(0.0, float(np.mean([(np.exp(p.clip(LOWEST_LOGPROB)) * (p - q)).sum() for p, q in pairs])))
