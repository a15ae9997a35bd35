"""One transformers cache for each sequence, run one at a time."""

import copy
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from budwood.backends.interface import Chunk, Logits
from budwood.engine.runner import Adapter, Cache, PageUse
from budwood.fallback.model import TorchAdapter

NO_ROWS = Logits(np.zeros((0, 0), np.float32))


class TorchCache:
    def __init__(self, runner: "TorchRunner", adapter: TorchAdapter) -> None:
        self._runner = runner
        self._adapter = adapter
        self._reserved_tokens = 0
        self._state: Any = None  # transformers' own cache
        self._state_tokens = 0
        self._shares_state = False  # with a fork, so it is copied before it changes
        self.tokens: list[int] = []

    def reuse(self, tokens: Sequence[int], limit: int) -> None:
        """There is no prefix cache on this path."""

    def reserve(self, length: int) -> bool:
        more = max(0, length - self._reserved_tokens)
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

    @torch.no_grad()
    def compute(self, scored_rows: int) -> Logits:
        """A whole prompt, or one more token: the two ways in which `generate` calls a model, so all support them."""
        if self._state is None or len(self.tokens) > self._state_tokens + 1:
            self._state = None
            self._state_tokens = 0
        elif self._shares_state:
            self._state = copy.deepcopy(self._state)
        self._shares_state = False

        module = self._adapter.module
        accepted = inspect.signature(module.forward).parameters
        state_name = "cache_params" if "cache_params" in accepted else "past_key_values"
        arguments = {state_name: self._state}
        if "logits_to_keep" in accepted:
            arguments["logits_to_keep"] = scored_rows
        ids = torch.tensor([self.tokens[self._state_tokens :]], device=module.device)
        output = module(input_ids=ids, use_cache=True, **arguments)
        self._state = output.get(state_name)
        self._state_tokens = len(self.tokens)
        return Logits(output.logits[0, -scored_rows:].float().cpu().numpy())


class TorchRunner:
    speculates = False
    max_rows = 256

    def __init__(self, context: int, kv_tokens: int) -> None:
        self.context = min(context, kv_tokens)
        self.free_tokens = kv_tokens
        self._kv_tokens = kv_tokens

    def open(self, adapter: Adapter, tenant: str) -> TorchCache:
        assert isinstance(adapter, TorchAdapter)
        return TorchCache(self, adapter)

    def can_hold(self, lengths: Iterable[int]) -> bool:
        return sum(lengths) <= self._kv_tokens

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
