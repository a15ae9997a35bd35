"""What routing through Ray costs, and how often a request finds its adapter in memory."""

import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import psutil

import budwood
from benchmarks import fixtures, servers
from benchmarks.features import say
from benchmarks.workloads import STANDARD, Workload, measure, over_http, warm_up

ADAPTERS, ROOM, REQUESTS = 100, 60, 1000


def routing_cost(base=fixtures.MODELS["360M"]):
    """An idle Ray takes some of the cores, so the two servers run in turn and never side by side."""
    options, runs = (base, "--quantize", "nf4", "--adapter-dir", fixtures.adapters(base)), count(200)
    ways = {"plain": (), "1 replica": ("--replicas", 1), "2 replicas": ("--replicas", 2)}
    rates = {name: {way: [] for way in ways} for name in ("solo", "fleet")}
    for way in [*ways] * 2:
        with servers.budwood(*options, "--no-speculate", *ways[way]) as server:
            warm_up(ask := over_http(server.port))
            for name in rates:
                rates[name][way] += [measure(STANDARD[name], next(runs), ask)["rate"] for _ in range(2)]
    for name, each in rates.items():
        say(f"`{name}`: {', '.join(ways)}", ", ".join(f"{statistics.median(r):.0f}" for r in each.values()))


def hit_rate(base=fixtures.MODELS["135M"]):
    folder, chance = fixtures.adapters(base, ADAPTERS, 4), random.Random(0)
    with budwood.load(base, adapter_dir=folder) as model:
        memory = ROOM * model.adapters.get("a0").adapter.nbytes
    with servers.budwood(base, "--adapter-dir", folder, "--adapter-memory", memory, "--replicas", 2) as server:

        def loads_after(requests):
            ask, work = over_http(server.port), Workload(1, 1, 0, 1)
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(lambda number: ask(work, number, "Hi"), chance.choices(range(ADAPTERS), k=requests)))
            lines = servers.request(server.port, "/metrics").read().decode().splitlines()
            return sum(float(line.split()[-1]) for line in lines if line.startswith("budwood_adapter_loads"))

        cold, warm = loads_after(REQUESTS // 2), loads_after(REQUESTS)
        say(f"Hit rate over {REQUESTS} requests, after {REQUESTS // 2}", f"{1 - (warm - cold) / REQUESTS:.1%}")
        processes = [psutil.Process(server.pid), *psutil.Process(server.pid).children(recursive=True)]
        others = [process for process in processes if "Replica" not in " ".join(process.cmdline()[:1])]
        say("Memory of Ray and the front", f"{sum(p.memory_full_info().pss for p in others) / 1e9:.1f} GB")
        say("Start of two replicas", f"{server.start_seconds:.0f} s")


if __name__ == "__main__":
    routing_cost()
    hit_rate()
