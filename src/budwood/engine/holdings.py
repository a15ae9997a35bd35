"""What one sequence holds of each kind of page.

`keys` has the key of each full page of tokens. `computed` is how many tokens the sequence has computed.
"""

from collections.abc import Sequence
from copy import copy

from budwood.backends.interface import PAGE_TOKENS, Recurrence
from budwood.engine.memory import PagePool, pages_for

ANY_PAGE = 0  # stands where a page has left the window
SNAPSHOT_TOKENS = 1024  # a long text keeps a snapshot after every so many
PROMPT_TAIL_TOKENS = 8  # a template may write the end of a prompt differently in the next turn


class KvPages:
    """A page for every PAGE_TOKENS positions. With a window, those that it has left are let go."""

    def __init__(self, pool: PagePool, is_windowed: bool) -> None:
        self._pool = pool
        self._is_windowed = is_windowed
        self._first_held = 0  # a place in `pages`
        self.pages: list[int] = []

    def _first_needed(self, computed: int) -> int:
        if not self._is_windowed:
            return 0
        return max(0, computed - self._pool.memory.window_tokens + 1) // PAGE_TOKENS

    def slide(self, computed: int) -> None:
        first_needed = self._first_needed(computed)
        for place in range(self._first_held, first_needed):
            if place < len(self.pages):
                self._pool.release(self.pages[place])
                self.pages[place] = ANY_PAGE
            else:
                self.pages.append(ANY_PAGE)
        self._first_held = first_needed

    def _places_to_find(self, computed: int, page_count: int) -> range:
        return range(max(computed // PAGE_TOKENS, self._first_needed(page_count * PAGE_TOKENS)), page_count)

    def can_resume(self, keys: Sequence[bytes], computed: int) -> bool:
        places = reversed(self._places_to_find(computed, len(keys)))
        return all(self._pool.find(keys[place]) is not None for place in places)

    def resume(self, keys: Sequence[bytes], computed: int) -> None:
        self.slide(len(keys) * PAGE_TOKENS)
        for place in self._places_to_find(computed, len(keys)):
            found = self._pool.find(keys[place])
            assert found is not None
            self._pool.share(found)
            if place < len(self.pages):
                self._pool.release(self.pages[place])
                self.pages[place] = found
            else:
                self.pages.append(found)

    def _missing_pages(self, length: int) -> int:
        end_place = pages_for(length)
        if self._is_windowed:
            end_place = min(end_place, self._first_held + self._pool.memory.window_pages)
        return max(0, end_place - len(self.pages))

    def _needs_copy(self, computed: int) -> bool:
        written_next = computed // PAGE_TOKENS
        return written_next < len(self.pages) and self._pool.is_shared(self.pages[written_next])

    def is_ready(self, computed: int, length: int) -> bool:
        """Whether `reserve` has nothing to do."""
        return computed < length <= len(self.pages) * PAGE_TOKENS and self._pool.is_private(
            self.pages[computed // PAGE_TOKENS]
        )

    def bytes_to_reserve(self, computed: int, length: int) -> int:
        return (self._missing_pages(length) + int(self._needs_copy(computed))) * self._pool.page_bytes

    def reserve(self, computed: int, length: int) -> None:
        written_next = computed // PAGE_TOKENS
        if self._needs_copy(computed):
            self.pages[written_next] = self._pool.own_copy(self.pages[written_next])
        elif written_next < len(self.pages):
            self._pool.forget(self.pages[written_next])  # it may have been full before a truncation
        self.pages += [self._pool.take() for _ in range(self._missing_pages(length))]

    def remember(self, place: int, key: bytes) -> None:
        self._pool.remember(self.pages[place], key)

    def fork(self, computed: int) -> "KvPages":
        twin = copy(self)
        twin.pages = self.pages[: pages_for(computed)]
        for page in twin.pages[self._first_held :]:
            self._pool.share(page)
        return twin

    def truncate(self, length: int) -> None:
        """To nothing, or by no more than the last step's guesses."""
        kept_places = pages_for(length)
        for page in reversed(self.pages[max(kept_places, self._first_held) :]):  # a prefix is evicted from its end
            self._pool.release(page)
        del self.pages[kept_places:]
        self._first_held = min(self._first_held, kept_places)


class RecurrentState:
    """One page, which every step rewrites. So a prefix can be reused only where a snapshot of it was kept.

    Snapshots lie on page boundaries. They stay at landmarks, where another prompt is likely to branch off, and at the
    latest boundary, from which the chat's next turn, or this sequence after a preemption, can go on.
    """

    def __init__(self, pool: PagePool) -> None:
        self._pool = pool
        self._page: int | None = None
        self._position = 0
        self._landmarks: set[int] = set()
        self._snapshots: dict[int, int] = {}  # pages by position, during a step
        self._latest_key: bytes | None = None  # of the snapshot that the next will replace

    @property
    def recurrence(self) -> Recurrence:
        assert self._page is not None
        return Recurrence(self._page, self._position, self._snapshots)

    def mark(self, shared_tokens: int, prompt_tokens: int) -> None:
        """Another sequence has computed the first `shared_tokens` of this one's prompt."""
        before_tail = max(0, prompt_tokens - PROMPT_TAIL_TOKENS)
        self._landmarks |= {shared_tokens, before_tail - before_tail % PAGE_TOKENS}

    def can_resume(self, keys: Sequence[bytes], computed: int) -> bool:
        return self._pool.find(keys[-1]) is not None

    def resume(self, keys: Sequence[bytes], computed: int) -> None:
        found = self._pool.find(keys[-1])
        assert found is not None
        self._pool.share(found)
        self.truncate(0)
        self._page = found
        self._position = len(keys) * PAGE_TOKENS

    def bytes_to_reserve(self, computed: int, length: int) -> int:
        return self._pool.page_bytes if self._page is None or self._pool.is_shared(self._page) else 0

    def reserve(self, computed: int, length: int) -> None:
        pool = self._pool
        if self._page is None:
            self._page = pool.take()
        elif pool.is_shared(self._page) or (pool.has_key(self._page) and pool.memory.free_bytes >= pool.page_bytes):
            self._page = pool.own_copy(self._page)
        else:
            pool.forget(self._page)  # with no room for a copy, a snapshot is used up

    def _is_landmark(self, position: int) -> bool:
        return position in self._landmarks or position % SNAPSHOT_TOKENS == 0

    def begin_step(self, certain_end: int) -> None:
        """Snapshots take only bytes that are free once all sequences have reserved theirs."""
        boundaries = range((self._position // PAGE_TOKENS + 1) * PAGE_TOKENS, certain_end + 1, PAGE_TOKENS)
        for position in boundaries:
            is_wanted = self._is_landmark(position) or position == boundaries[-1]
            if is_wanted and self._pool.memory.free_bytes >= self._pool.page_bytes:
                self._snapshots[position] = self._pool.take()

    def end_step(self, certain_end: int, keys: Sequence[bytes]) -> None:
        pool = self._pool
        self._position = certain_end
        for position, page in self._snapshots.items():
            if self._latest_key and (replaced := pool.find(self._latest_key)) is not None:
                pool.forget(replaced)
            key = keys[position // PAGE_TOKENS - 1]
            is_only_latest = pool.find(key) is None and not self._is_landmark(position)
            self._latest_key = key if is_only_latest else None
            pool.remember(page, key)
            pool.release(page)
        self._snapshots = {}

    def fork(self) -> "RecurrentState":
        twin = copy(self)
        twin._snapshots = {}
        if self._page is not None:
            self._pool.share(self._page)
        return twin

    def truncate(self, length: int) -> None:
        """To nothing, or by guesses, over which the state has not moved."""
        if length:
            assert length >= self._position
            return
        for page in (self._page, *self._snapshots.values()):
            if page is not None:
                self._pool.release(page)
        self._page = None
        self._position = 0
        self._snapshots = {}
