"""A base's files, checked against its architecture, and what each matrix becomes under a quantisation."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from budwood.checkpoints.bitsandbytes import open_bitsandbytes
from budwood.checkpoints.experts import ExpertSet
from budwood.checkpoints.integers import IntegerMatrix, open_integers
from budwood.checkpoints.locate import Source
from budwood.checkpoints.matrices import (
    COMPRESSED_FP8_SCALES,
    FP8_SCALES,
    MXFP4_CODES,
    FloatMatrix,
    Fp8Matrix,
    Mxfp4Matrix,
    SomeRows,
    StoredMatrix,
)
from budwood.checkpoints.quantize import CHOICES, INT4, INT8, NF4, Format
from budwood.decoder.architecture import LAYER_EMBEDDING, Architecture
from budwood.decoder.calibrated import MOST_BITS, CalibratedMatrix, Calibration
from budwood.decoder.modules import HEAD, Part, Projection
from budwood.errors import LoadError
from budwood.machine import available_memory, format_size

ROOMY_SHARE = 0.8  # of the memory: `auto` keeps the larger format while the weights take less
KV_SCALES = (".k_scale", ".v_scale")  # for a server that keeps KV in FP8. Ours has scales of its own.


class Checkpoint:
    """Every tensor is accounted for."""

    def __init__(self, source: Source, architecture: Architecture) -> None:
        self.name = source.name
        self.architecture = architecture
        self.calibration: Calibration | None = None
        self.tensors = architecture.open_tensors(source)
        modules = architecture.modules
        self.matrices: dict[str, StoredMatrix] = {}
        for module, table in modules.embeddings.items():
            self.matrices[module] = self._open(module, Projection(table.rows, table.width))
        if (
            architecture.head
            and not architecture.tied
            and not any(name.startswith(HEAD) for name in self.tensors.stored_names)
        ):
            hint = "If it gives embeddings, say how it pools in its budwood.toml."
            raise LoadError(f"{self.name} lacks the tensor {HEAD}.weight, so it cannot write. {hint}")
        for experts in modules.expert_sets:
            self.matrices |= self._open_joint_modules(experts)
        for module, projection in modules.projections.items():
            if module not in self.matrices:
                self.matrices[module] = self._open(module, projection)

        self.vector_shapes = {source.weight: source.shape for source in modules.vectors.values()}
        self.vector_shapes |= {source.bias: source.shape[:1] for source in modules.vectors.values() if source.bias}
        for module, projection in modules.projections.items():
            if projection.biased:
                self.vector_shapes[f"{module}.bias"] = (projection.outputs,)
        for name, shape in self.vector_shapes.items():
            self.tensors.expect(name, *shape)
        self._refuse_unused_tensors()

        self.stored_quantization = next(filter(None, (matrix.stored_as for matrix in self.matrices.values())), None)
        for parts in modules.linears.values():
            self._agree_on_order(parts)

    def _open(self, module: str, shape: Projection) -> StoredMatrix:
        tensors = self.tensors
        module = self._stored_as(module)
        if f"{module}.{MXFP4_CODES}" in tensors:
            return Mxfp4Matrix(tensors, module, shape.outputs, shape.inputs)
        packing = self.architecture.packing
        if integers := open_integers(tensors, module, shape.outputs, shape.inputs, packing):
            return integers
        has_fp8_scales = any(f"{module}.{role}" in tensors for role in (FP8_SCALES, COMPRESSED_FP8_SCALES))
        if has_fp8_scales and self.matrices:
            embedding = self.matrices[self.architecture.family.embedding]  # which has the model's own type of float
            return Fp8Matrix(tensors, module, shape.outputs, shape.inputs, embedding.float_format, packing.fp8_block)
        quantized = open_bitsandbytes(tensors, module, shape.outputs, shape.inputs)
        return quantized or FloatMatrix(tensors, module, shape.outputs, shape.inputs, shape.transposed)

    def _open_joint_modules(self, experts: ExpertSet) -> dict[str, StoredMatrix]:
        matrices: dict[str, StoredMatrix] = {}
        for stack, expert in product(experts.stacks(), range(experts.count)):
            if f"{stack.joint_module(expert)}.weight" in self.tensors:
                joint = self._open(stack.joint_module(expert), Projection(stack.outputs, stack.inputs))
                for part, modules in enumerate(stack.modules):
                    matrices[modules[expert]] = SomeRows(joint, stack.rows(part))
        return matrices

    def _agree_on_order(self, parts: Sequence[Part]) -> None:
        """A linear's inputs can be put in one order, for all its parts. Experts would each need their own."""
        matrices = [self.matrices[module] for part in parts for module in part.modules]
        integers = [matrix for matrix in matrices if isinstance(matrix, IntegerMatrix)]
        orders = [matrix.input_order(INT8) for matrix in matrices]
        are_alike = all(np.array_equal(order, orders[0]) for order in orders)  # type: ignore[arg-type]
        for matrix in integers:
            matrix.may_reorder = are_alike and len(matrices) == len(parts)

    def _stored_as(self, module: str) -> str:
        """A tied checkpoint holds either the embedding or the head."""
        embedding = self.architecture.family.embedding
        twin = {HEAD: embedding, embedding: HEAD}.get(module)
        is_missing = f"{module}.weight" not in self.tensors
        return twin if twin and self.architecture.tied and is_missing and f"{twin}.weight" in self.tensors else module

    def _refuse_unused_tensors(self) -> None:
        used = {name for matrix in self.matrices.values() for name in matrix.names} | set(self.vector_shapes)
        for name, stored_name in self.tensors.stored_names.items():
            if name not in used and not (self.architecture.packing.method and name.endswith(KV_SCALES)):
                raise LoadError(
                    f"{self.name} holds {stored_name}, which a causal model with its config.json does not use."
                )

    def takes_calibration(self, module: str) -> bool:
        """Whether int4 quantises it: not the head, a router, or a matrix that stays as it is stored."""
        return self.wanted(module, NF4.name) == NF4 and self.matrices[module].format(INT8) == INT8

    def calibrate(self, calibration: Calibration) -> None:
        """int4 needs this first."""
        self.calibration = calibration
        for module in filter(self.takes_calibration, calibration.energies):
            self.matrices[module] = CalibratedMatrix(
                self.matrices[module], calibration.energies[module], calibration.search
            )

    def wanted(self, module: str, quantize: str) -> Format | None:
        """None for floats. Routers stay so, since a small error there changes the choice of experts."""
        projection = self.architecture.modules.projections.get(module)
        # Under a stored method, int8 is for the matrices that the kernels cannot run as stored.
        chosen = CHOICES.get(quantize, INT8)
        if chosen is None or projection is None or projection.role == "router":
            return None
        if module == HEAD or (chosen == INT4 and self.calibration and module in self.calibration.sensitive):
            return INT8
        was_spared = self.stored_quantization and not self.matrices[module].stored_as
        return None if was_spared else chosen

    def format(self, module: str, quantize: str) -> Format:
        return self.matrices[module].format(self.wanted(module, quantize))

    def size(self, quantize: str, widest: int = 4) -> int:
        """In bytes, of what stays in memory. `widest` is the most bytes that the back end gives a weight."""

        def weight_bytes(module: str) -> float:
            is_unknown = quantize == INT4.name and not self.calibration and self.takes_calibration(module)
            return MOST_BITS / 8 if is_unknown else min(self.format(module, quantize).weight_bytes, widest)

        return int(
            sum(
                matrix.outputs * matrix.inputs * weight_bytes(module)
                for module, matrix in self.matrices.items()
                if module != LAYER_EMBEDDING
            )
        )

    def sizes(self) -> dict[str, int]:
        """In each quantisation that it can run as."""
        choices = ["none", self.stored_quantization] if self.stored_quantization else CHOICES
        return {
            quantize: self.size(quantize) for quantize in choices if self.architecture.head or quantize != INT4.name
        }

    def choose(self, quantize: str, preferred: Sequence[str], memory: int | None = None, widest: int = 4) -> str:
        """Settle `auto`, and refuse what cannot be. `auto` is the first of `preferred` that fits well, or else nf4."""
        memory = available_memory() if memory is None else memory
        stored = self.stored_quantization
        if quantize == "auto":
            roomy = (one for one in preferred if one in self.sizes() and self.size(one, widest) < ROOMY_SHARE * memory)
            quantize = stored or next(roomy, NF4.name)
        if stored and quantize not in (stored, "none"):
            raise LoadError(f"{self.name} is stored as {stored}, so it cannot run as {quantize}.")
        if quantize == INT4.name and not self.architecture.head:
            raise LoadError(f"{self.name} does not write, and int4 is calibrated on a model's own text. Choose nf4.")
        if not stored and quantize not in CHOICES:
            raise LoadError(f"{self.name} is not stored as {quantize}, and budwood does not write that format.")
        size = self.size(quantize, widest)
        if size > memory:
            least = self.size(stored or NF4.name)
            hint = f" As {stored or NF4.name} it needs {format_size(least)}." if size > least else ""
            raise LoadError(
                f"{self.name} needs {format_size(size)} as {quantize}, but {format_size(memory)} is free.{hint}"
            )
        return quantize
