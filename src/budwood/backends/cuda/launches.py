"""The steps of a plan. Each picks tile sizes and a grid for the batch's Shape, and launches its kernels.

The recorder binds all arguments but the shape. Tensors are [max rows, width], of which a step uses the first rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from budwood.backends.cuda import adapter_kernels, attention_kernels, matmul_kernels, row_kernels
from budwood.backends.cuda.batch import MAX_INPUT_SPLITS, MAX_PARTS, TILE, Batch, Shape
from budwood.backends.cuda.layout import GpuMatrix
from budwood.backends.operations import Attention
from budwood.checkpoints.quantize import GROUP

ROW_PROGRAM_VALUES = 4096  # that one program of a row kernel takes
ROW_WARPS = 8  # which leaves each thread 16 of those values
STORE_PROGRAM_VALUES = 2048  # half as many, since `store` also holds each value's rotary partner
SPLIT_INPUTS = 512  # `shrink` splits a linear's inputs among programs in multiples of this
BLOCK_PROGRAMS = 16  # that share out the blocks of adapters
MAX_KEY_SPLITS = 16
MAX_TILE_KEYS = 64
UNLIMITED = 2**30  # more than any position, and still safe in 32 bits


class Tuning(NamedTuple):
    fused_rows: int  # with more, PyTorch's matmul is worth dequantising for
    expand_columns: int  # that one program of `expand` takes
    prompt_queries: int  # that one program of `attend` takes in a prompt
    key_tile_values: int  # keys times their padded size, which must fit in shared memory
    attend_stages: int  # tiles of keys in flight


WITH_TENSOR_CORES = Tuning(fused_rows=128, expand_columns=128, prompt_queries=64, key_tile_values=8192, attend_stages=2)
WITHOUT_TENSOR_CORES = Tuning(
    fused_rows=8, expand_columns=64, prompt_queries=TILE, key_tile_values=4096, attend_stages=1
)


class MatmulTile(NamedTuple):
    rows: int
    columns: int
    depth: int  # inputs at a time


ONE_ROW_TILE = MatmulTile(rows=1, columns=16, depth=512)
FEW_ROWS_TILE = MatmulTile(rows=TILE, columns=32, depth=128)
MANY_ROWS_TILE = MatmulTile(rows=64, columns=64, depth=64)
DEQUANTISE_COLUMNS = 32
DEQUANTISE_DEPTH = 128


@dataclass
class Workspace:
    """What all steps share. The last three are settled only after the steps are recorded."""

    batch: Batch
    tuning: Tuning
    busy_programs: int  # enough to keep the whole card at work
    dequantised: torch.Tensor  # flat: room for a slice of a matrix
    pages: torch.Tensor  # [pages, page_values]
    page_values: int = 0


def narrow(shape: Shape, *, x: torch.Tensor, out: torch.Tensor) -> None:
    out.copy_(x)


def _rows_per_program(padded_width: int) -> int:
    return max(1, ROW_PROGRAM_VALUES // padded_width)


def select(shape: Shape, *, space: Workspace, x: torch.Tensor, out: torch.Tensor) -> None:
    width = out.shape[1]
    padded_width = next_power_of_2(width)
    program_rows = _rows_per_program(padded_width)
    grid = (cdiv(shape.scored_rows, program_rows),)
    row_kernels.select[grid](
        rows=space.batch.table(is_scored=True),
        x=x,
        out=out,
        WIDTH=width,
        PADDED=padded_width,
        ROWS=program_rows,
        num_warps=ROW_WARPS,
    )


def norm(
    shape: Shape, *, space: Workspace, is_scored: bool, slot: int, x: torch.Tensor, add: torch.Tensor | None,
    out: torch.Tensor, epsilon: float, centred: bool,
) -> None:  # fmt: skip
    width = out.shape[1]
    padded_width = next_power_of_2(width)
    program_rows = _rows_per_program(padded_width)
    grid = (cdiv(shape.row_count(is_scored), program_rows),)
    row_kernels.norm[grid](
        rows=space.batch.table(is_scored),
        slot=slot,
        x=x,
        add=add,
        out=out,
        epsilon=epsilon,
        WIDTH=width,
        PADDED=padded_width,
        ROWS=program_rows,
        CENTRED=centred,
        num_warps=ROW_WARPS,
    )


def multiply(
    shape: Shape, *, space: Workspace, is_scored: bool, x: torch.Tensor, matrix: GpuMatrix, out: torch.Tensor
) -> None:
    """The base's W x."""
    row_count = shape.row_count(is_scored)
    if matrix.scales is None:
        torch.mm(x[:row_count], matrix.values.T, out=out[:row_count])
    elif row_count <= space.tuning.fused_rows:
        _multiply_codes(x, matrix, out, row_count)
    else:
        _multiply_dequantised(x[:row_count], matrix, out[:row_count], room=space.dequantised)


def _multiply_codes(x: torch.Tensor, matrix: GpuMatrix, out: torch.Tensor, row_count: int) -> None:
    tile = next((small for small in (ONE_ROW_TILE, FEW_ROWS_TILE) if row_count <= small.rows), MANY_ROWS_TILE)
    grid = (cdiv(matrix.outputs, tile.columns), cdiv(row_count, tile.rows))
    matmul_kernels.matmul[grid](
        x=x,
        out=out,
        codes=matrix.values,
        scales=matrix.scales,
        levels=matrix.levels,
        row_count=row_count,
        INPUTS=matrix.inputs,
        OUTPUTS=matrix.outputs,
        OUT_STRIDE=out.stride(0),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=min(tile.depth, max(GROUP, next_power_of_2(matrix.inputs))),
        num_stages=2,
    )


def _multiply_dequantised(x: torch.Tensor, matrix: GpuMatrix, out: torch.Tensor, room: torch.Tensor) -> None:
    """As many outputs at a time as `room` holds."""
    slice_outputs = min(matrix.outputs, len(room) // matrix.inputs)
    for first_output in range(0, matrix.outputs, slice_outputs):
        outputs = slice(first_output, first_output + slice_outputs)
        piece = matrix.rows(outputs)
        dense = room[: piece.outputs * piece.inputs].view(piece.outputs, piece.inputs)
        grid = (cdiv(piece.outputs, DEQUANTISE_COLUMNS), cdiv(piece.inputs, DEQUANTISE_DEPTH))
        matmul_kernels.dequantise[grid](
            out=dense,
            codes=piece.values,
            scales=piece.scales,
            levels=piece.levels,
            output_count=piece.outputs,
            INPUTS=piece.inputs,
            COLUMNS=DEQUANTISE_COLUMNS,
            DEPTH=DEQUANTISE_DEPTH,
        )
        torch.mm(x, dense.T, out=out[:, outputs])


def adapt(
    shape: Shape, *, space: Workspace, is_scored: bool, first_slot: int, x: torch.Tensor, inputs: int,
    products: torch.Tensor, part_widths: list[int], activation: str | None, out: torch.Tensor,
) -> None:  # fmt: skip
    """Each row's adapter, then the bias and the activation, on the base's `products`."""
    table = space.batch.table(is_scored)
    block_programs = min(shape.row_count(is_scored), BLOCK_PROGRAMS)
    split_inputs = inputs
    if inputs > SPLIT_INPUTS:
        split_inputs = cdiv(inputs, SPLIT_INPUTS * MAX_INPUT_SPLITS) * SPLIT_INPUTS
    splits = cdiv(inputs, split_inputs)
    grid = (splits, block_programs, len(part_widths))
    adapter_kernels.shrink[grid](rows=table, first_slot=first_slot, x=x, INPUTS=inputs, SPLIT_INPUTS=split_inputs)

    absent_parts = MAX_PARTS - len(part_widths)
    first_width, second_width, third_width = part_widths + [0] * absent_parts
    columns = space.tuning.expand_columns
    grid = (cdiv(max(part_widths), columns), block_programs, 1 if activation else len(part_widths))
    adapter_kernels.expand[grid](
        rows=table,
        first_slot=first_slot,
        x=x,
        products=products,
        out=out,
        INPUTS=inputs,
        FIRST_WIDTH=first_width,
        SECOND_WIDTH=second_width,
        THIRD_WIDTH=third_width,
        SPLITS=splits,
        COLUMNS=columns,
        ACTIVATION=activation,
        num_stages=1,
    )


def _padded_size(attention: Attention) -> int:
    return max(TILE, next_power_of_2(attention.head_size))


def store(
    shape: Shape, *, space: Workspace, attention: Attention, layer_offset: int, qkv: torch.Tensor,
    queries: torch.Tensor, frequencies: torch.Tensor | None, query_norm_slot: int, key_norm_slot: int,
) -> None:  # fmt: skip
    """`layer_offset` counts the values before this layer's in a page."""
    padded_size = _padded_size(attention)
    program_vectors = max(1, STORE_PROGRAM_VALUES // padded_size)
    vectors = shape.rows * (attention.heads + 2 * attention.kv_heads)
    rotary = attention.rotary
    grid = (cdiv(vectors, program_vectors),)
    attention_kernels.store[grid](
        rows=space.batch.table(is_scored=False),
        qkv=qkv,
        queries=queries,
        kv=space.pages[:, layer_offset:],
        frequencies=frequencies,
        magnitude=float(rotary.magnitude) if rotary else 1.0,
        query_norm_slot=query_norm_slot,
        key_norm_slot=key_norm_slot,
        epsilon=attention.key_norm.epsilon if attention.key_norm else 0.0,
        HEADS=attention.heads,
        KV_HEADS=attention.kv_heads,
        SIZE=attention.head_size,
        PADDED=padded_size,
        PAGE_STRIDE=space.page_values,
        ROTARY_PAIRS=len(rotary.frequencies) if rotary else 0,
        NORMED=attention.key_norm is not None,
        VECTORS=program_vectors,
    )


def _key_splits(programs: int, busy_programs: int) -> int:
    """The largest power of two by which `programs` can be multiplied without exceeding `busy_programs`."""
    room = max(1, busy_programs // programs)
    return min(MAX_KEY_SPLITS, 2 ** (room.bit_length() - 1))


def attend(
    shape: Shape, *, space: Workspace, attention: Attention, layer_offset: int, queries: torch.Tensor,
    partials: torch.Tensor, out: torch.Tensor,
) -> None:  # fmt: skip
    """With few rows, each sequence's keys are split among programs, whose `partials` are then merged."""
    table = space.batch.table(is_scored=False)
    padded_size = _padded_size(attention)
    splits = _key_splits(shape.rows * attention.kv_heads, space.busy_programs)
    fitting_keys = space.tuning.key_tile_values // padded_size
    grid = (shape.query_blocks, attention.kv_heads, splits)
    attention_kernels.attend[grid](
        rows=table,
        queries=queries,
        kv=space.pages[:, layer_offset:],
        out=out,
        partials=partials if splits > 1 else None,
        scale=float(attention.scale),
        HEADS=attention.heads,
        KV_HEADS=attention.kv_heads,
        SIZE=attention.head_size,
        PADDED=padded_size,
        PAGE_STRIDE=space.page_values,
        WINDOW_TOKENS=min(attention.window or UNLIMITED, UNLIMITED),
        SOFT_CAP=attention.soft_cap or None,
        QUERIES=space.batch.queries_a_block(shape.rows),
        KEYS=min(max(TILE, fitting_keys), MAX_TILE_KEYS),
        num_stages=space.tuning.attend_stages,
    )
    if splits > 1:
        attention_kernels.merge[(shape.rows * attention.heads,)](
            rows=table,
            partials=partials,
            out=out,
            HEADS=attention.heads,
            SIZE=attention.head_size,
            PADDED=padded_size,
            SPLITS=splits,
        )
