"""What LoRA on every expert costs: the Granite MoE's `fleet` with eight such adapters, beside its bare `crowd`."""

import argparse
import statistics

from benchmarks import fixtures, servers
from benchmarks.workloads import STANDARD, measure, over_http, warm_up

ADAPTER_MEMORY = "4GB"  # holds all eight, so that none is loaded during the timing


def rates_in_turns(base, turns):
    """Gives the tokens a second of `crowd` and of `fleet`, for each turn."""
    options = ["--quantize", "nf4", "--adapter-dir", fixtures.adapters(base), "--adapter-memory", ADAPTER_MEMORY]
    with servers.budwood(base, *options) as server:
        bare = over_http(server.port, lambda number: {"model": "base"})
        adapted = over_http(server.port)
        warm_up(bare, adapters=1)
        warm_up(adapted)
        for turn in range(turns):
            yield measure(STANDARD["crowd"], turn, bare)["rate"], measure(STANDARD["fleet"], turn, adapted)["rate"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", nargs="?", default="granite", choices=fixtures.MODELS)
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    shares = []
    for crowd, fleet in rates_in_turns(fixtures.MODELS[given.size], given.turns):
        shares.append(fleet / crowd)
        print(f"Bare `crowd` {crowd:.1f} tokens/s, `fleet` {fleet:.1f}: {shares[-1]:.0%}", flush=True)
    print(f"`fleet` keeps {statistics.median(shares):.0%} of the bare model's `crowd`, as the median of the turns.")


if __name__ == "__main__":
    main()
