"""From an adapter's changes to modules, to the weights of each site that a back end needs."""

from collections.abc import Sequence

import numpy as np

from budwood import cache
from budwood.backends.interface import Matrix, PartPatch, Patch
from budwood.checkpoints.quantize import FORMATS
from budwood.decoder.changes import AdapterChanges
from budwood.decoder.module_changes import Change
from budwood.decoder.modules import HEAD, Part
from budwood.decoder.weights import Weights, row_slices
from budwood.errors import LoadError

LEAST_LENGTH = 1e-30  # of a row, so that one of zeros stays so


def make_patch(changes: AdapterChanges, digest: str, weights: Weights) -> Patch:
    modules = weights.architecture.modules
    patch: Patch = {}
    for name in changes.keys() & modules.vectors:
        change = changes[name]
        scale = None if change.weight is None else modules.vectors[name].prepared(change.weight)
        patch[name] = [PartPatch(scale=scale, bias=change.bias)]
    maker = _PartMaker(changes, _dora_scales(changes, digest, weights), weights)
    for name, parts in modules.linears.items():
        if any(module in changes for part in parts for module in part.modules):
            patch[name] = [maker.patch_of(part) for part in parts]
    return patch


def _dora_scales(changes: AdapterChanges, digest: str, weights: Weights) -> dict[str, np.ndarray]:
    """What brings each row of W + BA to its trained length. It takes a pass over the base, so it is cached."""
    projections = weights.architecture.modules.projections
    modules = [module for module in projections if module in changes and changes[module].magnitude is not None]

    def compute() -> cache.Pieces:
        for module in modules:
            change = changes[module]
            assert change.up is not None and change.down is not None and change.magnitude is not None
            for span, base in weights.dense(module):
                rows = (base if change.weight is None else change.weight[span]) + change.up[span] @ change.down
                lengths = np.linalg.norm(rows.astype(np.float32), axis=1)
                yield module, change.magnitude[span] / lengths.clip(LEAST_LENGTH)

    found = cache.entry("dora", cache.digest(weights.key, digest), compute) if modules else {}
    return {module: scales.view(np.float32) for module, scales in found.items()}


class _PartMaker:
    def __init__(self, changes: AdapterChanges, dora_scales: dict[str, np.ndarray], weights: Weights) -> None:
        self._changes = changes
        self._dora_scales = dora_scales
        self._weights = weights
        self._stacked_downs: dict[
            tuple[int, ...], np.ndarray
        ] = {}  # by the ids of each expert's, which parts may share

    def patch_of(self, part: Part) -> PartPatch:
        rows = part.rows
        patches = [self._of_module(module, rows) for module in part.modules]
        if self._weights.architecture.modules.projections[part.modules[0]].role == "expert":
            return self._stacked(patches, part)
        return patches[0]

    def _of_module(self, module: str, rows: np.ndarray) -> PartPatch:
        change = self._changes.get(module, Change())
        bias = change.bias
        if change.added_bias is not None:
            bias = self._weights.bias(module) if bias is None else bias
            bias = change.added_bias if bias is None else bias.astype(np.float32) + change.added_bias
        return PartPatch(
            down=change.down,
            up=None if change.up is None else change.up[rows],
            scale=self._dora_scales[module][rows] if module in self._dora_scales else None,
            bias=None if bias is None else bias[rows],
            matrix=None if change.weight is None else self._own_matrix(module, change.weight, rows),
        )

    def _own_matrix(self, module: str, weight: np.ndarray, rows: np.ndarray) -> Matrix:
        """In the floats that it was saved in. Only a head, which is large, is quantised like the base's."""
        weights = self._weights
        wanted = weights.checkpoint.wanted(module, weights.quantize)
        pieces = (weight[rows[span]] for span in row_slices(len(rows), weight.shape[1]))
        if module == HEAD and wanted and weights.checkpoint.format(module, weights.quantize) == wanted:
            packed = [weights.backend.pack(wanted.quantize(piece)) for piece in pieces]
            return Matrix(wanted, np.concatenate(packed), outputs=len(rows))
        packed = [weights.backend.pack(piece) for piece in pieces]
        return Matrix(FORMATS[weight.dtype.name], np.concatenate(packed), outputs=len(rows))

    def _stacked(self, patches: Sequence[PartPatch], part: Part) -> PartPatch:
        """An expert that lacks what others have gets what changes nothing: zeros, a scale of 1, or the base's bias."""
        stacked = PartPatch(matrix=self._stacked_matrix(patches, part))
        if any(patch.up is not None for patch in patches):
            stacked.up = _stack_padded([patch.up for patch in patches])
            down_ids = tuple(id(patch.down) for patch in patches)
            if down_ids not in self._stacked_downs:
                self._stacked_downs[down_ids] = _stack_padded([patch.down for patch in patches])
            stacked.down = self._stacked_downs[down_ids]
        if any(patch.scale is not None for patch in patches):
            ones = np.ones(part.row_count, np.float32)
            stacked.scale = np.stack([ones if patch.scale is None else patch.scale for patch in patches])
        if any(patch.bias is not None for patch in patches):
            pairs = zip(patches, map(self._weights.bias, part.modules), strict=True)
            stacked.bias = _stack_padded([base if patch.bias is None else patch.bias for patch, base in pairs])
        return stacked

    def _stacked_matrix(self, patches: Sequence[PartPatch], part: Part) -> Matrix | None:
        matrices = [patch.matrix for patch in patches if patch.matrix]
        if not matrices:
            return None
        if len(matrices) < len(patches) or len({matrix.format for matrix in matrices}) > 1:
            raise LoadError(
                f"{self._changes.name} holds whole weights for some of {part.modules[0]} and its fellow experts, but"
                " not for all in one type. Merge it into its base with PEFT's merge_and_unload()."
            )
        packed = np.concatenate([matrix.packed for matrix in matrices])
        return Matrix(matrices[0].format, packed, outputs=part.row_count, experts=len(matrices))


def _stack_padded(arrays: Sequence[np.ndarray | None]) -> np.ndarray:
    """Zeros fill each up to the largest."""
    largest_shape = np.max([array.shape for array in arrays if array is not None], axis=0)
    stacked = np.zeros((len(arrays), *largest_shape), np.float32)
    for place, array in zip(stacked, arrays, strict=True):
        if array is not None:
            place[tuple(map(slice, array.shape))] = array
    return stacked
