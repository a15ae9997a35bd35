"""One base, its adapters, and the engine that they share."""

import asyncio
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace as replaced
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np

from budwood import cache
from budwood.api.pooled_request import PooledRequestMaker
from budwood.api.request import Request, RequestMaker
from budwood.api.results import Classification, Piece, Result, Statistics
from budwood.api.stream import Stream
from budwood.checkpoints.kinds import Kind
from budwood.checkpoints.locate import locate
from budwood.engine.loop import Engine
from budwood.engine.sequences import MAX_RUNNING
from budwood.engine.statistics import SpeculationStatistics
from budwood.errors import EngineError, RequestError
from budwood.finetunes.adapters import Adapters
from budwood.finetunes.base import Base
from budwood.finetunes.embedder import Embedder
from budwood.finetunes.finetune import Finetune
from budwood.options import LoadOptions, Name
from budwood.recipes.inputs import is_list_of_inputs
from budwood.recipes.recipe import find_recipe, read_recipe

Input = str | Sequence[Mapping[str, Any]] | Mapping[str, Any] | Sequence[int]
AdapterNames = str | list[str | None] | tuple[str | None, ...] | None  # one for all inputs, or one for each
IN_FLIGHT = 2 * MAX_RUNNING  # of a long list of inputs

Outcome = TypeVar("Outcome")


class Model:
    """Made by `budwood.load`. Safe to call from many threads; all their requests share batches."""

    def __init__(self, base: Base, adapters: Adapters, engine: Engine, options: LoadOptions) -> None:
        self.options = options
        self.source = adapters.main.source
        self.base = base
        self.adapters = adapters
        self.engine = engine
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

    def fingerprint(self, finetune: Finetune) -> str:
        """It changes when the same request and seed could give other text."""
        return cache.digest(self.base.fingerprint, finetune.digest)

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
        return RequestMaker(self._finetune(adapter), self.context, options, tenant)

    def pooled_request_maker(
        self, kind: Kind, adapter: Finetune | str | None, options: Mapping[str, Any], tenant: str = ""
    ) -> PooledRequestMaker:
        """The same, to classify or to embed."""
        finetune = self._finetune(adapter)
        finetune.require(kind)
        return PooledRequestMaker(finetune, self.context, options, tenant)

    def _finetune(self, adapter: Finetune | str | None) -> Finetune:
        self.engine.check_process()
        return adapter if isinstance(adapter, Finetune) else self.adapters.get(adapter)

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
        return list(self.run_all(self._prepare_many(Kind.WRITER, inputs, adapter, options), Stream.result))

    def classify(self, given: Input, /, *, adapter: Finetune | str | None = None, **options: Any) -> Classification:
        return self.submit(self.pooled_request_maker(Kind.CLASSIFIER, adapter, options).make(given)).classification()

    def classify_many(
        self, inputs: Iterable[Input], *, adapter: AdapterNames = None, **options: Any
    ) -> list[Classification]:
        return list(self.run_all(self._prepare_many(Kind.CLASSIFIER, inputs, adapter, options), Stream.classification))

    def embed(self, inputs: Input | Iterable[Input], *, adapter: str | None = None, **options: Any) -> np.ndarray:
        """float32 [inputs, dimensions], or [dimensions] for one input."""
        finetune = self._finetune(adapter)
        maker = self.pooled_request_maker(Kind.EMBEDDER, finetune, options)
        listed = inputs if isinstance(inputs, str | Mapping) or not isinstance(inputs, Iterable) else list(inputs)
        if listed != [] and not is_list_of_inputs(listed):
            return self.submit(maker.make(listed)).embedding()
        vectors = list(self.run_all([maker.make(given) for given in listed], Stream.embedding))
        assert isinstance(finetune.readout, Embedder)
        dimensions = min(maker.shape.dimensions or finetune.readout.dimensions, finetune.readout.dimensions)
        return np.array(vectors, np.float32).reshape(-1, dimensions)

    def run_all(self, requests: Iterable[Request], read: Callable[[Stream], Outcome]) -> Iterator[Outcome]:
        """Many at once, and in order. `read` waits for a stream."""
        streams: deque[Stream] = deque()
        try:
            for request in requests:
                streams.append(self.submit(request))
                if len(streams) == IN_FLIGHT:
                    yield read(streams.popleft())
            yield from map(read, streams)
        finally:
            for stream in streams:
                stream.close()

    def _prepare_many(
        self, kind: Kind, inputs: Iterable[Input], adapter: AdapterNames, options: Mapping[str, Any]
    ) -> list[Request]:
        if isinstance(inputs, str | Mapping):
            raise RequestError(f"{kind.value}_many takes a list of inputs. For one input, use {kind.value}.", "inputs")
        inputs = list(inputs)
        names = list(adapter) if isinstance(adapter, list | tuple) else [adapter] * len(inputs)
        if len(names) != len(inputs):
            raise RequestError(f"There are {len(inputs)} inputs, but {len(names)} adapters.", "adapter")
        finetunes = [self.adapters.get(name) for name in names]
        maker_for = self.request_maker if kind is Kind.WRITER else partial(self.pooled_request_maker, kind)
        makers = {finetune: maker_for(finetune, options) for finetune in dict.fromkeys(finetunes)}
        return [makers[finetune].make(given) for finetune, given in zip(finetunes, inputs, strict=True)]

    def logits(self, token_ids: Sequence[int], adapter: Finetune | str | None = None) -> np.ndarray:
        """float32 [tokens, vocabulary]: at each position, the scores of the next token."""
        if isinstance(token_ids, str):
            raise RequestError("logits takes token ids, not text.", "inputs")
        finetune = self._finetune(adapter)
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
        requests = await asyncio.to_thread(self._prepare_many, Kind.WRITER, inputs, adapter, options)
        with ExitStack() as stack:
            streams = [stack.enter_context(self.submit(request)) for request in requests]
            return [await stream.aresult() for stream in streams]

    async def aclassify(self, given: Input, /, *, adapter: str | None = None, **options: Any) -> Classification:
        [request] = await asyncio.to_thread(self._prepare_many, Kind.CLASSIFIER, [given], adapter, options)
        stream = self.submit(request)
        await stream.await_end()
        return stream.classification()

    async def aembed(self, inputs: Input | Iterable[Input], **options: Any) -> np.ndarray:
        return await asyncio.to_thread(self.embed, inputs, **options)

    async def alogits(self, token_ids: Sequence[int], adapter: str | None = None) -> np.ndarray:
        return await asyncio.to_thread(self.logits, token_ids, adapter)
