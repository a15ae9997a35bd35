"""What routing through Ray costs, and how often a request finds its adapter in memory."""

import random
import statistics
from concurrent.futures import ThreadPoolExecutor

import psutil

import budwood
from benchmarks import fixtures, servers
from benchmarks.features import RUNS, say
from benchmarks.workloads import STANDARD, Workload, measure, over_http, warm_up

ADAPTERS, ROOM, REQUESTS = 100, 60, 1000


def processes_of(server):
    top = psutil.Process(server.pid)
    return [top, *top.children(recursive=True)]


def routing_cost(replicas, base=fixtures.MODELS["360M"], rounds=9):
    """The servers take turns. Even an idle Ray uses the cores, so it is suspended during the plain server's."""
    options = base, "--quantize", "nf4", "--adapter-dir", fixtures.adapters(base), "--no-speculate"
    with servers.budwood(*options) as plain, servers.budwood(*options, "--replicas", replicas) as routed:

        def share(work):
            own = measure(work, next(RUNS), over_http(routed.port))["rate"]
            for process in (suspended := processes_of(routed)):
                process.suspend()
            try:
                return own / measure(work, next(RUNS), over_http(plain.port))["rate"]
            finally:
                for process in suspended:
                    process.resume()

        for server in (plain, routed):
            warm_up(over_http(server.port))
        for name in ("solo", "fleet"):
            cost = 1 - statistics.median(share(STANDARD[name]) for _ in range(rounds))
            say(f"`{name}` with `--replicas {replicas}`: cost beside a plain server", f"{cost:.0%}")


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
        others = [process for process in processes_of(server) if "Replica" not in " ".join(process.cmdline()[:1])]
        say("Memory of Ray and the front", f"{sum(p.memory_full_info().pss for p in others) / 1e9:.1f} GB")
        say("Start of two replicas", f"{server.start_seconds:.0f} s")


if __name__ == "__main__":
    routing_cost(1)
    routing_cost(2)
    hit_rate()
