"""With no GPU, compiles all that a model would launch on some cards, and prints what each binary is like, as JSON.

Run it without TRITON_INTERPRET. Each argument is a case, such as `llama-8b,90,bfloat16,nf4`. Tensors have no memory.
"""

import json
import re
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from budwood.backends.cuda import selfcheck
from budwood.backends.cuda.backend import CudaBackend, GpuRows
from budwood.backends.cuda.gpu import Gpu
from budwood.backends.interface import Chunk, Matrix, PartPatch, Places
from budwood.checkpoints.quantize import FORMATS
from budwood.decoder.architecture import Architecture
from budwood.decoder.modules import HEAD
from budwood.decoder.transformer import forward
from budwood.loading.devices import GPU_ROWS, sample_forward

COMMON = {
    "num_hidden_layers": 3, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "hidden_act": "silu",
    "rope_parameters": {"rope_theta": 500000.0},
}  # fmt: skip
MODELS = {
    "llama-8b": {
        "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32,
        "num_key_value_heads": 8, "vocab_size": 128256,
    },
    # Its heads are the largest, and its layers differ in their windows.
    "gemma2-9b": {
        "model_type": "gemma2", "hidden_size": 3584, "intermediate_size": 14336, "num_attention_heads": 16,
        "num_key_value_heads": 8, "vocab_size": 256000, "head_dim": 256, "query_pre_attn_scalar": 256,
        "hidden_activation": "gelu_pytorch_tanh", "attn_logit_softcapping": 50.0, "sliding_window": 4096,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "qwen3-0.6b": {
        "model_type": "qwen3", "hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16,
        "num_key_value_heads": 8, "vocab_size": 151936, "head_dim": 128, "layer_types": ["full_attention"] * 3,
    },
    "gpt2": {
        "model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 3, "n_positions": 1024, "vocab_size": 50257,
        "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5,
    },
}  # fmt: skip
PROCESSORS = {75: 40, 80: 108, 90: 132}  # of a T4, an A100 and an H100
ROW_COUNTS = (1, 2, 3, 8, 16, 17, 64, 128, 129, 144, 1023, GPU_ROWS)


class NoCard(Gpu):
    def upload(self, array):
        return self.empty(*array.shape, dtype=getattr(torch, array.dtype.name))


@contextmanager
def compiling():
    """Gives the binaries that would have run, by their hash."""
    binaries = {}
    run = triton.JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **options):
        binary = run(kernel, *arguments, grid=grid, warmup=True, **options)
        binaries[binary.hash] = binary
        binary.least_programs = min(getattr(binary, "least_programs", np.inf), int(np.prod(grid)))

    triton.JITFunction.run = compile_only
    yield binaries
    triton.JITFunction.run = run


def weights_of(architecture, quantize):
    """As a patch, with no values in the matrices."""
    modules = architecture.modules
    base = {name: [PartPatch(scale=np.ones(source.shape))] for name, source in modules.vectors.items()}
    for name, parts in modules.linears.items():
        is_quantized = FORMATS[quantize].is_quantized
        stored = FORMATS["int8" if name == HEAD and is_quantized else quantize]
        projection = modules.projections[parts[0].modules[0]]
        row_bytes = int(projection.inputs * stored.weight_bytes)
        packed = [np.broadcast_to(np.uint8(0), part.row_count * row_bytes) for part in parts]
        base[name] = [PartPatch(matrix=Matrix(stored, one, len(one) // row_bytes)) for one in packed]
        if projection.biased:
            base[name][0].bias = np.ones(parts[0].row_count)
    return base


def run_self_check(backend, architecture, base):
    program = backend.record(sample_forward(architecture, base), base, max(map(sum, selfcheck.STEPS)), exact=False)
    program.allocate_pages(2**30)
    inputs = np.zeros((GPU_ROWS, architecture.hidden), np.float32)
    selfcheck.run_steps(program, [inputs, inputs], program.prepare({}))


def serve(backend, architecture, base):
    program = backend.record(lambda ops: forward(architecture, ops), base, GPU_ROWS, exact=False)
    program.allocate_pages(2**30)
    inputs = np.zeros((GPU_ROWS, architecture.hidden), np.float32)
    for rows, adapter in product(ROW_COUNTS, (None, program.prepare({}))):
        for scored_rows in {0, min(rows, 5), min(rows, 40), rows}:
            program.run(inputs[:rows], [Chunk(Places(range(32), adapter), range(rows), scored_rows=scored_rows)])


def disassembled(binary, option):
    with NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True, stderr=subprocess.DEVNULL
        )


def longest_loop(binary):
    """How many of each machine instruction it has."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+\s+)?(\S+)([^;]*);", disassembled(binary, "-sass"))
    loops = []
    for address, name, operands in lines:
        if name.startswith("BRA") and (target := re.search(r"0x([0-9a-f]+)", operands)):
            span = range(int(target[1], 16), int(address, 16) + 1)
            loops.append([name for at, name, _ in lines if int(at, 16) in span])
    return Counter(max((loop for loop in loops if "PRMT" in loop), key=len))


def described(binary):
    source = binary.src
    constants = {source.fn.arg_names[place]: value for (place,), value in source.constants.items()}
    usage = dict(re.findall(r"(REG|STACK):(\d+)", disassembled(binary, "-res-usage")))
    array_bytes = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", binary.asm["ptx"])))  # sine and cosine have one
    facts = {
        "name": binary.name,
        "constants": constants,
        "shared_bytes": binary.metadata.shared,
        "registers": int(usage["REG"]),
        "spilled_bytes": max(0, int(usage["STACK"]) - triton.cdiv(array_bytes, 8) * 8),
        "two_byte_loads": len(re.findall(r"ld\.global(?:\.(?!v\d)[\w:]+)*\.[bus]16\b", binary.asm["ptx"])),
        "vector_loads": len(re.findall(r"ld\.global\S*\.v[24]\.|cp\.async\S*global.*0x10", binary.asm["ptx"])),
        "least_programs": binary.least_programs,
    }
    if binary.name == "matmul" and "planes" not in constants:
        weights_a_thread = constants["COLUMNS"] * 64 / (32 * binary.metadata.num_warps)
        facts["loop"] = longest_loop(binary)
        facts["instructions_a_weight"] = round(facts["loop"].total() / weights_a_thread, 2)
    return facts


def report(case):
    model, capability, dtype, quantize = case.split(",")
    capability = int(capability)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            get_current_device=lambda: capability,  # Triton keeps each device's binaries apart
            get_current_stream=lambda _: 0,
        )
    )
    backend = CudaBackend(NoCard("no card", "meta", divmod(capability, 10), PROCESSORS[capability]), dtype)
    architecture = Architecture(COMMON | MODELS[model], model)
    base = weights_of(architecture, quantize)
    with compiling() as checked:
        run_self_check(backend, architecture, base)
    with compiling() as served:
        serve(backend, architecture, base)
    return [described(binary) | {"is_checked": key in checked} for key, binary in served.items()]


if __name__ == "__main__":
    torch.mm = lambda *_, **__: None
    GpuRows.__getitem__ = lambda *_: None
    print(json.dumps({"triton": triton.__version__, "cases": {case: report(case) for case in sys.argv[1:]}}))
