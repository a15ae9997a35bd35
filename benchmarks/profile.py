"""Splits a step into its parts, each beside the least time that the machine allows."""

import argparse
import statistics
import time
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

import budwood
from benchmarks import fixtures
from benchmarks.limits import limits
from benchmarks.workloads import SAMPLED
from budwood.backends.cpu.pool import Walk
from budwood.backends.interface import Chunk, PageKind
from budwood.backends.operations import Attention
from budwood.decoder.modules import HEAD
from budwood.engine.sampling import candidates, draw
from budwood.machine import usable_cores
from budwood.settings import Settings

MAX_SCORED_ROWS = 8  # of a sequence
FLOAT_COST = 4  # int8 multiply-adds that take as long as one of float32
LORA_VALUE_BYTES = 2
HEAD_STEPS = 2  # the last of the plan: its adapters' `shrink`, and its own
PARTS = {  # by kernel; the others, such as routing, count as norms
    "linear": "matmul",
    "activated_linear": "matmul",
    "shrink": "matmul",
    "store": "attention",
    "attend": "attention",
    "attend_apart": "attention",
    "convolve": "attention",
    "delta_net": "attention",
}


class Case(NamedTuple):
    context: int  # tokens of each sequence that already have KV
    sequences: int = 1
    rows: int = 1  # of each
    adapters: int = 1

    @property
    def scored_rows(self):
        return min(self.rows, MAX_SCORED_ROWS)


CASES = {
    "decode 1": Case(context=100),
    "draft 4": Case(context=100, rows=4),
    "decode 16": Case(context=170, sequences=16),
    "decode 16, 8 adapters": Case(context=170, sequences=16, adapters=8),
    "prompt 256": Case(context=400, rows=256),
    "decode at 7000": Case(context=7000),
}


def milliseconds(work, seconds=0.4):
    times = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times)


def time_part(plan, part=None):
    """One part's steps, or all, over the batch that ran last."""
    steps = []
    for index, step in enumerate(plan.steps):
        own_part = "head" if index >= len(plan.steps) - HEAD_STEPS else PARTS.get(step.kernel, "norms")
        if part in (None, own_part):
            steps.append(step)
    walk = Walk(plan.isa, steps, threads=usable_cores(), scratch_bytes=plan.scratch_bytes)
    elapsed = milliseconds(walk.run)
    walk.close()
    return elapsed


@contextmanager
def batch_of(model, case, adapter_names):
    """Each sequence has its own tokens, so that they choose different experts. Its context is not computed."""
    runner = model.base.runner
    random = np.random.default_rng(0)
    chunks = []
    for name in adapter_names:
        cache = runner.open(model.adapters.get(name).adapter, tenant="")
        tokens = random.integers(100, 5000, case.context + case.rows).tolist()
        for start in range(0, case.context, runner.max_rows):
            cache.reserve(len(tokens))
            cache.end_step(Chunk(cache, tokens[start : min(start + runner.max_rows, case.context)], start))
        cache.reserve(len(tokens))
        for kind in runner.memory.pools.keys() - {PageKind.RECURRENT}:
            for page in cache.pages(kind):  # untouched pages would all be one page of zeros
                runner.decoder.program.copy_page(kind, source=page - 1, target=page)
        chunks.append(Chunk(cache, tokens[case.context :], case.context, scored_rows=case.scored_rows))
    yield chunks
    for chunk in chunks:
        chunk.cache.free()


def measure(model, case):
    """Milliseconds, by part."""
    decoder = model.base.runner.decoder
    plan = decoder.program.plan
    with batch_of(model, case, ["base"] * case.sequences) as chunks:
        decoder.forward(chunks)
        times = {part: time_part(plan, part) for part in ("matmul", "attention", "norms", "head")}
    with batch_of(model, case, [f"a{index % case.adapters}" for index in range(case.sequences)]) as chunks:
        scores = decoder.forward(chunks)[0].scores[0].copy()
        times["adapters"] = time_part(plan, "matmul") - times["matmul"]
        native = time_part(plan)
        whole = milliseconds(lambda: decoder.forward(chunks))
    times["sampling"] = case.sequences * milliseconds(
        lambda: draw(candidates(scores, Settings(**SAMPLED)), 1), seconds=0.05
    )
    times["Python"] = whole - native
    times["step"] = whole + times["sampling"]
    return times


def least_milliseconds(read_bytes, multiply_adds):
    return 1000 * max(read_bytes / limits().bytes_a_second, multiply_adds / limits().multiply_adds_a_second)


def floors(model, case):
    """The least milliseconds, for the parts that have a limit."""
    decoder = model.base.runner.decoder
    shapes = decoder.architecture
    all_rows = case.sequences * case.rows
    experts = next((layer.routed.experts for layer in shapes.layers if layer.routed), None)
    chosen_share = experts.chosen / experts.count if experts else 1  # by one row
    weights = {
        name: projection.outputs * projection.inputs * (chosen_share if projection.role == "expert" else 1)
        for name, projection in shapes.modules.projections.items()
    }
    head_weights = weights.pop(HEAD)
    head_bytes = decoder.weights.as_patch()[HEAD][0].matrix.packed.nbytes
    layer_bytes = decoder.weights.bytes_read(all_rows) - head_bytes
    mixers = (layer.mixer.operation for layer in shapes.layers)
    pair_multiply_adds = sum(2 * one.heads * one.head_size for one in mixers if isinstance(one, Attention))
    query_key_pairs = (case.context + case.rows / 2) * all_rows
    adapter_bytes = model.adapters.get("a0").adapter.nbytes
    return {
        "matmul": least_milliseconds(layer_bytes, multiply_adds=sum(weights.values()) * all_rows),
        "head": least_milliseconds(head_bytes, multiply_adds=head_weights * case.sequences * case.scored_rows),
        "attention": least_milliseconds(
            model.base.kv_bytes_per_token * case.context * case.sequences,
            multiply_adds=FLOAT_COST * pair_multiply_adds * query_key_pairs,
        ),
        "adapters": least_milliseconds(
            adapter_bytes * case.adapters, multiply_adds=FLOAT_COST * adapter_bytes / LORA_VALUE_BYTES * all_rows
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=fixtures.MODELS)
    parser.add_argument("--quantize", default="nf4")
    given = parser.parse_args()
    base = fixtures.MODELS[given.size]
    print(f"{limits()}. Milliseconds (and the limit):\n")
    with budwood.load(base, quantize=given.quantize, adapter_dir=fixtures.adapters(base)) as model:
        for index, (name, case) in enumerate(CASES.items()):
            times = measure(model, case)
            least = floors(model, case)
            if index == 0:
                print(f"| Step | {' | '.join(times)} |\n{'|-' * (len(times) + 1)}|")
            cells = [f"{ms:.2f} ({least[part]:.2f})" if part in least else f"{ms:.2f}" for part, ms in times.items()]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
