"""However a step is cut up among threads, its results are the same to the bit."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.kernel_cases import ATTENTION_CASES, allocate, check_attention, check_linear, linear_of, matrix, normal

from budwood import machine
from budwood.backends.cpu import pool
from budwood.backends.cpu.backend import CpuBackend
from budwood.backends.interface import Chunk, PartPatch, Places
from budwood.errors import EngineError

ATTENTION = ATTENTION_CASES["grouped"]
WIDTH = 1600  # three uneven slices for an adapter's first product
BATCHES = (  # the rows of three sequences
    (1, 0, 0), (0, 1, 0), (1, 1, 1), (0, 256, 0), (37, 90, 9), (0, 1, 0), (4, 4, 4), (200, 1, 20), (1, 1, 1),
)  # fmt: skip


class Layer:
    """Attention and a gated feed-forward. Two of its three sequences have adapters."""

    def __init__(self, threads, kind="nf4"):
        backend = CpuBackend(threads)
        random = np.random.default_rng(0)
        queries = ATTENTION.heads * ATTENTION.head_size
        keys = ATTENTION.kv_heads * ATTENTION.head_size
        shapes = {"qkv": (WIDTH, queries, keys, keys), "up": (queries, 100, 100), "down": (100, 40)}
        linears = {}
        base = {}
        for name, (inputs, *parts) in shapes.items():
            matrices = [matrix(backend, normal(random, part, inputs, spread=0.05), kind)[0] for part in parts]
            linears[name], weights = linear_of(name, inputs, matrices)
            base |= weights

        def forward(ops):
            mixed = ops.attention(ops.linear(ops.inputs(WIDTH), linears["qkv"]), ATTENTION)
            return [ops.linear(ops.linear(mixed, linears["up"], "silu"), linears["down"])]

        def adapter(rank):
            return {
                name: [PartPatch(normal(random, rank, inputs) / 50, normal(random, part, rank) / 9) for part in parts]
                for name, (inputs, *parts) in shapes.items()
            }

        self.program = backend.record(forward, base, max_rows=256, exact=False)
        allocate(self.program, 48)
        tables = [None, self.program.prepare(adapter(rank=3)), self.program.prepare(adapter(rank=20))]
        self.places = [Places(range(16 * index, 16 * index + 16), table) for index, table in enumerate(tables)]

    def outputs(self, batches=BATCHES):
        random = np.random.default_rng(1)
        positions = np.zeros(len(self.places), int)
        outputs = []
        for counts in batches:
            sequences = zip(self.places, counts, positions.tolist(), strict=True)
            chunks = [Chunk(places, range(count), position) for places, count, position in sequences if count]
            outputs.append(self.program.run(normal(random, sum(counts), WIDTH), chunks)[0].copy())
            positions += counts
        return np.concatenate(outputs)

    def items(self, kernel):
        """Of its first such step, in the last run."""
        step = next(step for step in self.program.plan.steps if step.kernel == kernel)
        return step.item_count

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.program.close()


@pytest.fixture(scope="module")
def expected():
    with Layer(threads=1) as layer:
        return layer.outputs()


@pytest.fixture
def pools_used(monkeypatch):
    used = []
    run = pool._Pool.run

    def noting(self, plan):
        used.append(self)
        run(self, plan)

    monkeypatch.setattr(pool._Pool, "run", noting)
    return used


@pytest.mark.parametrize("threads", [2, 3, 8, 16, 64])
def test_any_number_of_threads(expected, threads):
    with Layer(threads) as layer:
        for _ in range(3):
            np.testing.assert_array_equal(layer.outputs(), expected)


@pytest.mark.parametrize("kind", ["float32", "nf4"])
@pytest.mark.parametrize("activation", [None, "silu"])
def test_pieces_and_slices_against_numpy(kind, activation):
    check_linear(CpuBackend(16), kind, activation, rounding=1e-4 if activation else 1e-5, inputs=WIDTH)


def test_small_blocks_against_numpy():
    check_attention(CpuBackend(16), ATTENTION, exact=True)


def test_a_narrow_layer_has_items_for_many_threads():
    with Layer(threads=16) as layer:
        layer.outputs([(256, 0, 0)])
        assert min(map(layer.items, ("linear", "activated_linear", "attend"))) >= 4 * 16
        layer.outputs([(0, 1, 0)])
        assert layer.items("shrink") >= 3


def test_attention_stores_and_packs_in_its_own_step_while_decoding():
    with Layer(threads=2) as layer:
        layer.outputs([(1, 1, 1)])
        kernels = [step.kernel for step in layer.program.plan.steps if step.item_count and step.kernel != "shrink"]
    assert kernels == ["pack", "linear", "angles", "attend", "activated_linear", "linear"]


def test_plans_that_run_in_turn_share_their_threads(expected, pools_used):
    with Layer(threads=7) as model, Layer(threads=7, kind="int8") as draft:
        for _ in range(2):
            draft.outputs(BATCHES[:3])
            np.testing.assert_array_equal(model.outputs(), expected)
    assert len(set(pools_used)) == 1


def test_plans_that_run_at_once_and_outlive_each_other(expected):
    threads_before = threading.active_count()

    def live(runs):
        with Layer(threads=7) as layer:
            return [layer.outputs() for _ in range(runs)]

    with ThreadPoolExecutor(3) as callers:
        results = [output for outputs in callers.map(live, [1, 3, 5]) for output in outputs]
    np.testing.assert_array_equal(results, [expected] * 9)
    assert threading.active_count() <= threads_before


def test_closing_in_the_middle_of_a_run(expected, monkeypatch):
    threads_before = threading.active_count()
    run = pool._Pool.run
    with Layer(threads=7) as survivor, Layer(threads=7) as closed:
        with monkeypatch.context() as patch:
            patch.setattr(pool._Pool, "run", lambda self, plan: (closed.program.close(), run(self, plan)))
            with pytest.raises(EngineError, match="closed"):
                closed.outputs()
        with pytest.raises(EngineError, match="closed"):
            closed.outputs()
        np.testing.assert_array_equal(survivor.outputs(), expected)
    assert threading.active_count() <= threads_before


@pytest.mark.parametrize(
    ("allowed", "quota", "cores"),
    [
        (range(8), "max 100000", 4),
        ([0, 4], "max 100000", 1),
        ([0, 1, 2], "max 100000", 3),
        (range(8), "250000 100000", 3),
        ([8, 9], "max 100000", 2),  # whose topology is hidden
    ],
)
def test_hyperthreads_do_not_count_as_cores(tmp_path, monkeypatch, allowed, quota, cores):
    for processor in range(8):
        topology = tmp_path / f"cpu{processor}" / "topology"
        topology.mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{processor % 4},{processor % 4 + 4}\n")
    (tmp_path / "cpu.max").write_text(quota)
    monkeypatch.setattr(machine, "PROCESSORS", tmp_path)
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(allowed), raising=False)
    assert machine.usable_cores() == cores
