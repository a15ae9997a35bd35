"""Every instruction set that this machine runs is held against NumPy. The others are compiled."""

import numpy as np
import pytest
from support.kernel_cases import ATTENTION_CASES, KINDS, check_attention, check_linear

from budwood.backends.cpu.backend import CpuBackend
from budwood.backends.cpu.isa import ISAS

RUNNABLE = pytest.mark.parametrize("isa", [isa for isa in ISAS if isa.runs_here()], ids=lambda isa: isa.name)


@RUNNABLE
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("activation", [None, "silu", "gelu", "gelu_tanh", "relu"])
def test_norm_and_linear_with_adapters(isa, kind, activation):
    check_linear(CpuBackend(2, isa), kind, activation)


@RUNNABLE
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("case", ATTENTION_CASES)
def test_paged_attention(isa, case, exact):
    check_attention(CpuBackend(2, isa), ATTENTION_CASES[case], exact)


@RUNNABLE
def test_the_largest_products_do_not_saturate(isa):
    from budwood.backends.interface import Chunk, Linear, Matrix, Places
    from budwood.checkpoints.quantize import quantize

    backend, weights = CpuBackend(1, isa), np.repeat([[1.0], [-1.0]], 64, axis=1)
    linear = Linear("w", 64, (Matrix("int8", backend.pack(quantize(weights, "int8")), 2),), (None,))
    program = backend.record(lambda ops: [ops.linear(ops.inputs(64), linear)], 8, exact=False)
    np.testing.assert_allclose(
        program.run(weights, [Chunk(Places([0]), range(2))])[0], [[64, -64], [-64, 64]], rtol=1e-6
    )


@pytest.mark.parametrize("isa", [isa for isa in ISAS if not isa.runs_here()], ids=lambda isa: isa.name)
def test_other_machines_compile(isa):
    from budwood.backends.cpu.library import compile_apart

    machine = {"x86_64": 62, "aarch64": 183}[isa.family]  # in the ELF header
    code = compile_apart(isa)
    assert (code[:4], code[18], b"budwood_attend" in code) == (b"\x7fELF", machine, True)
