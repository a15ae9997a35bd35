"""One transformers cache for each sequence, run one at a time."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from budwood.backends.interface import Chunk, Logits
from budwood.engine.runner import Adapter, Cache, PageUse
from budwood.errors import BudwoodError
from budwood.fallback.adapters import TorchAdapter
from budwood.fallback.state import advance

NO_ROWS = Logits(np.zeros((0, 0), np.float32))


class TorchCache:
    def __init__(self, runner: "TorchRunner", adapter: TorchAdapter) -> None:
        self._runner = runner
        self._adapter = adapter
        self._reserved_tokens = 0
        self._state: Any = None  # transformers' own cache
        self._computed_tokens = 0
        self._shares_state = False  # with a fork, so it is copied before it changes
        self.tokens: list[int] = []

    def reuse(self, tokens: Sequence[int], limit: int) -> None:
        """There is no prefix cache on this path."""

    def reserve(self, length: int) -> bool:
        more = max(0, length + self._runner.state_tokens - self._reserved_tokens)
        if more > self._runner.free_tokens:
            return False
        self._runner.free_tokens -= more
        self._reserved_tokens += more
        return True

    def fork(self) -> "TorchCache":
        self._shares_state = True
        twin = copy.copy(self)
        twin.tokens = self.tokens.copy()
        twin._reserved_tokens = 0
        return twin

    def truncate(self, length: int) -> None:
        del self.tokens[length:]
        self._state = None

    def free(self) -> None:
        self._runner.free_tokens += self._reserved_tokens
        self._reserved_tokens = 0
        self._state = None

    def compute(self, scored_rows: int) -> Logits:
        """A whole prompt, or one more token: the two ways in which `generate` calls a model, so all support them."""
        if self._state is None or len(self.tokens) > self._computed_tokens + 1:
            self._state = None
            self._computed_tokens = 0
        elif self._shares_state:
            self._state = copy.deepcopy(self._state)
        self._shares_state = False

        step = advance(
            self._adapter.module, self.tokens, state=self._state, start=self._computed_tokens, scored_rows=scored_rows
        )
        self._state = step.state
        self._computed_tokens = len(self.tokens)
        return Logits(step.logits.float().cpu().numpy())


class TorchRunner:
    max_guesses = 0
    second_row_share = 0.0
    max_rows = 256

    def __init__(self, context: int, kv_tokens: int, state_tokens: int = 0) -> None:
        """`state_tokens` is the room that each sequence's recurrent state takes, whatever its length."""
        if kv_tokens <= state_tokens:
            raise BudwoodError(
                f"The KV memory has room for {kv_tokens} tokens, but one sequence's recurrent state takes as much as"
                f" {state_tokens}. Raise --kv-memory."
            )
        self.context = min(context, kv_tokens - state_tokens)
        self.state_tokens = state_tokens
        self.free_tokens = kv_tokens
        self._kv_tokens = kv_tokens

    def open(self, adapter: Adapter, tenant: str) -> TorchCache:
        assert isinstance(adapter, TorchAdapter)
        return TorchCache(self, adapter)

    def can_hold(self, lengths: Iterable[int]) -> bool:
        return sum(length + self.state_tokens for length in lengths) <= self._kv_tokens

    def page_use(self) -> PageUse:
        return PageUse()  # it has no pages

    def forward(self, chunks: Sequence[Chunk[Cache]]) -> list[Logits | Exception]:
        results: list[Logits | Exception] = []
        for chunk in chunks:
            assert isinstance(chunk.cache, TorchCache)
            chunk.cache.tokens += chunk.tokens
            try:
                results.append(chunk.cache.compute(chunk.scored_rows) if chunk.scored_rows else NO_ROWS)
            except Exception as error:  # such as a full GPU
                results.append(error)
        return results

    def close(self) -> None:
        pass
