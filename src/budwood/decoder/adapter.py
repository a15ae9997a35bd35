"""An adapter in the form that the decoder runs. Its weights are never merged into the base's."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from budwood import cache
from budwood.backends.interface import Patched, Program
from budwood.decoder.changes import AdapterChanges
from budwood.decoder.module_changes import Change
from budwood.decoder.modules import HEAD
from budwood.decoder.patches import make_patch
from budwood.decoder.weights import Weights, row_slices

FEW_ROWS = 256  # a head that differs from the base's in more rows than this gets a matrix of its own
BASES_ROW = -1


@dataclass
class Embedding:
    """A table of rows, with one adapter's changes to it."""

    base: cache.Table  # [tokens, width]
    places: np.ndarray | None = None  # for each id, its place in `rows`, or BASES_ROW
    rows: np.ndarray | None = None
    up: np.ndarray | None = None  # [tokens, rank]
    down: np.ndarray | None = None  # [rank, width]
    scale: np.ndarray | None = None  # [width]

    def look_up(self, ids: np.ndarray) -> np.ndarray:
        found = self.base.take(ids).astype(np.float32)
        if self.places is not None and self.rows is not None:
            is_own = self.places[ids] != BASES_ROW
            found[is_own] = self.rows[self.places[ids[is_own]]]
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
        arrays = [array for table in self.embeddings.values() for array in (table.rows, table.up)]
        return sum(part.nbytes for part in (*arrays, self.head_rows, self.patched) if part is not None)


def base_adapter(weights: Weights) -> Adapter:
    """The adapter that changes nothing."""
    tables = {module: Embedding(table) for module, table in weights.embeddings.items()}
    return Adapter(digest="", vocabulary=weights.architecture.vocabulary, embeddings=tables)


def build_adapter(changes: AdapterChanges, digest: str, weights: Weights, program: Program) -> Adapter:
    adapter = base_adapter(weights)
    adapter.digest = digest
    adapter.vocabulary = changes.vocabulary
    for module in changes.keys() & adapter.embeddings:
        adapter.embeddings[module] = _embedding(changes[module], module, weights)
    if HEAD in changes:
        _split_head(changes[HEAD], adapter, weights)
    adapter.patched = program.prepare(make_patch(changes, digest, weights))
    return adapter


def _own_rows(change: Change, module: str, weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    """The ids and values of the rows that differ from the base's. Most saved embeddings are mostly copies."""
    ids = np.zeros(0, np.int64)
    rows = np.zeros((0, weights.checkpoint.matrices[module].inputs), np.float16)
    if change.weight is not None:
        differs = np.ones(len(change.weight), bool)
        for span, base in weights.dense(module, exact=True):
            own = change.weight[span]
            differs[span] = (own.astype(np.float32) != base[: len(own)]).any(axis=1)
        ids = np.flatnonzero(differs)
        rows = change.weight[ids]
    if change.token_ids is not None and change.token_rows is not None:
        is_kept = ~np.isin(ids, change.token_ids)
        ids = np.concatenate([ids[is_kept], change.token_ids])
        rows = np.concatenate([rows[is_kept].astype(np.float32), change.token_rows.astype(np.float32)])
    return ids, rows


def _embedding(change: Change, module: str, weights: Weights) -> Embedding:
    table = Embedding(weights.embeddings[module], up=change.up, down=change.down)
    token_count, width = table.base.shape if change.weight is None else change.weight.shape
    ids, table.rows = _own_rows(change, module, weights)
    table.places = np.full(token_count, BASES_ROW, np.int32)
    table.places[ids] = np.arange(len(ids))
    if change.magnitude is not None:  # in an embedding, DoRA sets the length of each column
        all_ids = np.arange(token_count)
        squares = [(table.look_up(all_ids[span]) ** 2).sum(axis=0) for span in row_slices(token_count, width)]
        table.scale = change.magnitude / np.sqrt(np.sum(squares, axis=0))
    return table


def _split_head(change: Change, adapter: Adapter, weights: Weights) -> None:
    """Leave in `change` what the kernels do over the base's vocabulary. New and replaced rows go to `adapter`."""
    ids, rows = _own_rows(change, HEAD, weights)
    base_tokens = weights.architecture.vocabulary
    if change.weight is not None and (ids < base_tokens).sum() > FEW_ROWS:
        is_apart = (ids >= base_tokens) | np.isin(ids, [] if change.token_ids is None else change.token_ids)
        ids = ids[is_apart]
        rows = rows[is_apart]
    else:
        change.weight = None

    adapter.head_ids = ids
    adapter.head_rows = rows.astype(np.float32)
    if change.up is not None and change.down is not None:
        adapter.head_rows += change.up[ids] @ change.down
    if change.magnitude is not None:
        adapter.head_rows *= (change.magnitude[ids] / np.linalg.norm(adapter.head_rows, axis=1))[:, None]
    if change.added_bias is not None:
        adapter.head_bias = change.added_bias[ids]

    change.weight = _with_rows(change.weight, base_tokens)
    change.up = _with_rows(change.up, base_tokens)
    change.magnitude = _with_rows(change.magnitude, base_tokens)
    change.added_bias = _with_rows(change.added_bias, base_tokens)


def _with_rows(values: np.ndarray | None, count: int) -> np.ndarray | None:
    """Cut down, or filled up with zeros."""
    if values is None:
        return None
    missing = np.zeros((max(0, count - len(values)), *values.shape[1:]), values.dtype)
    return np.concatenate([values[:count], missing])
