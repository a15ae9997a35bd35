"""The steps of a plan. Each picks tile sizes and a grid for the batch's Shape, and launches its kernels.

The recorder binds all arguments but the shape. Tensors are [max rows, width], of which a step uses the first rows.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from budwood.backends.cuda import adapter_kernels, attention_kernels, matmul_kernels, row_kernels
from budwood.backends.cuda.batch import DECODING_ROWS, MAX_INPUT_SPLITS, MAX_PARTS, TILE, Batch, Shape
from budwood.backends.cuda.layout import Codes, Floats
from budwood.backends.operations import Attention

ROW_PROGRAM_VALUES = 4096  # that one program of a row kernel takes
ROW_WARPS = 8  # which leaves each thread 16 of those values
STORE_PROGRAM_VALUES = 2048  # half as many, since `store` also holds each value's rotary partner
SPLIT_INPUTS = 512  # `shrink` splits a linear's inputs among programs in multiples of this
BLOCK_PROGRAMS = 16  # that share out the blocks of adapters
FINISH_COLUMNS = 1024  # that one program of `finish` takes
MAX_KEY_SPLITS = 16
MAX_TILE_KEYS = 64
MAX_TILE_SCORES = 2048  # queries times keys. With more, an A100 runs out of registers.
UNLIMITED = 2**30  # more than any position, and still safe in 32 bits


class MatmulTile(NamedTuple):
    rows: int
    columns: int


class Tuning(NamedTuple):
    matmul_tiles: tuple[MatmulTile, ...]  # a step takes the first that holds its rows, or else the last
    fused_rows: int  # with more, PyTorch's matmul is worth dequantising for
    expand_columns: int  # that one program of `expand` takes
    adapter_depth: int  # inputs that `shrink` and `expand` multiply at once
    prompt_queries: int  # that one program of `attend` takes in a prompt
    key_tile_values: int  # keys times their padded size, which must fit in shared memory
    attend_stages: int  # tiles of keys in flight


WITH_TENSOR_CORES = Tuning(
    matmul_tiles=(MatmulTile(rows=TILE, columns=128), MatmulTile(rows=64, columns=64)),
    fused_rows=128,
    expand_columns=128,
    adapter_depth=128,
    prompt_queries=64,
    key_tile_values=8192,
    attend_stages=2,
)
WITHOUT_TENSOR_CORES = Tuning(
    matmul_tiles=(MatmulTile(rows=1, columns=128), MatmulTile(rows=TILE, columns=32)),
    fused_rows=8,
    expand_columns=64,
    adapter_depth=32,
    prompt_queries=TILE,
    key_tile_values=4096,
    attend_stages=1,
)
MATMUL_STAGES = 4  # groups in flight
LEAST_SPLIT_GROUPS = 4  # a shorter split of a matmul's inputs would not fill those stages
DEQUANTISE_COLUMNS = 64


@dataclass
class Workspace:
    """What all steps share. The last three are settled only after the steps are recorded."""

    batch: Batch
    tuning: Tuning
    busy_programs: int  # enough to keep the whole card at work
    matmul_partials: torch.Tensor  # float32: a tile for each of `busy_programs`
    matmul_arrivals: torch.Tensor  # int32: a count for each of them, which is 0 between launches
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
    shape: Shape, *, space: Workspace, is_scored: bool, x: torch.Tensor, matrix: Floats | Codes, out: torch.Tensor
) -> None:
    """The base's W x."""
    row_count = shape.row_count(is_scored)
    if isinstance(matrix, Floats):
        torch.mm(x[:row_count], matrix.values.T, out=out[:row_count])
    elif row_count <= space.tuning.fused_rows:
        _multiply_codes(space, x, matrix, out, row_count)
    else:
        _multiply_dequantised(x[:row_count], matrix, out[:row_count], room=space.dequantised)


def _multiply_codes(space: Workspace, x: torch.Tensor, matrix: Codes, out: torch.Tensor, row_count: int) -> None:
    """Where the tiles are too few to keep the card busy, each one's inputs are split among programs."""
    tiles = space.tuning.matmul_tiles
    tile = next((tile for tile in tiles if row_count <= tile.rows), tiles[-1])
    column_tiles = cdiv(matrix.outputs, tile.columns)
    row_tiles = cdiv(row_count, tile.rows)
    most_splits = space.busy_programs // (column_tiles * row_tiles)
    splits = max(1, min(most_splits, matrix.groups // LEAST_SPLIT_GROUPS))
    matmul_kernels.matmul[column_tiles, row_tiles, splits](
        x=x,
        out=out,
        codes=matrix.codes,
        scales=matrix.scales,
        planes=matrix.planes,
        partials=space.matmul_partials,
        arrivals=space.matmul_arrivals,
        row_count=row_count,
        input_count=matrix.inputs,
        output_count=matrix.outputs,
        out_stride=out.stride(0),
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        num_stages=MATMUL_STAGES,
    )


def _multiply_dequantised(x: torch.Tensor, matrix: Codes, out: torch.Tensor, room: torch.Tensor) -> None:
    """As many outputs at a time as `room` holds, in whole tiles, so that every slice is aligned."""
    slice_outputs = len(room) // matrix.inputs // DEQUANTISE_COLUMNS * DEQUANTISE_COLUMNS
    for first_output in range(0, matrix.outputs, slice_outputs):
        outputs = slice(first_output, first_output + slice_outputs)
        piece = matrix.rows(outputs)
        dense = room[: piece.outputs * piece.inputs].view(piece.outputs, piece.inputs)
        matmul_kernels.dequantise[cdiv(piece.outputs, DEQUANTISE_COLUMNS), piece.groups](
            out=dense,
            codes=piece.codes,
            scales=piece.scales,
            planes=piece.planes,
            input_count=piece.inputs,
            output_count=piece.outputs,
            group_stride=matrix.outputs,
            COLUMNS=DEQUANTISE_COLUMNS,
        )
        torch.mm(x, dense.T, out=out[:, outputs])


def adapt(
    shape: Shape, *, space: Workspace, is_scored: bool, first_slot: int, x: torch.Tensor, inputs: int,
    products: torch.Tensor, part_widths: list[int], activation: str | None, out: torch.Tensor,
) -> None:  # fmt: skip
    """Each row's adapter, then the bias and the activation, on the base's `products`."""
    if not shape.has_adapters:
        return
    table = space.batch.table(is_scored)
    block_programs = min(shape.row_count(is_scored), BLOCK_PROGRAMS)
    split_inputs = inputs
    if inputs > SPLIT_INPUTS:
        split_inputs = cdiv(inputs, SPLIT_INPUTS * MAX_INPUT_SPLITS) * SPLIT_INPUTS
    splits = cdiv(inputs, split_inputs)
    grid = (splits, block_programs, len(part_widths))
    adapter_kernels.shrink[grid](
        rows=table,
        first_slot=first_slot,
        x=x,
        input_count=inputs,
        split_inputs=split_inputs,
        DEPTH=space.tuning.adapter_depth,
    )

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
        input_count=inputs,
        first_width=first_width,
        second_width=second_width,
        third_width=third_width,
        splits=splits,
        COLUMNS=columns,
        DEPTH=space.tuning.adapter_depth,
        ACTIVATION=activation,
        GATED=activation is not None and second_width > 0,
        num_stages=1,
    )


def finish(
    shape: Shape, *, is_scored: bool, products: torch.Tensor, bias: torch.Tensor | None, activation: str | None,
    out: torch.Tensor,
) -> None:  # fmt: skip
    """The bias and the activation, in a batch for which `adapt` does nothing."""
    if shape.has_adapters:
        return
    width = out.shape[1]
    adapter_kernels.finish[cdiv(width, FINISH_COLUMNS), shape.row_count(is_scored)](
        products=products,
        bias=bias,
        out=out,
        STRIDE=products.shape[1],
        WIDTH=width,
        COLUMNS=FINISH_COLUMNS,
        ACTIVATION=activation,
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
        page_stride=space.page_values,
        HEADS=attention.heads,
        KV_HEADS=attention.kv_heads,
        SIZE=attention.head_size,
        PADDED=padded_size,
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
    splits = _key_splits(shape.rows * attention.kv_heads, space.busy_programs) if shape.rows <= DECODING_ROWS else 1
    block_queries = space.batch.queries_a_block(shape.rows)
    fitting_keys = min(space.tuning.key_tile_values // padded_size, MAX_TILE_SCORES // block_queries)
    grid = (shape.query_blocks, attention.kv_heads, splits)
    attention_kernels.attend[grid](
        rows=table,
        queries=queries,
        kv=space.pages[:, layer_offset:],
        out=out,
        partials=partials if splits > 1 else None,
        scale=float(attention.scale),
        page_stride=space.page_values,
        window_tokens=min(attention.window or UNLIMITED, UNLIMITED),
        HEADS=attention.heads,
        KV_HEADS=attention.kv_heads,
        SIZE=attention.head_size,
        PADDED=padded_size,
        SOFT_CAP=attention.soft_cap or None,
        QUERIES=block_queries,
        KEYS=min(max(TILE, fitting_keys), MAX_TILE_KEYS),
        num_stages=space.tuning.attend_stages,
    )
    if splits > 1:
        attention_kernels.merge[(shape.rows * attention.heads,)](
            rows=table,
            partials=partials,
            out=out,
            splits=splits,
            HEADS=attention.heads,
            SIZE=attention.head_size,
            PADDED=padded_size,
            MAX_SPLITS=MAX_KEY_SPLITS,
        )
