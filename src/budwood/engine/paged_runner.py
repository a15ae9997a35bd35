"""The fast path as a runner: our own decoder, with its KV in pages."""

from collections.abc import Iterable, Sequence
from typing import cast

from budwood.backends.interface import PAGE_TOKENS, Chunk, Logits
from budwood.decoder import adapter as decoder_adapter
from budwood.decoder.decoder import Decoder
from budwood.engine.pages import PagedCache, PagePool, pages_for
from budwood.engine.runner import Adapter, Cache, PageUse
from budwood.errors import NoRoomError


class PagedRunner:
    speculates = True

    def __init__(self, decoder: Decoder, page_count: int) -> None:
        self.decoder = decoder
        self.pool = PagePool(page_count, decoder.program.copy_page)
        self.context = min(decoder.architecture.context, page_count * PAGE_TOKENS)
        self.max_rows = decoder.max_rows
        decoder.program.allocate_pages(page_count)

    def open(self, adapter: Adapter, tenant: str) -> PagedCache:
        assert isinstance(adapter, decoder_adapter.Adapter)
        return PagedCache(self.pool, adapter, tenant)

    def can_hold(self, lengths: Iterable[int]) -> bool:
        return sum(map(pages_for, lengths)) <= self.pool.count

    def page_use(self) -> PageUse:
        return PageUse(self.pool.count, self.pool.in_use)

    def forward(self, chunks: Sequence[Chunk[Cache]]) -> Sequence[Logits | Exception]:
        paged = cast(Sequence[Chunk[PagedCache]], chunks)  # every cache came from `open`
        try:
            logits = self.decoder.forward(paged)
        except NoRoomError as error:
            return [error] * len(chunks)
        for chunk in paged:
            chunk.cache.extend(chunk.tokens)
        return logits

    def close(self) -> None:
        self.decoder.program.close()
