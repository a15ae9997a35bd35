"""Turns the decoder's operations into launches over fixed buffers, so that a step allocates next to nothing."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter

import torch
from triton import JITFunction, cdiv, next_power_of_2

from budwood.backends.cuda import adapter_kernels, attention_kernels, matmul_kernels, row_kernels
from budwood.backends.cuda.batch import MAX_SPLITS, TILE, Batch, Shape
from budwood.backends.cuda.card import Card
from budwood.backends.cuda.layout import CardMatrix, upload_matrix
from budwood.backends.interface import PAGE_TOKENS, Attention, Linear, Norm
from budwood.backends.sites import Sites

PROGRAM_VALUES = 4096  # that one program of a row kernel takes
DENSE_WEIGHTS = 2**25  # dequantised at once
BLOCK_LANES = 16  # programs that share out the blocks of adapters
MAX_KEY_SPLITS = 16
UNLIMITED = 2**30


@dataclass(eq=False)
class Buffer:
    values: torch.Tensor  # [max rows, width]
    is_scored: bool


def _count(shape: Shape, is_scored: bool) -> int:
    return shape.scored if is_scored else shape.rows


class Recorder:
    """A step holds tensors and never a Buffer, whose memory is used again once the decoder has dropped it."""

    def __init__(self, card: Card, dtype: torch.dtype, max_rows: int) -> None:
        self.card, self.dtype, self.max_rows = card, dtype, max_rows
        self._tensor_cores = card.is_modern and dtype != torch.float32  # without them, tiles must be smaller
        self.batch = Batch(card, max_rows, 64 if self._tensor_cores else TILE)
        self.steps: list[Callable[[Shape], None]] = []
        self.sites = Sites()
        self.page_values = 0
        self.pages = card.zeros(0, 0, dtype=dtype)
        self._fused_rows = 128 if self._tensor_cores else 8  # with more, PyTorch's matmul is worth dequantising for
        self._dense = card.zeros(0, dtype=dtype)
        self._spare: dict[tuple[int, torch.dtype], list[torch.Tensor]] = defaultdict(list)

    def _buffer(self, width: int, is_scored: bool, dtype: torch.dtype | None = None) -> Buffer:
        spare = self._spare[width, dtype or self.dtype]
        values = spare.pop() if spare else self.card.zeros(self.max_rows, width, dtype=dtype or self.dtype)
        buffer = Buffer(values, is_scored)
        weakref.finalize(buffer, spare.append, values)
        return buffer

    def _rows(self, is_scored: bool) -> torch.Tensor:
        return self.batch.scored_rows if is_scored else self.batch.all_rows

    def _for_rows(self, kernel: JITFunction, out: Buffer, *arguments: object, **constants: object) -> None:
        width, is_scored = out.values.shape[1], out.is_scored
        padded = next_power_of_2(width)
        rows = max(1, PROGRAM_VALUES // padded)
        arguments = self._rows(is_scored), *arguments
        constants |= {"WIDTH": width, "PADDED": padded, "ROWS": rows, "num_warps": 8}
        self.steps.append(lambda shape: kernel[(cdiv(_count(shape, is_scored), rows),)](*arguments, **constants))

    def inputs(self, width: int) -> Buffer:
        self.input = self._buffer(width, False, torch.float32)
        return self.input

    def scored(self, x: Buffer) -> Buffer:
        out = self._buffer(x.values.shape[1], True, x.values.dtype)
        self._for_rows(row_kernels.select, out, x.values, out.values)
        return out

    def norm(self, x: Buffer, norm: Norm, add: Buffer | None = None) -> Buffer:
        out = self._buffer(x.values.shape[1], x.is_scored)
        arguments = self.sites.add(norm), x.values, add.values if add else None, out.values, norm.epsilon
        self._for_rows(row_kernels.norm, out, *arguments, CENTRED=norm.centred)
        return out

    def linear(self, x: Buffer, linear: Linear, activation: str | None = None) -> Buffer:
        widths, is_scored, inputs = [part.outputs for part in linear.parts], x.is_scored, linear.inputs
        if x.values.dtype != self.dtype:
            wide, x = x.values, self._buffer(inputs, is_scored)
            self.steps.append(partial(lambda narrow, _: narrow.copy_(wide), x.values))
        products, end = self._buffer(sum(widths), is_scored), 0
        for _, parts in groupby(linear.parts, attrgetter("kind")):
            matrix = upload_matrix(self.card, list(parts), inputs, self.dtype)
            columns = products.values[:, end : (end := end + len(matrix.values))]
            self.steps.append(partial(self._multiply, x.values, matrix, columns, is_scored))
            if matrix.scales is not None and (size := min(DENSE_WEIGHTS, inputs * end)) > len(self._dense):
                self._dense = self.card.zeros(size, dtype=self.dtype)
        out = self._buffer(widths[0], is_scored) if activation else products
        length = cdiv(inputs, 512 * MAX_SPLITS) * 512 if inputs > 512 else inputs
        start, splits = (self._rows(is_scored), self.sites.add(linear), x.values), cdiv(inputs, length)
        rest = products.values, out.values, inputs, *[*widths, 0, 0][:3], splits

        def adapt(shape: Shape) -> None:
            lanes, columns = min(_count(shape, is_scored), BLOCK_LANES), 128 if self._tensor_cores else 64
            adapter_kernels.shrink[splits, lanes, len(widths)](*start, inputs, length)
            grid = cdiv(max(widths), columns), lanes, 1 if activation else len(widths)
            adapter_kernels.expand[grid](*start, *rest, columns, activation, num_stages=1)

        self.steps.append(adapt)
        return out

    def _multiply(self, x: torch.Tensor, matrix: CardMatrix, out: torch.Tensor, is_scored: bool, shape: Shape) -> None:
        count, inputs, outputs = _count(shape, is_scored), matrix.inputs, len(matrix.values)
        if matrix.scales is None:
            torch.mm(x[:count], matrix.values.T, out=out[:count])
        elif count <= self._fused_rows:
            rows, columns, depth = (1, 16, 512) if count == 1 else (TILE, 32, 128) if count <= TILE else (64, 64, 64)
            grid, depth = (cdiv(outputs, columns), cdiv(count, rows)), min(depth, max(64, next_power_of_2(inputs)))
            matmul_kernels.matmul[grid](
                x, out, *matrix[1:], count, inputs, outputs, out.stride(0), rows, columns, depth, num_stages=2
            )
        else:
            step = min(outputs, len(self._dense) // inputs)
            for start in range(0, outputs, step):
                some, size = matrix.rows(slice(start, start + step)), min(step, outputs - start)
                dense, grid = self._dense[: size * inputs].view(size, inputs), (cdiv(size, 32), cdiv(inputs, 128))
                matmul_kernels.dequantise[grid](dense, *some[1:], size, inputs, 32, 128)
                torch.mm(x[:count], dense.T, out=out[:count, start : start + size])

    def attention(self, qkv: Buffer, attention: Attention) -> Buffer:
        heads, kv_heads, size, rotary = attention.heads, attention.kv_heads, attention.head_size, attention.rotary
        self.batch.group = group = heads // kv_heads
        offset, self.page_values = self.page_values, self.page_values + 2 * kv_heads * PAGE_TOKENS * size
        rows, padded, busy = self.batch.all_rows, max(TILE, next_power_of_2(size)), 2 * self.card.processors
        buffers = [self._buffer(heads * size, False) for _ in range(2)]
        buffers.append(self._buffer(cdiv(busy * group * (size + 1), self.max_rows), False, torch.float32))
        given, out, queries, partials = qkv.values, *(buffer.values for buffer in buffers)
        frequencies, magnitude = (self.card.upload(rotary.frequencies), rotary.magnitude) if rotary else (None, 1.0)
        norms = self.sites.add(attention.query_norm), self.sites.add(attention.key_norm)
        epsilon, vectors = attention.key_norm.epsilon if attention.key_norm else 0.0, max(1, 2048 // padded)
        window, keys = min(attention.window or UNLIMITED, UNLIMITED), (8192 if self._tensor_cores else 4096) // padded

        def attend(shape: Shape) -> None:
            kv, sizes = self.pages[:, offset:], (heads, kv_heads, size, padded, self.page_values)
            attention_kernels.store[(cdiv(shape.rows * (heads + 2 * kv_heads), vectors),)](
                rows, given, queries, kv, frequencies, float(magnitude), *norms, epsilon, *sizes,
                len(rotary.frequencies) if rotary else 0, attention.key_norm is not None, vectors,
            )  # fmt: skip
            splits = min(MAX_KEY_SPLITS, 1 << max(0, (busy // (shape.rows * kv_heads)).bit_length() - 1))
            attention_kernels.attend[shape.query_blocks, kv_heads, splits](
                rows, queries, kv, out, partials if splits > 1 else None, float(attention.scale), *sizes, window,
                attention.soft_cap or None, self.batch.queries_a_block(shape.rows), min(max(TILE, keys), 64),
                num_stages=2 if self._tensor_cores else 1,
            )  # fmt: skip
            if splits > 1:
                attention_kernels.merge[(shape.rows * heads,)](rows, partials, out, heads, size, padded, splits)

        self.steps.append(attend)
        return buffers[0]
