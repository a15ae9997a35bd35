"""One base, its adapters, and the engine that they share."""

import asyncio
import weakref
from collections import deque
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np

from budwood.api.adapters import Adapters
from budwood.api.base import Base
from budwood.api.finetune import Finetune
from budwood.api.request import Request, make_request
from budwood.api.results import Piece, Result
from budwood.api.stream import Stream
from budwood.checkpoints.locate import Name, locate
from budwood.engine.jobs import Task
from budwood.engine.loop import Engine
from budwood.engine.scheduler import MAX_RUNNING
from budwood.errors import RequestError
from budwood.recipes.recipe import find_recipe, read_recipe
from budwood.settings import Settings

Input = str | Sequence[Mapping[str, Any]] | Mapping[str, Any] | Sequence[int]
IN_FLIGHT = 2 * MAX_RUNNING  # of a long list of inputs


class Model:
    """Made by `budwood.load`. Safe to call from many threads; all their requests share batches."""

    def __init__(self, base: Base, adapters: Adapters, speculate: bool) -> None:
        self.base, self.adapters, self.engine = base, adapters, Engine(base.runner, speculate)
        self.name, self.quantize, self.context = adapters.main.name, base.quantize, base.runner.context
        self._close = weakref.finalize(self, self.engine.close)

    def close(self) -> None:
        """Stops the engine. Requests in flight get an error."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add_adapter(
        self, name: str, path: Name, *, revision: str | None = None, recipe: Name | None = None, replace: bool = True
    ) -> None:
        """Requests in flight finish on the adapter that this replaces. If loading fails, nothing changes."""
        self.adapters.check_name(name, replace)
        own_recipe = read_recipe(find_recipe(recipe)) if recipe else None
        self.adapters.add(self.base.attach(name, locate(path, revision), own_recipe), replace)

    def remove_adapter(self, name: str) -> None:
        self.adapters.remove(name)

    def prepare(self, prompt: Input, /, *, adapter: str | None = None, **options: Any) -> Request:
        """Check a request and build its prompt, without running it."""
        return make_request(self.adapters.get(adapter), self.context, prompt, options)

    def submit(self, request: Request) -> Stream:
        return Stream(self.engine, request, self)

    def stream(self, prompt: Input, **options: Any) -> Stream:
        return self.submit(self.prepare(prompt, **options))

    def generate(self, prompt: Input, **options: Any) -> Result:
        return self.stream(prompt, **options).result()

    def generate_many(self, inputs: Iterable[Input], *, adapter: Any = None, **options: Any) -> list[Result]:
        """In order. `adapter` is one name, or a list with one for each input. All are checked before any runs."""
        results: list[Result] = []
        streams: deque[Stream] = deque()
        try:
            for request in self._prepare_many(inputs, adapter, options):
                streams.append(self.submit(request))
                if len(streams) == IN_FLIGHT:
                    results.append(streams.popleft().result())
            return results + [stream.result() for stream in streams]
        finally:
            for stream in streams:
                stream.close()

    def _prepare_many(self, inputs: Iterable[Input], adapter: Any, options: Mapping[str, Any]) -> list[Request]:
        if isinstance(inputs, str | Mapping):
            raise RequestError("generate_many takes a list of inputs. For one input, use generate.", "inputs")
        inputs = list(inputs)
        names = adapter if isinstance(adapter, list | tuple) else [adapter] * len(inputs)
        if len(names) != len(inputs):
            raise RequestError(f"There are {len(inputs)} inputs, but {len(names)} adapters.", "adapter")
        return [self.prepare(prompt, adapter=name, **options) for prompt, name in zip(inputs, names, strict=True)]

    def logits(self, token_ids: Sequence[int], adapter: str | None = None) -> np.ndarray:
        """float32 [tokens, vocabulary]: at each position, the scores of the next token."""
        if isinstance(token_ids, str):
            raise RequestError("logits takes token ids, not text.", "inputs")
        return self.logits_of(self.adapters.get(adapter), token_ids)

    def logits_of(self, finetune: Finetune, token_ids: Sequence[int]) -> np.ndarray:
        finetune = finetune.bare()
        request = make_request(finetune, self.context, token_ids, {"max_new_tokens": 0})
        ids = request.prompt.token_ids
        logits = np.empty((len(ids), finetune.adapter.vocabulary), np.float32)
        task = Task(ids, finetune.adapter, Settings(max_new_tokens=0), prompt_logits=logits)
        self.submit(Request(finetune, request.prompt, task)).result()
        return logits

    async def agenerate(self, prompt: Input, **options: Any) -> Result:
        return await self.submit(await asyncio.to_thread(self.prepare, prompt, **options)).aresult()

    async def astream(self, prompt: Input, **options: Any) -> AsyncIterator[Piece]:
        with self.submit(await asyncio.to_thread(self.prepare, prompt, **options)) as stream:
            async for piece in stream:
                yield piece

    async def agenerate_many(self, inputs: Iterable[Input], *, adapter: Any = None, **options: Any) -> list[Result]:
        requests = await asyncio.to_thread(self._prepare_many, inputs, adapter, options)
        with ExitStack() as stack:
            streams = [stack.enter_context(self.submit(request)) for request in requests]
            return [await stream.aresult() for stream in streams]

    async def alogits(self, token_ids: Sequence[int], adapter: str | None = None) -> np.ndarray:
        return await asyncio.to_thread(self.logits, token_ids, adapter)
