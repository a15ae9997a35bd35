"""A base's weights: checked against its architecture, quantised and packed into the cache, then mapped."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from tqdm import tqdm

from budwood import cache
from budwood.backends.interface import Backend, Linear, Matrix, Norm
from budwood.checkpoints.locate import Source
from budwood.checkpoints.matrices import StoredMatrix
from budwood.checkpoints.quantize import GROUP, QUANTIZATIONS
from budwood.checkpoints.tensors import Tensors
from budwood.decoder.architecture import HEAD, Architecture
from budwood.decoder.families import short_name
from budwood.errors import LoadError
from budwood.machine import available_memory, format_size, usable_cores

log = logging.getLogger("budwood")

FORMAT_VERSION = 1
SLICE_WEIGHTS = 2**20  # prepared at once by one thread
BYTES = {"nf4": 0.5 + 2 / GROUP, "fp4": 0.5 + 2 / GROUP, "int8": 1 + 2 / GROUP, "float32": 4}  # a weight; else 2


def row_slices(start: int, end: int, width: int) -> list[tuple[int, int]]:
    step = max(1, SLICE_WEIGHTS // width // GROUP) * GROUP
    return [(first, min(first + step, end)) for first in range(start, end, step)]


class Checkpoint:
    """A base's files, with every tensor accounted for."""

    def __init__(self, source: Source, architecture: Architecture) -> None:
        self.name, self.architecture = source.name, architecture
        self.tensors = tensors = Tensors(source, short_name)
        family = architecture.family
        stored_as = {}  # a tied checkpoint holds one of the two
        for module, other in ((HEAD, family.embedding), (family.embedding, HEAD)):
            if architecture.tied and f"{module}.weight" not in tensors and f"{other}.weight" in tensors:
                stored_as[module] = other
        self.matrices = {
            module: StoredMatrix(tensors, stored_as.get(module, module), shape.outputs, shape.inputs, shape.transposed)
            for module, shape in architecture.projections.items()
        } | {
            module: StoredMatrix(tensors, stored_as.get(module, module), rows, architecture.hidden)
            for module, rows in architecture.embeddings.items()
        }
        self.vectors = {f"{module}.bias": p.outputs for module, p in architecture.projections.items() if p.biased}
        for part in ("weight", "bias") if family.centred_norms else ("weight",):
            self.vectors |= {f"{module}.{part}": width for module, width in architecture.norms.items()}
        for name, width in self.vectors.items():
            tensors.expect(name, width)
        used = {name for matrix in self.matrices.values() for name in matrix.names} | set(self.vectors)
        if unused := [stored for name, stored in tensors.stored_names.items() if name not in used]:
            raise LoadError(f"{self.name} holds {unused[0]}, which a causal model with its config.json does not use.")
        self.stored_kind = next((matrix.stored_kind for matrix in self.matrices.values() if matrix.stored_kind), None)

    def wanted(self, module: str, quantize: str) -> str:
        """What becomes of one module. Layers that a quantised checkpoint spared stay as they are."""
        if quantize == "none" or module in self.architecture.embeddings:
            return "none"
        if module == HEAD:
            return "int8"
        return "none" if self.stored_kind and not self.matrices[module].stored_kind else quantize

    def kind(self, module: str, quantize: str) -> str:
        return self.matrices[module].kind(self.wanted(module, quantize))

    def size(self, quantize: str, widest: int = 4) -> int:
        """`widest` is the most bytes that the back end gives a weight."""
        each = {name: min(BYTES.get(self.kind(name, quantize), 2), widest) for name in self.matrices}
        return int(sum(matrix.outputs * matrix.inputs * each[name] for name, matrix in self.matrices.items()))

    def sizes(self) -> dict[str, int]:
        """In each quantisation that it can run as."""
        kinds = ["none", self.stored_kind] if self.stored_kind else [kind for kind in QUANTIZATIONS if kind != "auto"]
        return {kind: self.size(kind) for kind in kinds}

    def choose(self, quantize: str, roomy: str = "int8", memory: int | None = None, widest: int = 4) -> str:
        """Settle `auto`, and refuse what cannot be. `roomy` is the choice where it fits."""
        memory = available_memory() if memory is None else memory
        if quantize == "auto":
            quantize = self.stored_kind or (roomy if self.size(roomy, widest) < 0.8 * memory else "nf4")
        if self.stored_kind and quantize not in (self.stored_kind, "none"):
            raise LoadError(f"{self.name} is stored as {self.stored_kind}, so it cannot run as {quantize}.")
        if (size := self.size(quantize, widest)) > memory:
            hint = f" As nf4 it needs {format_size(self.size('nf4'))}." if size > self.size("nf4") else ""
            raise LoadError(
                f"{self.name} needs {format_size(size)} as {quantize}, but {format_size(memory)} is free.{hint}"
            )
        return quantize


class Weights:
    def __init__(self, checkpoint: Checkpoint, quantize: str, backend: Backend) -> None:
        self.checkpoint, self.quantize, self.backend = checkpoint, quantize, backend
        self.architecture = shapes = checkpoint.architecture
        modules = shapes.linears, shapes.projections, shapes.embeddings, checkpoint.vectors, shapes.tied
        self.key = cache.digest(checkpoint.tensors.digest, quantize, FORMAT_VERSION, GROUP, backend.layout, modules)
        self._prepared = cache.entry("weights", self.key, self._prepare)
        self.nbytes = sum(array.nbytes for array in self._prepared.values())

    def _prepare(self) -> cache.Pieces:
        checkpoint, shapes = self.checkpoint, self.architecture
        spans = {f"{name}.{i}": part for name, parts in shapes.linears.items() for i, part in enumerate(parts)}
        work = [
            (name, partial(self._pack, module, *rows))
            for name, (module, start, end) in spans.items()
            for rows in row_slices(start, end, shapes.projections[module].inputs)
        ] + [
            (module, partial(checkpoint.matrices[module].rows, *rows, "none"))
            for module, count in shapes.embeddings.items()
            for rows in row_slices(0, count, shapes.hidden)
        ]
        threads, hidden = min(8, usable_cores()), None if log.isEnabledFor(logging.INFO) else True
        title, form = f"Preparing {checkpoint.name} as {self.quantize}", "{l_bar}{bar}| {elapsed}<{remaining}"
        with ThreadPoolExecutor(threads) as pool:
            for first in tqdm(range(0, len(work), 4 * threads), title, leave=False, disable=hidden, bar_format=form):
                names, jobs = zip(*work[first : first + 4 * threads], strict=True)
                yield from zip(names, pool.map(lambda job: job(), jobs), strict=True)
        for name in checkpoint.vectors:
            yield name, checkpoint.tensors.floats(name).astype(np.float32)

    def _pack(self, module: str, start: int, end: int) -> np.ndarray:
        wanted = self.checkpoint.wanted(module, self.quantize)
        return self.backend.pack(self.checkpoint.matrices[module].rows(start, end, wanted))

    def dense(self, module: str, exact: bool = False) -> Iterator[tuple[slice, np.ndarray]]:
        """Slices of a matrix in float32: the values that the kernels use or, if `exact`, those stored."""
        if not all(file.still_has_its_content() for file in self.checkpoint.tensors.files):
            raise LoadError(
                f"The weights of {self.checkpoint.name} were rewritten after it was loaded, and an adapter with DoRA"
                " or saved embeddings needs those that are served. Put them back, or load the model again."
            )
        matrix = self.checkpoint.matrices[module]
        wanted = "none" if exact else self.checkpoint.wanted(module, self.quantize)
        for start, end in row_slices(0, matrix.outputs, matrix.inputs):
            yield slice(start, end), matrix.dense(start, end, wanted)

    def vector(self, name: str) -> np.ndarray | None:
        return self._prepared[name].view(np.float32) if name in self.checkpoint.vectors else None

    def embedding(self, module: str) -> np.ndarray:
        return self._prepared[module].view(self.checkpoint.kind(module, "none")).reshape(-1, self.architecture.hidden)

    def norm(self, module: str, weight: np.ndarray | None = None, bias: np.ndarray | None = None) -> Norm:
        """The base's norm, or that with an adapter's own weight or bias."""
        family = self.architecture.family
        weight = self._prepared[f"{module}.weight"].view(np.float32) if weight is None else weight.astype(np.float32)
        bias = self.vector(f"{module}.bias") if bias is None else bias
        return Norm(module, weight + family.norm_offset, bias, self.architecture.epsilon, family.centred_norms)

    def linear(self, name: str) -> Linear:
        parts, matrices, biases = self.architecture.linears[name], [], []
        for index, (module, start, end) in enumerate(parts):
            kind, bias = self.checkpoint.kind(module, self.quantize), self.vector(f"{module}.bias")
            matrices.append(Matrix(kind, self._prepared[f"{name}.{index}"], end - start))
            biases.append(None if bias is None else bias[start:end])
        return Linear(name, self.architecture.projections[parts[0].module].inputs, tuple(matrices), tuple(biases))
