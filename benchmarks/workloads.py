"""The standard workloads, and a client that times them over HTTP. It needs only the standard library."""

import json
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from typing import NamedTuple

from benchmarks.servers import request

MANUAL = [word for word in " ".join(dict.fromkeys(topics.values())).split() if any(map(str.isalpha, word))]
PROOFREAD = (
    "<|im_start|>user\nFix the spelling in this text and repeat it in full:\n\n{}<|im_end|>\n<|im_start|>assistant\n"
)
EXPLAIN = (
    "<|im_start|>user\nExplain this to a beginner, at length and in your own words: {}<|im_end|>\n"
    "<|im_start|>assistant\n"
)
SAMPLED = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "ignore_eos": True}


class Workload(NamedTuple):
    clients: int
    adapters: int
    words: int
    new_tokens: int
    form: str = "{}"
    sampling: dict = SAMPLED
    requests: int = 3  # or one for each client, if that is more

    def prompts(self, run):
        """(adapter number, text) pairs. No two runs or workloads share a passage."""
        chance = random.Random(f"{self[:4]} {run}")
        starts = chance.sample(range(len(MANUAL) - self.words), max(self.clients, self.requests))
        return [
            (i % self.adapters, self.form.format(" ".join(MANUAL[at : at + self.words]))) for i, at in enumerate(starts)
        ]


CHAT = Workload(1, 1, 15, 128, EXPLAIN, SAMPLED | {"ignore_eos": False}, requests=4)
STANDARD = {
    "chat": CHAT,
    "drafted": CHAT,  # where each engine may use a draft model
    "solo": Workload(1, 1, 20, 128),
    "prompt": Workload(1, 1, 750, 1),
    "crowd": Workload(16, 1, 100, 64),
    "fleet": Workload(16, 8, 100, 64),
    "grounded": Workload(1, 1, 110, 128, PROOFREAD, {"temperature": 0}),
    "long": Workload(1, 1, 4200, 128, requests=1),
}


class Timing(NamedTuple):
    prompt_tokens: int
    new_tokens: int
    first_token: float | None  # seconds
    seconds: float


def summarise(load, timings, seconds):
    counted = sum(t.prompt_tokens if load.new_tokens == 1 else t.new_tokens for t in timings)
    firsts = [t.first_token for t in timings if t.first_token is not None]
    gaps = [(t.seconds - t.first_token) / (t.new_tokens - 1) for t in timings if t.first_token and t.new_tokens > 1]
    return {
        "rate": counted / seconds,
        "first_token_ms": 1000 * statistics.median(firsts) if firsts else None,
        "per_token_ms": 1000 * statistics.median(gaps) if gaps else None,
    }


def measure(load, run, ask):
    """`ask(load, adapter number, prompt)` gives a Timing."""
    started = time.perf_counter()
    with ThreadPoolExecutor(load.clients) as pool:
        timings = list(pool.map(lambda pair: ask(load, *pair), load.prompts(run)))
    return summarise(load, timings, time.perf_counter() - started)


def over_http(port, choose=lambda number: {"model": f"a{number}"}):
    """`choose` gives the fields that pick an adapter."""

    def ask(load, adapter, prompt):
        body = {
            "prompt": prompt,
            "max_tokens": load.new_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        started, first = time.perf_counter(), None
        with request(port, "/v1/completions", body | load.sampling | choose(adapter)) as response:
            if response.status != 200:
                raise RuntimeError(response.read())
            for line in response:
                if line.startswith(b"data: {"):
                    first, last = first or time.perf_counter() - started, line
        usage = json.loads(last[6:])["usage"]
        return Timing(usage["prompt_tokens"], usage["completion_tokens"], first, time.perf_counter() - started)

    return ask


def in_process(model, choose=lambda number: f"a{number}"):
    def ask(load, adapter, prompt):
        result = model.generate(prompt, adapter=choose(adapter), max_new_tokens=load.new_tokens, **load.sampling)
        count = sum(len(one.token_ids) for one in result.sequences)
        return Timing(len(result.prompt_token_ids), count, result.first_token_seconds, result.seconds)

    return ask


def warm_up(ask, adapters=8):
    for adapter in range(adapters):
        ask(Workload(1, 1, 0, 2), adapter, f"Warm up {adapter}.")


def best_rate(results, name):
    """From one engine's results. A draft model counts only where it helps."""
    names = {name, "chat"} if name == "drafted" else {name}
    return max((figures["rate"] for one, figures in results["workloads"].items() if one in names), default=None)
