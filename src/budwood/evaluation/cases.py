"""What is kept of each row, and of each candidate's attempt at it."""

from dataclasses import dataclass
from typing import Any

from budwood.data.examples import Example
from budwood.evaluation.answers import Answer
from budwood.text.json_text import as_text

SHOWN_CHARACTERS = 2000  # of a prompt's end


@dataclass(frozen=True, slots=True)
class Case:
    place: str  # in the file
    prompt: str  # for people
    reference: Answer | None
    is_label: bool
    has_rejected: bool
    is_whole_text: bool  # only its loss is measured

    @classmethod
    def of(cls, example: Example) -> "Case":
        prompt = shown(example.input)
        return cls(
            place=example.row.place,
            prompt=prompt if len(prompt) <= SHOWN_CHARACTERS else f"…{prompt[-SHOWN_CHARACTERS:]}",
            reference=Answer.of_reference(example.reference) if example.reference else None,
            is_label=example.is_label,
            has_rejected=bool(example.reference and example.rejected),
            is_whole_text=example.whole_text is not None,
        )


@dataclass(frozen=True, slots=True)
class Attempt:
    answer: Answer
    was_cut: bool = False  # by the limit on its length
    reference_tokens: int = 0
    reference_logprob: float = 0  # or a reward model's score
    rejected_logprob: float = 0
    own_score: float = 0  # from the user's scorer
    # Of a classifier or an embedding model
    loss: float = 0
    pairs: tuple[tuple[float, float], ...] = ()  # each predicted value, with the true one
    rank: int = 0  # of the right match, from 1


def shown(given: Any) -> str:
    if isinstance(given, dict):
        return "\n".join(f"{name}: {as_text(value)}" for name, value in given.items())
    if not isinstance(given, list) or not all(isinstance(message, dict) for message in given):
        return as_text(given)
    texts = [as_text(message.get("content") or message.get("tool_calls") or "") for message in given]
    if len(given) == 1:
        return texts[0]
    return "\n".join(f"{message.get('role')}: {text}" for message, text in zip(given, texts, strict=True))
