"""Many clients on loopback, with hang-ups, bad requests, adapter swaps and requests at the limits.

Exits with 1 on any fault.
"""

import argparse
import json
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import extremes, servers
from benchmarks.servers import request

EXAMPLES = Path(__file__).parents[1] / "examples"
CONTROLS = [
    {},
    {"temperature": 0.8, "seed": 1, "top_p": 0.9},
    {"temperature": 1, "seed": 2, "n": 2, "repetition_penalty": 1.2},
    {"num_beams": 2},
    {"regex": "[a-z ]{5,30}", "bad_words": ["the"], "stop": ["zz"]},
    {"json_schema": {"type": "array", "items": {"type": "integer"}}, "logprobs": 0, "no_repeat_ngram_size": 3},
]
PROMPTS = ["The sea", "A ticket came in today. " * 6 + "It says", "A ticket came in today. " * 6 + "We read"]
CASES = [{"prompt": prompt, "max_tokens": 12} | control for prompt in PROMPTS for control in CONTROLS]
BAD = [{"prompt": ""}, {"prompt": "a", "top_p": 9}, {"prompt": [10**7]}, {"prompt": "a", "model": "nobody"}, [1]]


def _texts(response, streamed):
    events = [line[6:] for line in response if line.startswith(b"data: {")] if streamed else [response.read()]
    texts = Counter()
    for choice in (choice for event in events for choice in json.loads(event)["choices"]):
        texts[choice["index"]] = texts.get(choice["index"], "") + choice["text"]
    return dict(texts)


def soak(port, admin_key, adapters, clients, seconds):
    def load(name, path):
        body = {"lora_name": name, "lora_path": str(path), "load_inplace": True}
        return request(port, "/v1/load_lora_adapter", body, admin_key).status

    names = [f"fixed{index}" for index in range(len(adapters))]
    for name, path in [*zip(names, adapters, strict=True), ("swapped", adapters[0])]:
        load(name, path)
    right = {
        name: [_texts(request(port, "/v1/completions", case | {"model": name}), False) for case in CASES]
        for name in names
    }
    counts, faults, lock, deadline = Counter(), [], threading.Lock(), time.monotonic() + seconds

    def act(chance):
        roll, case, name = chance.random(), chance.randrange(len(CASES)), chance.choice([*names, "swapped"])
        if roll < 0.03:
            return "swaps", load("swapped", chance.choice(adapters)) == 200
        streamed = roll < 0.6
        body = chance.choice(BAD) if roll < 0.13 else CASES[case] | {"model": name, "stream": streamed}
        with request(port, "/v1/completions", body) as response:
            if response.status == 429:
                time.sleep(0.2)
                return "overloaded", True
            if roll < 0.13:
                return "refused", response.status in (400, 404)
            if roll < 0.3:
                return "hung_up", response.status == 200
            allowed = [right[one][case] for one in (names if name == "swapped" else [name])]
            return "checked", response.status == 200 and _texts(response, streamed) in allowed

    def client(seed):
        chance = random.Random(seed)
        while time.monotonic() < deadline:
            kind, is_right = act(chance)
            with lock:
                counts[kind] += 1
                faults.extend([] if is_right else [f"A wrong reply among the {kind}."])

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    request(port, "/v1/completions", CASES[0]).read()  # by its end, the last hang-up has been noticed
    if b"budwood_kv_pages_in_use 0.0" not in request(port, "/metrics").read():
        faults.append("KV pages leaked.")
    return {"faults": faults, **counts}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=200)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--extremes", type=int, default=8, help="rounds of requests at the limits, in each fifth")
    parser.add_argument("options", nargs="*", help="after `--`, more options for `budwood serve`")
    given, adapters, reports = parser.parse_args(), [EXAMPLES / "pirate", EXAMPLES / "triage"], []
    options = "--admin-key", "soak", "--kv-memory", "100MB", "--max-queue", 192, *given.options
    with servers.budwood(adapters[0], *options) as server:
        for part in range(5):
            report = soak(server.port, "soak", adapters, given.clients, given.minutes * 12)
            at_limits = extremes.run(server.port, seed=part, rounds=given.extremes)
            report |= at_limits | {"faults": report["faults"] + at_limits["faults"]}
            reports.append(report | {"resident_mb": servers.memory(server.pid, "VmRSS") // 10**6})
            print(json.dumps(reports[-1]), flush=True)
    grew = reports[-1]["resident_mb"] > 1.05 * reports[1]["resident_mb"]
    sys.exit("Memory grew." if grew else any(report["faults"] for report in reports))


if __name__ == "__main__":
    main()
