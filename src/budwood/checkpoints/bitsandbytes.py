"""Matrices as bitsandbytes saves them, in 4 or 8 bits."""

import json
from functools import cached_property

import numpy as np

from budwood.checkpoints.matrices import StoredMatrix
from budwood.checkpoints.quantize import FLOAT32, FORMATS, FP4, GROUP, INT8, NF4, Format, Quantized, pad_columns
from budwood.checkpoints.tensors import Tensors
from budwood.errors import LoadError

STATE = "weight.quant_state.bitsandbytes__"  # followed by the format's name
NESTED_SCALES = "weight.nested_absmax"
NESTED_LEVELS = "weight.nested_quant_map"
NESTED_LEVEL_COUNT = 256
LEVEL_TOLERANCE = 1e-3


def open_bitsandbytes(tensors: Tensors, module: str, outputs: int, inputs: int) -> StoredMatrix | None:
    """None if bitsandbytes did not quantise this module."""
    for four_bits in (NF4, FP4):
        if f"{module}.{STATE}{four_bits.name}" in tensors:
            return _FourBitMatrix(tensors, module, outputs, inputs, four_bits)
    return _EightBitMatrix(tensors, module, outputs, inputs) if f"{module}.SCB" in tensors else None


def _refusal(tensors: Tensors, module: str, why: str) -> LoadError:
    return LoadError(f"The bitsandbytes weights of {module} in {tensors.source.name} {why}.")


class _FourBitMatrix(StoredMatrix):
    """One flat run of codes, the first of a byte in its high half. A block shares a scale, and may cross rows."""

    def __init__(self, tensors: Tensors, module: str, outputs: int, inputs: int, stored: Format) -> None:
        super().__init__(tensors, module, outputs, inputs)
        self._stored_format = stored
        self.stored_as = stored.name
        self.roles = ("weight", STATE + stored.name, "weight.absmax", "weight.quant_map")
        self._item_bytes = np.dtype(tensors.dtype(self._name("weight"))).itemsize
        try:
            state = json.loads(tensors.read(self._name(STATE + stored.name)).tobytes())
            shape = list(state["shape"])
            self._block = int(state["blocksize"])
            self._nested_block = int(state.get("nested_blocksize", 0))  # scales that share a scale of their own
            self._nested_offset = float(state.get("nested_offset", 0))
            self.float_format = FORMATS[np.dtype(str(state["dtype"])).name]
            blocks = -(-outputs * inputs // self._block)
        except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
            raise _refusal(tensors, module, "have a damaged quant_state") from error

        stored_bytes = np.prod(tensors.shape(self._name("weight"))) * self._item_bytes
        if shape != [outputs, inputs] or stored_bytes != (outputs * inputs + 1) // 2:
            raise _refusal(tensors, module, f"do not have the shape {[outputs, inputs]} that the model needs")
        tensors.expect(self._name("weight.absmax"), blocks)
        tensors.expect(self._name("weight.quant_map"), len(stored.levels))
        if self._nested_block:
            self.roles += (NESTED_SCALES, NESTED_LEVELS)
            tensors.expect(self._name(NESTED_SCALES), -(-blocks // self._nested_block))
            tensors.expect(self._name(NESTED_LEVELS), NESTED_LEVEL_COUNT)
        if not np.allclose(tensors.floats(self._name("weight.quant_map")), stored.level_array, atol=LEVEL_TOLERANCE):
            raise _refusal(tensors, module, f"do not use the levels of {stored.name}")

    def format(self, wanted: Format | None) -> Format:
        fits_our_groups = self.inputs % GROUP == 0 and self._block % GROUP == 0
        return self._stored_format if wanted and fits_our_groups else self.float_format

    def rows(self, start: int, end: int, wanted: Format | None) -> np.ndarray | Quantized:
        if not self.format(wanted).is_quantized:
            return self.floats(start, end)
        blocks = np.arange(start * self.inputs, end * self.inputs, GROUP) // self._block
        scales = self._scales[blocks].astype(self._stored_format.scale_type).reshape(end - start, -1)
        return Quantized(self._stored_format, self._codes(start, end), scales)

    def floats(self, start: int, end: int) -> np.ndarray:
        levels = self._stored_format.level_array[self._codes(start, end)]
        blocks = np.arange(start * self.inputs, end * self.inputs).reshape(levels.shape) // self._block
        return (levels * self._scales[blocks]).astype(self.float_format.name)

    def _codes(self, start: int, end: int) -> np.ndarray:
        item_codes = 2 * self._item_bytes
        first_code = start * self.inputs
        end_code = end * self.inputs
        items = slice(first_code // item_codes, -(-end_code // item_codes))
        pairs = self._tensors.read(self._name("weight"), items).view(np.uint8).ravel()
        codes = np.stack([pairs >> 4, pairs & 15], axis=1).ravel()
        skipped = first_code % item_codes
        return codes[skipped : skipped + end_code - first_code].reshape(end - start, -1)

    @cached_property
    def _scales(self) -> np.ndarray:
        """float32 [blocks]"""
        if not self._nested_block:
            return self._tensors.floats(self._name("weight.absmax")).astype(np.float32)
        codes = self._tensors.read(self._name("weight.absmax")).astype(np.uint8)
        levels = self._tensors.floats(self._name(NESTED_LEVELS))
        outer_scales = self._tensors.floats(self._name(NESTED_SCALES)).repeat(self._nested_block)
        return levels[codes] * outer_scales[: len(codes)] + np.float32(self._nested_offset)


class _EightBitMatrix(StoredMatrix):
    """Codes in 127ths of each row's scale."""

    roles = ("weight", "SCB", "weight_format")
    float_format = FLOAT32
    stored_as = INT8.name

    def __init__(self, tensors: Tensors, module: str, outputs: int, inputs: int) -> None:
        super().__init__(tensors, module, outputs, inputs)
        tensors.expect(self._name("weight"), outputs, inputs)
        tensors.expect(self._name("SCB"), outputs)
        is_tiled = self._name("weight_format") in tensors and tensors.read(self._name("weight_format")).any()
        if is_tiled or tensors.dtype(self._name("weight")) != "int8":
            raise _refusal(tensors, module, "are not row-major int8. Save them again with a current bitsandbytes")

    def format(self, wanted: Format | None) -> Format:
        return INT8 if wanted else self.float_format

    def rows(self, start: int, end: int, wanted: Format | None) -> np.ndarray | Quantized:
        if wanted is None:
            return self.floats(start, end)
        codes = pad_columns(self._tensors.read(self._name("weight"), slice(start, end)).clip(-INT8.units))
        scales = self._row_scales(start, end).astype(INT8.scale_type)
        return Quantized(INT8, codes, scales.repeat(codes.shape[1] // GROUP, axis=1))

    def floats(self, start: int, end: int) -> np.ndarray:
        codes = self._tensors.read(self._name("weight"), slice(start, end))
        return codes * (self._row_scales(start, end).astype(np.float32) / INT8.units)

    def _row_scales(self, start: int, end: int) -> np.ndarray:
        return self._tensors.floats(self._name("SCB"), slice(start, end))[:, None]
