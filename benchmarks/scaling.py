"""Predicts how speed grows with cores, on a machine that need not have them.

One real thread plays every core. It makes the claims that the walker would make, runs their kernels, and moves that
core's clock on by the CPU time that they took. What one thread cannot measure has a stated cost.
"""

import argparse
import ctypes
import heapq
import statistics
import time
from collections import Counter
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

import budwood
from benchmarks import fixtures
from benchmarks.profile import Case, batch_of, milliseconds
from benchmarks.workloads import SAMPLED
from budwood.backends.cpu.constants import PACKED_GROUP_BYTES, PACKED_ROWS, claim_size, share_start
from budwood.backends.cpu.library import kernel_address
from budwood.backends.cpu.plan import Step, zeros
from budwood.backends.cpu.pool import Walk
from budwood.machine import usable_cores

CORES = (2, 4, 8, 16, 32, 64)
ADAPTER = "a0"
TIMED_STEPS = 6  # of the engine, for its Python
NORMS_A_LAYER = 2
LINEAR_KERNELS = ("linear", "activated_linear")
SMOLLM2_360M = {
    "hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "num_attention_heads": 15,
    "num_key_value_heads": 5, "vocab_size": 49152, "max_position_embeddings": 8192,
}  # fmt: skip


class Shape(NamedTuple):
    sizes: dict
    built_layers: int  # enough to overflow the caches. All but the last stand for the missing ones too.


class Workload(NamedTuple):
    steps: dict[Case, float]  # how many of each kind it takes
    tokens: int  # that it counts


SHAPES = {"8B": Shape(fixtures.LLAMA_8B, built_layers=2), "360M": Shape(SMOLLM2_360M, built_layers=8)}
WORKLOADS = {
    "prompt": Workload({Case(context=400, rows=256): 1070 / 256}, tokens=1070),
    "crowd": Workload({Case(context=0, rows=145): 16, Case(context=177, sequences=16): 63}, tokens=16 * 64),
    "one row": Workload({Case(context=100): 1}, tokens=1),
}


class Costs(NamedTuple):
    """The assumptions about the predicted machine."""

    line_seconds: float  # to get a cache line that another core wrote
    memory_bytes_a_second: float  # for all cores together
    shared_bytes_a_second: float  # at which one core reads the activations that the others wrote

    def __str__(self):
        return (
            f"{self.line_seconds * 1e9:.0f} ns for each claim, look at another share, report and release; "
            f"{self.shared_bytes_a_second / 1e9:.0f} GB/s for a core to fetch a linear's inputs; "
            f"{self.memory_bytes_a_second / 1e9:.0f} GB/s of memory"
        )


@dataclass
class Stage:
    """The steps between two points at which all threads wait."""

    steps: list[Step]
    repeats: float  # in the model at its full depth


def stages_of(plan, shape):
    """Those of the batch that was described last."""
    last_layer = shape.built_layers - 1
    stages = []
    norms = 0  # so far. Each half of a layer starts with one.
    for step in plan.steps:
        norms += step.kernel == "norm"
        is_repeated = norms <= NORMS_A_LAYER * last_layer and step.kernel != "angles"
        if not step.overlaps:
            stages.append(Stage([], (shape.sizes["num_hidden_layers"] - 1) / last_layer if is_repeated else 1))
        if step.item_count:
            stages[-1].steps.append(step)
    return [stage for stage in stages if stage.steps]


class Player:
    """Runs a stage for real, in the order and the claims of so many cores."""

    def __init__(self, plan, costs):
        self._plan = plan
        self._costs = costs
        self._scratch = zeros(plan.scratch_bytes, dtype=np.uint8)
        self._finished = np.zeros(1, np.int64)  # and every gate is 0, so no kernel waits
        self._call_seconds = 0.0  # of the clock and the call themselves
        empty_claim = self._timer(plan.steps[0])
        self._call_seconds = statistics.median(empty_claim(0, 0) for _ in range(1000))

    def _timer(self, step):
        kernel = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 7)(kernel_address(self._plan.isa, step.kernel))
        arguments = step.arguments.address
        scratch = self._scratch.ctypes.data
        finished = self._finished.ctypes.data

        def seconds(first, end):
            started = time.thread_time()
            kernel(arguments, scratch, first, end, finished, 0)
            return max(0, time.thread_time() - started - self._call_seconds)

        return seconds

    def _fetch_seconds(self, step):
        if step.kernel not in LINEAR_KERNELS:
            return 0
        all_rows = self._plan.all_rows
        rows = all_rows if step.arguments["rows"] == all_rows.address else self._plan.scored_rows
        packed_bytes = rows.count * step.arguments["groups"] * PACKED_GROUP_BYTES / PACKED_ROWS
        return packed_bytes / self._costs.shared_bytes_a_second

    def seconds(self, stage, cores):
        clocks = [0.0] * cores
        finished_at = 0.0
        for step in stage.steps:
            finished_at = self._play(step, clocks, gate_at=finished_at)
        return finished_at

    def _play(self, step, clocks, gate_at):
        """Moves each core's clock on, and gives the time at which all know that the step is finished."""
        cores = len(clocks)
        line_seconds = self._costs.line_seconds if cores > 1 else 0
        fetch_seconds = self._fetch_seconds(step) if cores > 1 else 0
        timer = self._timer(step)
        items = step.item_count
        shares = min(items, cores)
        left = [range(share_start(one, shares, items), share_start(one + 1, shares, items)) for one in range(shares)]
        unreported_items = [0] * cores
        reported_at = 0.0  # reports write to one cache line, so they take turns
        waiting = sorted((clock + fetch_seconds, core, 0) for core, clock in enumerate(clocks))
        while waiting:
            clock, core, turn = heapq.heappop(waiting)
            share = (core + turn) % shares
            clock += line_seconds
            if left[share]:
                claim = left[share][: claim_size(len(left[share]), step.largest_claim)]
                left[share] = left[share][len(claim) :]
                clock = max(clock + timer(claim.start, claim.stop), gate_at)
                unreported_items[core] += len(claim)
            else:
                turn += 1
                if unreported_items[core]:
                    clock = reported_at = max(clock, reported_at) + line_seconds
                    unreported_items[core] = 0
            if turn < shares:
                heapq.heappush(waiting, (clock, core, turn))
            clocks[core] = clock
        known_at = reported_at + line_seconds
        clocks[:] = [min(clock, known_at) for clock in clocks]  # a core stops looking once it knows
        return known_at


def memory_bytes(model, case, stage):
    """The base's weights or the KV that a stage reads. An adapter adds about a fiftieth, which is left out."""
    decoder = model.base.runner.decoder
    step = stage.steps[-1]
    if step.kernel == "attend":
        return model.base.kv_bytes_per_token / len(decoder.architecture.layers) * case.context * case.sequences
    if step.kernel not in LINEAR_KERNELS:
        return 0
    site = next(site for site, slot in decoder.program.plan.sites.items() if slot == step.arguments["first_slot"])
    return sum(part.matrix.packed.nbytes for part in decoder.weights.as_patch()[site.name])


def python_seconds(model, case):
    """The engine's CPU time between two such steps, with scheduling, embeddings and sampling."""
    random = np.random.default_rng(0)
    all_rows = model.base.runner.decoder.program.plan.all_rows
    runs = []  # the rows, the start and the end of each
    run = Walk.run

    def timed(walk):
        started = time.thread_time()
        run(walk)
        runs.append((all_rows.count, started, time.thread_time()))

    def stream(prompt_tokens, new_tokens):
        prompt = random.integers(100, 5000, prompt_tokens).tolist()
        return model.stream(prompt, adapter=ADAPTER, max_new_tokens=new_tokens, **SAMPLED)

    with patch.object(Walk, "run", timed):
        if case.rows > 1:
            for _ in range(TIMED_STEPS // 2):
                stream(case.rows, new_tokens=1).result()
        else:
            for one in [stream(prompt_tokens=2, new_tokens=2 * TIMED_STEPS) for _ in range(case.sequences)]:
                one.result()
    wanted_rows = case.sequences * case.rows
    return statistics.median(start - end for (_, _, end), (rows, start, _) in pairwise(runs) if rows == wanted_rows)


def walked_seconds(plan, stages, threads):
    """By the wall clock, on real threads."""
    seconds = 0
    for repeats in {stage.repeats for stage in stages}:
        steps = [step for stage in stages if stage.repeats == repeats for step in stage.steps]
        steps = [step._replace(overlaps=step.overlaps and index > 0) for index, step in enumerate(steps)]
        walk = Walk(plan.isa, steps, threads, plan.scratch_bytes)
        seconds += repeats * milliseconds(walk.run, seconds=0.1) / 1000
        walk.close()
    return seconds


class Times(NamedTuple):
    """Seconds of one step at full depth, by cores and then by part."""

    predicted: dict[int, Counter]
    measured: dict[int, Counter]


def time_case(model, shape, case, costs, rounds):
    """The numbers of cores take turns, and each stage counts its best round, so that drift favours none."""
    decoder = model.base.runner.decoder
    plan = decoder.program.plan
    player = Player(plan, costs)
    python = python_seconds(model, case)
    played = {cores: [] for cores in (1, *CORES, usable_cores())}  # for each round, each stage's seconds
    times = Times(predicted={}, measured={})
    with batch_of(model, case, [ADAPTER] * case.sequences) as chunks:
        decoder.forward(chunks)

        def stages_on(cores):
            decoder.program.describe(chunks, cores)
            return stages_of(plan, shape)

        for _ in range(rounds):
            for cores, results in played.items():
                results.append([player.seconds(stage, cores) for stage in stages_on(cores)])
        for cores, results in played.items():
            parts = times.predicted[cores] = Counter({"Python": python})
            for stage, seconds in zip(stages_on(cores), np.min(results, axis=0), strict=True):
                memory_seconds = memory_bytes(model, case, stage) / costs.memory_bytes_a_second
                parts[stage.steps[-1].kernel] += stage.repeats * seconds
                parts["waiting for memory"] += stage.repeats * max(0, memory_seconds - seconds)
        for cores in {1, usable_cores()}:
            times.measured[cores] = Counter(Python=python, kernels=walked_seconds(plan, stages_on(cores), cores))
    return times


def _workload_parts(workload, step_parts):
    total = Counter()
    for count, parts in zip(workload.steps.values(), step_parts, strict=True):
        total.update({part: count * seconds for part, seconds in parts.items()})
    return total


def report(label, workload, case_times, detail):
    """Prints a row of the table."""
    here = usable_cores()
    predicted = {n: _workload_parts(workload, [one.predicted[n] for one in case_times]) for n in (1, *CORES, here)}
    measured = {n: _workload_parts(workload, [one.measured[n] for one in case_times]) for n in (1, here)}
    cells = [f"{predicted[1].total() / predicted[cores].total():.1f}" for cores in CORES]
    for parts in (predicted, measured):
        seconds = parts[here].total()
        cells.append(f"{parts[1].total() / seconds:.2f}, {workload.tokens / seconds:.1f} tokens/s")
    print(f"| {label} | {' | '.join(cells)} |", flush=True)
    if detail:
        for part, seconds in predicted[detail].most_common():
            gain = predicted[1][part] / seconds if seconds else 0
            print(f"    {part}: {seconds / predicted[detail].total():.1%} of the time, {gain:.1f} times one core")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SHAPES), help=", ".join(SHAPES))
    parser.add_argument("--line-ns", type=float, default=100, help="to move a cache line between cores")
    parser.add_argument("--memory-gb-s", type=float, default=200, help="eight channels of DDR4 have about this")
    parser.add_argument("--shared-gb-s", type=float, default=20, help="for one core to read what others wrote")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--detail", type=int, choices=CORES, help="list where the time goes on so many cores")
    given = parser.parse_args()
    costs = Costs(given.line_ns / 1e9, given.memory_gb_s * 1e9, given.shared_gb_s * 1e9)
    here = usable_cores()
    print(
        "A PREDICTION of the speed on many cores, in times that of one: random weights at nf4, with an adapter.\n"
        f"Kernels and the engine's Python are timed here. Assumed: {costs}.\n"
        "Left out: HTTP, lower clocks under load, several sockets, and cache lines that two cores' outputs share.\n"
        f"Only the last column is measured, on this machine's {here} threads, as a check on the one before it.\n\n"
        f"| Cores | {' | '.join(map(str, CORES))} | Predicted on {here} | Measured on {here} |\n"
        f"{'|-' * (len(CORES) + 3)}|"
    )
    for name in given.names:
        shape = SHAPES[name]
        sizes = shape.sizes | {"num_hidden_layers": shape.built_layers}
        base = fixtures.random_llama(f"{name}-shape-{shape.built_layers}-layers", sizes)
        adapters = fixtures.adapters(base, count=1)
        with budwood.load(base, quantize="nf4", adapter_dir=adapters, device="cpu", speculate=False) as model:
            for label, workload in WORKLOADS.items():
                case_times = [time_case(model, shape, case, costs, given.rounds) for case in workload.steps]
                report(f"{name}, {label}", workload, case_times, given.detail)


if __name__ == "__main__":
    main()
