"""The weight matrix of one module, whether stored as floats or by bitsandbytes."""

import json
from functools import cached_property

import numpy as np

from budwood.checkpoints.quantize import GROUP, LEVELS, Quantized, quantize
from budwood.checkpoints.tensors import Tensors
from budwood.errors import LoadError

STATE = "weight.quant_state.bitsandbytes__"
NESTED = ("weight.nested_absmax", "weight.nested_quant_map")


class StoredMatrix:
    """[outputs, inputs]. `names` are the tensors that it is made of."""

    def __init__(self, tensors: Tensors, module: str, outputs: int, inputs: int, transposed: bool = False) -> None:
        self._tensors, self._module, self._transposed = tensors, module, transposed
        self.outputs, self.inputs = outputs, inputs
        self._weight = f"{module}.weight"
        self.stored_kind = next((kind for kind in LEVELS if f"{module}.{STATE}{kind}" in tensors), None)
        parts, self._nested_block = ["weight"], 0
        if self.stored_kind:
            self._read_state()
            parts += [STATE + self.stored_kind, "weight.absmax", "weight.quant_map", *NESTED * bool(self._nested_block)]
        elif f"{module}.SCB" in tensors:
            self.stored_kind = "int8"
            self._check_int8()
            parts += ["SCB", "weight_format"]
        else:
            tensors.expect(self._weight, *((inputs, outputs) if transposed else (outputs, inputs)))
            self._dtype = tensors.dtype(self._weight)
        self.names = [f"{module}.{part}" for part in parts]

    def _refuse(self, why: str) -> LoadError:
        return LoadError(f"The bitsandbytes weights of {self._module} in {self._tensors.source.name} {why}.")

    def _read_state(self) -> None:
        tensors, size = self._tensors, self.outputs * self.inputs
        try:
            state = json.loads(tensors.read(f"{self._module}.{STATE}{self.stored_kind}").tobytes())
            shape, self._block, self._dtype = list(state["shape"]), int(state["blocksize"]), str(state["dtype"])
            self._nested_block = int(state.get("nested_blocksize", 0))
            self._nested_offset = float(state.get("nested_offset", 0))
            stored_bytes = np.prod(tensors.shape(self._weight)) * np.dtype(tensors.dtype(self._weight)).itemsize
            blocks = -(-size // self._block)
            np.dtype(self._dtype)
        except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
            raise self._refuse("have a damaged quant_state") from error
        if shape != [self.outputs, self.inputs] or stored_bytes != (size + 1) // 2:
            raise self._refuse(f"do not have the shape {[self.outputs, self.inputs]} that the model needs")
        tensors.expect(f"{self._weight}.absmax", blocks)
        tensors.expect(f"{self._weight}.quant_map", 16)
        if self._nested_block:
            tensors.expect(f"{self._weight}.nested_absmax", -(-blocks // self._nested_block))
            tensors.expect(f"{self._weight}.nested_quant_map", 256)
        if not np.allclose(tensors.floats(f"{self._weight}.quant_map"), LEVELS[str(self.stored_kind)], atol=1e-3):
            raise self._refuse(f"do not use the levels of {self.stored_kind}")

    def _check_int8(self) -> None:
        self._dtype, layout = "float32", f"{self._module}.weight_format"
        self._tensors.expect(self._weight, self.outputs, self.inputs)
        self._tensors.expect(f"{self._module}.SCB", self.outputs)
        if self._tensors.dtype(self._weight) != "int8" or (
            layout in self._tensors and self._tensors.read(layout).any()
        ):
            raise self._refuse("are not row-major int8. Save them again with a current bitsandbytes")

    def kind(self, wanted: str) -> str:
        """The kind that `rows` gives. 4-bit blocks that our groups cannot hold become the floats they stand for."""
        if wanted == "none":
            return self._dtype
        if self.stored_kind in LEVELS:
            return str(self.stored_kind) if self.inputs % GROUP == self._block % GROUP == 0 else self._dtype
        return self.stored_kind or ("float16" if wanted in LEVELS and self.inputs % GROUP else wanted)

    def rows(self, start: int, end: int, wanted: str) -> np.ndarray | Quantized:
        """Rows in `kind(wanted)`. Quantised ones are padded to whole groups."""
        kind, padding = self.kind(wanted), ((0, 0), (0, -self.inputs % GROUP))
        if self.stored_kind in LEVELS:
            codes, scales = self._codes(start, end), self._scales
            if kind == self.stored_kind:
                blocks = np.arange(start * self.inputs, end * self.inputs, GROUP) // self._block
                return Quantized(kind, codes, scales[blocks].astype(np.float16).reshape(end - start, -1))
            places = np.arange(start * self.inputs, end * self.inputs).reshape(codes.shape)
            return (LEVELS[str(self.stored_kind)][codes] * scales[places // self._block]).astype(kind)
        if self.stored_kind:
            codes = self._tensors.read(self._weight, slice(start, end))
            scales = self._tensors.floats(f"{self._module}.SCB", slice(start, end))[:, None]
            if kind != "int8":
                return codes * (scales.astype(np.float32) / 127)
            codes = np.pad(codes.clip(-127), padding)
            return Quantized(kind, codes, scales.astype(np.float16).repeat(codes.shape[1] // GROUP, axis=1))
        if wanted == "none":
            return self._floats(start, end)
        if kind == wanted:
            return quantize(np.pad(self._floats(start, end), padding), kind)
        # bitsandbytes' blocks cross rows here. Every GROUP rows, one starts with a row.
        first = start - start % GROUP
        flat = self._floats(first, min(self.outputs, end + -end % GROUP)).reshape(1, -1)
        levels = quantize(np.pad(flat, ((0, 0), (0, -flat.size % GROUP))), wanted).dense()[0, : flat.size]
        return levels.reshape(-1, self.inputs)[start - first : end - first].astype(kind)

    def dense(self, start: int, end: int, wanted: str) -> np.ndarray:
        """The float32 values that `rows` stand for."""
        rows = self.rows(start, end, wanted)
        return rows.dense()[:, : self.inputs] if isinstance(rows, Quantized) else rows.astype(np.float32)

    def _floats(self, start: int, end: int) -> np.ndarray:
        if self._transposed:
            return self._tensors.floats(self._weight, slice(None), slice(start, end)).T
        return self._tensors.floats(self._weight, slice(start, end))

    def _codes(self, start: int, end: int) -> np.ndarray:
        per_item = 2 * np.dtype(self._tensors.dtype(self._weight)).itemsize
        first, last = start * self.inputs, end * self.inputs
        pairs = self._tensors.read(self._weight, slice(first // per_item, -(-last // per_item))).view(np.uint8).ravel()
        codes = np.stack([pairs >> 4, pairs & 15], axis=1).ravel()
        return codes[first % per_item :][: last - first].reshape(end - start, -1)

    @cached_property
    def _scales(self) -> np.ndarray:
        if not self._nested_block:
            return self._tensors.floats(f"{self._weight}.absmax").astype(np.float32)
        codes = self._tensors.read(f"{self._weight}.absmax").astype(np.uint8)
        outer, levels = (self._tensors.floats(f"{self._module}.{part}") for part in NESTED)
        return levels[codes] * outer.repeat(self._nested_block)[: len(codes)] + np.float32(self._nested_offset)
