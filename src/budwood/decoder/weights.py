"""A base's weights: quantised and packed into the cache, then mapped."""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from budwood import cache
from budwood.backends.interface import Backend, Matrix, PartPatch, Patch
from budwood.checkpoints.quantize import GROUP
from budwood.decoder.architecture import LAYER_EMBEDDING
from budwood.decoder.checkpoint import Checkpoint
from budwood.decoder.modules import Part
from budwood.errors import LoadError
from budwood.machine import usable_cores

log = logging.getLogger("budwood")

FORMAT_VERSION = 2
SLICE_WEIGHTS = 2**20  # prepared at once by one thread
MOST_THREADS = 8
SLICES_A_THREAD = 4  # that are held in memory at once
PROGRESS_FORM = "{l_bar}{bar}| {elapsed}<{remaining}"

Work = Sequence[tuple[str, Callable[[], np.ndarray]]]  # each makes the next piece of the array with that name


def row_slices(rows: int, width: int) -> list[slice]:
    step = max(1, SLICE_WEIGHTS // width // GROUP) * GROUP
    return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]


class Weights:
    def __init__(self, checkpoint: Checkpoint, quantize: str, backend: Backend) -> None:
        self.checkpoint = checkpoint
        self.quantize = quantize
        self.backend = backend
        self.architecture = architecture = checkpoint.architecture
        self._modules = architecture.modules
        source = (checkpoint.tensors.digest, FORMAT_VERSION, architecture.tied, architecture.packing)
        calibration = checkpoint.calibration and checkpoint.calibration.key
        self.key = cache.digest(source, quantize, calibration, GROUP, backend.layout, self._modules)
        self._prepared = cache.entry("weights", self.key, self._prepare)
        table_rows = {
            module: (table.width, checkpoint.matrices[module].float_format.name)
            for module, table in self._modules.embeddings.items()
        }
        tables_key = cache.digest(source, self._modules.embeddings)
        self.embeddings = cache.tables("weights", tables_key, self._prepare_tables, table_rows)
        # Every step needs some rows of these, so the system should have room to cache them.
        counted_tables = [table for module, table in self.embeddings.items() if module != LAYER_EMBEDDING]
        self.nbytes = sum(array.nbytes for array in self._prepared.values()) + sum(one.nbytes for one in counted_tables)

    def _prepare(self) -> cache.Pieces:
        work = [
            (f"{name}.{index}", partial(self._pack, module, part, rows))
            for name, parts in self._modules.linears.items()
            for index, part in enumerate(parts)
            for module in part.modules
            for rows in row_slices(part.row_count, self._modules.projections[module].inputs)
        ]
        yield from _in_threads(work, f"Preparing {self.checkpoint.name} as {self.quantize}")
        self.checkpoint.tensors.forget()
        for name in self.checkpoint.vector_shapes:
            yield name, self.checkpoint.tensors.floats(name).astype(np.float32).reshape(-1)

    def _prepare_tables(self) -> cache.Pieces:
        work = [
            (module, partial(self.checkpoint.matrices[module].floats, rows.start, rows.stop))
            for module, table in self._modules.embeddings.items()
            for rows in row_slices(table.rows, table.width)
        ]
        return _in_threads(work, f"Preparing the embeddings of {self.checkpoint.name}")

    def _pack(self, module: str, part: Part, rows: slice) -> np.ndarray:
        own_rows = part.rows[rows]
        first, last = int(own_rows[0]), int(own_rows[-1])
        values = self.checkpoint.matrices[module].rows(first, last + 1, self.checkpoint.wanted(module, self.quantize))
        return self.backend.pack(values[own_rows - first] if part.run else values)

    def dense(self, module: str, exact: bool = False) -> Iterator[tuple[slice, np.ndarray]]:
        """Slices of a matrix in float32: the values that the kernels use or, if `exact`, those stored."""
        if not all(file.still_has_its_content() for file in self.checkpoint.tensors.files):
            raise LoadError(
                f"The weights of {self.checkpoint.name} were rewritten after it was loaded, and an adapter with DoRA"
                " or saved embeddings needs those that are served. Put them back, or load the model again."
            )
        matrix = self.checkpoint.matrices[module]
        wanted = None if exact else self.checkpoint.wanted(module, self.quantize)
        for rows in row_slices(matrix.outputs, matrix.inputs):
            yield rows, matrix.dense(rows.start, rows.stop, wanted)
        self.checkpoint.tensors.forget()

    def vector(self, tensor: str) -> np.ndarray:
        return self._prepared[tensor].view(np.float32).reshape(self.checkpoint.vector_shapes[tensor])

    def bias(self, module: str) -> np.ndarray | None:
        return self.vector(f"{module}.bias") if self._modules.projections[module].biased else None

    def bytes_read(self, rows: int) -> float:
        """Of the matrices, in one step, if each row chooses its experts at random."""
        shares = {}
        for experts in (layer.routed.experts for layer in self.architecture.layers if layer.routed):
            shares[experts.up.name] = shares[experts.down.name] = 1 - (1 - experts.chosen / experts.count) ** rows
        return sum(
            self._prepared[f"{name}.{index}"].nbytes * shares.get(name, 1)
            for name, parts in self._modules.linears.items()
            for index in range(len(parts))
        )

    def as_patch(self) -> Patch:
        """Every site's weights."""
        patch: Patch = {}
        for name, source in self._modules.vectors.items():
            bias = self.vector(source.bias) if source.bias else None
            patch[name] = [PartPatch(scale=source.prepared(self.vector(source.weight)), bias=bias)]
        for name, parts in self._modules.linears.items():
            patch[name] = [self._part(part, self._prepared[f"{name}.{index}"]) for index, part in enumerate(parts)]
        return patch

    def _part(self, part: Part, packed: np.ndarray) -> PartPatch:
        formats = {self.checkpoint.format(module, self.quantize) for module in part.modules}
        if len(formats) > 1:
            raise LoadError(
                f"{self.checkpoint.name} stores {part.modules[0]} and its fellow experts in different ways."
            )
        biases = [bias[part.rows] for bias in map(self.bias, part.modules) if bias is not None]
        first = part.modules[0]
        order = self.checkpoint.matrices[first].input_order(self.checkpoint.wanted(first, self.quantize))
        matrix = Matrix(formats.pop(), packed, outputs=part.row_count, experts=len(part.modules), input_order=order)
        if not biases:
            return PartPatch(matrix=matrix)
        is_of_experts = self._modules.projections[part.modules[0]].role == "expert"
        return PartPatch(matrix=matrix, bias=np.stack(biases) if is_of_experts else biases[0])


def progress_options() -> dict[str, Any]:
    """For tqdm."""
    is_hidden = None if log.isEnabledFor(logging.INFO) else True  # None leaves it to whether there is a terminal
    return {"leave": False, "disable": is_hidden, "bar_format": PROGRESS_FORM}


def _in_threads(work: Work, title: str) -> cache.Pieces:
    threads = min(MOST_THREADS, usable_cores())
    at_once = SLICES_A_THREAD * threads
    with ThreadPoolExecutor(threads) as pool:
        for first in tqdm(range(0, len(work), at_once), title, **progress_options()):
            names, makers = zip(*work[first : first + at_once], strict=True)
            yield from zip(names, pool.map(lambda make: make(), makers), strict=True)
