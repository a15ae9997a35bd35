"""What the checkup finds. The fields' names are the keys of `check --json`."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass
class Memory:
    weights: dict[str, int]  # bytes, by quantisation
    adapter: int
    kv_per_token: int
    context: int  # in tokens


@dataclass
class Token:
    id: int
    text: str


@dataclass
class ShownPrompt:
    text: str
    tokens: list[Token]
    answer: str


@dataclass
class Stopping:
    end_tokens: list[str]
    stopped: int  # answers
    tried: int


@dataclass
class Effect:
    kl_from_base: float
    top_token_changed: float  # a share of the positions


@dataclass
class Losses:
    examples: int
    loss: float
    end_probability: float
    base_loss: float | None  # only for an adapter
    other_formats: dict[str, float]


@dataclass
class Quantisation:
    loss: float
    kl: float
    changed_answers: int  # from those of the finest format
    compared_answers: int
    tokens_per_second: float


@dataclass
class ShownReadout:
    """Of a classifier or an embedding model."""

    kind: str  # classify or embed
    pooling: list[str]
    dimensions: int
    labels: list[str] | None
    state_change: float | None = None  # an adapter's: how far it moves the pooled state, as a share of its length


@dataclass
class PooledScores:
    """On the examples, in one quantisation."""

    scores: dict[str, float]
    changed_answers: int  # from those of the finest format
    compared_answers: int


@dataclass
class Report:
    model: str
    base: str
    path: str  # fast or transformers
    quantize: str
    tensors: dict[str, int]  # how many each checkpoint holds
    memory: Memory
    prompt: ShownPrompt
    stopping: Stopping | None = None  # only for one that writes
    readout: ShownReadout | None = None  # only for the others
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    effect: Effect | None = None  # only for an adapter
    data: Losses | None = None  # this and the rest only with examples
    quantisations: dict[str, Quantisation] | None = None
    pooled_scores: dict[str, PooledScores] | None = None  # in their place, for one that does not write
    recommended: str | None = None

    def as_json(self) -> dict[str, Any]:
        """What was not measured is left out."""
        measured = asdict(self, dict_factory=lambda pairs: {key: value for key, value in pairs if value is not None})
        return measured | {"ok": not self.faults}
