"""Holds the kernels against plain PyTorch, on this card and with this model's sizes, before anything is served.

That compiles and loads every binary that the model will use, so no request waits for one.
Each operation is given the kernels' own earlier results, so that rounding does not build up into a false alarm.
"""

from collections.abc import Iterator
from contextlib import closing
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from budwood.backends.cuda.backend import CudaBackend, CudaProgram
from budwood.backends.cuda.layout import upload_matrix
from budwood.backends.interface import Chunk, Forward, PageKind, PartPatch, Patch, Patched, Places
from budwood.backends.operations import Attention, Linear, Norm, Operations, Rotary, Tensor
from budwood.backends.sites import Sites
from budwood.errors import EngineError, LoadError

# The rows of two sequences in each step. The first has no adapter. Between them, the steps launch every binary that any
# batch can: a prompt, the largest graph, a few rows, and one row with and without an adapter.
STEPS = ((70, 60), (40, 25), (4, 3), (3, 0), (1, 0), (0, 1))
PAGES = ([4, 0, 2, 7], [1, 5, 3, 6])  # of each sequence. They are out of order, as in real use.
RANK = 20  # of the random adapter: more than one tile, and not a whole number of them
TOLERANCE = 0.03  # of a chunk's length. bfloat16 rounds a value by up to 0.004.
SLICE_OUTPUTS = 2048  # of a matrix, held in float32 at once
ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


class _Tap(Operations):
    """Operations that keep every result."""

    def __init__(self, ops: Operations) -> None:
        self._ops = ops
        self.results: list[Tensor] = []

    def _keep(self, result: Tensor) -> Tensor:
        self.results.append(result)
        return result

    def inputs(self, width: int) -> Tensor:
        return self._keep(self._ops.inputs(width))

    def scored(self, x: Tensor) -> Tensor:
        return self._keep(self._ops.scored(x))

    def predicting(self, x: Tensor) -> Tensor:
        return self._ops.predicting(x)

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        return self._keep(self._ops.norm(x, norm, add))

    def linear(self, x: Tensor, linear: Linear, activation: str | None = None) -> Tensor:
        return self._keep(self._ops.linear(x, linear, activation))

    def attention(self, qkv: Tensor, attention: Attention) -> Tensor:
        return self._keep(self._ops.attention(qkv, attention))


class _Plain(Operations):
    """Operations on one whole sequence, with every row scored. Each compares its result with the next of `actual`."""

    def __init__(
        self, backend: CudaBackend, inputs: np.ndarray, base: Patch, patch: Patch, actual: Iterator[list[np.ndarray]]
    ) -> None:
        """`actual` has each operation's result, chunk by chunk."""
        self._base = base
        self._gpu = backend.gpu
        self._dtype = backend.dtype
        self._inputs = inputs
        self._patch = patch
        self._actual = actual

    def _compare(self, what: str, expected: torch.Tensor) -> torch.Tensor:
        actual = [self._gpu.upload(chunk) for chunk in next(self._actual)]
        for ours, theirs in zip(actual, expected.split([len(chunk) for chunk in actual]), strict=True):
            if not (ours - theirs).norm() <= TOLERANCE * theirs.norm():  # so that NaN fails
                raise LoadError(f"On {self._gpu.name}, the kernel for {what} disagrees with PyTorch.")
        return torch.cat(actual)

    def _floats(self, array: np.ndarray | None) -> torch.Tensor | float:
        return 0 if array is None else self._gpu.upload(array.astype(np.float32))

    def inputs(self, width: int) -> torch.Tensor:
        next(self._actual)
        return self._gpu.upload(self._inputs)

    def scored(self, x: torch.Tensor) -> torch.Tensor:
        next(self._actual)
        return x

    def _normed(self, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        if norm is None:
            return x
        normalise = functional.layer_norm if norm.centred else functional.rms_norm
        width = x.shape[-1]
        [weights] = self._base[norm.name]
        return normalise(x, [width], self._floats(weights.scale), eps=norm.epsilon) + self._floats(weights.bias)

    def norm(self, x: torch.Tensor, norm: Norm, add: torch.Tensor | None = None) -> torch.Tensor:
        if add is not None:
            x.add_(add)
        return self._compare(norm.name, self._normed(x, norm))

    def _part(self, x: torch.Tensor, linear: Linear, index: int) -> torch.Tensor:
        base = self._base[linear.name][index]
        assert base.matrix
        matrix = upload_matrix(self._gpu, [base.matrix], linear.inputs, self._dtype)
        slices = (slice(start, start + SLICE_OUTPUTS) for start in range(0, matrix.outputs, SLICE_OUTPUTS))
        result = torch.cat([x @ matrix.rows(outputs).dense(torch.float32).T for outputs in slices], dim=1)
        if linear.name in self._patch:
            change = self._patch[linear.name][index]
            shrunk = functional.linear(x, self._floats(change.down))
            result = (result + functional.linear(shrunk, self._floats(change.up))) * self._floats(change.scale)
        return result + self._floats(base.bias)

    def linear(self, x: torch.Tensor, linear: Linear, activation: str | None = None) -> torch.Tensor:
        parts = [self._part(x, linear, index) for index in range(len(linear.outputs))]
        if not activation:
            return self._compare(linear.name, torch.cat(parts, dim=1))
        factor = parts[1] if len(parts) > 1 else 1
        return self._compare(linear.name, ACTIVATIONS[activation](parts[0]) * factor)

    def _rotated(self, x: torch.Tensor, rotary: Rotary | None, positions: torch.Tensor) -> torch.Tensor:
        if rotary is None:
            return x
        pairs = len(rotary.frequencies)
        angles = positions[:, None] * self._floats(rotary.frequencies)
        turns = torch.complex(angles.cos(), angles.sin()) * rotary.magnitude
        first_half, second_half, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
        turned = torch.complex(first_half, second_half) * turns
        return torch.cat([turned.real, turned.imag, rest], dim=-1)

    def attention(self, qkv: torch.Tensor, attention: Attention) -> torch.Tensor:
        tokens = len(qkv)
        positions = torch.arange(tokens, device=qkv.device)
        by_head = qkv.view(tokens, -1, attention.head_size).transpose(0, 1)  # [all heads, tokens, head size]
        q, k, v = by_head.split([attention.heads, attention.kv_heads, attention.kv_heads])
        q = self._rotated(self._normed(q, attention.query_norm), attention.rotary, positions)
        k = self._rotated(self._normed(k, attention.key_norm), attention.rotary, positions)
        q, k, v = (x.to(self._dtype).float() for x in (q, k, v))  # rounded as the kernels store them
        k, v = (x.repeat_interleave(attention.heads // attention.kv_heads, dim=0) for x in (k, v))
        scores = q @ k.mT * attention.scale  # [heads, queries, keys]
        if attention.soft_cap:
            scores = (scores / attention.soft_cap).tanh() * attention.soft_cap
        tokens_back = positions[:, None] - positions
        window_tokens = min(attention.window or tokens, tokens)
        scores[:, (tokens_back < 0) | (tokens_back >= window_tokens)] = -torch.inf
        attended = scores.softmax(dim=-1) @ v
        return self._compare("attention", attended.transpose(0, 1).flatten(start_dim=1))


def _normal(random: np.random.Generator, *shape: int, spread: float) -> np.ndarray:
    return random.standard_normal(shape, np.float32) * np.float32(spread)


def _random_patch(random: np.random.Generator, sites: Sites) -> Patch:
    """A LoRA with DoRA's scale on every linear, large enough that a wrong one shows."""
    patch: Patch = {}
    for site in sites:
        if isinstance(site, Linear):
            patch[site.name] = [
                PartPatch(
                    down=_normal(random, RANK, site.inputs, spread=site.inputs**-0.5),
                    up=_normal(random, outputs, RANK, spread=0.1),
                    scale=1 + _normal(random, outputs, spread=0.2),
                )
                for outputs in site.outputs
            ]
    return patch


def run_steps(program: CudaProgram, inputs: list[np.ndarray], adapter: Patched) -> list[list[list[np.ndarray]]]:
    """STEPS, on each sequence's `inputs`. Gives [rows, width] by sequence, chunk and output."""
    places = [Places(pages, patched) for pages, patched in zip(PAGES, (None, adapter), strict=True)]
    positions = [0, 0]
    results: list[list[list[np.ndarray]]] = [[], []]
    for row_counts in STEPS:
        chunks = {
            sequence: Chunk(places[sequence], range(rows), first_position=positions[sequence], scored_rows=rows)
            for sequence, rows in enumerate(row_counts)
            if rows
        }
        batch = [inputs[sequence][chunk.first_position : chunk.end_position] for sequence, chunk in chunks.items()]
        outputs = program.run(np.concatenate(batch), list(chunks.values()))
        first_row = 0
        for sequence, chunk in chunks.items():
            results[sequence].append([output[first_row : first_row + chunk.row_count] for output in outputs])
            first_row += chunk.row_count
            positions[sequence] = chunk.end_position
    return results


def check_against_pytorch(backend: CudaBackend, forward: Forward, base: Patch) -> None:
    """Runs `forward` on two sequences, of which the second has a random adapter."""

    def tapped(ops: Operations) -> list[Tensor]:
        tap = _Tap(ops)
        forward(tap)
        return tap.results

    random = np.random.default_rng(0)
    with closing(backend.record(tapped, base, max_rows=max(map(sum, STEPS)), exact=False)) as program:
        program.allocate_pages(sum(map(len, PAGES)) * program.state.page_bytes[PageKind.FULL])
        patch = _random_patch(random, program.plan.sites)
        width = program.plan.input.width
        inputs = [_normal(random, sum(rows), width, spread=0.02) for rows in zip(*STEPS, strict=True)]  # as embeddings
        try:
            results = run_steps(program, inputs, program.prepare(patch))
        except EngineError as error:
            raise LoadError(str(error)) from error
    with backend.gpu.loading("the self-check"):
        for own_inputs, own_patch, chunks in zip(inputs, ({}, patch), results, strict=True):
            by_operation = map(list, zip(*chunks, strict=True))
            forward(_Plain(backend, own_inputs, base, own_patch, by_operation))
