"""Accuracy against speed at 4 bits: each format's KL and its rate on `chat`, with no adapter."""

import argparse
import json
import statistics
from functools import partial

from benchmarks import accuracy, compare, fixtures

WORKLOAD = "chat"
RESULTS = compare.RESULTS / "frontier.json"


def formats(base):
    """Each one's way to a report, given the runs' numbers, and its way to a KL."""

    def way(run, quantize=None, **options):
        given = argparse.Namespace(quantize=quantize, adapters=False, avx2=False)
        return partial(run, given, base, [WORKLOAD], **options)

    found = {}
    for kind in ("int4", "nf4"):
        found[f"budwood {kind}"] = way(compare.budwood, kind), partial(accuracy.of_budwood, base, kind)
    for kind in ("Q4_0", "Q4_K_M", "IQ4_XS"):
        found[f"llama.cpp {kind}"] = way(compare.llama_cpp, kind=kind), partial(accuracy.of_llama_cpp, base, kind)
    found["OpenVINO int4"] = way(compare.openvino, bits=4), partial(accuracy.of_openvino, base, 4)
    return found


def measure(base, turns):
    ways = formats(base)
    losses = {name: kl() for name, (_, kl) in ways.items()}
    rates = {name: [] for name in ways}
    for turn in range(turns):
        for name, (run, _) in ways.items():
            rates[name].append(run([turn])["runs"][WORKLOAD][0]["rate"])
    return {name: {"kl": losses[name], "rate": statistics.median(rates[name])} for name in ways}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", nargs="?", default="1.7B", help=", ".join(fixtures.MODELS))
    parser.add_argument("--turns", type=int, default=3)
    given = parser.parse_args()
    results = measure(fixtures.MODELS[given.size], given.turns)
    RESULTS.parent.mkdir(parents=True, exist_ok=True)
    RESULTS.write_text(json.dumps(results))
    for name, figures in results.items():
        print(f"| {name} | {figures['kl']:.3f} | {figures['rate']:.1f} |")


if __name__ == "__main__":
    main()
