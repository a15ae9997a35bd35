"""Turns the decoder's operations into steps over fixed buffers, so that a run allocates next to nothing."""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from operator import attrgetter

import numpy as np
import torch
from triton import cdiv

from budwood.backends.cuda import launches
from budwood.backends.cuda.batch import Batch
from budwood.backends.cuda.gpu import Gpu
from budwood.backends.cuda.graphs import Step
from budwood.backends.cuda.layout import Codes, upload_matrix
from budwood.backends.interface import PAGE_TOKENS, Patch
from budwood.backends.operations import Attention, Linear, Norm, Operations
from budwood.backends.sites import Sites

DEQUANTISED_WEIGHTS = 2**25  # the most at once: 64 MB in 16 bits
PROGRAMS_A_PROCESSOR = 2  # so that one computes while the other waits for memory


@dataclass(eq=False)
class Buffer:
    """What the decoder holds as a Tensor."""

    values: torch.Tensor  # [max rows, width]
    is_scored: bool  # it has only the scored rows

    @property
    def width(self) -> int:
        return self.values.shape[1]


class Recorder(Operations):
    """A step holds tensors and never a Buffer, whose memory is used again once the decoder has dropped it."""

    def __init__(self, gpu: Gpu, dtype: torch.dtype, base: Patch, max_rows: int) -> None:
        self._base = base
        self.gpu = gpu
        self.dtype = dtype
        self.max_rows = max_rows
        uses_tensor_cores = gpu.is_modern and dtype != torch.float32
        tuning = launches.WITH_TENSOR_CORES if uses_tensor_cores else launches.WITHOUT_TENSOR_CORES
        self.batch = Batch(gpu, max_rows, prompt_queries=tuning.prompt_queries)
        busy_programs = PROGRAMS_A_PROCESSOR * gpu.processors
        self.space = launches.Workspace(
            batch=self.batch,
            tuning=tuning,
            busy_programs=busy_programs,
            matmul_partials=gpu.zeros(busy_programs, max(tile.rows * tile.columns for tile in tuning.matmul_tiles)),
            matmul_arrivals=gpu.zeros(busy_programs, dtype=torch.int32),
            dequantised=gpu.zeros(0, dtype=dtype),
            pages=gpu.zeros(0, 0, dtype=dtype),
        )
        self.body_steps: list[Step] = []
        self.head_steps: list[Step] = []  # they run only for rows that need logits
        self._steps = self.body_steps  # those that are being recorded
        self.sites = Sites()
        self._spare: dict[tuple[int, torch.dtype], list[torch.Tensor]] = defaultdict(list)  # by width and dtype

    def _buffer(self, width: int, *, is_scored: bool, dtype: torch.dtype | None = None) -> Buffer:
        dtype = dtype or self.dtype
        spare = self._spare[width, dtype]
        values = spare.pop() if spare else self.gpu.zeros(self.max_rows, width, dtype=dtype)
        buffer = Buffer(values, is_scored)
        weakref.finalize(buffer, spare.append, values)
        return buffer

    def inputs(self, width: int) -> Buffer:
        """The residual stream, which stays in float32."""
        self.input = self._buffer(width, is_scored=False, dtype=torch.float32)
        return self.input

    def scored(self, x: Buffer) -> Buffer:
        out = self._buffer(x.width, is_scored=True, dtype=x.values.dtype)
        self._steps.append(partial(launches.select, space=self.space, x=x.values, out=out.values))
        return out

    def predicting(self, x: Buffer) -> Buffer:
        self._steps = self.head_steps
        return x

    def norm(self, x: Buffer, norm: Norm, add: Buffer | None = None) -> Buffer:
        out = self._buffer(x.width, is_scored=x.is_scored)
        step = partial(
            launches.norm,
            space=self.space,
            is_scored=x.is_scored,
            slot=self.sites.add(norm),
            x=x.values,
            add=add.values if add else None,
            out=out.values,
            epsilon=norm.epsilon,
            centred=norm.centred,
        )
        self._steps.append(step)
        return out

    def linear(self, x: Buffer, linear: Linear, activation: str | None = None) -> Buffer:
        if x.values.dtype != self.dtype:
            narrowed = self._buffer(linear.inputs, is_scored=x.is_scored)
            self._steps.append(partial(launches.narrow, x=x.values, out=narrowed.values))
            x = narrowed
        part_widths = list(linear.outputs)
        products = self._buffer(sum(part_widths), is_scored=x.is_scored)
        self._multiply(x, linear, products)
        out = self._buffer(part_widths[0], is_scored=x.is_scored) if activation else products
        step = partial(
            launches.adapt,
            space=self.space,
            is_scored=x.is_scored,
            first_slot=self.sites.add(linear),
            x=x.values,
            inputs=linear.inputs,
            products=products.values,
            part_widths=part_widths,
            activation=activation,
            out=out.values,
        )
        self._steps.append(step)
        bias = self._bias(linear)
        if activation or bias is not None:
            step = partial(
                launches.finish,
                is_scored=x.is_scored,
                products=products.values,
                bias=bias,
                activation=activation,
                out=out.values,
            )
            self._steps.append(step)
        return out

    def _bias(self, linear: Linear) -> torch.Tensor | None:
        """The base's, for all parts side by side."""
        biases = [part.bias for part in self._base[linear.name]]
        if all(bias is None for bias in biases):
            return None
        filled = [np.zeros(width) if bias is None else bias for bias, width in zip(biases, linear.outputs, strict=True)]
        return self.gpu.upload(np.concatenate(filled).astype(np.float32))

    def _multiply(self, x: Buffer, linear: Linear, products: Buffer) -> None:
        """Neighbouring parts of one format share a step."""
        first_column = 0
        matrices = [part.matrix for part in self._base[linear.name] if part.matrix]
        for _, parts in groupby(matrices, attrgetter("format")):
            matrix = upload_matrix(self.gpu, list(parts), linear.inputs, self.dtype)
            end_column = first_column + matrix.outputs
            out = products.values[:, first_column:end_column]
            self._steps.append(
                partial(launches.multiply, space=self.space, is_scored=x.is_scored, x=x.values, matrix=matrix, out=out)
            )
            padded_outputs = cdiv(matrix.outputs, launches.DEQUANTISE_COLUMNS) * launches.DEQUANTISE_COLUMNS
            needed_weights = min(DEQUANTISED_WEIGHTS, linear.inputs * padded_outputs)
            if isinstance(matrix, Codes) and needed_weights > len(self.space.dequantised):
                self.space.dequantised = self.gpu.zeros(needed_weights, dtype=self.dtype)
            first_column = end_column

    def attention(self, qkv: Buffer, attention: Attention) -> Buffer:
        group_heads = attention.heads // attention.kv_heads
        self.batch.group_heads = group_heads
        layer_offset = self.space.page_values
        self.space.page_values += 2 * attention.kv_heads * PAGE_TOKENS * attention.head_size  # keys and values
        out = self._buffer(attention.heads * attention.head_size, is_scored=False)
        queries = self._buffer(out.width, is_scored=False)
        # Keys are split only while that gives at most `busy_programs`, each of which leaves a partial for each head.
        partial_values = self.space.busy_programs * group_heads * (attention.head_size + 1)
        partials = self._buffer(cdiv(partial_values, self.max_rows), is_scored=False, dtype=torch.float32)
        store = partial(
            launches.store,
            space=self.space,
            attention=attention,
            layer_offset=layer_offset,
            qkv=qkv.values,
            queries=queries.values,
            frequencies=self.gpu.upload(attention.rotary.frequencies) if attention.rotary else None,
            query_norm_slot=self.sites.add(attention.query_norm),
            key_norm_slot=self.sites.add(attention.key_norm),
        )
        attend = partial(
            launches.attend,
            space=self.space,
            attention=attention,
            layer_offset=layer_offset,
            queries=queries.values,
            partials=partials.values,
            out=out.values,
        )
        self._steps += [store, attend]
        return out
