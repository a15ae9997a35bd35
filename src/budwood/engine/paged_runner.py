"""The fast path as a runner: our own decoder, with its state in pages."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import cast

from budwood.backends.interface import RECURRENT_GUESSES, Chunk, Logits, PageKind
from budwood.decoder import adapter as decoder_adapter
from budwood.decoder.decoder import Decoder
from budwood.engine.memory import KvMemory
from budwood.engine.pages import PagedCache
from budwood.engine.runner import Adapter, Cache, PageUse
from budwood.errors import StepError


class PagedRunner:
    def __init__(self, decoder: Decoder, kv_bytes: int) -> None:
        self.decoder = decoder
        self.max_rows = decoder.max_rows
        state = decoder.program.state
        self.memory = KvMemory(kv_bytes, state, self.max_rows, store=decoder.program)
        lengths = range(1, decoder.architecture.context + 1)
        self.context = bisect_right(lengths, kv_bytes, key=self.memory.bytes_for)
        self.max_guesses = RECURRENT_GUESSES if PageKind.RECURRENT in state.page_bytes else self.max_rows
        self.second_row_share = decoder.weights.bytes_read(rows=2) / decoder.weights.bytes_read(rows=1) - 1
        decoder.program.allocate_pages(kv_bytes)

    def open(self, adapter: Adapter, tenant: str) -> PagedCache:
        assert isinstance(adapter, decoder_adapter.Adapter)
        return PagedCache(self.memory, adapter, tenant)

    def can_hold(self, lengths: Iterable[int]) -> bool:
        return sum(map(self.memory.bytes_for, lengths)) <= self.memory.total_bytes

    def page_use(self) -> PageUse:
        """Counted in the size of the smallest kind."""
        unit_bytes = min(self.decoder.program.state.page_bytes.values())
        return PageUse(total=self.memory.total_bytes // unit_bytes, in_use=self.memory.held_bytes // unit_bytes)

    def forward(self, chunks: Sequence[Chunk[Cache]]) -> Sequence[Logits | Exception]:
        paged = cast(Sequence[Chunk[PagedCache]], chunks)  # every cache came from `open`
        for chunk in paged:
            chunk.cache.begin_step(chunk)
        try:
            logits = self.decoder.forward(paged)
        except StepError as error:
            return [error] * len(chunks)
        for chunk in paged:
            chunk.cache.end_step(chunk)
        return logits

    def close(self) -> None:
        self.decoder.program.close()
