"""The compiled kernels. They are cached as machine code, so that later starts need not even import Numba."""

import logging
import subprocess
import sys
from functools import cache
from importlib.metadata import version
from pathlib import Path

import llvmlite
from llvmlite import binding

from budwood import cache as disk
from budwood.backends import interface
from budwood.backends.cpu.constants import symbol_of
from budwood.backends.cpu.isa import HOST_FAMILY, Isa
from budwood.checkpoints.quantize import GROUP, INT4, LARGEST_COARSE_LEVEL

log = logging.getLogger("budwood")


def triple_of(isa: Isa) -> str:
    """The processor and the system, which decides the format of the object file."""
    return binding.get_process_triple() if isa.family == HOST_FAMILY else f"{isa.family}-unknown-linux-gnu"


def target_machine(isa: Isa) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    baseline = "x86-64-v2" if isa.family == "x86_64" else "generic"  # NumPy needs as much
    features = [f"+{feature}" for feature in isa.features]
    if isa.family == "x86_64":
        features.append("-slow-unaligned-mem-32")  # the baseline would load each vector in two halves
        features.append("+fast-dpwssd")  # and would split VNNI's 16-bit dot product into a multiply and an add
    target = binding.Target.from_triple(triple_of(isa))
    return target.create_target_machine(cpu=baseline, features=",".join(features), opt=3, jit=True)


def compile_apart(isa: Isa) -> bytes:
    """In a process of its own, which takes the compiler's memory away with it."""
    log.info("Compiling the %s kernels. This happens once.", isa.name)
    command = [sys.executable, "-P", "-m", "budwood.backends.cpu.compiler", isa.name]
    done = subprocess.run(command, capture_output=True, check=False)  # captured, so that Ctrl-C prints nothing
    if done.returncode:
        raise RuntimeError(f"The {isa.name} kernels did not compile:\n{done.stderr.decode(errors='replace')}")
    return done.stdout


@cache
def _library(isa: Isa) -> binding.ExecutionEngine:
    sources = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    constants = (GROUP, INT4.levels, LARGEST_COARSE_LEVEL, interface.PAGE_TOKENS)  # those from other folders
    key = disk.digest(isa, llvmlite.__version__, version("numba"), triple_of(isa), constants, sources)
    code = disk.blob("kernels", key, lambda: compile_apart(isa))
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), target_machine(isa))
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


@cache
def kernel_address(isa: Isa, name: str) -> int:
    return _library(isa).get_function_address(symbol_of(name))
