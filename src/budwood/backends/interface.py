"""What the decoder asks of a back end. The decoder's calls are recorded once, and replayed for every batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from types import MappingProxyType
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from budwood.backends.operations import Operations, Tensor
from budwood.checkpoints.quantize import Format, Quantized

PAGE_TOKENS = 32
SHORTLIST = 128  # the highest scores of a row, which are all that most draws need
RECURRENT_GUESSES = 8  # the most in a chunk. A recurrent state has room for the inputs of as many rows.

Forward = Callable[[Operations], list[Tensor]]


@dataclass(frozen=True, eq=False)
class Matrix:
    format: Format
    packed: np.ndarray  # bytes, as `Backend.pack` gave them. Experts follow one another.
    outputs: int  # of each
    experts: int = 1
    input_order: np.ndarray | None = None  # the input of each column. All quantised parts of a linear have the same.


@dataclass
class PartPatch:
    """The weights of a norm, a vector, or one part of a linear: `(W x + up down x) * scale + bias`.

    For experts, each array has one more dimension in front. In an adapter, None leaves the base's.
    """

    down: np.ndarray | None = None  # [rank, inputs]
    up: np.ndarray | None = None  # [outputs, rank]
    scale: np.ndarray | None = None  # a norm's weight, a vector's values, or DoRA's scale
    bias: np.ndarray | None = None
    matrix: Matrix | None = None  # W. An adapter's is quantised only where the base's is.


Patch = dict[str, list[PartPatch]]  # by the name of a site. The base's has every site.


class Patched(Protocol):
    """An adapter in the back end's own form."""

    @property
    def nbytes(self) -> int: ...


class PageKind(Enum):
    FULL = "full"  # the KV of PAGE_TOKENS positions, in all the layers that see every position
    WINDOW = "window"  # the same for the layers that see only the last
    RECURRENT = "recurrent"  # the state of all recurrent layers, at one position


class StateLayout(NamedTuple):
    """What a program keeps for each sequence."""

    page_bytes: Mapping[PageKind, int]  # of the kinds that it has
    window_tokens: int = 0  # the widest, of the layers in WINDOW pages


class Recurrence(NamedTuple):
    """A sequence's recurrent state. It moves on only over rows that are certain, and keeps the inputs of guesses."""

    page: int
    position: int = 0  # the state covers those before it. The guesses that were right since then are replayed.
    snapshots: Mapping[int, int] = MappingProxyType({})  # the page that takes a copy, by position; within the chunk


class Paged(Protocol):
    """What a back end needs to know of a sequence."""

    def pages(self, kind: PageKind) -> Sequence[int]:
        """The page of every PAGE_TOKENS positions. Those that have left the window may be any page."""

    @property
    def recurrence(self) -> Recurrence | None: ...

    @property
    def patched(self) -> Patched | None:
        """Its adapter. None stands for the base."""


class Places(NamedTuple):
    """The plainest `Paged`, for running a back end by itself."""

    numbers: Sequence[int]  # of its pages, in each kind
    patched: Patched | None = None
    recurrence: Recurrence | None = None

    def pages(self, kind: PageKind) -> Sequence[int]:
        return self.numbers


CacheKind = TypeVar("CacheKind", covariant=True)


class Chunk(NamedTuple, Generic[CacheKind]):
    """One sequence's part in a step: consecutive rows of the batch. It goes unchanged from scheduler to back end."""

    cache: CacheKind  # the sequence's KV, of which each layer knows only the side that it needs
    tokens: Sequence[int]
    first_position: int = 0
    scored_rows: int = 0  # how many of the last rows need logits
    needs_only_top_scores: bool = False
    guessed_rows: int = 0  # how many of the last rows may be taken back
    needs_states: bool = False  # the scored rows' last hidden states, in place of logits. Such chunks come last.

    @property
    def row_count(self) -> int:
        return len(self.tokens)

    @property
    def predicting_rows(self) -> int:
        """Those that go through the output head."""
        return 0 if self.needs_states else self.scored_rows

    @property
    def end_position(self) -> int:
        return self.first_position + len(self.tokens)


PagedChunk = Chunk[Paged]


class Logits(NamedTuple):
    """The scores of the next token, after each scored row of one sequence."""

    scores: np.ndarray  # float32 [rows, vocabulary], or [rows, SHORTLIST]. With `needs_states`, [rows, hidden].
    ids: np.ndarray | None = None  # of a shortlist's scores, ascending in each row


class DeviceRows(Protocol):
    """Rows that leave the device only when they are asked for."""

    def __getitem__(self, rows: slice, /) -> np.ndarray:
        """float32 [rows, width]"""

    def shortlist(self) -> Logits:
        """Of every row."""


Output = np.ndarray | DeviceRows


class PageStore(Protocol):
    """The content of pages."""

    def copy_page(self, kind: PageKind, source: int, target: int) -> None: ...

    def discard_page(self, kind: PageKind, page: int) -> None:
        """Give its memory back, so that another kind can have it."""


class Program(PageStore, Protocol):
    """A recorded forward pass, with the pages that it reads and writes."""

    state: StateLayout

    def allocate_pages(self, total_bytes: int) -> None:
        """As many of each kind as fit. With several kinds, a page takes memory only from its use to its discarding."""

    def prepare(self, patch: Patch) -> Patched:
        """Safe to call while another thread runs the program."""

    def run(self, inputs: np.ndarray, chunks: Sequence[PagedChunk]) -> Sequence[Output]:
        """The recorded outputs. They are valid until the next run."""

    def close(self) -> None: ...


class Backend(Protocol):
    name: str
    arithmetic: str  # changes whenever a result could
    layout: str  # changes whenever `pack` would give other bytes

    def pack(self, weights: np.ndarray | Quantized) -> np.ndarray:
        """Lay out [outputs, inputs]. A matrix may be packed in slices of any multiple of 64 outputs."""

    def record(self, forward: Forward, base: Patch, max_rows: int, exact: bool) -> Program:
        """`exact` keeps KV and adapters as wide as the activations, where those have more than 16 bits."""
