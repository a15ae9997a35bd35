"""Splits a step into its parts, each beside the least time that the machine allows."""

import argparse
import statistics
import time

import numpy as np

import budwood
from benchmarks import fixtures
from benchmarks.limits import limits
from benchmarks.workloads import SAMPLED
from budwood.backends.cpu.pool import Pool
from budwood.decoder.architecture import HEAD
from budwood.decoder.decoder import Run
from budwood.engine.sampling import candidates, draw
from budwood.machine import usable_cores
from budwood.settings import Settings

STEPS = {  # sequences, rows of each, context, adapters
    "decode 1": (1, 1, 100, 1),
    "draft 4": (1, 4, 100, 1),
    "decode 16": (16, 1, 170, 1),
    "decode 16, 8 adapters": (16, 1, 170, 8),
    "prompt 256": (1, 256, 400, 1),
    "decode at 7000": (1, 1, 7000, 1),
}


def milliseconds(work, seconds=0.4):
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def part_of(step, index, count):
    if index >= count - 2:  # with its adapters' step
        return "head"
    return {
        "linear": "matmul",
        "activated_linear": "matmul",
        "shrink": "matmul",
        "store": "attention",
        "attend": "attention",
        "attend_apart": "attention",
    }.get(step.kernel, "norms")


def profile(model, sequences, rows, context, adapters):
    decoder, pages = model.base.runner.decoder, -(-(context + rows) // 32)
    program, shapes, plan = decoder.program, decoder.architecture, decoder.program.plan
    for page in range(sequences * pages):  # untouched pages would all be one page of zeros
        program.copy_page(0, page)

    def runs(name):
        chosen = [model.adapters.get(name(index)).adapter for index in range(sequences)]
        return [
            Run([9] * rows, context, min(rows, 8), range(i * pages, (i + 1) * pages), a) for i, a in enumerate(chosen)
        ]

    def time_part(name):
        steps = [step for i, step in enumerate(plan.steps) if name in (None, part_of(step, i, len(plan.steps)))]
        pool = Pool(plan.isa, steps, usable_cores(), plan.scratch_bytes)
        elapsed = milliseconds(pool.run)
        pool.close()
        return elapsed

    decoder.forward(runs(lambda _: "base"))
    times = {name: time_part(name) for name in ("matmul", "attention", "norms", "head")}
    adapted = runs(lambda index: f"a{index % adapters}")
    scores = decoder.forward(adapted)[0][0].copy()
    times["adapters"] = time_part("matmul") - times["matmul"]
    native, whole = time_part(None), milliseconds(lambda: decoder.forward(adapted))
    times["sampling"] = sequences * milliseconds(lambda: draw(candidates(scores, Settings(**SAMPLED)), 1), 0.05)
    times |= {"Python": whole - native, "step": whole + times["sampling"]}

    bandwidth, peak = limits()
    count, sizes = sequences * rows, {name: p.outputs * p.inputs for name, p in shapes.projections.items()}
    stored = {name: sum(part.packed.nbytes for part in decoder.weights.linear(name).parts) for name in shapes.linears}
    attended = sum(2 * a.heads * a.head_size for a in shapes.attention.values()) * (context + rows / 2) * count
    own = adapted[0].adapter.nbytes
    least = {  # (bytes, int8 multiply-adds): a float multiply-add costs four
        "matmul": (sum(stored.values()) - stored[HEAD], (sum(sizes.values()) - sizes[HEAD]) * count),
        "head": (stored[HEAD], sizes[HEAD] * sequences * min(rows, 8)),
        "attention": (model.base.kv_bytes_per_token * context * sequences, 4 * attended),
        "adapters": (own * adapters, 4 * own / 2 * count),
    }
    floors = {name: 1000 * max(size / bandwidth, work / peak) for name, (size, work) in least.items()}
    return [
        f"{elapsed:.2f}" + (f" ({floors[name]:.2f})" if name in floors else "") for name, elapsed in times.items()
    ], times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=fixtures.MODELS)
    parser.add_argument("--quantize", default="nf4")
    given = parser.parse_args()
    base = fixtures.MODELS[given.size]
    print("{:.1f} GB/s, {:.0f} G multiply-adds/s. Milliseconds (and the limit):\n".format(*np.divide(limits(), 1e9)))
    with budwood.load(base, quantize=given.quantize, adapter_dir=fixtures.adapters(base)) as model:
        for place, (name, shape) in enumerate(STEPS.items()):
            cells, times = profile(model, *shape)
            if not place:
                print(f"| Step | {' | '.join(times)} |\n{'|-' * (len(times) + 1)}|")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
