"""What the kernels compile to, for real cards and real models' shapes. It needs no card.

OLDEST_TRITON names a folder that holds the oldest Triton that the `cuda` extra allows, as `.ci/run` makes one.
"""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

LLAMA = {75: "llama-8b,75,float16,nf4", 80: "llama-8b,80,bfloat16,nf4", 90: "llama-8b,90,bfloat16,nf4"}
OTHERS = [  # only the installed Triton compiles these
    "gemma2-9b,75,float16,float16",  # the largest heads, on the cards with the least shared memory
    "gemma2-9b,80,float32,float32",
    "gemma2-9b,80,bfloat16,bfloat16",
    "qwen3-0.6b,90,bfloat16,bfloat16",  # norms of queries and keys
    "gpt2,90,bfloat16,int8",  # biases, no rotation, and an odd vocabulary
]
SHARED_BYTES = {75: 64 * 1024, 80: 99 * 1024, 90: 227 * 1024}  # the least among the cards that run such code
KERNELS = {"attend", "dequantise", "expand", "finish", "matmul", "merge", "norm", "select", "shrink", "store"}
SCALE_LOADS = {
    "matmul": 8,
    "dequantise": 4,
}  # a thread needs up to 4 float16 scales, which `matmul` loads in two places
MOST_INSTRUCTIONS_A_WEIGHT = {75: 7.5, 80: 6.5, 90: 5}  # at nf4, for one row
H100_PROCESSORS = 132


@cache
def compiled(version):
    """The binaries of each case."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    cases = list(LLAMA.values())
    if version == "installed":
        cases += OTHERS
    elif "OLDEST_TRITON" in environment:
        paths = [environment["OLDEST_TRITON"], environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    else:
        pytest.skip("OLDEST_TRITON is not set")
    command = [sys.executable, Path(__file__).with_name("compile_served.py"), *cases]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout)
    if version == "oldest":
        release = report["triton"].rpartition(".")[0]
        assert f'"triton>={release};' in Path(__file__).parents[2].joinpath("pyproject.toml").read_text()
    return report["cases"]


@pytest.fixture(params=["installed", "oldest"])
def version(request):
    return request.param


@pytest.fixture(params=LLAMA)
def card(request):
    return request.param


@pytest.fixture
def binaries(version, card):
    found = compiled(version)[LLAMA[card]]
    assert {binary["name"] for binary in found} == KERNELS
    return found


def nf4_matmuls(binaries):
    return [binary for binary in binaries if "loop" in binary]


def test_the_self_check_launches_every_binary_that_a_batch_can(version):
    for binaries in compiled(version).values():
        assert binaries and [binary for binary in binaries if not binary["is_checked"]] == []


def test_shared_memory_fits_the_card(version):
    for case, binaries in compiled(version).items():
        limit = SHARED_BYTES[int(case.split(",")[1])]
        assert binaries and [binary for binary in binaries if binary["shared_bytes"] > limit] == []


def test_no_register_is_spilled(binaries):
    assert [binary for binary in binaries if binary["spilled_bytes"]] == []


def test_loads_are_vectors(binaries):
    for binary in binaries:
        assert binary["two_byte_loads"] <= SCALE_LOADS.get(binary["name"], 0), binary
        assert binary["vector_loads"] or binary["name"] == "merge", binary  # its rows of 129 floats are not aligned


def test_nf4_is_decoded_in_registers(binaries, card):
    for binary in nf4_matmuls(binaries):
        from_memory = sum(count for name, count in binary["loop"].items() if name.startswith(("LDG.", "LDGSTS")))
        assert from_memory <= 10, binary  # a thread has at least 16 weights in each pass of the loop
    for_one_row = min(nf4_matmuls(binaries), key=lambda binary: binary["constants"]["ROWS"])
    assert for_one_row["instructions_a_weight"] < MOST_INSTRUCTIONS_A_WEIGHT[card]


def test_every_matmul_has_a_program_for_each_processor(version):
    assert min(binary["least_programs"] for binary in nf4_matmuls(compiled(version)[LLAMA[90]])) >= H100_PROCESSORS
