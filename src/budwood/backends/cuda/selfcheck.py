"""Holds the kernels against plain PyTorch, on this card and with this model's sizes, before anything is served.

Each operation is given the kernels' own earlier results, so that rounding does not build up into a false alarm.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from budwood.backends.cuda.backend import CudaBackend
from budwood.backends.cuda.layout import upload_matrix
from budwood.backends.interface import Chunk, Forward, PageKind, PartPatch, Patch, Places
from budwood.backends.operations import Attention, Linear, Norm, Operations, Rotary, Tensor
from budwood.backends.sites import Sites
from budwood.errors import LoadError

CHUNK_ROWS = (70, 20, 4, 1)  # of each of two sequences: a prompt, then three sizes of graph
BARE_PAGES = [4, 0, 2]  # of the sequence with no adapter. They are out of order, as in real use.
ADAPTED_PAGES = [1, 5, 3]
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

    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        return self._keep(self._ops.norm(x, norm, add))

    def linear(self, x: Tensor, linear: Linear, activation: str | None = None) -> Tensor:
        return self._keep(self._ops.linear(x, linear, activation))

    def attention(self, qkv: Tensor, attention: Attention) -> Tensor:
        return self._keep(self._ops.attention(qkv, attention))


class _Plain(Operations):
    """Operations on one whole sequence, with every row scored. Each compares its result with the next of `actual`."""

    def __init__(
        self, backend: CudaBackend, inputs: np.ndarray, base: Patch, patch: Patch, actual: Iterator[np.ndarray]
    ) -> None:
        self._base = base
        self._gpu = backend.gpu
        self._dtype = backend.dtype
        self._inputs = inputs
        self._patch = patch
        self._actual = map(self._gpu.upload, actual)

    def _compare(self, what: str, expected: torch.Tensor) -> torch.Tensor:
        actual = next(self._actual)
        for ours, theirs in zip(actual.split(CHUNK_ROWS), expected.split(CHUNK_ROWS), strict=True):
            if not (ours - theirs).norm() <= TOLERANCE * theirs.norm():  # so that NaN fails
                raise LoadError(
                    f"On {self._gpu.name}, the kernel for {what} disagrees with PyTorch, so budwood will not use the"
                    " GPU. Run with --device cpu."
                )
        return actual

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


def check_against_pytorch(backend: CudaBackend, forward: Forward, base: Patch) -> None:
    """Runs `forward` on two sequences in one batch, of which the second has a random adapter."""

    def tapped(ops: Operations) -> list[Tensor]:
        tap = _Tap(ops)
        forward(tap)
        return tap.results

    random = np.random.default_rng(0)
    program = backend.record(tapped, base, max_rows=2 * max(CHUNK_ROWS), exact=False)
    results: list[list[np.ndarray]] = []  # by chunk and operation: [2 sequences, rows, width]
    try:
        program.allocate_pages((len(BARE_PAGES) + len(ADAPTED_PAGES)) * program.state.page_bytes[PageKind.FULL])
        patch = _random_patch(random, program.plan.sites)
        sequences = ((BARE_PAGES, None), (ADAPTED_PAGES, program.prepare(patch)))
        inputs = _normal(random, 2, sum(CHUNK_ROWS), program.plan.input.width, spread=0.02)  # like embeddings
        start = 0
        for rows in CHUNK_ROWS:
            chunks = [
                Chunk(Places(pages, table), tokens=range(rows), first_position=start, scored_rows=rows)
                for pages, table in sequences
            ]
            outputs = program.run(np.concatenate(inputs[:, start : start + rows]), chunks)
            results.append([output[:].reshape(2, rows, -1) for output in outputs])
            start += rows
    finally:
        program.close()
    for sequence, own_patch in enumerate(({}, patch)):
        by_operation = zip(*results, strict=True)
        actual = (np.concatenate([chunk[sequence] for chunk in chunks]) for chunks in by_operation)
        forward(_Plain(backend, inputs[sequence], base, own_patch, actual))
