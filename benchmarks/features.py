"""budwood by itself: against the machine's limits, through each interface, and off the standard workloads.

Rates that are compared are taken in turn, several times over, since a shared machine's speed drifts.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import psutil

import budwood
from benchmarks import fixtures, servers
from benchmarks.limits import limits
from benchmarks.profile import milliseconds
from benchmarks.workloads import MANUAL, SAMPLED, STANDARD, Workload, in_process, measure, over_http, warm_up
from budwood.engine.sampling import candidates, draw
from budwood.settings import Settings

SMALL, LARGE = fixtures.MODELS["360M"], fixtures.MODELS["1.7B"]
RUNS = count(100)
DECODING = Workload(16, 1, 6, 32)
AGENT_TOKENS = 16
TEXT = "[a-zA-Z ,.]{900}"
CONTROLS = {
    "repetition_penalty": {"repetition_penalty": 1.2},
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 3},
    "presence, frequency, logit_bias": {"presence_penalty": 0.5, "frequency_penalty": 0.5, "logit_bias": {9: 1}},
    "bad_words_ids, min_new_tokens": {"bad_words_ids": [[9], [10, 11]], "min_new_tokens": 32},
    "min_p, typical_p": {"min_p": 0.05, "typical_p": 0.9},
    "top_p alone": {"top_k": 0},
    "bad_words": {"bad_words": ["(*", "\n", "Abort", "Admitted", "the end"]},
    "stop, stop_after": {"stop": ["the end."], "stop_after": ["QED"]},
    "logprobs": {"logprobs": 5},
    "regex": {"regex": TEXT},
    "json_schema": {"json_schema": {"type": "array", "items": {"type": "string"}, "minItems": 40}},
}


def say(what, figure):
    print(f"| {what} | {figure} |", flush=True)


def load(base=SMALL, adapters=None, **options):
    return budwood.load(base, quantize="nf4", adapter_dir=adapters or fixtures.adapters(base), **options)


def in_turn(cases, rounds=3):
    """The best rate of each (workload, ask)."""
    rates = [
        {name: measure(work, next(RUNS), ask)["rate"] for name, (work, ask) in cases.items()} for _ in range(rounds)
    ]
    return {name: max(each[name] for each in rates) for name in cases}


def ratio(case, baseline, rounds):
    """The median of the case's rate over the mean of the baseline's just before and after it."""
    rates = [measure(work, next(RUNS), ask)["rate"] for work, ask in [baseline, case] * rounds + [baseline]]
    return float(np.median([2 * rates[i] / (rates[i - 1] + rates[i + 1]) for i in range(1, len(rates), 2)]))


def passage(model, tokens):
    start = next(RUNS) * 97 % 20_000
    return model.adapters.main.language.codec.encode(" ".join(MANUAL[start : start + tokens]))[:tokens]


def decoding_rate(result):
    return (len(result.token_ids) - 1) / (result.seconds - result.first_token_seconds)


def against_limits(base, label):
    """The first start is in a process of its own, with an empty cache, for its peak memory."""
    adapter = fixtures.adapters(base, 1) / "a0"
    with tempfile.TemporaryDirectory(dir=fixtures.WORK) as cache:
        environment = os.environ | {"BUDWOOD_CACHE": cache}
        with servers.budwood(adapter, "--quantize", "nf4", env=environment) as server:
            servers.request(server.port, "/v1/completions", {"prompt": [9] * 1000, "max_tokens": 8}).read()
            peak = servers.memory(server.pid)
        earlier, os.environ["BUDWOOD_CACHE"] = os.environ.get("BUDWOOD_CACHE", ""), cache
        with budwood.load(adapter, quantize="nf4", speculate=False) as model:
            decoder, own = model.base.runner.decoder, model.adapters.main.adapter.nbytes
            rate = max(decoding_rate(model.generate([9], max_new_tokens=24, **SAMPLED)) for _ in range(3))
            seconds = min(
                model.generate(passage(model, 1000), max_new_tokens=1).seconds for _ in range(1 + (base == LARGE))
            )
        os.environ["BUDWOOD_CACHE"] = earlier
    bandwidth, most = limits()
    read = rate * (model.base.nbytes + own - decoder.weights.embeddings["embed_tokens"].nbytes)
    projections = decoder.architecture.modules.projections
    work = 1000 * sum(one.outputs * one.inputs for name, one in projections.items() if name != "lm_head")
    spare = peak - model.base.nbytes - own - 1024 * model.base.kv_bytes_per_token
    say(
        f"{label}: decoding, no speculation",
        f"{rate:.1f} tokens/s, {read / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s",
    )
    say(
        f"{label}: a 1,000-token prompt",
        f"{1000 / seconds:.0f} tokens/s, {work / seconds / most:.0%} of {most / 1e9:.0f} G int8/s",
    )
    say(
        f"{label}: peak memory on the first load",
        f"{peak / 1e9:.2f} GB: weights, adapter and KV, plus {spare / 1e6:.0f} MB",
    )


def machine():
    against_limits(LARGE, "1.7B")


def eight_billion():
    against_limits(fixtures.random_llama(), "8B shape")


def _timed(*arguments, **variables):
    started = time.perf_counter()
    command = [sys.executable, "-m", "budwood", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | variables)
    return time.perf_counter() - started


def starting():
    run = ["run", fixtures.adapters(SMALL) / "a0", "Hi", "--quantize", "nf4", "--max-new-tokens", 1]
    with tempfile.TemporaryDirectory() as folder:
        first, *later = (_timed(*run, BUDWOOD_CACHE=folder) for _ in range(4))
        say("`run` to one token and exit: very first, later", f"{first:.1f} s, {min(later):.2f} s")
        drafted = [*run, "--draft", fixtures.MODELS["135M"]]
        say("`run` with a draft, later", f"{min(_timed(*drafted, BUDWOOD_CACHE=folder) for _ in range(3)):.2f} s")
        say("`--help`", f"{min(_timed('--help') for _ in range(5)):.2f} s")
        for number in range(1000):
            (Path(folder) / "many" / f"a{number}").mkdir(parents=True)
            (Path(folder) / "many" / f"a{number}" / "adapter_config.json").write_text("{}")
        times = []
        for adapters in (fixtures.adapters(SMALL, 1), Path(folder) / "many"):
            with servers.budwood(SMALL, "--quantize", "nf4", "--adapter-dir", adapters) as server:
                times.append(f"{server.start_seconds:.2f} s")
    say("`serve` with 1 adapter folder, 1,000", ", ".join(times))


def interfaces():
    options = "--quantize", "nf4", "--adapter-dir", fixtures.adapters(SMALL), "--no-speculate"
    with load(speculate=False) as model, servers.budwood(SMALL, *options) as server:
        ways = {"Python": in_process(model), "HTTP": over_http(server.port)}
        for ask in ways.values():
            warm_up(ask)
        for name, work in (("solo", STANDARD["solo"]._replace(new_tokens=48)), ("crowd", STANDARD["crowd"])):
            rates = in_turn({way: (work, ask) for way, ask in ways.items()}, 4)
            say(f"`{name}`, no speculation: Python, HTTP", "{Python:.0f}, {HTTP:.0f} tokens/s".format(**rates))
        process = psutil.Process(server.pid)
        say("An idle server", f"{process.cpu_percent(3):.1f}% of a core")
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            json.dumps({"prompt": text, "adapter": "a0"})
            for _, text in STANDARD["crowd"]._replace(clients=64).prompts(0)
        ]
        (source := Path(folder) / "in.jsonl").write_text("\n".join(rows))
        seconds = _timed(
            "batch", SMALL, source, f"{folder}/out", *options, "--raw", "--max-new-tokens", 64, "--ignore-eos"
        )
    say("`batch` of 64 `crowd` rows, its start included", f"{64 * 64 / seconds:.0f} tokens/s")


def _agents_bodies(turns, tool_count):
    """The same conversation and tools, for each route."""
    words = [" ".join(MANUAL[20 * turn : 20 * turn + 20]) for turn in range(turns)]
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(words)]
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    functions = [{"name": f"tool_{number}", "parameters": schema} for number in range(tool_count)]
    return {
        "/v1/chat/completions": {
            "messages": messages,
            "tools": [{"type": "function", "function": one} for one in functions],
            "max_tokens": AGENT_TOKENS,
        },
        "/v1/responses": {
            "input": messages,
            "tools": [{"type": "function", **one} for one in functions],
            "max_output_tokens": AGENT_TOKENS,
        },
        "/v1/messages": {
            "model": "tgi",
            "messages": messages,
            "tools": [{"name": one["name"], "input_schema": schema} for one in functions],
            "max_tokens": AGENT_TOKENS,
        },
    }


def agents():
    """A turn whose prompt is cached, so that the protocols' own work shows."""
    base = fixtures.MODELS["135M"]
    with budwood.load(base, speculate=False) as model, servers.budwood(base, "--no-speculate") as server:

        def post(path, body):
            reply = servers.request(server.port, path, body | {"temperature": 0})
            assert reply.status == 200, reply.read()
            reply.read()

        for turns, tool_count in ((1, 1), (61, 30)):
            bodies = _agents_bodies(turns, tool_count)
            chat = bodies["/v1/chat/completions"]
            ways = [partial(model.generate, chat["messages"], tools=chat["tools"], max_new_tokens=AGENT_TOKENS)]
            ways += [partial(post, path, body) for path, body in bodies.items()]
            for way in ways:
                way()
            spent = ", ".join(f"{milliseconds(way):.0f}" for way in ways)
            say(f"{turns} messages and {tool_count} tools: Python, {', '.join(bodies)}", f"{spent} ms")


def controls():
    with load(speculate=False) as model:
        ask = in_process(model)
        for name, extra in CONTROLS.items():
            share = ratio((DECODING._replace(sampling=SAMPLED | extra), ask), (DECODING, ask), 5)
            say(f"Cost of {name}", f"{1 - share:.0%}")


def adapters():
    kinds = {"rank 4": (1, 4), "rank 16": (1, 16), "rank 128": (1, 128), "DoRA 16": (1, 16, True)}
    with load(adapters=fixtures.adapters(SMALL, 64), speculate=False) as model:
        for name, shape in kinds.items():
            model.add_adapter(name, fixtures.adapters(SMALL, *shape) / "a0")
        for label, work in (("1 client", Workload(1, 1, 6, 16)), ("16 clients", DECODING._replace(words=20))):
            rates = in_turn(
                {name: (work, in_process(model, lambda _, name=name: name)) for name in ("base", *kinds)}, 4
            )
            say(f"{label}: {', '.join(rates)}", f"{', '.join(f'{rate:.0f}' for rate in rates.values())} tokens/s")
        warm_up(ask := in_process(model), 64)
        rates = in_turn({number: (Workload(64, number, 20, 32), ask) for number in (1, 64)}, 2)
        say("64 clients: on 1 adapter, on 64", f"{rates[1]:.0f}, {rates[64]:.0f} tokens/s")


def lengths():
    with load(speculate=False) as model:
        short = min(model.generate(passage(model, 8), adapter="a0", max_new_tokens=1).seconds for _ in range(5))
        long = model.generate(passage(model, 7000), adapter="a0", max_new_tokens=32, **SAMPLED)
        say("First token for a prompt of 8, of 7,000", f"{1000 * short:.0f} ms, {long.first_token_seconds:.1f} s")
        say("Decoding at 7,000 tokens of context", f"{decoding_rate(long):.0f} tokens/s")
        system = passage(model, 1000)
        first, second = (
            model.generate(system + passage(model, 12), adapter="a0", max_new_tokens=1).seconds for _ in range(2)
        )
        say("A shared 1,000-token start: first request, second", f"{1000 * first:.0f} ms, {1000 * second:.0f} ms")
    scores = np.random.default_rng(0).permutation(-1.1 * np.log(np.arange(1, 150_001, dtype=np.float32)))
    spent = milliseconds(lambda: draw(candidates(scores, Settings(temperature=0.7, top_k=0, top_p=0.95)), 1))
    say("A top-p draw from 150,000 Zipf-shaped scores", f"{spent:.2f} ms")


def threads():
    rates = {}
    for number in (1, 2, 8):
        with load(threads=number, speculate=False) as model:
            cases = {"solo": (Workload(1, 1, 6, 16), in_process(model)), "crowd": (DECODING, in_process(model))}
            rates[number] = in_turn(cases, 2)
    for name, label in (("solo", "1 client"), ("crowd", "16 clients")):
        say(f"{label} on 1, 2, 8 threads", f"{', '.join(f'{each[name]:.0f}' for each in rates.values())} tokens/s")


def draft():
    """Beside no draft. Each line also has counts, which do not drift."""
    chat = STANDARD["chat"]
    works = {
        "chat": chat,
        "chat, greedy": chat._replace(sampling={"temperature": 0}),
        "chat under a regex": chat._replace(sampling=chat.sampling | {"regex": TEXT}),
        "chat, 4 clients": chat._replace(clients=4, new_tokens=64),
        "8 tokens after 1,000": Workload(1, 1, 750, 8),
        "temperature 5": chat._replace(new_tokens=48, sampling=SAMPLED | {"temperature": 5, "top_k": 1000}),
        "`grounded`": STANDARD["grounded"],
        "`crowd`": STANDARD["crowd"],
    }
    with load(LARGE, draft=fixtures.MODELS["135M"]) as on, load(LARGE) as off:
        for label, work in works.items():
            before = on.speculation_statistics()
            gain = ratio((work, in_process(on)), (work, in_process(off)), 3) - 1
            after = on.speculation_statistics()
            checked = after.from_draft.checked - before.from_draft.checked
            accepted = after.from_draft.accepted - before.from_draft.accepted
            steps = after.steps - before.steps
            say(f"The 135M as the 1.7B's draft: {label}", f"{gain:+.0%}; {accepted} of {checked} right, {steps} steps")


def choosing():
    """The engine's own thread, outside the model: what more cores cannot shorten."""
    with load(speculate=False) as model:
        clock = time.pthread_getcpuclockid(model.engine._thread.ident)
        forward = model.engine.runner.forward
        in_model = []

        def timed_forward(chunks):
            started = time.thread_time()
            logits = forward(chunks)
            in_model.append(time.thread_time() - started)
            return logits

        def microseconds(clients, extra):
            work = DECODING._replace(clients=clients, sampling=SAMPLED | extra)
            in_model.clear()
            started = time.clock_gettime(clock)
            measure(work, next(RUNS), in_process(model))
            seconds = time.clock_gettime(clock) - started - sum(in_model)
            return 1e6 * seconds / (len(work.prompts(0)) * work.new_tokens)

        model.engine.runner.forward = timed_forward
        cases = {"sampling": {}} | {name: CONTROLS[name] for name in ("logprobs", "regex", "json_schema")}
        for name, extra in cases.items():
            spent = (min(microseconds(clients, extra) for _ in range(3)) for clients in (1, 16, 64))
            say(f"Serial work, {name}: 1, 16, 64 clients", f"{', '.join(f'{one:.0f}' for one in spent)} µs a token")


def speculation():
    """Forbidding repeats rules out any gain from looping text. Random text is where guesses are all in vain."""
    solo = STANDARD["solo"]._replace(new_tokens=64)
    works = {
        "`solo` with no 3 tokens repeated": solo._replace(sampling=SAMPLED | {"no_repeat_ngram_size": 3}),
        "`solo` at temperature 5": solo._replace(new_tokens=32, sampling=SAMPLED | {"temperature": 5, "top_k": 1000}),
        "16 clients decoding": DECODING,
    }
    with load() as on, load(speculate=False) as off:
        for label, work in works.items():
            say(f"Speculation: {label}", f"{ratio((work, in_process(on)), (work, in_process(off)), 7) - 1:+.0%}")
    with load(LARGE) as on, load(LARGE, speculate=False) as off:
        say("Speculation: `solo` on the 1.7B", f"{ratio((solo, in_process(on)), (solo, in_process(off)), 7) - 1:+.0%}")


PARTS = {
    part.__name__: part
    for part in (
        machine, starting, interfaces, agents, controls, choosing, adapters, lengths, threads, speculation, draft,
        eight_billion,
    )
}  # fmt: skip

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    for part in parser.parse_args().parts:
        PARTS[part]()
