"""Every instruction set that this machine runs is held against NumPy. The others are compiled."""

import subprocess
import sys

import numpy as np
import pytest
from support.kernel_cases import ATTENTION_CASES, KINDS, check_attention, check_linear, linear_of, matrix

import budwood
from budwood.backends.cpu.backend import CpuBackend
from budwood.backends.cpu.isa import ISAS
from budwood.backends.cpu.mixer_steps import MixerSteps
from budwood.backends.interface import PAGE_TOKENS, Chunk, Places

RUNNABLE = pytest.mark.parametrize("isa", [isa for isa in ISAS if isa.runs_here()], ids=lambda isa: isa.name)
ATTENDS_IN_INTEGERS = pytest.mark.parametrize(
    "isa", [isa for isa in ISAS if isa.runs_here() and isa.pair_intrinsic], ids=lambda isa: isa.name
)


@RUNNABLE
@pytest.mark.parametrize("kind", [*KINDS, "mxfp4", "uint4", "uint4/32", "stored int8"])
@pytest.mark.parametrize("activation", [None, "silu", "gelu", "gelu_tanh", "relu"])
def test_norm_and_linear_with_adapters(isa, kind, activation):
    check_linear(CpuBackend(2, isa), kind, activation)


@RUNNABLE
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_paged_attention(isa, case, exact):
    stored_in_bytes = ["values"] if isa.pair_intrinsic and not exact else []
    check_attention(CpuBackend(2, isa), ATTENTION_CASES[case], exact, stored_in_bytes=stored_in_bytes)


@ATTENDS_IN_INTEGERS
@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_attention_with_keys_in_bytes(isa, case, monkeypatch):
    monkeypatch.setattr(MixerSteps, "_key_code_bytes", lambda *_: 1)
    check_attention(CpuBackend(2, isa), ATTENTION_CASES[case], exact=False, stored_in_bytes=["keys", "values"])


@ATTENDS_IN_INTEGERS
@pytest.mark.parametrize(
    ("family", "quantize", "key_bytes"),
    [("llama", "nf4", 1), ("llama", "int8", 2), ("qwen2", "nf4", 2), ("olmo2", "nf4", 2)],
)
def test_keys_take_one_byte_only_from_4_bit_weights_with_no_bias_or_norm(
    isa, tiny, family, quantize, key_bytes, monkeypatch
):
    monkeypatch.setenv("BUDWOOD_ISA", isa.name)
    with budwood.load(tiny.base(family), quantize=quantize) as model:
        page_bytes = model.base.runner.decoder.program.plan.page_bytes
    layers, kv_heads, head_size, scale_bytes = 2, 2, 32, 4
    assert sum(page_bytes.values()) == PAGE_TOKENS * layers * kv_heads * (head_size * (key_bytes + 1) + 2 * scale_bytes)


@RUNNABLE
def test_the_largest_products_do_not_saturate(isa):
    backend, weights = CpuBackend(1, isa), np.repeat([[1.0], [-1.0]], 64, axis=1)
    linear, base = linear_of("w", 64, [matrix(backend, weights, "int8")[0]])
    program = backend.record(lambda ops: [ops.linear(ops.inputs(64), linear)], base, 8, exact=False)
    np.testing.assert_allclose(
        program.run(weights, [Chunk(Places([0]), range(2))])[0], [[64, -64], [-64, 64]], rtol=1e-6
    )


@RUNNABLE
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
@pytest.mark.parametrize("count", [1, 2, 4, 16, 64])
def test_no_sum_of_nibbles_overflows(isa, kind, count):
    """Equal inputs may all round the same way, by half a step of a code that is at least 40."""
    backend, weights = CpuBackend(1, isa), np.repeat([[1.0], [-1.0]], 64, axis=1)
    linear, base = linear_of("w", 64, [matrix(backend, weights, kind)[0]])
    program = backend.record(lambda ops: [ops.linear(ops.inputs(64), linear)], base, 8, exact=False)
    actual = program.run(weights * (np.arange(64) < count), [Chunk(Places([0]), range(2))])[0]
    np.testing.assert_allclose(actual, [[count, -count], [-count, count]], rtol=0.5 / 40)


@RUNNABLE
@pytest.mark.parametrize("kind", ["nf4", "int4"])
def test_many_rows_give_the_very_bits_of_one(isa, kind):
    """Many take another way through the kernel. Half of the rows and outputs have only the largest codes."""
    random = np.random.default_rng(0)
    weights, x = random.normal(size=(2, 64, 192)).astype(np.float32)
    weights[::2] = np.sign(weights[::2])
    x[::2] = np.sign(x[::2])
    backend = CpuBackend(1, isa)
    linear, base = linear_of("w", 192, [matrix(backend, weights, kind)[0]])
    program = backend.record(lambda ops: [ops.linear(ops.inputs(192), linear)], base, 64, exact=False)

    def products(rows):
        return program.run(rows, [Chunk(Places([0, 1]), range(len(rows)))])[0][:].copy()

    alone = np.concatenate([products(row[None]) for row in x])
    for count in (17, 29, 64):
        np.testing.assert_array_equal(products(x[:count]), alone[:count])


@pytest.fixture(scope="module")
def foreign_code(tmp_path_factory):
    """In one process, so that Numba's part is compiled once."""
    folder = tmp_path_factory.mktemp("objects")
    script = (
        "from budwood.backends.cpu.compiler import ISAS, compile_object\n"
        "for isa in ISAS:\n"
        "    if not isa.runs_here():\n"
        "        open(isa.name, 'wb').write(compile_object(isa))\n"
    )
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("isa", [isa for isa in ISAS if not isa.runs_here()], ids=lambda isa: isa.name)
def test_other_machines_compile(isa, foreign_code):
    machine = {"x86_64": 62, "aarch64": 183}[isa.family]  # in the ELF header
    code = (foreign_code / isa.name).read_bytes()
    assert (code[:4], code[18], b"budwood_attend" in code) == (b"\x7fELF", machine, True)
    spin_hint = {"x86_64": "f390", "aarch64": "df3f03d5"}[isa.family]  # `pause` and `isb`
    assert bytes.fromhex(spin_hint) in code
