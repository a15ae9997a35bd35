"""With no GPU, compiles what a step would launch, for a compute capability and a dtype. Prints the kernels."""

import sys
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from budwood.backends.cuda.backend import CudaBackend
from budwood.backends.cuda.batch import Shape
from budwood.backends.cuda.gpu import Gpu
from budwood.backends.interface import Matrix, PageKind, PartPatch
from budwood.backends.operations import Attention, Linear, Norm, Rotary
from budwood.checkpoints.quantize import FORMATS

capability = int(sys.argv[1])
compiled = set()
base = {}
run = triton.JITFunction.run
WIDTH = 1024
SIZE = 256  # Gemma's heads, which are the largest
SHARED_BYTES = 64 * 1024 if capability == 75 else 99 * 1024  # the least among the cards that run such code


def compile_only(kernel, *arguments, **options):
    result = run(kernel, *arguments, **options | {"warmup": True})
    assert result.asm["cubin"] and result.metadata.shared <= SHARED_BYTES, (result.name, result.metadata.shared)
    compiled.add(result.name)


def linear(kind, *widths):
    stored = FORMATS[kind]
    matrices = [Matrix(stored, backend.pack(stored.quantize(np.ones((width, WIDTH)))), width) for width in widths]
    base[kind] = [PartPatch(matrix=matrix) for matrix in matrices]
    return Linear(kind, WIDTH, widths)


def forward(ops):
    norm, small = Norm("norm", 1e-5, centred=True), Norm("small", 1e-5)
    base.update(norm=[PartPatch(scale=np.ones(WIDTH))], small=[PartPatch(scale=np.ones(SIZE))])
    attention = Attention(4, 2, SIZE, 0.1, Rotary(np.ones(SIZE // 2, np.float32), 1), 512, 50.0, small, small)
    x = ops.inputs(WIDTH)
    attended = ops.attention(ops.linear(ops.norm(x, norm), linear("nf4", WIDTH, 512, 512)), attention)
    return [ops.linear(ops.scored(ops.norm(x, norm, attended)), linear("int8", 128, 128), "gelu")]


triton.JITFunction.run = compile_only
torch.mm = lambda *_, **__: None
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
)
backend = CudaBackend(Gpu(name="none", device="cpu", capability=divmod(capability, 10), processors=40), sys.argv[2])
program = backend.record(forward, base, 256, exact=False)
program.allocate_pages(program.state.page_bytes[PageKind.FULL])
for rows in (1, 8, 128, 256):
    for step in program.plan.steps:
        step(Shape(rows=rows, scored_rows=rows, query_blocks=rows))
print(*sorted(compiled))
