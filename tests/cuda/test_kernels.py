"""The Triton kernels, against the NumPy that the CPU's are held to."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.kernel_cases import (
    ATTENTION_CASES,
    KINDS,
    assert_close,
    check_attention,
    check_linear,
    linear_of,
    matrix,
    normal,
)

ROUNDING = {"float32": 1e-5, "float16": 0.003, "bfloat16": 0.03}


@pytest.fixture
def backend():
    from budwood.backends.cuda.backend import CudaBackend
    from budwood.backends.cuda.gpu import Gpu

    return lambda dtype, **changes: CudaBackend(replace(Gpu.find(), **changes), dtype)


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
    check_linear(backend("float32"), "nf4", activation=None, rounding=1e-5, quantised_rounding=1e-5, inputs=1100)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_an_old_card_dequantises_in_slices(backend, kind, monkeypatch):
    monkeypatch.setattr("budwood.backends.cuda.recorder.DEQUANTISED_WEIGHTS", 200 * 70)
    check_linear(backend("float16", capability=(7, 5)), kind, "silu", rounding=0.003, quantised_rounding=0.003)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_parts_of_different_kinds(backend, dtype):
    from budwood.backends.interface import Chunk, Places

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
    check_attention(backend("float32", processors=8), ATTENTION_CASES[case], exact=True, length=300)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_paged_attention_in_16_bits(backend, dtype):
    check_attention(backend(dtype), ATTENTION_CASES["grouped"], exact=True, rounding=ROUNDING[dtype], length=300)


@pytest.mark.parametrize(
    ("capability", "dtype"), [(75, "float16"), (80, "bfloat16"), (80, "float32"), (90, "bfloat16")]
)
def test_every_kernel_compiles(capability, dtype):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), str(capability), dtype]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    kernels = ["attend", "dequantise", "expand", "matmul", "merge", "norm", "select", "shrink", "store"]
    assert done.stdout.split() == kernels, done.stderr[-3000:]
