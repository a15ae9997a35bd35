"""What the engine asks of whatever holds a model and its KV."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from budwood.backends.interface import Chunk, Logits


class Adapter(Protocol):
    """An adapter in a runner's own form. The base is the adapter that changes nothing."""

    digest: str  # of its content
    vocabulary: int

    @property
    def nbytes(self) -> int: ...


class Cache(Protocol):
    """The KV of one sequence."""

    tokens: list[int]  # those computed so far

    def reuse(self, tokens: Sequence[int], limit: int) -> None:
        """Advance, up to the position `limit`, over any of `tokens` that another sequence has computed."""

    def reserve(self, length: int) -> bool:
        """Make room for the next step on the way to `length` tokens, and keep it. False if there is none."""

    def fork(self) -> "Cache":
        """A copy that takes no room until one of the two grows."""

    def truncate(self, length: int) -> None:
        """Take back some of the last chunk's guesses."""

    def free(self) -> None: ...


class PageUse(NamedTuple):
    total: int = 0
    in_use: int = 0


class Runner(Protocol):
    context: int  # the longest sequence that fits both the model and the KV memory
    max_rows: int  # tokens in one step
    max_guesses: int  # in one chunk
    second_row_share: float  # how many more weights a step reads for two rows than for one: 0, unless it has experts

    def open(self, adapter: Adapter, tenant: str) -> Cache:
        """An empty cache. It reuses only what was computed for the same tenant."""

    def can_hold(self, lengths: Iterable[int]) -> bool:
        """Whether the KV memory has room for sequences of these lengths, even if they share nothing."""

    def page_use(self) -> PageUse:
        """For metrics."""

    def forward(self, chunks: Sequence[Chunk[Cache]]) -> Sequence[Logits | Exception]:
        """Each chunk's logits, which are the caller's until the next call; or why there are none."""

    def close(self) -> None: ...
