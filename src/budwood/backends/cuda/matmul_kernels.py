"""The base's matmul over 4-bit and 8-bit codes."""

import triton
import triton.language as tl

from budwood.backends.cuda.records import dot
from budwood.checkpoints import quantize

GROUP = tl.constexpr(quantize.GROUP)


@triton.jit
def _weights(
    codes: tl.tensor, scales: tl.tensor, levels: tl.tensor, outputs: tl.tensor, start: tl.tensor,
    INPUTS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 [outputs, DEPTH], from the input `start` on. It is 0 past the last group."""
    groups: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    rows = outputs.to(tl.int64)[:, None]
    if levels is None:
        columns = start + tl.arange(0, DEPTH)[None, :]
        values = tl.load(codes + rows * (groups * GROUP) + columns, columns < groups * GROUP, 0).to(tl.float32)
        values *= 1 / 127
    else:
        columns = start // 2 + tl.arange(0, DEPTH // 2)[None, :]
        pairs = tl.load(codes + rows * (groups * GROUP // 2) + columns, columns < groups * GROUP // 2, 0).to(tl.int32)
        values = tl.interleave(tl.load(levels + (pairs & 15)), tl.load(levels + (pairs >> 4)))
    group = start // GROUP + tl.arange(0, DEPTH // GROUP)[None, :]
    scale = tl.load(scales + rows * groups + group, group < groups, 0).to(tl.float32)
    values = tl.reshape(values, (outputs.shape[0], DEPTH // GROUP, GROUP)) * scale[:, :, None]
    return tl.reshape(values, (outputs.shape[0], DEPTH))


@triton.jit(do_not_specialize=["count"])
def matmul(
    x: tl.tensor, out: tl.tensor, codes: tl.tensor, scales: tl.tensor, levels: tl.tensor, count: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, STRIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program makes [ROWS, COLUMNS] of `out`. With one row it multiplies without the tensor cores."""
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    outputs = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((COLUMNS, DEPTH) if ROWS == 1 else (ROWS, COLUMNS), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        inputs = start + tl.arange(0, DEPTH)[None, :]
        values = tl.load(x + rows * INPUTS + inputs, (rows < count) & (inputs < INPUTS), 0)
        weights = _weights(codes, scales, levels, tl.minimum(outputs, OUTPUTS - 1), start, INPUTS, DEPTH)
        if ROWS == 1:
            sums += weights * values.to(tl.float32)
        else:
            sums = dot(values, tl.trans(weights.to(values.dtype)), sums)
    result = tl.sum(sums, 1)[None, :] if ROWS == 1 else sums
    tl.store(out + rows * STRIDE + outputs[None, :], result, (rows < count) & (outputs[None, :] < OUTPUTS))


@triton.jit(do_not_specialize=["count"])
def dequantise(
    out: tl.tensor, codes: tl.tensor, scales: tl.tensor, levels: tl.tensor, count: tl.tensor,
    INPUTS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """The first `count` rows of a matrix."""
    outputs, start = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1) * DEPTH
    inputs = start + tl.arange(0, DEPTH)[None, :]
    weights = _weights(codes, scales, levels, tl.minimum(outputs, count - 1), start, INPUTS, DEPTH)
    tl.store(out + outputs[:, None] * INPUTS + inputs, weights, (outputs[:, None] < count) & (inputs < INPUTS))
