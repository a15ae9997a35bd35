"""What the draft model has read of one sequence: all of a short text, and the opening and the end of a long one.

Guesses never change the text, so the draft model may skip what it likes. That bounds its prompt pass, its attention and
its KV, and lets it have a shorter context than the model that it guesses for.
"""

from collections.abc import Sequence
from typing import NamedTuple

from budwood.backends.interface import Chunk
from budwood.engine.depth import MAX_DEPTH
from budwood.engine.runner import Adapter, Cache, Runner

MAX_EXCERPT_TOKENS = 1536  # one that grows beyond this is cut anew
OPENING_SHARE = 1 / 32  # of that limit. Attention rests on the first tokens, and they set the task.
END_SHARE = 1 / 4  # the least that is kept of the end
STRIDE_SHARE = 1 / 8  # cuts fall on multiples of this, so that a chat's next turn finds its start in the prefix cache


class Draft(NamedTuple):
    """A small model that guesses for a large one."""

    runner: Runner
    adapter: Adapter  # its base
    shared_tokens: int  # the ids under this mean the same to both models
    stand_in: int  # what it reads in place of any other
    can_rewind: bool  # false with a window or a recurrent state


class Excerpt:
    def __init__(self, draft: Draft, tenant: str, tokens: Sequence[int]) -> None:
        self._draft = draft
        self._limit = min(MAX_EXCERPT_TOKENS, draft.runner.context)
        self._cache = draft.runner.open(draft.adapter, tenant)
        self._before_guesses: Cache | None = None  # a fork, where the cache cannot be wound back

        opening = int(self._limit * OPENING_SHARE)
        stride = max(1, int(self._limit * STRIDE_SHARE))
        spare = max(0, len(tokens) - opening - int(self._limit * END_SHARE))
        self._skipped = spare - spare % stride
        self._tokens = self._readable([*tokens[:opening], *tokens[opening + self._skipped :]])

    def _readable(self, tokens: Sequence[int]) -> list[int]:
        draft = self._draft
        return [token if token < draft.shared_tokens else draft.stand_in for token in tokens]

    @property
    def unread_tokens(self) -> int:
        return len(self._tokens) - len(self._cache.tokens)

    def is_outgrown_by(self, tokens: Sequence[int]) -> bool:
        return len(tokens) - self._skipped + MAX_DEPTH > self._limit

    def follow(self, tokens: Sequence[int]) -> None:
        """The sequence has grown to `tokens`. The KV of guesses that were wrong is dropped."""
        read = self._cache.tokens
        right = min(len(read), len(self._tokens))
        self._tokens += self._readable(tokens[self._skipped + len(self._tokens) :])
        last = len(self._tokens) - 1  # whose logits are needed
        while right < min(len(read), last) and read[right] == self._tokens[right]:
            right += 1

        if right < len(read) and self._before_guesses:
            self._cache.free()
            self._cache = self._before_guesses
        elif right < len(read):
            self._cache.truncate(right)
        elif self._before_guesses:
            self._before_guesses.free()
        self._before_guesses = None

    def reuse(self) -> None:
        self._cache.reuse(self._tokens, len(self._tokens) - 1)

    def next_chunk(self, most_rows: int, is_scored: bool) -> Chunk[Cache] | None:
        """Of unread tokens. None if there is no room."""
        if not self._cache.reserve(len(self._tokens)):
            return None
        first = len(self._cache.tokens)
        return Chunk(self._cache, self._tokens[first : first + most_rows], first, scored_rows=int(is_scored))

    def chunk_of_guess(self, token: int) -> Chunk[Cache] | None:
        """It follows all the tokens and the earlier guesses. None if there is no room."""
        if not self._draft.can_rewind and not self._before_guesses:
            self._before_guesses = self._cache.fork()
        first = len(self._cache.tokens)
        if first >= self._limit or not self._cache.reserve(first + 1):
            return None
        return Chunk(self._cache, [token], first, scored_rows=1)

    def free(self) -> None:
        self._cache.free()
        if self._before_guesses:
            self._before_guesses.free()
