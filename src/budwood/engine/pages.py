"""KV in pages, which sequences share by forking and through the prefix cache."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence

from budwood.backends.interface import PAGE_TOKENS, Patched
from budwood.decoder.adapter import Adapter

KEY_BYTES = 20


def pages_for(length: int) -> int:
    return -(-length // PAGE_TOKENS)


class PagePool:
    """Page numbers. A full page has a key, under which it outlives its users until its memory is needed."""

    def __init__(self, count: int, copy: Callable[[int, int], None]) -> None:
        """`copy(source, target)` copies a page's content."""
        self.count = count
        self.copy = copy
        self.touched = 0  # pages from here on have never been used, so they take no memory
        self._users: dict[int, int] = {}
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # keyed, with no user; least recently used first
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return len(self._users)

    @property
    def available(self) -> int:
        return self.count - self.in_use

    def take(self) -> int:
        if self._empty:
            page = self._empty.pop()
        elif self.touched < self.count:
            page = self.touched
            self.touched += 1
        else:
            page, _ = self._idle.popitem(last=False)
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
            self._pages[key] = page
            self._keys[page] = key

    def forget(self, page: int) -> None:
        if page in self._keys:
            del self._pages[self._keys.pop(page)]


class PagedCache:
    """One sequence's pages."""

    def __init__(self, pool: PagePool, adapter: Adapter, tenant: str) -> None:
        self._pool = pool
        self._tenant = tenant
        self._keys: list[bytes] = []  # of the full pages
        self.adapter = adapter
        self.tokens: list[int] = []
        self.pages: list[int] = []

    @property
    def patched(self) -> Patched | None:
        return self.adapter.patched

    def _next_key(self, tokens: Sequence[int]) -> bytes:
        """It covers the tenant, the adapter's content, and every token up to the end of the next page."""
        before = self._keys[-1] if self._keys else repr((self._tenant, self.adapter.digest)).encode()
        start = len(self._keys) * PAGE_TOKENS
        page = array("i", tokens[start : start + PAGE_TOKENS])
        return hashlib.blake2b(before + page, digest_size=KEY_BYTES).digest()

    def extend(self, tokens: Sequence[int]) -> None:
        """Their KV has been written. Each page that they filled is offered to other sequences."""
        self.tokens += tokens
        for index in range(len(self._keys), len(self.tokens) // PAGE_TOKENS):
            self._keys.append(self._next_key(self.tokens))
            self._pool.remember(self.pages[index], self._keys[index])

    def reuse(self, tokens: Sequence[int], limit: int) -> None:
        for index in range(len(self._keys), limit // PAGE_TOKENS):
            key = self._next_key(tokens)
            found = self._pool.find(key)
            if found is None:
                return
            self._pool.share(found)
            if index < len(self.pages):
                self._pool.release(self.pages[index])
                self.pages[index] = found
            else:
                self.pages.append(found)
            self._keys.append(key)
            self.tokens += tokens[len(self.tokens) : (index + 1) * PAGE_TOKENS]

    def reserve(self, length: int) -> bool:
        pool = self._pool
        written_next = len(self._keys)  # a place in `pages`
        is_begun = written_next < len(self.pages)
        needs_copy = is_begun and pool.is_shared(self.pages[written_next])
        missing = max(0, pages_for(length) - len(self.pages))
        if missing + int(needs_copy) > pool.available:
            return False
        if needs_copy:
            shared = self.pages[written_next]
            self.pages[written_next] = pool.take()
            pool.copy(shared, self.pages[written_next])
            pool.release(shared)
        elif is_begun:
            pool.forget(self.pages[written_next])  # it may have been full before a truncation
        self.pages += [pool.take() for _ in range(missing)]
        return True

    def fork(self) -> "PagedCache":
        twin = PagedCache(self._pool, self.adapter, self._tenant)
        twin.tokens = self.tokens.copy()
        twin.pages = [self._pool.share(page) for page in self.pages[: pages_for(len(self.tokens))]]
        twin._keys = self._keys.copy()
        return twin

    def truncate(self, length: int) -> None:
        while len(self.pages) > pages_for(length):  # last first, so that a prefix is evicted from its end
            self._pool.release(self.pages.pop())
        del self.tokens[length:]
        del self._keys[length // PAGE_TOKENS :]

    def free(self) -> None:
        self.truncate(0)
