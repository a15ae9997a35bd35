"""What a model gives back."""

from dataclasses import dataclass
from typing import NamedTuple

from budwood.engine.sampling import PackedScore
from budwood.engine.tasks import Ending
from budwood.safety.checker import Verdict
from budwood.text.messages import Message
from budwood.text.tools import ToolCall

FINISH_REASONS: dict[Ending, str] = {"eos": "stop", "stop": "stop", "length": "length", "time": "length"}


class Score(NamedTuple):
    """Log-probabilities under the model itself, before any penalty or filter."""

    logprob: float
    top: tuple[tuple[int, float], ...]  # (token id, log-probability), likeliest first

    @classmethod
    def of(cls, packed: PackedScore) -> "Score":
        return cls(packed.logprob, packed.top)


class Piece(NamedTuple):
    """One generated token, and the text that it made ready. That may be none, or include earlier tokens'."""

    text: str
    token_id: int | None  # None only where no token was asked for
    sequence: int  # which of `num_return_sequences`
    score: Score | None  # with `logprobs`
    ended_by: Ending | None  # on a sequence's last piece
    hidden: str = ""  # in place of `text`, for thinking that comes before an answer with a grammar

    @property
    def finish_reason(self) -> str | None:
        return FINISH_REASONS[self.ended_by] if self.ended_by else None


class Progress(NamedTuple):
    tokens: int  # generated so far, in all sequences
    cached_tokens: int
    first_token_steps: int
    first_token_seconds: float
    seconds: float  # up to the latest token


@dataclass(frozen=True)
class Completion:
    text: str
    token_ids: list[int]  # with the end token, if it wrote one
    finish_reason: str  # stop or length
    ended_by: Ending
    stop_text: str | None  # which of `stop` ended it
    scores: list[Score] | None
    extracted: bool  # `text` is the part that the recipe extracts
    content: str  # `text` without thinking, calls and their markers
    reasoning: str
    reasoning_tokens: int
    tool_calls: list[ToolCall]  # the whole ones, with `tools`


@dataclass(frozen=True)
class Result(Completion):
    """The first completion, with what all of them share."""

    sequences: list[Completion]
    prompt: str
    prompt_token_ids: list[int]
    prompt_scores: list[Score] | None  # with `prompt_logprobs`, from the second token on
    messages: list[Message] | None  # what the chat template was given
    trimmed_tokens: int  # left out of the prompt
    cached_tokens: int  # of the prompt, found in the prefix cache
    verdicts: list[Verdict]  # of the safety checkers: on the prompt, then on each sequence
    adapter: str
    seed: int
    seconds: float
    first_token_seconds: float


@dataclass(frozen=True)
class Classification:
    label: str  # with the highest score
    labels: list[str]  # those that apply. In a multi-label model, that is each with a score of a half or more.
    scores: dict[str, float]  # by label, in the model's order: probabilities, or a regression's values
    logits: list[float]  # in the same order. A reward is the only one.
    prompt: str
    prompt_token_ids: list[int]
    trimmed_tokens: int
    verdicts: list[Verdict]  # of the safety checkers
    adapter: str
    seconds: float


class Statistics(NamedTuple):
    """How busy a model is."""

    waiting_sequences: int
    running_sequences: int
    batch_size: int
    preemptions: int
    kv_pages: int
    kv_pages_in_use: int
    adapter_bytes: int  # of those loaded from the adapter folder
    adapter_loads: int
