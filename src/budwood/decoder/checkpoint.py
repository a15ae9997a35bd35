"""A base's files, checked against its architecture, and what each matrix becomes under a quantisation."""

from itertools import product

from budwood.checkpoints.bitsandbytes import open_bitsandbytes
from budwood.checkpoints.experts import ExpertSet
from budwood.checkpoints.locate import Source
from budwood.checkpoints.matrices import (
    FP8_SCALES,
    MXFP4_CODES,
    FloatMatrix,
    Fp8Matrix,
    Mxfp4Matrix,
    SomeRows,
    StoredMatrix,
)
from budwood.checkpoints.quantize import CHOICES, INT8, NF4, Format
from budwood.decoder.architecture import LAYER_EMBEDDING, Architecture
from budwood.decoder.modules import HEAD, Projection
from budwood.errors import LoadError
from budwood.machine import available_memory, format_size

ROOMY_SHARE = 0.8  # of the memory: `auto` keeps the larger format while the weights take less


class Checkpoint:
    """Every tensor is accounted for."""

    def __init__(self, source: Source, architecture: Architecture) -> None:
        self.name = source.name
        self.architecture = architecture
        self.tensors = architecture.open_tensors(source)
        modules = architecture.modules
        self.matrices: dict[str, StoredMatrix] = {}
        for module, table in modules.embeddings.items():
            self.matrices[module] = self._open(module, Projection(table.rows, table.width))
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

        stored_formats = (matrix.bitsandbytes_format for matrix in self.matrices.values())
        self.stored_quantization = next((stored.name for stored in stored_formats if stored), None)

    def _open(self, module: str, shape: Projection) -> StoredMatrix:
        tensors = self.tensors
        module = self._stored_as(module)
        if f"{module}.{MXFP4_CODES}" in tensors:
            return Mxfp4Matrix(tensors, module, shape.outputs, shape.inputs)
        if f"{module}.{FP8_SCALES}" in tensors and self.matrices:
            embedding = self.matrices[self.architecture.family.embedding]  # which has the model's own type of float
            block = self.architecture.fp8_block
            return Fp8Matrix(tensors, module, shape.outputs, shape.inputs, embedding.float_format, block)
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

    def _stored_as(self, module: str) -> str:
        """A tied checkpoint holds either the embedding or the head."""
        embedding = self.architecture.family.embedding
        twin = {HEAD: embedding, embedding: HEAD}.get(module)
        is_missing = f"{module}.weight" not in self.tensors
        return twin if twin and self.architecture.tied and is_missing and f"{twin}.weight" in self.tensors else module

    def _refuse_unused_tensors(self) -> None:
        used = {name for matrix in self.matrices.values() for name in matrix.names} | set(self.vector_shapes)
        for name, stored_name in self.tensors.stored_names.items():
            if name not in used:
                raise LoadError(
                    f"{self.name} holds {stored_name}, which a causal model with its config.json does not use."
                )

    def wanted(self, module: str, quantize: str) -> Format | None:
        """None for floats. Routers stay so, since a small error there changes the choice of experts."""
        projection = self.architecture.modules.projections.get(module)
        if CHOICES[quantize] is None or projection is None or projection.role == "router":
            return None
        if module == HEAD:
            return INT8
        was_spared = self.stored_quantization and not self.matrices[module].bitsandbytes_format
        return None if was_spared else CHOICES[quantize]

    def format(self, module: str, quantize: str) -> Format:
        return self.matrices[module].format(self.wanted(module, quantize))

    def size(self, quantize: str, widest: int = 4) -> int:
        """In bytes, of what stays in memory. `widest` is the most bytes that the back end gives a weight."""
        return int(
            sum(
                matrix.outputs * matrix.inputs * min(self.format(module, quantize).weight_bytes, widest)
                for module, matrix in self.matrices.items()
                if module != LAYER_EMBEDDING
            )
        )

    def sizes(self) -> dict[str, int]:
        """In each quantisation that it can run as."""
        choices = ["none", self.stored_quantization] if self.stored_quantization else CHOICES
        return {quantize: self.size(quantize) for quantize in choices}

    def choose(self, quantize: str, roomy: str = INT8.name, memory: int | None = None, widest: int = 4) -> str:
        """Settle `auto`, and refuse what cannot be. `roomy` is the choice where it fits."""
        memory = available_memory() if memory is None else memory
        stored = self.stored_quantization
        if quantize == "auto":
            quantize = stored or (roomy if self.size(roomy, widest) < ROOMY_SHARE * memory else NF4.name)
        if stored and quantize not in (stored, "none"):
            raise LoadError(f"{self.name} is stored as {stored}, so it cannot run as {quantize}.")
        size = self.size(quantize, widest)
        if size > memory:
            least = self.size(NF4.name)
            hint = f" As nf4 it needs {format_size(least)}." if size > least else ""
            raise LoadError(
                f"{self.name} needs {format_size(size)} as {quantize}, but {format_size(memory)} is free.{hint}"
            )
        return quantize
