"""One transformers cache for each sequence, run one at a time."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from budwood.engine.runner import Chunk
from budwood.fallback.model import TorchAdapter


@dataclass
class TorchCache:
    adapter: TorchAdapter
    tokens: list[int] = field(default_factory=list)
    state: Any = None  # transformers' own cache
    covered: int = 0  # tokens in `state`
    reserved: int = 0


class TorchRunner:
    speculates = False
    max_rows = 256

    def __init__(self, context: int, kv_tokens: int) -> None:
        self.context, self._free = min(context, kv_tokens), kv_tokens

    def open(self, adapter: TorchAdapter) -> TorchCache:
        return TorchCache(adapter)

    def reuse(self, cache: TorchCache, tokens: Sequence[int], limit: int) -> None:
        pass

    def reserve(self, cache: TorchCache, length: int) -> bool:
        if (more := max(0, length - cache.reserved)) > self._free:
            return False
        self._free, cache.reserved = self._free - more, cache.reserved + more
        return True

    def forward(self, chunks: Sequence[Chunk]) -> list[np.ndarray | Exception]:
        results: list[np.ndarray | Exception] = []
        for cache, tokens, scored, _ in chunks:
            cache.tokens += tokens
            try:
                results.append(self._run(cache, scored) if scored else np.zeros((0, 0), np.float32))
            except Exception as error:  # such as a full GPU
                results.append(error)
        return results

    @torch.no_grad()
    def _run(self, cache: TorchCache, scored: int) -> np.ndarray:
        """A whole prompt, or one more token: the two ways in which `generate` calls a model, so all support them."""
        module = cache.adapter.module
        if cache.state is None or len(cache.tokens) > cache.covered + 1:
            cache.state, cache.covered = None, 0
        accepted = inspect.signature(module.forward).parameters
        name = "cache_params" if "cache_params" in accepted else "past_key_values"
        arguments = {name: cache.state} | ({"logits_to_keep": scored} if "logits_to_keep" in accepted else {})
        ids = torch.tensor([cache.tokens[cache.covered :]], device=module.device)
        output = module(input_ids=ids, use_cache=True, **arguments)
        cache.state, cache.covered = output.get(name), len(cache.tokens)
        return output.logits[0, -scored:].float().cpu().numpy()

    def fork(self, cache: TorchCache) -> TorchCache:
        return TorchCache(cache.adapter, cache.tokens.copy(), copy.deepcopy(cache.state), cache.covered)

    def truncate(self, cache: TorchCache, length: int) -> None:
        cache.tokens, cache.state = cache.tokens[:length], None

    def free(self, cache: TorchCache) -> None:
        self._free, cache.reserved, cache.state = self._free + cache.reserved, 0, None

    def close(self) -> None:
        pass
