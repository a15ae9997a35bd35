"""What the decoder asks of a back end. The decoder's calls are recorded once, and replayed for every batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from budwood.checkpoints.quantize import Quantized

PAGE_TOKENS = 32
SHORTLIST = 128  # the highest scores of a row, which are all that most draws need

Tensor = Any  # [rows of the batch, width], in a form private to the back end


@dataclass(frozen=True, eq=False)
class Matrix:
    kind: str  # nf4, fp4, int8, float16, bfloat16 or float32
    packed: np.ndarray  # bytes, as `Backend.pack` gave them
    outputs: int


@dataclass(frozen=True, eq=False)
class Linear:
    """One or more projections of the same input, side by side."""

    name: str
    inputs: int
    parts: tuple[Matrix, ...]
    biases: tuple[np.ndarray | None, ...]


@dataclass(frozen=True, eq=False)
class Norm:
    name: str
    weight: np.ndarray
    bias: np.ndarray | None
    epsilon: float
    centred: bool  # layer norm; otherwise RMS norm


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: np.ndarray  # float32 [rotated dimensions / 2]
    magnitude: float


@dataclass(frozen=True, eq=False)
class Attention:
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None = None
    window: int | None = None  # positions a query sees, its own included
    soft_cap: float | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None


@dataclass
class PartPatch:
    """How an adapter changes one projection: `(W x + up down x) * scale + bias`."""

    down: np.ndarray | None = None  # [rank, inputs]
    up: np.ndarray | None = None  # [outputs, rank]
    scale: np.ndarray | None = None
    bias: np.ndarray | None = None  # replaces the base's
    matrix: Matrix | None = None  # replaces W; quantised only where W is


Patch = dict[str, list[PartPatch] | Norm]  # by the name of the Linear or Norm that it changes


class Patched(Protocol):
    """An adapter in the back end's own form."""

    @property
    def nbytes(self) -> int: ...


class Paged(Protocol):
    """What a back end needs to know of a sequence."""

    @property
    def pages(self) -> Sequence[int]: ...

    @property
    def patched(self) -> Patched | None:
        """Its adapter. None stands for the base."""


class Places(NamedTuple):
    """The plainest `Paged`, for running a back end by itself."""

    pages: Sequence[int]
    patched: Patched | None = None


CacheKind = TypeVar("CacheKind", covariant=True)


class Chunk(NamedTuple, Generic[CacheKind]):
    """One sequence's part in a step: consecutive rows of the batch. It goes unchanged from scheduler to back end."""

    cache: CacheKind  # the sequence's KV, of which each layer knows only the side that it needs
    tokens: Sequence[int]
    first_position: int = 0
    scored_rows: int = 0  # how many of the last rows need logits
    needs_only_top_scores: bool = False

    @property
    def row_count(self) -> int:
        return len(self.tokens)


PagedChunk = Chunk[Paged]


class Logits(NamedTuple):
    """The scores of the next token, after each scored row of one sequence."""

    scores: np.ndarray  # float32 [rows, vocabulary], or [rows, SHORTLIST]
    ids: np.ndarray | None = None  # of a shortlist's scores, ascending in each row


class Operations(Protocol):
    def inputs(self, width: int) -> Tensor: ...

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        """Normalise `x`, after adding `add` to it in place."""

    def linear(self, x: Tensor, linear: Linear, activation: str | None = None) -> Tensor:
        """With an activation, two parts give `activation(first) * second`."""

    def attention(self, qkv: Tensor, attention: Attention) -> Tensor:
        """Store this step's keys and values in their pages, then attend to the pages."""

    def scored(self, x: Tensor) -> Tensor:
        """Keep only the rows that need logits."""


class DeviceRows(Protocol):
    """Rows that leave the device only when they are asked for."""

    def __getitem__(self, rows: slice, /) -> np.ndarray:
        """float32 [rows, width]"""

    def shortlist(self) -> Logits:
        """Of every row."""


Output = np.ndarray | DeviceRows


class Program(Protocol):
    """A recorded forward pass, with the KV pages that it reads and writes."""

    page_bytes: int

    def allocate_pages(self, count: int) -> None: ...

    def copy_page(self, source: int, target: int) -> None: ...

    def prepare(self, patch: Patch) -> Patched:
        """Safe to call while another thread runs the program."""

    def run(self, inputs: np.ndarray, chunks: Sequence[PagedChunk]) -> Sequence[Output]:
        """The recorded outputs. They are valid until the next run."""

    def close(self) -> None: ...


class Backend(Protocol):
    name: str
    layout: str  # changes whenever `pack` would give other bytes

    def pack(self, weights: np.ndarray | Quantized) -> np.ndarray:
        """Lay out [outputs, inputs]. A matrix may be packed in slices of any multiple of 64 outputs."""

    def record(self, forward: Callable[[Operations], list[Tensor]], max_rows: int, exact: bool) -> Program:
        """`exact` keeps KV and adapters as wide as the activations, where those have more than 16 bits."""
