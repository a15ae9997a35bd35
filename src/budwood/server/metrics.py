"""Prometheus metrics, and the log line of each request."""

import logging
import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from budwood.api import Model, Stream
from budwood.server.guard import PLAYGROUND

log = logging.getLogger("budwood")

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Metrics:
    def __init__(self, model: Model) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        engine, pool = model.engine, getattr(model.engine.runner, "pool", None)
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "queue_size": ("Sequences that wait for a place in the batch", lambda: len(engine.scheduler.waiting)),
            "running_sequences": ("Sequences that hold KV", lambda: len(engine.scheduler.running)),
            "batch_size": ("Sequences in the current step", lambda: engine.batch_size),
            "kv_pages_in_use": ("KV pages that sequences hold", lambda: pool.in_use if pool else 0),
            "kv_pages": ("KV pages that fit in the KV memory", lambda: pool.count if pool else 0),
            "preemptions": ("Times that a sequence gave up its pages", lambda: engine.scheduler.preemptions),
            "adapter_bytes": ("Memory of the adapters loaded from the folder", lambda: model.adapters.nbytes),
            "adapter_loads": ("Times that an adapter was loaded from the folder", lambda: model.adapters.load_count),
        }
        for name, (meaning, read) in gauges.items():
            Gauge(f"budwood_{name}", meaning, registry=registry).set_function(read)
        self.requests = Counter("budwood_requests", "HTTP requests", ["route", "status"], registry=registry)
        self._prompt, self._cached, self._generated = (
            Counter(f"budwood_{name}_tokens", meaning, ["adapter"], registry=registry)
            for name, meaning in (
                ("prompt", "Tokens of prompts"),
                ("cached", "Tokens of prompts that the prefix cache supplied"),
                ("generated", "Tokens generated"),
            )
        )
        self._first, self._each = (
            Histogram(f"budwood_{name}_seconds", meaning, buckets=SECONDS, registry=registry)
            for name, meaning in (
                ("first_token", "From a request's start to its first token"),
                ("per_token", "A request's mean time from one token to the next"),
            )
        )

    def record(self, stream: Stream) -> None:
        request, progress = stream.request, stream.progress
        self._prompt.labels(request.finetune.name).inc(len(request.prompt.token_ids))
        self._cached.labels(request.finetune.name).inc(progress.cached_tokens)
        self._generated.labels(request.finetune.name).inc(progress.tokens)
        if progress.tokens:
            self._first.observe(progress.first_token_seconds)
        if (steps := progress.tokens / request.task.settings.num_return_sequences) > 1:
            self._each.observe((progress.seconds - progress.first_token_seconds) / (steps - 1))


class RequestLog:
    """One line a request. It holds no prompt, and nothing else that a client wrote."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = time.perf_counter(), 499  # the client hung up before any reply

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            route = getattr(scope.get("route"), "path", "-")
            self._metrics.requests.labels(route, status).inc()
            elapsed = (time.perf_counter() - started) * 1000
            is_page_part = scope["path"].startswith(PLAYGROUND)
            log.log(
                logging.DEBUG if is_page_part else logging.INFO,
                "%s %s %d %.0f ms%s",
                scope["method"],
                route,
                status,
                elapsed,
                scope.get("budwood.note", ""),
            )
