"""What the scheduler schedules: sequences of ids, grouped by the request that they serve."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

from budwood.engine.excerpts import Excerpt
from budwood.engine.runner import Adapter, Cache

MAX_RUNNING = 128  # sequences that decode in one step


@dataclass(frozen=True, eq=False)
class Origin:
    """What a prompt's sequence shares with all its forks."""

    adapter: Adapter
    tenant: str
    party: Hashable  # equal for all the prompts of one request
    needs_states: bool = False  # in place of logits


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    first_unscored: int  # logits are still needed for this position and those after it
    origin: Origin
    needs_only_top_scores: bool = False
    cache: Cache | None = None  # None while it waits
    draft: list[int] = field(default_factory=list)  # guesses at what follows, checked if there is room
    excerpt: Excerpt | None = None  # the draft model's KV, held only while it has a cache
    cached_tokens: int = 0  # how many the prefix cache supplied
    last_step: int = 0  # the latest that it took part in

    @property
    def computed_tokens(self) -> int:
        return len(self.cache.tokens) if self.cache else 0

    @property
    def is_idle(self) -> bool:
        """True of a beam that has its logits, and waits for its siblings'."""
        return self.first_unscored >= len(self.tokens)

    @property
    def pending_tokens(self) -> int:
        return 0 if self.is_idle else len(self.tokens) - self.computed_tokens

    def drop_excerpt(self) -> None:
        if self.excerpt:
            self.excerpt.free()
            self.excerpt = None


@dataclass(eq=False)
class Party:
    """All the sequences of one request. Pages and rows are shared out among parties, however large each is."""

    arrival: int  # counts up
    waiting: deque[Sequence] = field(default_factory=deque)
    running: list[Sequence] = field(default_factory=list)  # those that hold KV, oldest first
    sequences_a_step: int = MAX_RUNNING  # lower where its tokens are slow to choose

    def active(self) -> list[Sequence]:
        return [sequence for sequence in self.running if not sequence.is_idle]

    def next_to_start(self) -> Sequence | None:
        return next((sequence for sequence in self.waiting if not sequence.is_idle), None)
