"""One base, its adapters, and the engine that they share."""

import asyncio
import weakref
from collections import deque
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace as replaced
from typing import Any, Self

import numpy as np

from budwood.api.request import Request, RequestMaker
from budwood.api.results import Piece, Result, Statistics
from budwood.api.stream import Stream
from budwood.checkpoints.locate import locate
from budwood.engine.loop import Engine
from budwood.engine.sequences import MAX_RUNNING
from budwood.engine.statistics import SpeculationStatistics
from budwood.errors import EngineError, RequestError
from budwood.finetunes.adapters import Adapters
from budwood.finetunes.base import Base
from budwood.finetunes.finetune import Finetune
from budwood.options import Name
from budwood.recipes.recipe import find_recipe, read_recipe

Input = str | Sequence[Mapping[str, Any]] | Mapping[str, Any] | Sequence[int]
AdapterNames = str | list[str | None] | tuple[str | None, ...] | None  # one for all inputs, or one for each
IN_FLIGHT = 2 * MAX_RUNNING  # of a long list of inputs


class Model:
    """Made by `budwood.load`. Safe to call from many threads; all their requests share batches."""

    def __init__(self, base: Base, adapters: Adapters, speculate: bool) -> None:
        self.base = base
        self.adapters = adapters
        self.engine = Engine(base.runner, speculate, base.draft)
        self.name = adapters.main.name
        self.quantize = base.quantize
        self.context = base.runner.context
        self._close = weakref.finalize(self, self.engine.close)

    def close(self) -> None:
        """Stops the engine. Requests in flight get an error."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def check_health(self) -> None:
        """Raises if the engine has stopped."""
        if self.engine.failure:
            raise EngineError(str(self.engine.failure))

    def statistics(self) -> Statistics:
        scheduler = self.engine.scheduler
        pages = self.engine.runner.page_use()
        return Statistics(
            waiting_sequences=len(scheduler.waiting),
            running_sequences=len(scheduler.running),
            batch_size=self.engine.batch_size,
            preemptions=scheduler.preemptions,
            kv_pages=pages.total,
            kv_pages_in_use=pages.in_use,
            adapter_bytes=self.adapters.nbytes,
            adapter_loads=self.adapters.load_count,
        )

    def speculation_statistics(self) -> SpeculationStatistics:
        return SpeculationStatistics.of(self.engine)

    def add_adapter(
        self, name: str, path: Name, *, revision: str | None = None, recipe: Name | None = None, replace: bool = True
    ) -> None:
        """Requests in flight finish on the adapter that this replaces. If loading fails, nothing changes."""
        self.engine.check_process()
        self.adapters.check_name(name, replace)
        own_recipe = read_recipe(find_recipe(recipe)) if recipe else None
        self.adapters.add(self.base.attach(name, locate(path, revision), own_recipe), replace)

    def remove_adapter(self, name: str) -> None:
        self.adapters.remove(name)

    def request_maker(
        self, adapter: Finetune | str | None, options: Mapping[str, Any], tenant: str = ""
    ) -> RequestMaker:
        """Requests of different tenants share no cache, so that one learns nothing of another's text."""
        self.engine.check_process()
        finetune = adapter if isinstance(adapter, Finetune) else self.adapters.get(adapter)
        return RequestMaker(finetune, self.context, options, tenant)

    def prepare(self, prompt: Input, /, *, adapter: Finetune | str | None = None, **options: Any) -> Request:
        """Check a request and build its prompt, without running it."""
        return self.request_maker(adapter, options).make(prompt)

    def submit(self, request: Request) -> Stream:
        return Stream(self.engine, request, owner=self)

    def stream(self, prompt: Input, **options: Any) -> Stream:
        return self.submit(self.prepare(prompt, **options))

    def generate(self, prompt: Input, **options: Any) -> Result:
        return self.stream(prompt, **options).result()

    def generate_many(self, inputs: Iterable[Input], *, adapter: AdapterNames = None, **options: Any) -> list[Result]:
        """In order. All inputs are checked before any runs."""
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

    def _prepare_many(
        self, inputs: Iterable[Input], adapter: AdapterNames, options: Mapping[str, Any]
    ) -> list[Request]:
        if isinstance(inputs, str | Mapping):
            raise RequestError("generate_many takes a list of inputs. For one input, use generate.", "inputs")
        inputs = list(inputs)
        names = list(adapter) if isinstance(adapter, list | tuple) else [adapter] * len(inputs)
        if len(names) != len(inputs):
            raise RequestError(f"There are {len(inputs)} inputs, but {len(names)} adapters.", "adapter")
        finetunes = [self.adapters.get(name) for name in names]
        makers = {finetune: self.request_maker(finetune, options) for finetune in dict.fromkeys(finetunes)}
        return [makers[finetune].make(given) for finetune, given in zip(finetunes, inputs, strict=True)]

    def logits(self, token_ids: Sequence[int], adapter: Finetune | str | None = None) -> np.ndarray:
        """float32 [tokens, vocabulary]: at each position, the scores of the next token."""
        if isinstance(token_ids, str):
            raise RequestError("logits takes token ids, not text.", "inputs")
        finetune = adapter if isinstance(adapter, Finetune) else self.adapters.get(adapter)
        request = self.prepare(token_ids, adapter=finetune.bare(), max_new_tokens=0)
        logits = np.empty((len(request.prompt.token_ids), finetune.adapter.vocabulary), np.float32)
        self.submit(replaced(request, task=replaced(request.task, prompt_logits=logits))).wait()
        return logits

    async def agenerate(self, prompt: Input, **options: Any) -> Result:
        return await self.submit(await asyncio.to_thread(self.prepare, prompt, **options)).aresult()

    async def astream(self, prompt: Input, **options: Any) -> AsyncIterator[Piece]:
        with self.submit(await asyncio.to_thread(self.prepare, prompt, **options)) as stream:
            async for piece in stream:
                yield piece

    async def agenerate_many(
        self, inputs: Iterable[Input], *, adapter: AdapterNames = None, **options: Any
    ) -> list[Result]:
        requests = await asyncio.to_thread(self._prepare_many, inputs, adapter, options)
        with ExitStack() as stack:
            streams = [stack.enter_context(self.submit(request)) for request in requests]
            return [await stream.aresult() for stream in streams]

    async def alogits(self, token_ids: Sequence[int], adapter: str | None = None) -> np.ndarray:
        return await asyncio.to_thread(self.logits, token_ids, adapter)
