"""The base's matmul over 4-bit and 8-bit codes. `codes`, `scales` and `levels` are those of a `layout.GpuMatrix`."""

import triton
import triton.language as tl

from budwood.backends.cuda.records import dot
from budwood.checkpoints import quantize

GROUP = tl.constexpr(quantize.GROUP)
INT8_LEVEL = tl.constexpr(1 / quantize.INT8.units)


@triton.jit
def _weights(
    codes: tl.tensor, scales: tl.tensor, levels: tl.tensor, outputs: tl.tensor, first_input: tl.tensor,
    INPUTS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """float32 [outputs, DEPTH]. It is 0 past the last group."""
    group_count: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    padded_inputs: tl.constexpr = group_count * GROUP
    rows = outputs.to(tl.int64)[:, None]
    if levels is None:
        columns = first_input + tl.arange(0, DEPTH)[None, :]
        values = tl.load(codes + rows * padded_inputs + columns, mask=columns < padded_inputs, other=0).to(tl.float32)
        values *= INT8_LEVEL
    else:
        row_bytes: tl.constexpr = padded_inputs // 2
        columns = first_input // 2 + tl.arange(0, DEPTH // 2)[None, :]
        pairs = tl.load(codes + rows * row_bytes + columns, mask=columns < row_bytes, other=0).to(tl.int32)
        even = tl.load(levels + (pairs & 15))
        odd = tl.load(levels + (pairs >> 4))
        values = tl.interleave(even, odd)
    group = first_input // GROUP + tl.arange(0, DEPTH // GROUP)[None, :]
    scale = tl.load(scales + rows * group_count + group, mask=group < group_count, other=0).to(tl.float32)
    values = tl.reshape(values, (outputs.shape[0], DEPTH // GROUP, GROUP)) * scale[:, :, None]
    return tl.reshape(values, (outputs.shape[0], DEPTH))


@triton.jit(do_not_specialize=["row_count"])
def matmul(
    x: tl.tensor, out: tl.tensor, codes: tl.tensor, scales: tl.tensor, levels: tl.tensor, row_count: tl.tensor,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, OUT_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program makes [ROWS, COLUMNS] of `out`. With one row it multiplies without the tensor cores."""
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    outputs = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((COLUMNS, DEPTH) if ROWS == 1 else (ROWS, COLUMNS), tl.float32)
    for first_input in range(0, INPUTS, DEPTH):
        inputs = first_input + tl.arange(0, DEPTH)[None, :]
        values = tl.load(x + rows * INPUTS + inputs, mask=(rows < row_count) & (inputs < INPUTS), other=0)
        weights = _weights(codes, scales, levels, tl.minimum(outputs, OUTPUTS - 1), first_input, INPUTS, DEPTH)
        if ROWS == 1:
            sums += weights * values.to(tl.float32)
        else:
            sums = dot(values, tl.trans(weights.to(values.dtype)), sums)
    result = tl.sum(sums, axis=1)[None, :] if ROWS == 1 else sums
    tl.store(out + rows * OUT_STRIDE + outputs[None, :], result, mask=(rows < row_count) & (outputs[None, :] < OUTPUTS))


@triton.jit(do_not_specialize=["output_count"])
def dequantise(
    out: tl.tensor, codes: tl.tensor, scales: tl.tensor, levels: tl.tensor, output_count: tl.tensor,
    INPUTS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program makes [COLUMNS, DEPTH] of `out`, which is [output_count, INPUTS]."""
    outputs = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    first_input = tl.program_id(1) * DEPTH
    inputs = first_input + tl.arange(0, DEPTH)[None, :]
    weights = _weights(codes, scales, levels, tl.minimum(outputs, output_count - 1), first_input, INPUTS, DEPTH)
    targets = out + outputs[:, None] * INPUTS + inputs
    tl.store(targets, weights, mask=(outputs[:, None] < output_count) & (inputs < INPUTS))
