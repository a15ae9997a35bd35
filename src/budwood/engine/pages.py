"""KV in pages, which sequences share by forking and through the prefix cache."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from budwood.backends.interface import PAGE_TOKENS
from budwood.decoder.adapter import Adapter
from budwood.decoder.decoder import Decoder, Run
from budwood.engine.runner import Chunk
from budwood.errors import NoRoomError


class PagePool:
    """Page numbers. A full page has a key, under which it outlives its users until its memory is needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.touched = 0  # pages from here on have never been used, so they take no memory
        self._users: dict[int, int] = {}
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # keyed, with no user; least recently used first
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._users)

    def take(self) -> int:
        if self._empty:
            page = self._empty.pop()
        elif self.touched < self.count:
            page, self.touched = self.touched, self.touched + 1
        else:
            page = self._idle.popitem(last=False)[0]
            self.forget(page)
        self._users[page] = 1
        return page

    def share(self, page: int) -> int:
        self._idle.pop(page, None)
        self._users[page] = self._users.get(page, 0) + 1
        return page

    def is_shared(self, page: int) -> bool:
        return self._users[page] > 1

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if not self._users[page]:
            del self._users[page]
            if page in self._keys:
                self._idle[page] = None
            else:
                self._empty.append(page)

    def find(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def remember(self, page: int, key: bytes) -> None:
        if key not in self._pages:
            self._pages[key], self._keys[page] = page, key

    def forget(self, page: int) -> None:
        if page in self._keys:
            del self._pages[self._keys.pop(page)]


@dataclass
class PagedCache:
    adapter: Adapter
    tokens: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)  # of the full pages

    def next_key(self, tokens: Sequence[int]) -> bytes:
        """It covers the adapter's content and every token up to the end of the next page."""
        start, before = len(self.keys) * PAGE_TOKENS, self.keys[-1] if self.keys else self.adapter.digest.encode()
        return hashlib.blake2b(before + array("i", tokens[start : start + PAGE_TOKENS]), digest_size=20).digest()


def pages_for(length: int) -> int:
    return -(-length // PAGE_TOKENS)


class PagedRunner:
    speculates = True

    def __init__(self, decoder: Decoder, page_count: int) -> None:
        self.decoder, self.pool = decoder, PagePool(page_count)
        self.context, self.max_rows = min(decoder.architecture.context, page_count * PAGE_TOKENS), decoder.max_rows
        decoder.program.allocate_pages(page_count)

    def open(self, adapter: Adapter) -> PagedCache:
        return PagedCache(adapter)

    def reuse(self, cache: PagedCache, tokens: Sequence[int], limit: int) -> None:
        for index in range(len(cache.keys), limit // PAGE_TOKENS):
            key = cache.next_key(tokens)
            if (page := self.pool.find(key)) is None:
                return
            replaced, cache.pages[index : index + 1] = cache.pages[index : index + 1], [self.pool.share(page)]
            for own in replaced:
                self.pool.release(own)
            cache.keys.append(key)
            cache.tokens += tokens[len(cache.tokens) : (index + 1) * PAGE_TOKENS]

    def reserve(self, cache: PagedCache, length: int) -> bool:
        pool, last = self.pool, len(cache.keys)  # the page that is written next
        copy = last < len(cache.pages) and pool.is_shared(cache.pages[last])
        missing = max(0, pages_for(length) - len(cache.pages))
        if missing + copy > pool.count - pool.in_use:
            return False
        if copy:
            shared, cache.pages[last] = cache.pages[last], pool.take()
            self.decoder.program.copy_page(shared, cache.pages[last])
            pool.release(shared)
        elif last < len(cache.pages):
            pool.forget(cache.pages[last])  # it may have been full before a truncation
        cache.pages += [pool.take() for _ in range(missing)]
        return True

    def forward(self, chunks: Sequence[Chunk]) -> Sequence[np.ndarray | Exception]:
        runs = [Run(new, len(kv.tokens), scored, kv.pages, kv.adapter, brief) for kv, new, scored, brief in chunks]
        try:
            logits = self.decoder.forward(runs)
        except NoRoomError as error:
            return [error] * len(chunks)
        for cache, tokens, *_ in chunks:
            cache.tokens += tokens
            for index in range(len(cache.keys), len(cache.tokens) // PAGE_TOKENS):
                cache.keys.append(cache.next_key(cache.tokens))
                self.pool.remember(cache.pages[index], cache.keys[-1])
        return logits

    def fork(self, cache: PagedCache) -> PagedCache:
        pages = [self.pool.share(page) for page in cache.pages[: pages_for(len(cache.tokens))]]
        return PagedCache(cache.adapter, cache.tokens.copy(), pages, cache.keys.copy())

    def truncate(self, cache: PagedCache, length: int) -> None:
        while len(cache.pages) > pages_for(length):  # last first, so that a prefix is evicted from its end
            self.pool.release(cache.pages.pop())
        del cache.tokens[length:], cache.keys[length // PAGE_TOKENS :]

    def free(self, cache: PagedCache) -> None:
        self.truncate(cache, 0)

    def close(self) -> None:
        self.decoder.program.close()
