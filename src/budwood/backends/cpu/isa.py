"""The instruction sets that kernels are generated for: everything in which they differ."""

import ctypes
import os
import platform
import sys
from dataclasses import dataclass
from typing import Literal

from llvmlite import binding

from budwood.checkpoints.quantize import LARGEST_COARSE_LEVEL
from budwood.errors import LoadError

_MACHINE = platform.machine().lower()
HOST_FAMILY = {"amd64": "x86_64", "arm64": "aarch64"}.get(_MACHINE, _MACHINE)
# Linux tells each process what the processor has, in the bits of one word.
AT_HWCAP = 16
HWCAP_ASIMDDP = 1 << 20  # Arm's dot products


def _has_arm_dot_products() -> bool:
    if sys.platform == "darwin":
        return True  # every Mac since the M1
    read_word = ctypes.CDLL(None).getauxval
    read_word.argtypes = [ctypes.c_ulong]
    read_word.restype = ctypes.c_ulong
    return bool(read_word(AT_HWCAP) & HWCAP_ASIMDDP)


def _host_features() -> set[str]:
    """On Arm, LLVM misses dot products on a Mac, and wherever /proc/cpuinfo is hidden or describes another machine."""
    if HOST_FAMILY == "aarch64":
        return {"dotprod"} if _has_arm_dot_products() else set()
    return {feature for feature, is_present in binding.get_host_cpu_features().items() if is_present}


@dataclass(frozen=True, kw_only=True)
class Isa:
    name: str
    family: str  # of processors, as LLVM names it
    features: tuple[str, ...]  # likewise
    lanes: int  # 32-bit values in a vector
    panel_vectors: int  # vectors of outputs in a panel
    tile_rows: int  # most rows that are multiplied at once: their sums for a whole panel must fit in the registers
    dot: Literal["unsigned", "signed", "pairs", "widened"]  # how `Emitter.dot` brings four byte products to a lane
    dot_intrinsic: str = ""
    pair_intrinsic: str = ""  # adds the products of each lane's two 16-bit halves. Without it, attention is in floats.
    lookup_intrinsic: str = ""  # byte look-up in a table of 16
    prefetch_bytes: int = 4096  # how far ahead a lone row fetches quantised weights
    converts_halves: bool = True  # has instructions between float16 and float32

    @property
    def panel_width(self) -> int:
        """Outputs whose weights are stored together. It divides GROUP and PAGE_TOKENS."""
        return self.lanes * self.panel_vectors

    @property
    def weight_offset(self) -> int:
        """Added to 8-bit weights where the dot product takes them unsigned."""
        return 128 if self.dot == "unsigned" else 0

    @property
    def sums_nibbles_in_shorts(self) -> bool:
        """Where no instruction takes bytes to 32 bits, runs of 4-bit weights are summed in 16, which is faster.

        For that the levels are coarse, and a group's inputs are scaled so that no sum can overflow.
        """
        return self.dot == "pairs"

    @property
    def nibble_offset(self) -> int:
        """Like `weight_offset`, for the levels of 4-bit codes."""
        return LARGEST_COARSE_LEVEL if self.sums_nibbles_in_shorts else self.weight_offset

    def runs_here(self) -> bool:
        return self.family == HOST_FAMILY and _host_features().issuperset(self.features)


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

ISAS = (  # fastest first
    Isa(
        name="avx512-vnni",
        family="x86_64",
        features=_AVX512,
        lanes=16,
        panel_vectors=2,
        tile_rows=8,
        dot="unsigned",
        dot_intrinsic="x86.avx512.vpdpbusd.512",
        pair_intrinsic="x86.avx512.pmaddw.d.512",
        lookup_intrinsic="x86.avx512.pshuf.b.512",
    ),
    Isa(
        name="avx-vnni",
        family="x86_64",
        features=(*_AVX2, "avxvnni"),
        lanes=8,
        panel_vectors=2,
        tile_rows=4,
        dot="unsigned",
        dot_intrinsic="x86.avx512.vpdpbusd.256",
        pair_intrinsic="x86.avx2.pmadd.wd",
        lookup_intrinsic="x86.avx2.pshuf.b",
    ),
    Isa(
        name="avx2",
        family="x86_64",
        features=_AVX2,
        lanes=8,
        panel_vectors=2,
        tile_rows=4,
        dot="pairs",
        prefetch_bytes=2048,
        dot_intrinsic="x86.avx2.pmadd.ub.sw",
        pair_intrinsic="x86.avx2.pmadd.wd",
        lookup_intrinsic="x86.avx2.pshuf.b",
    ),
    Isa(
        name="arm-dot",
        family="aarch64",
        features=("dotprod",),
        lanes=4,
        panel_vectors=4,
        tile_rows=4,
        dot="signed",
        dot_intrinsic="aarch64.neon.sdot.v4i32.v16i8",
        lookup_intrinsic="aarch64.neon.tbl1.v16i8",
    ),
    Isa(
        name="portable",
        family=HOST_FAMILY,
        features=(),
        lanes=4,
        panel_vectors=4,
        tile_rows=2,
        dot="widened",
        converts_halves=False,
    ),
)


def choose_isa() -> Isa:
    """The fastest set that this machine runs, or the one that BUDWOOD_ISA names."""
    usable = {isa.name: isa for isa in ISAS if isa.runs_here()}
    name = os.environ.get("BUDWOOD_ISA") or next(iter(usable))
    if name not in usable:
        raise LoadError(f"BUDWOOD_ISA is {name!r}, but this machine runs only {', '.join(usable)}.")
    return usable[name]
