"""What the scheduler asks of whatever holds a model and its KV."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np


class Cache(Protocol):
    """The KV of one sequence."""

    tokens: list[int]  # those computed so far


class Chunk(NamedTuple):
    cache: Any
    tokens: Sequence[int]  # they follow the cache's
    scored: int  # how many of the last need logits
    brief: bool = False  # a runner may give a shortlist of each row in its place


class Runner(Protocol):
    context: int  # the longest sequence that fits both the model and the KV memory
    max_rows: int
    speculates: bool

    def open(self, adapter: Any) -> Cache: ...

    def reuse(self, cache: Any, tokens: Sequence[int], limit: int) -> None:
        """Advance the cache, up to `limit`, over any of `tokens` that another sequence has computed."""

    def reserve(self, cache: Any, length: int) -> bool:
        """Make room to extend the cache to `length`. False if there is none."""

    def forward(self, chunks: Sequence[Chunk]) -> Sequence[np.ndarray | Exception]:
        """Each chunk's logits, float32 [scored, vocabulary], which are the caller's until the next call; or why not."""

    def fork(self, cache: Any) -> Cache: ...

    def truncate(self, cache: Any, length: int) -> None: ...

    def free(self, cache: Any) -> None: ...

    def close(self) -> None: ...
