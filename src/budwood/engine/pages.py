"""One sequence's state in pages, which sequences share by forking and through the prefix cache."""

import hashlib
from array import array
from collections.abc import Sequence
from copy import copy

from budwood.backends.interface import PAGE_TOKENS, Chunk, PageKind, Patched, Recurrence
from budwood.decoder.adapter import Adapter
from budwood.engine.holdings import KvPages, RecurrentState
from budwood.engine.memory import KvMemory

KEY_BYTES = 20


class PagedCache:
    def __init__(self, memory: KvMemory, adapter: Adapter, tenant: str) -> None:
        self._memory = memory
        self._tenant = tenant
        self._keys: list[bytes] = []  # of the full pages of tokens
        self._kv: dict[PageKind, KvPages] = {
            kind: KvPages(pool, is_windowed=kind is PageKind.WINDOW)
            for kind, pool in memory.pools.items()
            if kind is not PageKind.RECURRENT
        }
        recurrent_pool = memory.pools.get(PageKind.RECURRENT)
        self._recurrent = RecurrentState(recurrent_pool) if recurrent_pool else None
        self.adapter = adapter
        self.tokens: list[int] = []

    def pages(self, kind: PageKind) -> list[int]:
        return self._kv[kind].pages

    @property
    def recurrence(self) -> Recurrence | None:
        return self._recurrent.recurrence if self._recurrent else None

    @property
    def patched(self) -> Patched | None:
        return self.adapter.patched

    @property
    def _only_kv(self) -> KvPages | None:
        return self._kv.get(PageKind.FULL) if len(self._memory.pools) == 1 else None

    @property
    def _holdings(self) -> list[KvPages | RecurrentState]:
        """A snapshot is the likeliest to be missing, so it is looked for first."""
        return [self._recurrent, *self._kv.values()] if self._recurrent else [*self._kv.values()]

    def _next_key(self, tokens: Sequence[int]) -> bytes:
        """It covers the tenant, the adapter's content, and every token up to the end of the next page."""
        before = self._keys[-1] if self._keys else repr((self._tenant, self.adapter.digest)).encode()
        start = len(self._keys) * PAGE_TOKENS
        page = array("i", tokens[start : start + PAGE_TOKENS])
        return hashlib.blake2b(before + page, digest_size=KEY_BYTES).digest()

    def begin_step(self, chunk: Chunk["PagedCache"]) -> None:
        if self._recurrent:
            self._recurrent.begin_step(certain_end=chunk.end_position - chunk.guessed_rows)

    def end_step(self, chunk: Chunk["PagedCache"]) -> None:
        """The chunk has been computed. Each page that it filled is offered to other sequences."""
        self.tokens += chunk.tokens
        for place in range(len(self._keys), len(self.tokens) // PAGE_TOKENS):
            self._keys.append(self._next_key(self.tokens))
            for kv in self._kv.values():
                kv.remember(place, self._keys[place])
        if self._recurrent:
            self._recurrent.end_step(certain_end=chunk.end_position - chunk.guessed_rows, keys=self._keys)

    def reuse(self, tokens: Sequence[int], limit: int) -> None:
        """Goes to the last page boundary at which every kind of state is to be had."""
        keys = self._keys
        own_pages = len(keys)
        computed = len(self.tokens)
        full_pool = self._memory.pools.get(PageKind.FULL)
        while len(keys) < limit // PAGE_TOKENS:
            key = self._next_key(tokens)
            if full_pool and full_pool.find(key) is None:
                break
            keys.append(key)
        if self._recurrent:
            self._recurrent.mark(shared_tokens=len(keys) * PAGE_TOKENS, prompt_tokens=limit + 1)

        while len(keys) > own_pages and not all(holding.can_resume(keys, computed) for holding in self._holdings):
            keys.pop()
        if len(keys) > own_pages:
            for holding in self._holdings:
                holding.resume(keys, computed)
            self.tokens += tokens[computed : len(keys) * PAGE_TOKENS]

    def reserve(self, length: int) -> bool:
        computed = len(self.tokens)
        only_kv = self._only_kv
        if only_kv and only_kv.is_ready(computed, length):  # the usual case while decoding
            return True
        for kv in self._kv.values():
            kv.slide(computed)
        holdings = self._holdings
        if sum(holding.bytes_to_reserve(computed, length) for holding in holdings) > self._memory.free_bytes:
            return False
        for holding in reversed(holdings):  # a recurrent state may take more, if there is more left
            holding.reserve(computed, length)
        return True

    def fork(self) -> "PagedCache":
        twin = copy(self)
        twin.tokens = self.tokens.copy()
        twin._keys = self._keys.copy()
        twin._kv = {kind: kv.fork(len(self.tokens)) for kind, kv in self._kv.items()}
        twin._recurrent = self._recurrent.fork() if self._recurrent else None
        return twin

    def truncate(self, length: int) -> None:
        for holding in self._holdings:
            holding.truncate(length)
        del self.tokens[length:]
        del self._keys[length // PAGE_TOKENS :]

    def free(self) -> None:
        self.truncate(0)
