"""Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from budwood.api import Model, Stream

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class _Gauges(Collector):
    def __init__(self, model: Model) -> None:
        self._model = model

    def collect(self) -> Iterator[GaugeMetricFamily]:
        now = self._model.statistics()
        for name, meaning, value in (
            ("queue_size", "Sequences that wait for a place in the batch", now.waiting_sequences),
            ("running_sequences", "Sequences that hold KV", now.running_sequences),
            ("batch_size", "Sequences in the current step", now.batch_size),
            ("kv_pages_in_use", "KV pages that sequences hold", now.kv_pages_in_use),
            ("kv_pages", "KV pages that fit in the KV memory", now.kv_pages),
            ("preemptions", "Times that a sequence gave up its pages", now.preemptions),
            ("adapter_bytes", "Memory of the adapters loaded from the folder", now.adapter_bytes),
            ("adapter_loads", "Times that an adapter was loaded from the folder", now.adapter_loads),
        ):
            yield GaugeMetricFamily(f"budwood_{name}", meaning, value)


class _Speculation(Collector):
    def __init__(self, model: Model) -> None:
        self._model = model

    def collect(self) -> Iterator[CounterMetricFamily | GaugeMetricFamily]:
        now = self._model.speculation_statistics()
        checked = CounterMetricFamily("budwood_guessed_tokens", "Guesses that steps checked", labels=["source"])
        accepted = CounterMetricFamily("budwood_accepted_tokens", "Guesses that saved a step", labels=["source"])
        for source, count in (("draft", now.from_draft), ("text", now.from_text)):
            checked.add_metric([source], count.checked)
            accepted.add_metric([source], count.accepted)
        yield checked
        yield accepted
        yield CounterMetricFamily("budwood_steps", "Forward passes of the model", now.steps)
        yield CounterMetricFamily("budwood_draft_rows", "Tokens that the draft model computed", now.draft_rows)
        yield GaugeMetricFamily("budwood_draft_kv_pages", "Pages in the draft's KV memory", now.draft_kv_pages)
        yield GaugeMetricFamily("budwood_draft_kv_pages_in_use", "Those that are held", now.draft_kv_pages_in_use)


class Metrics:
    def __init__(self, model: Model) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(_Gauges(model))
        self.registry.register(_Speculation(model))
        self.requests = Counter("budwood_requests", "HTTP requests", ["route", "status"], registry=self.registry)
        self._prompt_tokens = self._by_adapter("prompt_tokens", "Tokens of prompts")
        self._cached_tokens = self._by_adapter("cached_tokens", "Tokens of prompts that the prefix cache supplied")
        self._generated_tokens = self._by_adapter("generated_tokens", "Tokens generated")
        self._first_token = self._latency("first_token_seconds", "From a request's start to its first token")
        self._per_token = self._latency("per_token_seconds", "A request's mean time from one token to the next")

    def _by_adapter(self, name: str, meaning: str) -> Counter:
        return Counter(f"budwood_{name}", meaning, ["adapter"], registry=self.registry)

    def _latency(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"budwood_{name}", meaning, buckets=SECONDS, registry=self.registry)

    def record(self, stream: Stream) -> None:
        request = stream.request
        progress = stream.progress
        self._prompt_tokens.labels(request.finetune.known_name).inc(len(request.prompt.token_ids))
        self._cached_tokens.labels(request.finetune.known_name).inc(progress.cached_tokens)
        self._generated_tokens.labels(request.finetune.known_name).inc(progress.tokens)
        if progress.tokens:
            self._first_token.observe(progress.first_token_seconds)
        tokens_a_sequence = progress.tokens / request.settings.num_return_sequences
        if tokens_a_sequence > 1:
            self._per_token.observe((progress.seconds - progress.first_token_seconds) / (tokens_a_sequence - 1))
