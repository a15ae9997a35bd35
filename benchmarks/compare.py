"""Sets up the peers, then runs them and budwood in turn on the same work. Prints a table and saves the figures."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from functools import partial

from benchmarks import accuracy, fixtures, peer_setup, servers
from benchmarks.workloads import STANDARD, measure, over_http, warm_up
from budwood.checkpoints.locate import locate
from budwood.machine import usable_cores

RESULTS = fixtures.WORK / "results"


def _served(server, choose, names, runs):
    with server as running:
        ask = over_http(running.port, choose)
        warm_up(ask)
        measured = [{name: measure(STANDARD[name], run, ask) for name in names} for run in range(runs)]
        by_name = {name: [run[name] for run in measured] for name in names}
        return {"runs": by_name, "start_seconds": running.start_seconds, "peak_bytes": servers.memory(running.pid)}


def budwood(given, base, names, *options):
    import budwood

    budwood.load(base, quantize=given.quantize).close()  # like the peers' files, its cache is made beforehand
    adapters = ["--adapter-dir", fixtures.adapters(base)] * given.adapters
    environment = os.environ | ({"BUDWOOD_ISA": "avx2"} if given.avx2 else {})
    server = servers.budwood(base, "--quantize", given.quantize, *adapters, *options, env=environment)
    return _served(server, lambda number: {"model": f"a{number}"} if given.adapters else {}, names, given.runs)


def llama_cpp(given, base, names, kind, *options):
    command = [peer_setup.llama_cpp(given.avx2) / "llama-server", "-m", peer_setup.gguf(base, kind), *options]
    command += ["-t", usable_cores(), "-np", 16, "-c", 24576, "--cache-ram", 0]
    if given.adapters:
        command += ["--lora", ",".join(map(str, peer_setup.gguf_adapters(base))), "--lora-init-without-apply"]

    def choose(number):
        return {"lora": [{"id": number, "scale": 1}]} if given.adapters else {}

    return _served(servers.running(*command), choose, names, given.runs)


def _in_process(given, python, peer, arguments, names):
    environment = os.environ | ({"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"} if given.avx2 else {})
    order = json.dumps([peer, arguments, names, given.runs], default=str)
    done = subprocess.run(
        [python, "-m", "benchmarks.peers_in_process", "time", order],
        stdout=subprocess.PIPE,
        check=True,
        env=environment,
    )
    return json.loads(done.stdout.splitlines()[-1])


def openvino(given, base, names, bits, lookup):
    arguments = [peer_setup.openvino_export(base, bits), given.adapters and fixtures.adapters(base), lookup]
    return _in_process(given, peer_setup.openvino() / "python", "openvino", arguments, names)


def transformers(given, base, names):
    arguments = [locate(base).folder, given.adapters and fixtures.adapters(base)]
    return _in_process(given, sys.executable, "transformers", arguments, names)


def contenders(given, base):
    """For each: its measurements, of which the best counts on each workload, and how to get its KL."""
    everything, bits = list(STANDARD), 8 if given.quantize == "int8" else 4
    plain, run = everything[:-1], lambda engine, *arguments: partial(engine, given, base, *arguments)
    own_kl = partial(accuracy.of_budwood, base, given.quantize)
    yield "budwood", [run(budwood, everything)], own_kl
    yield "budwood, no speculation", [run(budwood, ["solo", "grounded"], "--no-speculate")], own_kl
    runs = [run(openvino, plain, bits, 0), run(openvino, ["solo", "grounded"], bits, 8)]
    yield f"OpenVINO int{bits}", runs, partial(accuracy.of_openvino, base, bits)
    kind = f"Q{bits}_0"
    runs = [run(llama_cpp, plain, kind), run(llama_cpp, ["grounded"], kind, "--spec-type", "ngram-simple")]
    yield f"llama.cpp {kind}", runs, partial(accuracy.of_llama_cpp, base, kind)
    if bits == 4:  # the two workloads show which format is faster for memory, and which for arithmetic
        yield (
            "llama.cpp Q4_K_M",
            [run(llama_cpp, ["solo", "prompt"], "Q4_K_M")],
            partial(accuracy.of_llama_cpp, base, "Q4_K_M"),
        )
    yield "transformers + PEFT", [run(transformers, ["solo", "prompt"])], None


def _medians(reports):
    best = {}
    for name, runs in (item for report in reports for item in report["runs"].items()):
        medians = {key: runs[0][key] and statistics.median(run[key] for run in runs) for key in runs[0]}
        best[name] = max(best.get(name, medians), medians, key=lambda figures: figures["rate"])
    return {"workloads": best, "start_seconds": reports[0]["start_seconds"], "peak_bytes": reports[0]["peak_bytes"]}


def fastest_peer(results, name):
    peers = [row["workloads"] for engine, row in results.items() if not engine.startswith("budwood")]
    return max((workloads[name]["rate"] for workloads in peers if name in workloads), default=float("nan"))


def table(results):
    def cell(value, form):
        return "" if value is None else format(value, form)

    head = [
        "Tokens/s",
        *(f"`{name}`" for name in STANDARD),
        "KL",
        "Peak GB",
        "Start s",
        "First token ms",
        "Per token ms",
    ]
    lines = [head, ["-"] * len(head)]
    for engine, row in results.items():
        rates, solo = (
            [cell(row["workloads"].get(name, {}).get("rate"), ".1f") for name in STANDARD],
            row["workloads"]["solo"],
        )
        others = [cell(row["kl"], ".4f"), f"{row['peak_bytes'] / 1e9:.2f}", f"{row['start_seconds']:.1f}"]
        lines.append([engine, *rates, *others, cell(solo["first_token_ms"], ".0f"), cell(solo["per_token_ms"], ".1f")])
    ratios = [
        f"**{results['budwood']['workloads'][name]['rate'] / fastest_peer(results, name):.2f}**" for name in STANDARD
    ]
    lines.append(["**Times the fastest peer**", *ratios, *[""] * 5])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["360M", "1.7B"])
    parser.add_argument("--quantize", choices=["nf4", "int8"], default="nf4")
    parser.add_argument("--adapters", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--avx2", action="store_true", help="hold every engine to AVX2")
    parser.add_argument("--kl", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--skip", action="append", default=[], help="leave out engines with this in their name")
    given = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    for size in given.sizes:
        name, results = f"{size}-{given.quantize}{'-bare' * (not given.adapters)}{'-avx2' * given.avx2}", {}
        for engine, measurements, kl in contenders(given, fixtures.MODELS[size]):
            if not any(word in engine for word in given.skip):
                results[engine] = _medians([measure() for measure in measurements]) | {
                    "kl": kl() if kl and given.kl else None
                }
                print(
                    engine,
                    {key: round(row["rate"], 1) for key, row in results[engine]["workloads"].items()},
                    file=sys.stderr,
                )
                (RESULTS / f"{name}.json").write_text(json.dumps(results))
        print(f"\n{name}\n\n{table(results)}", flush=True)
    if {"360M", "1.7B"} <= set(given.sizes) and name.endswith("nf4"):
        from benchmarks.chart import draw

        draw(RESULTS, RESULTS / "speed.svg")


if __name__ == "__main__":
    main()
