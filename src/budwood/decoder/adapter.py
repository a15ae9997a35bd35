"""An adapter in the form that the decoder runs. Its weights are never merged into the base's."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from budwood import cache
from budwood.backends.interface import Matrix, PartPatch, Patch, Patched, Program
from budwood.checkpoints.quantize import GROUP, quantize
from budwood.decoder.architecture import HEAD
from budwood.decoder.changes import AdapterChanges, Change
from budwood.decoder.weights import Weights, row_slices

FEW_ROWS = 256  # a head that differs from the base's in more rows than this gets a matrix of its own


@dataclass
class Embedding:
    """A table of rows, with one adapter's changes to it."""

    base: np.ndarray
    places: np.ndarray | None = None  # for each id, its place in `rows`, or -1
    rows: np.ndarray | None = None
    up: np.ndarray | None = None
    down: np.ndarray | None = None
    scale: np.ndarray | None = None

    def look_up(self, ids: np.ndarray) -> np.ndarray:
        found = self.base.take(ids, axis=0, mode="clip").astype(np.float32)
        if self.places is not None and self.rows is not None:
            own = self.places[ids] >= 0
            found[own] = self.rows[self.places[ids[own]]]
        if self.up is not None and self.down is not None:
            found += np.einsum("tr,rh->th", self.up[ids], self.down)  # unlike BLAS, the same for any number of rows
        return found if self.scale is None else found * self.scale


@dataclass(eq=False)
class Adapter:
    digest: str  # of the content
    vocabulary: int
    embeddings: dict[str, Embedding]
    patched: Patched | None = None
    head_ids: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))  # tokens scored by `head_rows`
    head_rows: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    head_bias: np.ndarray | float = 0

    @cached_property
    def nbytes(self) -> int:
        own = [array for table in self.embeddings.values() for array in (table.rows, table.up) if array is not None]
        return sum(part.nbytes for part in (*own, self.head_rows, self.patched) if part is not None)


def base_adapter(weights: Weights) -> Adapter:
    """The adapter that changes nothing."""
    tables = {module: Embedding(weights.embedding(module)) for module in weights.architecture.embeddings}
    return Adapter("", weights.architecture.vocabulary, tables)


def build_adapter(changes: AdapterChanges, digest: str, weights: Weights, program: Program) -> Adapter:
    shapes, adapter = weights.architecture, base_adapter(weights)
    adapter.digest, adapter.vocabulary = digest, changes.vocabulary
    for module in changes.keys() & shapes.embeddings:
        adapter.embeddings[module] = _embedding(changes[module], module, weights)
    if HEAD in changes:
        _split_head(changes[HEAD], adapter, weights)
    patch: Patch = {
        module: weights.norm(module, change.weight, change.bias)
        for module, change in changes.items()
        if module in shapes.norms
    }
    scales = _dora_scales(changes, digest, weights)
    for name, parts in shapes.linears.items():
        if any(part.module in changes for part in parts):
            patch[name] = [
                _part_patch(changes.get(module, Change()), module, slice(start, end), scales.get(module), weights)
                for module, start, end in parts
            ]
    adapter.patched = program.prepare(patch)
    return adapter


def _own_rows(change: Change, module: str, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    """The ids and values of the rows that differ from the base's. Most saved embeddings are mostly copies."""
    ids, rows = np.zeros(0, np.int64), np.zeros((0, weights.architecture.hidden), np.float16)
    if change.weight is not None:
        differs = np.ones(len(change.weight), bool)
        for span, base in weights.dense(module, exact=True):
            own = change.weight[span]
            differs[span] = (own.astype(np.float32) != base[: len(own)]).any(axis=1)
        ids = np.flatnonzero(differs)
        rows = change.weight[ids]
    if change.token_ids is not None and change.token_rows is not None:
        kept = ~np.isin(ids, change.token_ids)
        ids = np.concatenate([ids[kept], change.token_ids])
        rows = np.concatenate([rows[kept].astype(np.float32), change.token_rows.astype(np.float32)])
    return ids, rows


def _embedding(change: Change, module: str, weights: Weights) -> Embedding:
    table = Embedding(weights.embedding(module), up=change.up, down=change.down)
    count = len(table.base if change.weight is None else change.weight)
    ids, table.rows = _own_rows(change, module, weights)
    table.places = np.full(count, -1, np.int32)
    table.places[ids] = np.arange(len(ids))
    if change.magnitude is not None:  # in an embedding, DoRA sets the length of each column
        squares = [(table.look_up(np.arange(*span)) ** 2).sum(0) for span in row_slices(0, count, table.base.shape[1])]
        table.scale = change.magnitude / np.sqrt(np.sum(squares, axis=0))
    return table


def _split_head(change: Change, adapter: Adapter, weights: Weights) -> None:
    """Leave in `change` what the kernels do over the base's vocabulary. New and replaced rows go to `adapter`."""
    ids, rows = _own_rows(change, HEAD, weights)
    size = weights.architecture.vocabulary
    if change.weight is not None and (ids < size).sum() > FEW_ROWS:
        apart = (ids >= size) | np.isin(ids, [] if change.token_ids is None else change.token_ids)
        ids, rows = ids[apart], rows[apart]
    else:
        change.weight = None
    adapter.head_ids, adapter.head_rows = ids, rows.astype(np.float32)
    if change.up is not None and change.down is not None:
        adapter.head_rows += change.up[ids] @ change.down
    if change.magnitude is not None:
        adapter.head_rows *= (change.magnitude[ids] / np.linalg.norm(adapter.head_rows, axis=1))[:, None]
    if change.added_bias is not None:
        adapter.head_bias = change.added_bias[ids]
    for role in ("weight", "up", "magnitude", "added_bias"):
        if (values := getattr(change, role)) is not None:
            missing = np.zeros((max(0, size - len(values)), *values.shape[1:]), values.dtype)
            setattr(change, role, np.concatenate([values[:size], missing]))


def _dora_scales(changes: AdapterChanges, digest: str, weights: Weights) -> dict[str, np.ndarray]:
    """What brings each row of W + BA to its trained length. It takes a pass over the base, so it is cached."""
    modules = [m for m in weights.architecture.projections if m in changes and changes[m].magnitude is not None]

    def compute() -> cache.Pieces:
        for module in modules:
            change = changes[module]
            assert change.up is not None and change.down is not None and change.magnitude is not None
            for span, base in weights.dense(module):
                rows = (base if change.weight is None else change.weight[span]) + change.up[span] @ change.down
                yield module, change.magnitude[span] / np.linalg.norm(rows.astype(np.float32), axis=1).clip(1e-30)

    found = cache.entry("dora", cache.digest(weights.key, digest), compute) if modules else {}
    return {module: scales.view(np.float32) for module, scales in found.items()}


def _part_patch(change: Change, module: str, rows: slice, scale: np.ndarray | None, weights: Weights) -> PartPatch:
    bias = change.bias
    if change.added_bias is not None:
        bias = weights.vector(f"{module}.bias") if bias is None else bias
        bias = change.added_bias if bias is None else bias.astype(np.float32) + change.added_bias
    up, scale, bias = (None if values is None else values[rows] for values in (change.up, scale, bias))
    return PartPatch(change.down, up, scale, bias, _own_matrix(change, module, rows, weights))


def _own_matrix(change: Change, module: str, rows: slice, weights: Weights) -> Matrix | None:
    if change.weight is None:
        return None
    own = change.weight[rows]
    if module == HEAD and weights.checkpoint.kind(HEAD, weights.quantize) == "int8":
        padding = (0, 0), (0, -own.shape[1] % GROUP)
        slices = (np.pad(own[start:end], padding) for start, end in row_slices(0, *own.shape))
        return Matrix("int8", np.concatenate([weights.backend.pack(quantize(s, "int8")) for s in slices]), len(own))
    return Matrix(own.dtype.name, weights.backend.pack(own), len(own))
