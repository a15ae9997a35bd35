"""The KV memory: one budget of bytes, which pages of every kind share."""

from collections import OrderedDict

from budwood.backends.interface import PAGE_TOKENS, PageKind, PageStore, StateLayout


def pages_for(length: int) -> int:
    return -(-length // PAGE_TOKENS)


class KvMemory:
    """A page is held by sequences, idle under a key, empty, or without memory. Idle pages go when bytes are needed."""

    def __init__(self, total_bytes: int, layout: StateLayout, max_rows: int, store: PageStore) -> None:
        self.total_bytes = total_bytes
        self.window_tokens = layout.window_tokens
        # The most that a sequence holds: its window and one step's rows, which need not start on a page
        self.window_pages = pages_for(layout.window_tokens + max_rows) + 1
        self.store = store
        self.pools = {kind: PagePool(self, kind, page_bytes) for kind, page_bytes in layout.page_bytes.items()}
        self.held_bytes = 0
        self.backed_bytes = 0  # of all pages that have memory
        self.idle: OrderedDict[tuple[PagePool, int], None] = OrderedDict()  # least recently used first

    @property
    def free_bytes(self) -> int:
        return self.total_bytes - self.held_bytes

    def bytes_for(self, length: int) -> int:
        """The most that a sequence of this length holds."""
        counts = {
            PageKind.FULL: pages_for(length),
            PageKind.WINDOW: min(pages_for(length), self.window_pages),
            PageKind.RECURRENT: 1,
        }
        return sum(counts[kind] * pool.page_bytes for kind, pool in self.pools.items())

    def give_up_a_page(self) -> None:
        """An empty page loses its memory or, if there is none, the oldest idle page becomes empty."""
        for pool in self.pools.values():
            if pool.discard_an_empty_page():
                return
        pool, page = next(iter(self.idle))
        pool.forget(page)


class PagePool:
    """The page numbers of one kind. A page with a key outlives its users, so that others can find it."""

    def __init__(self, memory: KvMemory, kind: PageKind, page_bytes: int) -> None:
        self.memory = memory
        self.kind = kind
        self.page_bytes = page_bytes
        self._users: dict[int, int] = {}
        self._empty: list[int] = []
        self._discarded: list[int] = []
        self._first_untouched = 0
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    def take(self) -> int:
        """There must be as many free bytes."""
        memory = self.memory
        while not self._empty and memory.backed_bytes + self.page_bytes > memory.total_bytes:
            memory.give_up_a_page()
        if self._empty:
            return self.share(self._empty.pop())
        memory.backed_bytes += self.page_bytes
        if self._discarded:
            return self.share(self._discarded.pop())
        self._first_untouched += 1
        return self.share(self._first_untouched - 1)

    def discard_an_empty_page(self) -> bool:
        if not self._empty:
            return False
        self._discarded.append(self._empty.pop())
        self.memory.store.discard_page(self.kind, self._discarded[-1])
        self.memory.backed_bytes -= self.page_bytes
        return True

    def share(self, page: int) -> int:
        if page not in self._users:
            self.memory.idle.pop((self, page), None)
            self.memory.held_bytes += self.page_bytes
        self._users[page] = self._users.get(page, 0) + 1
        return page

    def is_shared(self, page: int) -> bool:
        return self._users[page] > 1

    def is_private(self, page: int) -> bool:
        """No other sequence holds it or can find it."""
        return self._users[page] == 1 and page not in self._keys

    def own_copy(self, page: int) -> int:
        """In exchange for the caller's share of `page`."""
        copy = self.take()
        self.memory.store.copy_page(self.kind, source=page, target=copy)
        self.release(page)
        return copy

    def release(self, page: int) -> None:
        self._users[page] -= 1
        if self._users[page]:
            return
        del self._users[page]
        self.memory.held_bytes -= self.page_bytes
        if page in self._keys:
            self.memory.idle[self, page] = None
        else:
            self._empty.append(page)

    def find(self, key: bytes) -> int | None:
        return self._pages.get(key)

    def has_key(self, page: int) -> bool:
        return page in self._keys

    def remember(self, page: int, key: bytes) -> None:
        if key not in self._pages:
            self._pages[key] = page
            self._keys[page] = key

    def forget(self, page: int) -> None:
        if page in self._keys:
            del self._pages[self._keys.pop(page)]
        if (self, page) in self.memory.idle:
            del self.memory.idle[self, page]
            self._empty.append(page)
