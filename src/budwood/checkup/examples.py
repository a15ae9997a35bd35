"""Training examples, and a fine-tune's loss on them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from budwood.api import Finetune, Model
from budwood.engine.sampling import log_softmax
from budwood.errors import RequestError

ANSWER_COLUMNS = ("output", "completion", "response", "answer", "target")
INPUT_COLUMNS = ("inputs", "messages", "prompt", "instruction", "question", "input", "text")
KEPT_ROWS = 512  # of log-probabilities, to compare two models by


@dataclass(frozen=True)
class Example:
    columns: Mapping[str, Any]  # by their names in lower case
    answer: str | None  # None where the whole text is scored

    @classmethod
    def of(cls, columns: Mapping[str, Any]) -> "Example":
        messages = columns.get("messages")
        if isinstance(messages, list) and messages[1:] and isinstance(messages[-1], Mapping):
            return cls({"messages": messages[:-1]}, str(messages[-1].get("content") or ""))
        answer = next((name for name in ANSWER_COLUMNS if columns.get(name) not in (None, "")), None)
        if answer is None and not isinstance(columns.get("text"), str):
            raise RequestError(
                f"An example needs messages, a text, or an input and one of {', '.join(ANSWER_COLUMNS)}."
            )
        return cls(columns, answer and str(columns[answer]))

    def as_input(self, finetune: Finetune) -> Any:
        if fields := {
            name: self.columns[name.lower()] for name in finetune.recipe.fields if name.lower() in self.columns
        }:
            return fields
        parts = [self.columns[name] for name in INPUT_COLUMNS if self.columns.get(name) not in (None, "")]
        if not parts:
            raise RequestError(f"An example needs the recipe's fields, or one of {', '.join(INPUT_COLUMNS)}.")
        return finetune.as_input("\n\n".join(map(str, parts)), []) if isinstance(parts[0], str) else parts[0]

    def encode(self, model: Model, finetune: Finetune) -> tuple[list[int], int]:
        """Its token ids, and how many of them are the prompt's."""
        context = model.context
        if self.answer is None:
            return finetune.language.literal.encode_prompt(self.columns["text"])[:context], 1
        prompt = model.prepare(self.as_input(finetune), adapter=finetune, max_new_tokens=1).prompt
        codec = finetune.language.codec
        alone, joined = codec.encode(prompt.text), codec.encode(prompt.text + self.answer)
        answer = joined[len(alone) :] if joined[: len(alone)] == alone else codec.encode(self.answer)
        return (prompt.token_ids + answer)[:context], len(prompt.token_ids)


class Scored(NamedTuple):
    loss: float  # mean, over the answers' tokens
    logprobs: np.ndarray  # [the first KEPT_ROWS of those, vocabulary]
    end_probability: float  # mean, of an end token right after an answer


def score_examples(model: Model, finetune: Finetune, examples: Sequence[Example]) -> Scored:
    losses, ends = [], []
    kept: list[np.ndarray] = []
    for ids, start in (example.encode(model, finetune) for example in examples):
        rows = [log_softmax(row) for row in model.logits(ids, finetune)[start - 1 :]]
        losses += [-row[token] for row, token in zip(rows, ids[start:], strict=False)]
        ends.append(np.exp(rows[-1][list(finetune.end_ids)]).sum())
        kept += rows[: KEPT_ROWS - len(kept)]
    if not losses:
        raise RequestError("The examples have no answers to score.")
    return Scored(float(np.mean(losses)), np.array(kept), float(np.mean(ends)))


def divergence(reference: np.ndarray, other: np.ndarray) -> float:
    """Mean KL between rows of log-probabilities, over the tokens that both have."""
    size = min(reference.shape[1], other.shape[1])
    pairs = ((log_softmax(p[:size]), log_softmax(q[:size])) for p, q in zip(reference, other, strict=False))
    return max(0.0, float(np.mean([(np.exp(p.clip(-80)) * (p - q)).sum() for p, q in pairs])))
