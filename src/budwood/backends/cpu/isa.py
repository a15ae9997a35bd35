"""The instruction sets that kernels are generated for: everything in which they differ."""

import os
import platform
from dataclasses import dataclass

from llvmlite import binding

from budwood.errors import LoadError

HOST_FAMILY = {"amd64": "x86_64", "arm64": "aarch64"}.get(platform.machine().lower(), platform.machine().lower())


@dataclass(frozen=True)
class Isa:
    name: str
    family: str
    features: tuple[str, ...]
    lanes: int  # 32-bit values in a vector
    vectors: int  # vectors of outputs in a tile
    rows: int  # most rows in a tile; with `vectors`, what fits in the registers
    dot: str  # how four byte products reach a lane: unsigned, pairs, signed or widened
    dot_intrinsic: str = ""
    lookup_intrinsic: str = ""  # byte look-up in a table of 16
    converts_halves: bool = True

    @property
    def panel(self) -> int:
        """Outputs whose weights are stored together."""
        return self.lanes * self.vectors

    @property
    def weight_offset(self) -> int:
        """Added to 8-bit weights where the dot product takes them unsigned."""
        return 128 if self.dot == "unsigned" else 0

    def runs_here(self) -> bool:
        if self.family != HOST_FAMILY:
            return False
        host = binding.get_host_cpu_features()
        return all(host.get(feature) for feature in self.features)


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni")

ISAS = (  # fastest first
    Isa("avx512-vnni", "x86_64", _AVX512, 16, 2, 8, "unsigned", "x86.avx512.vpdpbusd.512", "x86.avx512.pshuf.b.512"),
    Isa("avx-vnni", "x86_64", (*_AVX2, "avxvnni"), 8, 2, 4, "unsigned", "x86.avx512.vpdpbusd.256", "x86.avx2.pshuf.b"),
    Isa("avx2", "x86_64", _AVX2, 8, 2, 4, "pairs", "x86.avx2.pmadd.ub.sw", "x86.avx2.pshuf.b"),
    Isa("arm-dot", "aarch64", ("dotprod",), 4, 4, 4, "signed", "aarch64.neon.sdot.v4i32.v16i8",
        "aarch64.neon.tbl1.v16i8"),
    Isa("portable", HOST_FAMILY, (), 4, 4, 2, "widened", converts_halves=False),
)  # fmt: skip


def choose_isa() -> Isa:
    """The fastest set that this machine runs, or the one that BUDWOOD_ISA names."""
    usable = {isa.name: isa for isa in ISAS if isa.runs_here()}
    name = os.environ.get("BUDWOOD_ISA") or next(iter(usable))
    if name not in usable:
        raise LoadError(f"BUDWOOD_ISA is {name!r}, but this machine runs only {', '.join(usable)}.")
    return usable[name]
