"""The Triton kernels, against the NumPy that the CPU's are held to."""

import numpy as np
import pytest
from support.kernel_cases import (
    ATTENTION_CASES,
    KINDS,
    allocate,
    assert_close,
    check_attention,
    check_linear,
    linear_of,
    matrix,
    normal,
)

from budwood.backends.interface import Chunk, Matrix, PartPatch, Places
from budwood.checkpoints.quantize import FORMATS, Quantized

ROUNDING = {"float32": 1e-5, "float16": 0.003, "bfloat16": 0.03}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_matrix(backend, kind):
    check_linear(backend("float32"), kind, activation=None, rounding=1e-5, quantised_rounding=1e-5)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
def test_activations(backend, activation):
    check_linear(backend("float32"), "float32", activation)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("kind", ["nf4", "int8", "float32"])
def test_16_bits(backend, dtype, kind):
    check_linear(backend(dtype), kind, activation=None, rounding=ROUNDING[dtype], quantised_rounding=ROUNDING[dtype])


def test_inputs_that_are_split(backend):
    """By `shrink`. The base's matmul has its own test."""
    check_linear(backend("float32"), "float32", activation=None, inputs=1100)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_an_old_card_dequantises_in_slices(backend, kind, monkeypatch):
    monkeypatch.setattr("budwood.backends.cuda.recorder.DEQUANTISED_WEIGHTS", 200 * 70)
    check_linear(backend("float16", capability=(7, 5)), kind, "silu", rounding=0.003, quantised_rounding=0.003)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_parts_of_different_kinds(backend, dtype):
    cuda, random = backend(dtype), np.random.default_rng(0)
    kinds = {"nf4": 70, "float16": 30, "int8": 5}
    parts, dense = zip(*(matrix(cuda, normal(random, n, 64), kind) for kind, n in kinds.items()), strict=True)
    linear, base = linear_of("w", 64, parts)
    program = cuda.record(lambda ops: [ops.linear(ops.inputs(64), linear)], base, 200, False)
    for rows in (1, 3, 100, 200):
        x = normal(random, rows, 64)
        actual = program.run(x, [Chunk(Places(range(7)), range(rows))])[0][:]
        assert_close(actual, x @ np.concatenate(dense).T, ROUNDING[dtype])


@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_paged_attention(backend, case):
    check_attention(backend("float32", processors=8), ATTENTION_CASES[case], exact=True, length=200)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_paged_attention_in_16_bits(backend, dtype):
    check_attention(backend(dtype), ATTENTION_CASES["grouped"], exact=True, rounding=ROUNDING[dtype], length=200)


def lone_linear(cuda, inputs, matrices, biases=(), activation=None):
    linear, base = linear_of("w", inputs, matrices, biases)
    program = cuda.record(lambda ops: [ops.linear(ops.inputs(inputs), linear, activation)], base, 128, False)
    allocate(program, 0)
    return program


def through(program, x, adapter=None):
    return program.run(x, [Chunk(Places(range(4), adapter), range(len(x)))])[0][:]


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("kind", ["nf4", "fp4", "int4"])
def test_each_code_in_each_place_gives_exactly_its_level(backend, kind, dtype):
    cuda, stored = backend(dtype), FORMATS[kind]
    codes = np.random.default_rng(0).permuted(np.arange(16, dtype=np.uint8)[:, None].repeat(64, axis=1), axis=0)
    packed = cuda.pack(Quantized(stored, codes, scales=np.ones((16, 1), np.float16)))
    program = lone_linear(cuda, 64, [Matrix(stored, packed, outputs=16)])
    expected = stored.level_array.astype(dtype).astype(np.float32)[codes]
    assert np.array_equal(through(program, np.eye(64, dtype=np.float32)), expected.T)


@pytest.mark.parametrize(
    ("kind", "dtype", "row_counts"), [("nf4", "float32", (1, 2, 1)), ("int8", "float16", (2, 100, 2))]
)
def test_few_tiles_share_out_their_inputs(backend, launched, kind, dtype, row_counts):
    """The 13 groups do not divide evenly, and each run needs the counts that the one before it left."""
    cuda, random = backend(dtype, processors=9), np.random.default_rng(0)
    part, dense = matrix(cuda, normal(random, 130, 800), kind)
    program = lone_linear(cuda, 800, [part])
    for rows in row_counts:
        x = normal(random, rows, 800)
        assert_close(through(program, x), x @ dense.T, ROUNDING[dtype])
    assert [splits for _, (_, _, splits) in launched] == [3, 3, 3]


@pytest.mark.parametrize(
    ("activation", "biases", "bare_kernels"),
    [(None, 0, ["matmul"]), (None, 1, ["matmul", "finish"]), ("silu", 2, ["matmul", "finish"])],
)
def test_only_a_batch_with_an_adapter_launches_its_kernels(backend, launched, activation, biases, bare_kernels):
    cuda, random = backend("float32"), np.random.default_rng(0)
    parts = [matrix(cuda, normal(random, 40, 64), "nf4")[0] for _ in range(2)]
    program = lone_linear(cuda, 64, parts, normal(random, biases, 40), activation)
    x = normal(random, 3, 64)
    bare = through(program, x)
    assert [name for name, _ in launched] == bare_kernels
    launched.clear()
    assert_close(bare, through(program, x, program.prepare({"w": [PartPatch(), PartPatch()]})), 1e-6)
    assert [name for name, _ in launched] == ["matmul", "shrink", "expand"]


def test_a_replay_shows_an_argument_that_was_frozen(backend):
    """So the other tests, which all replay, would show one too."""
    cuda, random = backend("float32"), np.random.default_rng(0)
    part, dense = matrix(cuda, normal(random, 40, 64), "int8")
    program = lone_linear(cuda, 64, [part])
    x = normal(random, 2, 64)
    [multiply, *_] = program.plan.body_steps
    captured = multiply.keywords["matrix"]
    multiply.keywords["matrix"] = captured._replace(scales=captured.scales * 2)
    assert_close(through(program, x), x @ dense.T, 1e-5)
    allocate(program, 0)  # captures again
    assert_close(through(program, x), 2 * x @ dense.T, 1e-5)
