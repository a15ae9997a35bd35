"""Sets up the peers, then runs them and budwood in turn on the same work. Prints a table and saves the figures."""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tokenizers import Tokenizer

from benchmarks import accuracy, fixtures, peer_setup, servers
from benchmarks.workloads import STANDARD, best_rate, measure, over_http, warm_up
from budwood.checkpoints.locate import locate
from budwood.machine import usable_cores

RESULTS = fixtures.WORK / "results"
SLOT_STEP_TOKENS = 256  # llama.cpp rounds each slot's context up to this
DRAFT_DEPTH = 3  # for the peers
SPARE_TOKENS = 16  # for a start token, and guesses


class Setting(NamedTuple):
    """One way to run an engine. On each workload, the engine's best setting counts."""

    run: Callable  # (given, base, workload names, run numbers) -> a report
    workloads: list[str]


class Contender(NamedTuple):
    settings: list[Setting]  # the first gives the peak memory and the time to start
    kl: Callable | None
    essential: bool = False


def _served(server, choose, names, runs):
    with server as running:
        ask = over_http(running.port, choose)
        warm_up(ask)
        measured = [{name: measure(STANDARD[name], run, ask) for name in names} for run in runs]
        by_name = {name: [run[name] for run in measured] for name in names}
        return {"runs": by_name, "start_seconds": running.start_seconds, "peak_bytes": servers.memory(running.pid)}


def _joined(reports):
    """One report from several starts of the same engine."""
    runs = {}
    for report in reports:
        for name, figures in report["runs"].items():
            runs.setdefault(name, []).extend(figures)
    return {
        "runs": runs,
        "start_seconds": statistics.median(report["start_seconds"] for report in reports),
        "peak_bytes": max(report["peak_bytes"] for report in reports),
    }


def budwood(given, base, names, runs, *, options=()):
    import budwood

    budwood.load(base, quantize=given.quantize).close()  # like the peers' files, its cache is made beforehand
    adapters = ["--adapter-dir", fixtures.adapters(base)] * given.adapters
    environment = os.environ | ({"BUDWOOD_ISA": "avx2"} if given.avx2 else {})
    server = servers.budwood(base, "--quantize", given.quantize, *adapters, *options, env=environment)
    return _served(server, lambda number: {"model": f"a{number}"} if given.adapters else {}, names, runs)


def budwood_with_draft(given, base, names, runs):
    import budwood as library

    draft = fixtures.DRAFTS[base]
    library.load(base, quantize=given.quantize, draft=draft).close()
    return budwood(given, base, names, runs, options=["--draft", draft])


def _slot_tokens(base, names, runs):
    """The context that the longest of these requests needs."""
    tokenizer = Tokenizer.from_pretrained(base)
    longest = max(
        len(tokenizer.encode(prompt)) + STANDARD[name].new_tokens
        for name in names
        for run in runs
        for _, prompt in STANDARD[name].prompts(run)
    )
    return math.ceil((longest + SPARE_TOKENS) / SLOT_STEP_TOKENS) * SLOT_STEP_TOKENS


def llama_cpp(given, base, names, runs, *, kind, options=()):
    """It takes its whole context at the start, so each number of clients gets a server with just enough."""
    command = [peer_setup.llama_cpp(given.avx2) / "llama-server", "-m", peer_setup.gguf(base, kind), *options]
    command += ["-t", usable_cores(), "--cache-ram", 0]
    command += ["--load-mode", "none"]  # a mapped file would stay resident beside the repacked weights
    if given.adapters:
        command += ["--lora", ",".join(map(str, peer_setup.gguf_adapters(base))), "--lora-init-without-apply"]

    def choose(number):
        return {"lora": [{"id": number, "scale": 1}]} if given.adapters else {}

    reports = []
    for clients in sorted({STANDARD[name].clients for name in names}):
        alike = [name for name in names if STANDARD[name].clients == clients]
        server = servers.running(*command, "-np", clients, "-c", clients * _slot_tokens(base, alike, runs))
        reports.append(_served(server, choose, alike, runs))
    return _joined(reports)


def llama_cpp_with_draft(given, base, names, runs, *, kind):
    draft = ["--spec-type", "draft-simple", "-md", peer_setup.gguf(fixtures.DRAFTS[base], kind)]
    return llama_cpp(given, base, names, runs, kind=kind, options=[*draft, "--spec-draft-n-max", DRAFT_DEPTH])


def _in_process(given, python, peer, arguments, names, runs):
    environment = os.environ | ({"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"} if given.avx2 else {})
    order = json.dumps([peer, arguments, names, runs], default=str)
    done = subprocess.run(
        [python, "-m", "benchmarks.peers_in_process", "time", order],
        stdout=subprocess.PIPE,
        check=True,
        env=environment,
    )
    return json.loads(done.stdout.splitlines()[-1])


def openvino(given, base, names, runs, *, bits, lookup=0, has_draft=False):
    draft = has_draft and peer_setup.openvino_export(fixtures.DRAFTS[base], bits)
    guesses = DRAFT_DEPTH if has_draft else lookup
    arguments = [peer_setup.openvino_export(base, bits), given.adapters and fixtures.adapters(base), guesses, draft]
    return _in_process(given, peer_setup.openvino() / "python", "openvino", arguments, names, runs)


def transformers(given, base, names, runs):
    arguments = [locate(base).folder, given.adapters and fixtures.adapters(base)]
    return _in_process(given, sys.executable, "transformers", arguments, names, runs)


def _all_contenders(base, quantize, has_adapters):
    bits = 8 if quantize == "int8" else 4
    kind = f"Q{bits}_0"
    plain = [name for name in STANDARD if name not in ("grounded", "drafted")]
    own_kl = partial(accuracy.of_budwood, base, quantize)
    everyone = {
        "budwood": Contender(
            [Setting(budwood, [*plain, "grounded"]), Setting(budwood_with_draft, ["drafted"])], own_kl, essential=True
        ),
        "budwood, no speculation": Contender(
            [Setting(partial(budwood, options=["--no-speculate"]), ["chat", "grounded"])], own_kl
        ),
        f"OpenVINO int{bits}": Contender(
            [
                Setting(partial(openvino, bits=bits), plain),
                Setting(partial(openvino, bits=bits, lookup=8), ["chat", "solo", "grounded"]),
                # It fails with both: it puts the adapter on the draft too.
                Setting(partial(openvino, bits=bits, has_draft=True), [] if has_adapters else ["drafted"]),
            ],
            partial(accuracy.of_openvino, base, bits),
            essential=True,
        ),
        f"llama.cpp {kind}": Contender(
            [
                Setting(partial(llama_cpp, kind=kind), plain),
                Setting(partial(llama_cpp, kind=kind, options=["--spec-type", "ngram-simple"]), ["grounded"]),
                Setting(partial(llama_cpp_with_draft, kind=kind), ["drafted"]),
            ],
            partial(accuracy.of_llama_cpp, base, kind),
            essential=True,
        ),
    }
    if bits == 4:  # the two workloads show which format is faster for memory, and which for arithmetic
        everyone["llama.cpp Q4_K_M"] = Contender(
            [Setting(partial(llama_cpp, kind="Q4_K_M"), ["chat", "prompt"])],
            partial(accuracy.of_llama_cpp, base, "Q4_K_M"),
        )
    everyone["transformers + PEFT"] = Contender([Setting(transformers, ["chat", "prompt"])], kl=None)
    return everyone


def workloads_for(given, base):
    return [name for name in given.workloads if name != "drafted" or base in fixtures.DRAFTS]


def contenders(given, base):
    """Those that the options leave in, each with only the workloads that were asked for."""
    chosen = {}
    for engine, contender in _all_contenders(base, given.quantize, given.adapters).items():
        if any(word in engine for word in given.skip) or (given.quick and not contender.essential):
            continue
        settings = []
        remaining = workloads_for(given, base)
        for setting in contender.settings:
            if names := [name for name in setting.workloads if name in remaining]:
                settings.append(setting._replace(workloads=names))
            if given.quick:
                remaining = [name for name in remaining if name not in names]
        if settings:
            chosen[engine] = contender._replace(settings=settings)
    return chosen


def in_turns(given, base):
    """Each turn starts every engine afresh, one after another, on passages that no earlier turn used."""
    chosen = contenders(given, base)
    reports = {engine: [[] for _ in contender.settings] for engine, contender in chosen.items()}
    for turn in range(given.turns):
        runs = list(range(turn * given.runs, (turn + 1) * given.runs))
        for engine, contender in chosen.items():
            for setting, own_reports in zip(contender.settings, reports[engine], strict=True):
                report = setting.run(given, base, setting.workloads, runs)
                own_reports.append(report)
                rates = {name: [round(run["rate"], 2) for run in each] for name, each in report["runs"].items()}
                print(engine, rates, f"{report['peak_bytes'] / 1e9:.2f} GB", file=sys.stderr)
    results = {}
    for engine, contender in chosen.items():
        results[engine] = _medians([_joined(own_reports) for own_reports in reports[engine]])
        results[engine]["kl"] = contender.kl() if given.kl and contender.kl else None
    return results


def _medians(reports):
    best = {}
    for name, runs in (item for report in reports for item in report["runs"].items()):
        medians = {key: runs[0][key] and statistics.median(run[key] for run in runs) for key in runs[0]}
        best[name] = max(best.get(name, medians), medians, key=lambda figures: figures["rate"])
    return {"workloads": best, "start_seconds": reports[0]["start_seconds"], "peak_bytes": reports[0]["peak_bytes"]}


def fastest_peer(results, name):
    peers = [row for engine, row in results.items() if not engine.startswith("budwood")]
    return max(filter(None, (best_rate(row, name) for row in peers)), default=float("nan"))


def table(results, names):
    def cell(value, form):
        return "" if value is None else format(value, form)

    other_heads = ["KL", "Peak GB", "Start s", "First token ms", "Per token ms"]
    head = ["Tokens/s", *(f"`{name}`" for name in names), *other_heads]
    lines = [head, ["-"] * len(head)]
    for engine, row in results.items():
        forms = {name: ".2f" if name == "long" else ".1f" for name in names}
        rates = [cell(row["workloads"].get(name, {}).get("rate"), form) for name, form in forms.items()]
        others = [cell(row["kl"], ".4f"), f"{row['peak_bytes'] / 1e9:.2f}", f"{row['start_seconds']:.1f}"]
        chat = row["workloads"].get("chat", {})
        latencies = [cell(chat.get("first_token_ms"), ".0f"), cell(chat.get("per_token_ms"), ".1f")]
        lines.append([engine, *rates, *others, *latencies])
    if "budwood" in results:
        own = results["budwood"]["workloads"]
        ratios = [f"**{own[name]['rate'] / fastest_peer(results, name):.2f}**" for name in names]
        lines.append(["**Times the fastest peer**", *ratios, *[""] * len(other_heads)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=fixtures.STANDARD_SIZES, help=", ".join(fixtures.MODELS))
    parser.add_argument(
        "--workloads", nargs="+", choices=STANDARD, default=[name for name in STANDARD if name != "solo"]
    )
    parser.add_argument("--quantize", choices=["nf4", "int8"], default="nf4")
    parser.add_argument("--adapters", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--avx2", action="store_true", help="hold every engine to AVX2")
    parser.add_argument("--kl", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--turns", type=int, default=1, help="times that each engine is started")
    parser.add_argument("--runs", type=int, default=3, help="of each workload in a turn")
    parser.add_argument("--quick", action="store_true", help="only budwood, OpenVINO and llama.cpp, each run one way")
    parser.add_argument("--skip", action="append", default=[], help="leave out engines with this in their name")
    given = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    for size in given.sizes:
        name = f"{size}-{given.quantize}{'' if given.adapters else '-bare'}{'-avx2' if given.avx2 else ''}"
        results = in_turns(given, fixtures.MODELS[size])
        (RESULTS / f"{name}.json").write_text(json.dumps(results))
        print(f"\n{name}\n\n{table(results, workloads_for(given, fixtures.MODELS[size]))}", flush=True)


if __name__ == "__main__":
    main()
