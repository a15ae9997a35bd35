"""The weight matrix of one module, in each of the ways in which checkpoints store it."""

from abc import ABC, abstractmethod

import numpy as np

from budwood.checkpoints.quantize import FLOAT16, FORMATS, GROUP, MXFP4, Format, Quantized, pad_columns
from budwood.checkpoints.tensors import Tensors
from budwood.errors import LoadError

FP8_TYPES = ("float8_e4m3fn", "float8_e5m2")
FP8_SCALES = "weight_scale_inv"  # a factor, despite its name
COMPRESSED_FP8_SCALES = "weight_scale"  # the same, in compressed-tensors
MXFP4_CODES = "weight_blocks"
MXFP4_SCALES = "weight_scales"


class StoredMatrix(ABC):
    """[outputs, inputs]. Wherever `wanted` is None, the rows are wanted as floats."""

    roles: tuple[str, ...] = ("weight",)  # its tensors are named MODULE.ROLE
    float_format: Format  # of the values that it stands for
    stored_as: str | None = None  # the name of its quantisation, where that decides the whole model's

    def __init__(self, tensors: Tensors, module: str, outputs: int, inputs: int) -> None:
        self._tensors = tensors
        self._module = module
        self.outputs = outputs
        self.inputs = inputs

    @property
    def names(self) -> list[str]:
        return [self._name(role) for role in self.roles]

    def _name(self, role: str) -> str:
        return f"{self._module}.{role}"

    @abstractmethod
    def floats(self, start: int, end: int) -> np.ndarray:
        """Rows in `float_format`."""

    def format(self, wanted: Format | None) -> Format:
        """What `rows` gives. 4-bit blocks that our groups cannot hold become the floats that they stand for."""
        if wanted is None:
            return self.float_format
        return FLOAT16 if wanted.levels and self.inputs % GROUP else wanted

    def rows(self, start: int, end: int, wanted: Format | None) -> np.ndarray | Quantized:
        if wanted is None:
            return self.floats(start, end)
        if self.format(wanted) == wanted:
            return wanted.quantize(self.floats(start, end))
        # bitsandbytes' blocks cross rows here. Every GROUP rows, one starts with a row.
        first = start - start % GROUP
        last = min(self.outputs, end + -end % GROUP)
        flat = self.floats(first, last).reshape(1, -1)
        rounded = wanted.quantize(flat).dense()[0, : flat.size].reshape(-1, self.inputs)
        return rounded[start - first : end - first].astype(FLOAT16.name)

    def input_order(self, wanted: Format | None) -> np.ndarray | None:
        """The input that each column of `rows` is for, if they are not in order."""
        return None

    def dense(self, start: int, end: int, wanted: Format | None) -> np.ndarray:
        """The float32 values that `rows` stand for."""
        rows = self.rows(start, end, wanted)
        values = rows.dense()[:, : self.inputs] if isinstance(rows, Quantized) else rows.astype(np.float32)
        order = self.input_order(wanted)
        return values if order is None else values[:, np.argsort(order)]


class FloatMatrix(StoredMatrix):
    def __init__(self, tensors: Tensors, module: str, outputs: int, inputs: int, transposed: bool = False) -> None:
        super().__init__(tensors, module, outputs, inputs)
        self._transposed = transposed
        tensors.expect(self._name("weight"), *((inputs, outputs) if transposed else (outputs, inputs)))
        tensors.expect_floats(self._name("weight"))
        self.float_format = FORMATS[tensors.dtype(self._name("weight"))]

    def floats(self, start: int, end: int) -> np.ndarray:
        if self._transposed:
            return self._tensors.floats(self._name("weight"), slice(None), slice(start, end)).T
        return self._tensors.floats(self._name("weight"), slice(start, end))


class Fp8Matrix(StoredMatrix):
    """8-bit floats, with a factor for the whole matrix, each row or each block. They are read as wider floats.

    Its activations are not rounded to FP8, so their scale goes unused.
    """

    def __init__(
        self, tensors: Tensors, module: str, outputs: int, inputs: int, float_format: Format, block: tuple[int, int]
    ) -> None:
        """`block` is the config's size of a block, in outputs and inputs."""
        super().__init__(tensors, module, outputs, inputs)
        self.float_format = float_format
        scales_role = FP8_SCALES if self._name(FP8_SCALES) in tensors else COMPRESSED_FP8_SCALES
        self.roles = ("weight", scales_role, "activation_scale", "input_scale")
        self._scales = self._name(scales_role)
        tensors.expect(self._name("weight"), outputs, inputs)
        if tensors.dtype(self._name("weight")) not in FP8_TYPES:
            raise LoadError(f"{module} in {tensors.source.name} has FP8's scales, but weights of another type.")
        if np.prod(tensors.shape(self._scales)) == 1:
            block = (outputs, inputs)
        elif tensors.shape(self._scales) == (outputs, 1):
            block = (1, inputs)
        self._block_outputs, self._block_inputs = block
        self._grid = (-(-outputs // self._block_outputs), -(-inputs // self._block_inputs))
        if self._grid != (1, 1):
            tensors.expect(self._scales, *self._grid)

    def floats(self, start: int, end: int) -> np.ndarray:
        values = self._tensors.read(self._name("weight"), slice(start, end)).astype(np.float32)
        grid = self._tensors.floats(self._scales).astype(np.float32).reshape(self._grid)
        row_scales = grid[np.arange(start, end) // self._block_outputs]
        values *= row_scales.repeat(self._block_inputs, axis=1)[:, : self.inputs]
        return self._tensors.finite(self._name("weight"), values).astype(self.float_format.name)


class Mxfp4Matrix(StoredMatrix):
    """Two codes to a byte, the first in its low half, and a power of two for each group. It is never quantised anew."""

    roles = (MXFP4_CODES, MXFP4_SCALES)
    float_format = FORMATS["bfloat16"]  # which holds every value exactly

    def __init__(self, tensors: Tensors, module: str, outputs: int, inputs: int) -> None:
        super().__init__(tensors, module, outputs, inputs)
        groups = -(-inputs // MXFP4.group)
        tensors.expect(self._name(MXFP4_CODES), outputs, groups, MXFP4.group // 2)
        tensors.expect(self._name(MXFP4_SCALES), outputs, groups)
        if inputs % MXFP4.group or {tensors.dtype(name) for name in self.names} != {"uint8"}:
            raise LoadError(f"The MXFP4 weights of {module} in {tensors.source.name} are not bytes in whole groups.")

    def _stored(self, start: int, end: int) -> Quantized:
        pairs = self._tensors.read(self._name(MXFP4_CODES), slice(start, end))
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(end - start, -1)
        exponents = self._tensors.read(self._name(MXFP4_SCALES), slice(start, end))
        scales = pad_columns(exponents, MXFP4.group).view(MXFP4.scale_type)
        return Quantized(MXFP4, pad_columns(codes), self._tensors.finite(self._name(MXFP4_SCALES), scales))

    def floats(self, start: int, end: int) -> np.ndarray:
        return self._stored(start, end).dense()[:, : self.inputs].astype(self.float_format.name)

    def format(self, wanted: Format | None) -> Format:
        return self.float_format if wanted is None else MXFP4

    def rows(self, start: int, end: int, wanted: Format | None) -> np.ndarray | Quantized:
        return self.floats(start, end) if wanted is None else self._stored(start, end)


class SomeRows(StoredMatrix):
    """Of another matrix, at even steps."""

    def __init__(self, whole: StoredMatrix, rows: slice) -> None:
        self._whole = whole
        self._rows = range(whole.outputs)[rows]
        super().__init__(whole._tensors, whole._module, outputs=len(self._rows), inputs=whole.inputs)
        self.roles = whole.roles
        self.float_format = whole.float_format
        self.stored_as = whole.stored_as

    def format(self, wanted: Format | None) -> Format:
        return self._whole.format(wanted)

    def floats(self, start: int, end: int) -> np.ndarray:
        rows = self._rows[start:end]
        return self._whole.floats(rows[0], rows[-1] + 1)[:: rows.step]

    def rows(self, start: int, end: int, wanted: Format | None) -> np.ndarray | Quantized:
        rows = self._rows[start:end]
        return self._whole.rows(rows[0], rows[-1] + 1, wanted)[:: rows.step]
