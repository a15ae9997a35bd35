"""What a thread does between two looks at a counter."""

from __future__ import annotations

from llvmlite import ir

from budwood.backends.cpu.emitter import I32, Emitter

ARM_FULL_BARRIER = 15


def pause(e: Emitter) -> None:
    """Tells the core that this is a spin, which saves power and leaves its units to the other hyperthread."""
    if e.isa.family == "x86_64":
        e.intrinsic("x86.sse2.pause", ir.VoidType())
    elif e.isa.family == "aarch64":  # its `yield` takes no time, while this barrier waits about as long as `pause`
        e.intrinsic("aarch64.isb", ir.VoidType(), e.constant(ARM_FULL_BARRIER, I32))


TILES = (pause,)
