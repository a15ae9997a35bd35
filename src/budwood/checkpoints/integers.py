"""Matrices as AWQ, GPTQ and compressed-tensors save them: each weight is (code - zero) * scale, in groups of inputs."""

from abc import abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from budwood.checkpoints.matrices import StoredMatrix
from budwood.checkpoints.packing import AWQ, COMPRESSED_TENSORS, GPTQ, READ_BITS, Packing
from budwood.checkpoints.quantize import FORMATS, STORED_INT8, UINT4, UINT4_IN_32, Format, Quantized, pad_columns
from budwood.checkpoints.tensors import Tensors
from budwood.errors import LoadError

WORD_BITS = 32
AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of its eight outputs lies


def open_integers(tensors: Tensors, module: str, outputs: int, inputs: int, packing: Packing) -> "IntegerMatrix | None":
    """None if this module is not stored so."""
    if packing.method == AWQ and f"{module}.qweight" in tensors:
        return _AwqMatrix(tensors, module, outputs, inputs, packing)
    if packing.method == GPTQ and f"{module}.qweight" in tensors:
        return _GptqMatrix(tensors, module, outputs, inputs, packing)
    if packing.method == COMPRESSED_TENSORS and f"{module}.weight_scale" in tensors:
        is_packed = f"{module}.weight_packed" in tensors
        if is_packed or tensors.dtype(f"{module}.weight") == "int8":
            return _CompressedMatrix(tensors, module, outputs, inputs, packing)
    return None


def _unpacked(words: np.ndarray, bits: int) -> np.ndarray:
    """uint8: each row's codes, which start from a word's lowest bits."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    codes = [packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)]
    return np.stack(codes, axis=-1).reshape(len(words), -1)


class _Rows(NamedTuple):
    codes: np.ndarray  # uint8 [rows, inputs]
    zeros: np.ndarray  # uint8 [rows, groups]
    scales: np.ndarray  # [rows, groups]


class IntegerMatrix(StoredMatrix):
    """It stays as stored where the kernels can run it. Otherwise the values that it stands for become int8."""

    group_numbers_role: str  # of the tensor that gives each input's group, with activation order

    def __init__(self, tensors: Tensors, module: str, outputs: int, inputs: int, packing: Packing) -> None:
        super().__init__(tensors, module, outputs, inputs)
        self.stored_as = packing.method
        self.may_reorder = True  # False where its inputs must keep their order
        self._packing = packing
        self._bits, self._groups = self._check()

    @abstractmethod
    def _check(self) -> tuple[int, int]:
        """Its tensors' shapes. Gives the bits of a code, and how many groups a row has."""

    @abstractmethod
    def _read(self, start: int, end: int) -> _Rows: ...

    @abstractmethod
    def _zeros(self) -> np.ndarray:
        """uint8 [outputs, groups]"""

    def _expect_words(self, role: str, *shape: int) -> None:
        self._tensors.expect(self._name(role), *shape)
        if self._tensors.dtype(self._name(role)) != "int32":
            raise self._refusal(f"do not hold their {role} in 32-bit words")

    def _bits_in(self, role: str, axis: int) -> int:
        """From how many words hold a row's codes."""
        shape = self._tensors.shape(self._name(role))
        fitting = [bits for bits in READ_BITS if len(shape) == 2 and shape[axis] == _words(self.inputs, bits)]
        if not fitting:
            raise self._refusal(f"are not {self.outputs} rows of {self.inputs} codes of 2, 4 or 8 bits")
        return fitting[0]

    def _count_groups(self, role: str, axis: int) -> int:
        self._tensors.expect_floats(self._name(role))
        self.float_format = FORMATS[self._tensors.dtype(self._name(role))]
        shape = self._tensors.shape(self._name(role))
        return max(1, shape[axis]) if len(shape) == 2 else 1

    def _refusal(self, why: str) -> LoadError:
        return LoadError(f"The {self.stored_as} weights of {self._module} in {self._tensors.source.name} {why}.")

    @property
    def _group_size(self) -> int:
        """Where the last group is short, the size is a power of two."""
        size = -(-self.inputs // self._groups)
        return 1 << (size - 1).bit_length() if self.inputs % self._groups else size

    @cached_property
    def _group_numbers(self) -> np.ndarray:
        """[inputs]"""
        name = self._name(self.group_numbers_role)
        numbers = np.arange(self.inputs) // self._group_size
        if name in self._tensors:
            self._tensors.expect(name, self.inputs)
            stored = self._tensors.read(name)
            numbers = numbers if (stored == -1).all() else stored.astype(np.int64)  # compressed-tensors' "none"
        if numbers.min() < 0 or numbers.max() >= self._groups:
            raise self._refusal("have inputs in groups that have no scale")
        return numbers

    @cached_property
    def order(self) -> np.ndarray | None:
        """The inputs, group after group, unless they are so already."""
        is_in_order = (np.diff(self._group_numbers) >= 0).all()
        return None if is_in_order else np.argsort(self._group_numbers, kind="stable")

    @cached_property
    def _own_format(self) -> Format | None:
        """The first in which each of our groups lies within one of its own."""
        candidates = [UINT4, UINT4_IN_32]
        if self._bits > UINT4.bits:
            is_symmetric = (self._zeros() == 2 ** (self._bits - 1)).all()
            candidates = [STORED_INT8] if is_symmetric else []
        group_starts = np.flatnonzero(np.diff(np.sort(self._group_numbers))) + 1
        return next((one for one in candidates if not (group_starts % one.group).any()), None)

    def _stays_as_stored(self, wanted: Format | None) -> bool:
        return bool(wanted and self._own_format and (self.may_reorder or self.order is None))

    def format(self, wanted: Format | None) -> Format:
        return self._own_format if self._own_format and self._stays_as_stored(wanted) else super().format(wanted)

    def input_order(self, wanted: Format | None) -> np.ndarray | None:
        return self.order if self._stays_as_stored(wanted) else None

    def rows(self, start: int, end: int, wanted: Format | None) -> np.ndarray | Quantized:
        if not self._stays_as_stored(wanted):
            return super().rows(start, end, wanted)
        own = self.format(wanted)
        codes, zeros, scales = self._read(start, end)
        codes = codes if self.order is None else codes[:, self.order]
        groups = np.sort(self._group_numbers)[:: own.group]  # that each of ours lies within
        scales = (scales[:, groups].astype(np.float32) * own.units).astype(own.scale_type)
        scales = pad_columns(self._tensors.finite(self.names[0], scales), own.group)
        if not own.has_zeros:
            return Quantized(own, pad_columns((codes - zeros[:, :1]).view(np.int8)), scales)
        return Quantized(own, pad_columns(codes), scales, pad_columns(zeros[:, groups], own.group))

    def floats(self, start: int, end: int) -> np.ndarray:
        codes, zeros, scales = self._read(start, end)
        groups = self._group_numbers
        values = (codes.astype(np.float32) - zeros[:, groups]) * scales[:, groups].astype(np.float32)
        return values.astype(self.float_format.name)


def _words(count: int, bits: int) -> int:
    return -(-count * bits // WORD_BITS)


class _GptqMatrix(IntegerMatrix):
    """Its tensors are [inputs or groups, outputs]. Codes are packed along the inputs, and zeros along the outputs."""

    roles: tuple[str, ...] = ("qweight", "qzeros", "scales", "g_idx")
    group_numbers_role = "g_idx"

    def _check(self) -> tuple[int, int]:
        bits = self._bits_in("qweight", axis=0)
        groups = self._count_groups("scales", axis=0)
        self._expect_words("qweight", _words(self.inputs, bits), self.outputs)
        self._expect_words("qzeros", groups, _words(self.outputs, bits))
        self._tensors.expect(self._name("scales"), groups, self.outputs)
        bias = self._name("bias")
        if bias in self._tensors and not self._tensors.floats(bias).any():  # AutoGPTQ gave one to every linear
            self.roles = (*self.roles, "bias")
        return bits, groups

    def _zeros(self) -> np.ndarray:
        words = self._tensors.read(self._name("qzeros")).view(np.uint32)
        if self._packing.zeros_are_one_less:  # to whole words, so that what a zero of 0 borrowed is given back
            words = words + np.uint32(sum(1 << shift for shift in range(0, WORD_BITS, self._bits)))
        return _unpacked(words, self._bits)[:, : self.outputs].T

    def _read(self, start: int, end: int) -> _Rows:
        outputs = slice(start, end)
        codes = _unpacked(self._tensors.kept(self._name("qweight"))[:, outputs].T, self._bits)[:, : self.inputs]
        return _Rows(codes, self._zeros()[outputs], self._tensors.floats(self._name("scales"), slice(None), outputs).T)


class _AwqMatrix(IntegerMatrix):
    """Its tensors are [inputs or groups, outputs]. Codes and zeros are both packed along the outputs."""

    roles = ("qweight", "qzeros", "scales")
    group_numbers_role = "g_idx"  # which it never has

    def _check(self) -> tuple[int, int]:
        groups = self._count_groups("scales", axis=0)
        self._expect_words("qweight", self.inputs, _words(self.outputs, UINT4.bits))
        self._expect_words("qzeros", groups, _words(self.outputs, UINT4.bits))
        self._tensors.expect(self._name("scales"), groups, self.outputs)
        return UINT4.bits, groups

    def _zeros(self) -> np.ndarray:
        return self._outputs_of(self._tensors.read(self._name("qzeros")), 0, self.outputs)

    def _outputs_of(self, whole: np.ndarray, start: int, end: int) -> np.ndarray:
        first_word, skipped = divmod(start, len(AWQ_PLACES))
        words = whole[:, first_word : _words(end, self._bits)]
        codes = _unpacked(words, self._bits).reshape(len(words), -1, len(AWQ_PLACES))[:, :, AWQ_PLACES]
        return codes.reshape(len(words), -1)[:, skipped : skipped + end - start].T

    def _read(self, start: int, end: int) -> _Rows:
        scales = self._tensors.floats(self._name("scales"), slice(None), slice(start, end)).T
        codes = self._outputs_of(self._tensors.kept(self._name("qweight")), start, end)
        return _Rows(codes, self._outputs_of(self._tensors.read(self._name("qzeros")), start, end), scales)


class _CompressedMatrix(IntegerMatrix):
    """Its tensors are [outputs, inputs or groups]. Packed codes and zeros are unsigned, and int8 ones signed.

    Activations are rounded in our own way, so their scale goes unused.
    """

    roles = (
        "weight_scale", "weight", "weight_packed", "weight_shape", "weight_zero_point", "weight_g_idx", "input_scale",
        "input_zero_point",
    )  # fmt: skip
    group_numbers_role = "weight_g_idx"

    def _check(self) -> tuple[int, int]:
        tensors = self._tensors
        self._is_packed = self._name("weight_packed") in tensors
        bits = self._bits_in("weight_packed", axis=1) if self._is_packed else 8
        groups = self._count_groups("weight_scale", axis=1)
        if self._is_packed:
            self._expect_words("weight_packed", self.outputs, _words(self.inputs, bits))
        else:
            tensors.expect(self._name("weight"), self.outputs, self.inputs)
        self._has_one_scale = np.prod(tensors.shape(self._name("weight_scale"))) == 1
        if not self._has_one_scale:
            tensors.expect(self._name("weight_scale"), self.outputs, groups)
        zeros = self._name("weight_zero_point")
        if zeros in tensors and tensors.dtype(zeros) == "int32":
            self._expect_words("weight_zero_point", _words(self.outputs, bits), groups)
        elif zeros in tensors:
            tensors.expect(zeros, *tensors.shape(self._name("weight_scale")))
        return bits, groups

    def _unsigned(self, signed: np.ndarray) -> np.ndarray:
        return signed.astype(np.int8).view(np.uint8) + np.uint8(2 ** (self._bits - 1))

    def _zeros(self) -> np.ndarray:
        name = self._name("weight_zero_point")
        stored = self._tensors.read(name) if name in self._tensors else np.zeros(1, np.int8)
        zeros = (
            _unpacked(stored.T, self._bits).T[: self.outputs] if stored.dtype == np.int32 else self._unsigned(stored)
        )
        return np.broadcast_to(zeros, (self.outputs, self._groups))

    def _read(self, start: int, end: int) -> _Rows:
        rows = slice(start, end)
        if self._is_packed:
            codes = _unpacked(self._tensors.read(self._name("weight_packed"), rows), self._bits)[:, : self.inputs]
        else:
            codes = self._unsigned(self._tensors.read(self._name("weight"), rows))
        scales = self._tensors.floats(self._name("weight_scale"), *(() if self._has_one_scale else (rows,)))
        return _Rows(codes, self._zeros()[rows], np.broadcast_to(scales, (end - start, self._groups)))
