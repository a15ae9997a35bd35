"""The tables of `budwood.toml`. Each key is declared here and nowhere else, with its type and its default."""

from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "user"]
ReplyValue = Literal["text", "token_ids", "time", "prompt", "messages", "finish_reason"]
# These have transformers' names, and sentence-transformers'.
ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
PoolingMode = Literal["lasttoken", "mean", "weightedmean", "mean_sqrt_len_tokens", "max", "cls"]
LimitedSetting = Literal[
    "max_new_tokens", "num_return_sequences", "num_beams", "temperature", "top_k", "top_p", "max_time"
]


@dataclass(frozen=True)
class TopLevel:
    version: int | None = None
    quantize: str | None = None
    draft: str | None = None
    safety: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    problem_type: ProblemType | None = None
    pooling: PoolingMode | None = None
    normalize: bool | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    generation: dict[str, Any] = field(default_factory=dict)  # its keys are those of `Settings`
    limits: dict[LimitedSetting, Any] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    prompt: dict[str, Any] = field(default_factory=dict)
    output: dict[str, Any] = field(default_factory=dict)
    reply: dict[str, Any] | None = None


@dataclass(frozen=True)
class PromptRules:
    raw: bool = False  # a string is raw text everywhere, also where it would become a chat message
    template: str | None = None
    system: str | None = None
    user: str | None = None
    string: str | None = None  # the field that a plain string fills
    messages: dict[Role, str] = field(default_factory=dict)  # role: the field that its message fills
    max_tokens: int | None = None
    max_total_tokens: int | None = None
    trim: Literal["refuse", "keep-end", "field"] = "refuse"
    trim_field: str | None = None
    other_values: Literal["refuse", "text"] = "refuse"

    @property
    def formats_strings(self) -> bool:
        return self.system is not None or self.user is not None or self.string is not None


@dataclass(frozen=True)
class OutputRules:
    include_prompt: bool = False
    strip: bool = False
    after: str | None = None
    extract: Literal["list", "object", "line", "rest"] | None = None
    when: str | None = None  # the request's switch that turns extraction on


@dataclass(frozen=True)
class ReplyShape:
    array: bool = False
    fields: dict[str, ReplyValue] = field(default_factory=lambda: {"generated_text": "text"})
    debug: dict[str, ReplyValue] = field(default_factory=dict)
