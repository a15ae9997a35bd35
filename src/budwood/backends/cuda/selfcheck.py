"""Holds the kernels against plain PyTorch, on this card and with this model's sizes, before anything is served.

Each operation is given the kernels' own earlier results, so that rounding does not build up into a false alarm.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from budwood.backends.cuda.backend import CudaBackend
from budwood.backends.cuda.layout import upload_matrix
from budwood.backends.interface import Attention, Linear, Norm, Operations, PartPatch, Patch, Segment, Tensor
from budwood.errors import LoadError

CHUNKS = (70, 20, 4, 1)  # rows of each of two sequences: a prompt, then three sizes of graph
TOLERANCE = 0.03  # of a chunk's length. bfloat16 rounds a value by up to 0.004.
ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


class _Tap:
    """Operations that keep every result."""

    def __init__(self, ops: Operations) -> None:
        self._ops, self.results = ops, list[Tensor]()

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        def operation(*arguments: Any, **options: Any) -> Tensor:
            self.results.append(getattr(self._ops, name)(*arguments, **options))
            return self.results[-1]

        return operation


class _Plain:
    """Operations on one whole sequence, with every row scored. Each compares its result with the next of `actual`."""

    def __init__(self, backend: CudaBackend, inputs: np.ndarray, patch: Patch, actual: Iterator[np.ndarray]) -> None:
        self._card, self._dtype, self._inputs, self._patch = backend.card, backend.dtype, inputs, patch
        self._actual = map(self._card.upload, actual)

    def _compare(self, what: str, expected: torch.Tensor) -> torch.Tensor:
        actual = next(self._actual)
        for ours, theirs in zip(actual.split(CHUNKS), expected.split(CHUNKS), strict=True):
            if not (ours - theirs).norm() <= TOLERANCE * theirs.norm():
                raise LoadError(
                    f"On {self._card.name}, the kernel for {what} disagrees with PyTorch, so budwood will not use the"
                    " GPU. Run with --device cpu."
                )
        return actual

    def _floats(self, array: np.ndarray | None, otherwise: float = 0) -> torch.Tensor | float:
        return otherwise if array is None else self._card.upload(array.astype(np.float32))

    def inputs(self, width: int) -> torch.Tensor:
        next(self._actual)
        return self._card.upload(self._inputs)

    def scored(self, x: torch.Tensor) -> torch.Tensor:
        next(self._actual)
        return x

    def _normed(self, x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
        if norm is None:
            return x
        normalise = functional.layer_norm if norm.centred else functional.rms_norm
        return normalise(x, x.shape[-1:], self._floats(norm.weight), eps=norm.epsilon) + self._floats(norm.bias)

    def norm(self, x: torch.Tensor, norm: Norm, add: torch.Tensor | None = None) -> torch.Tensor:
        return self._compare(norm.name, self._normed(x if add is None else x.add_(add), norm))

    def linear(self, x: torch.Tensor, linear: Linear, activation: str | None = None) -> torch.Tensor:
        results = []
        for index, (part, bias) in enumerate(zip(linear.parts, linear.biases, strict=True)):
            matrix = upload_matrix(self._card, [part], linear.inputs, self._dtype)
            spans = (slice(start, start + 2048) for start in range(0, part.outputs, 2048))
            result = torch.cat([x @ matrix.rows(span).dense(torch.float32).T for span in spans], dim=1)
            if isinstance(changes := self._patch.get(linear.name), list):
                down, up, scale = (self._floats(getattr(changes[index], name)) for name in ("down", "up", "scale"))
                result = (result + functional.linear(functional.linear(x, down), up)) * scale
            results.append(result + self._floats(bias))
        if activation:
            results = [ACTIVATIONS[activation](results[0]) * (results[1] if len(results) > 1 else 1)]
        return self._compare(linear.name, torch.cat(results, dim=1))

    def attention(self, qkv: torch.Tensor, attention: Attention) -> torch.Tensor:
        heads, kv_heads, positions = attention.heads, attention.kv_heads, torch.arange(len(qkv), device=qkv.device)
        q, k, v = qkv.view(len(qkv), -1, attention.head_size).transpose(0, 1).split([heads, kv_heads, kv_heads])
        q, k = self._normed(q, attention.query_norm).clone(), self._normed(k, attention.key_norm).clone()
        if rotary := attention.rotary:
            angles, half = positions[:, None] * self._floats(rotary.frequencies), len(rotary.frequencies)
            turns = torch.complex(angles.cos(), angles.sin()) * rotary.magnitude
            for x in (q, k):
                turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * turns
                x[..., :half], x[..., half : 2 * half] = turned.real, turned.imag
        q, k, v = (x.to(self._dtype).float().repeat_interleave(heads // len(x), dim=0) for x in (q, k, v))
        scores, back = q @ k.mT * attention.scale, positions[:, None] - positions
        scores = (scores / attention.soft_cap).tanh() * attention.soft_cap if attention.soft_cap else scores
        scores[:, (back < 0) | (back >= min(attention.window or len(qkv), len(qkv)))] = -torch.inf
        return self._compare("attention", (scores.softmax(-1) @ v).transpose(0, 1).flatten(1))


def check_against_pytorch(backend: CudaBackend, forward: Callable[[Operations], list[Tensor]]) -> None:
    """Runs `forward` on two sequences in one batch, of which the second has a random adapter."""

    def tapped(ops: Operations) -> list[Tensor]:
        forward(tap := _Tap(ops))
        return tap.results

    random, program = np.random.default_rng(0), backend.record(tapped, 2 * max(CHUNKS), exact=False)

    def normal(*shape: int, spread: float) -> np.ndarray:
        return random.standard_normal(shape, np.float32) * np.float32(spread)

    try:
        program.allocate_pages(6)
        patch: Patch = {
            site.name: [
                PartPatch(
                    normal(20, site.inputs, spread=site.inputs**-0.5),
                    normal(part.outputs, 20, spread=0.1),
                    1 + normal(part.outputs, spread=0.2),
                )
                for part in site.parts
            ]
            for site in program.plan.sites
            if isinstance(site, Linear)
        }
        sequences = (([4, 0, 2], None), ([1, 5, 3], program.prepare(patch)))
        inputs, steps, start = normal(2, sum(CHUNKS), program.plan.input.values.shape[1], spread=0.02), [], 0
        for rows in CHUNKS:
            segments = [Segment(start, rows, rows, pages, table) for pages, table in sequences]
            outputs = program.run(np.concatenate(inputs[:, start : start + rows]), segments)
            steps.append([output[:].reshape(2, rows, -1) for output in outputs])
            start += rows
    finally:
        program.close()
    for index in range(2):
        actual = (np.concatenate([chunk[index] for chunk in chunks]) for chunks in zip(*steps, strict=True))
        forward(_Plain(backend, inputs[index], patch if index else {}, actual))
