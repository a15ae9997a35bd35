"""The formats in which weights are held: floats, or codes in groups that share a scale."""

from dataclasses import dataclass, replace

import ml_dtypes  # noqa: F401  (gives NumPy the names of the short floats)
import numpy as np

from budwood.checkpoints.packing import INTEGER_METHODS
from budwood.errors import LoadError

GROUP = 64  # quantised rows are padded to a multiple of this, and every format's own group divides it
LARGEST_COARSE_LEVEL = 98  # NF4's levels times this are unusually near to whole numbers


@dataclass(frozen=True)
class Format:
    """A float's `name` is also its NumPy type."""

    name: str
    bits: int
    group: int = 0  # weights that share a scale; 0 for floats
    levels: tuple[float, ...] = ()  # what each code stands for. Without them, a code stands for itself over `units`.
    units: int = 1  # a level times this is nearly a whole number, and fits in int8
    coarse_units: int = 1  # the same for 4-bit levels where a kernel needs them within LARGEST_COARSE_LEVEL
    scale_type: str = "float16"
    has_zeros: bool = False  # each group has a code that stands for 0, which is taken from the others

    @property
    def is_quantized(self) -> bool:
        return self.group > 0

    @property
    def group_extra_bytes(self) -> int:
        """Its scale, and its zero if it has one."""
        return np.dtype(self.scale_type).itemsize + int(self.has_zeros)

    @property
    def weight_bytes(self) -> float:
        """With its share of a scale."""
        return self.bits / 8 + (self.group_extra_bytes / self.group if self.is_quantized else 0)

    @property
    def level_array(self) -> np.ndarray:
        return np.array(self.levels, np.float32)

    def quantize(self, weights: np.ndarray) -> "Quantized":
        """Each group's largest weight gets the level 1 or -1. So the 4-bit codes are those that bitsandbytes gives."""
        padded = pad_columns(weights)
        groups = padded.astype(np.float32).reshape(-1, self.group)
        largest = np.abs(groups).max(axis=1, keepdims=True)
        scales = largest.astype(self.scale_type)
        if self.levels:
            groups *= 1 / np.maximum(largest, np.float32(1e-38))
            codes = _nearest(groups, self.level_array)
        else:
            groups *= self.units / np.maximum(scales.astype(np.float32), np.float32(1e-30))
            codes = np.rint(groups, out=groups).clip(-self.units, self.units).astype(np.int8)
        return Quantized(self, codes.reshape(padded.shape), scales.reshape(len(padded), -1))


@dataclass(frozen=True)
class Quantized:
    """Weight [row, column] is the level of its code times `scales[row, column // format.group]`."""

    format: Format
    codes: np.ndarray  # [rows, a multiple of GROUP]: uint8 if the format has levels, else int8
    scales: np.ndarray  # [rows, groups]
    zeros: np.ndarray | None = None  # uint8 [rows, groups], if the format has them

    def __getitem__(self, rows: slice | np.ndarray) -> "Quantized":
        zeros = None if self.zeros is None else self.zeros[rows]
        return Quantized(self.format, self.codes[rows], self.scales[rows], zeros)

    def dense(self) -> np.ndarray:
        if self.format.levels:
            levels = self.format.level_array[self.codes]
        else:
            levels = self.codes / np.float32(self.format.units)
        if self.zeros is not None:
            levels = levels - self.zeros.repeat(self.format.group, axis=1)
        return levels * self.scales.astype(np.float32).repeat(self.format.group, axis=1)


def _with_signs(*sizes: float) -> tuple[float, ...]:
    """The levels of a 4-bit float, whose highest bit is its sign."""
    return (*sizes, *(0 - size for size in sizes))


_NF4_LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)  # fmt: skip
# From Lloyd's algorithm, in turn with the search for scales, on rows of SmolLM2-1.7B. The two sides differ, so the sign
# of a group's scale chooses between two sets of levels.
_INT4_LEVELS = tuple(
    whole / LARGEST_COARSE_LEVEL for whole in (-93, -70, -54, -41, -30, -20, -11, -2, 6, 15, 25, 35, 46, 58, 74, 98)
)
_FP4_LEVELS = _with_signs(*(twelfths / 12 for twelfths in (0, 0.0625, 8, 12, 4, 6, 2, 3)))
_MXFP4_LEVELS = _with_signs(0, 0.5, 1, 1.5, 2, 3, 4, 6)

FLOAT32 = Format("float32", bits=32)
FLOAT16 = Format("float16", bits=16)
BFLOAT16 = Format("bfloat16", bits=16)
INT8 = Format("int8", bits=8, group=GROUP, units=127)
NF4 = Format("nf4", bits=4, group=GROUP, levels=_NF4_LEVELS, units=127, coarse_units=LARGEST_COARSE_LEVEL)
INT4 = replace(NF4, name="int4", levels=_INT4_LEVELS, units=LARGEST_COARSE_LEVEL)
FP4 = Format("fp4", bits=4, group=GROUP, levels=_FP4_LEVELS, units=120, coarse_units=96)  # exact for twelfths
MXFP4 = Format("mxfp4", bits=4, group=32, levels=_MXFP4_LEVELS, units=2, coarse_units=2, scale_type="float8_e8m0fnu")
# As AWQ, GPTQ and compressed-tensors store them. A larger group repeats its scale.
UINT4 = Format("uint4", bits=4, group=GROUP, levels=tuple(range(16)), has_zeros=True)
UINT4_IN_32 = replace(UINT4, name="uint4/32", group=32)
STORED_INT8 = Format("stored int8", bits=8, group=GROUP, units=128)  # a power of two keeps the scales exact
FORMATS = {
    one.name: one for one in (FLOAT32, FLOAT16, BFLOAT16, INT8, INT4, NF4, FP4, MXFP4, UINT4, UINT4_IN_32, STORED_INT8)
}

CHOICES: dict[str, Format | None] = {
    "none": None,
    "int8": INT8,
    "int4": INT4,
    "nf4": NF4,
    "fp4": FP4,
}  # of `--quantize`
QUANTIZATIONS = ("auto", *CHOICES)
ALIASES = {"8bit": "int8", "4bit": "nf4"}


def pad_columns(values: np.ndarray, group: int = 1) -> np.ndarray:
    """To a multiple of GROUP weights. `group` is how many weights each value stands for."""
    missing = -values.shape[1] % (GROUP // group)
    return np.pad(values, ((0, 0), (0, missing))) if missing else values


def _nearest(values: np.ndarray, levels: np.ndarray) -> np.ndarray:
    order = np.argsort(levels, kind="stable").astype(np.uint8)
    ranks = np.zeros(values.shape, np.uint8)
    for midpoint in (levels[order[:-1]] + levels[order[1:]]) / 2:  # several times faster than a binary search
        ranks += (values > midpoint).view(np.uint8)
    is_sorted = (order == np.arange(len(levels))).all()
    return ranks if is_sorted else order[ranks]


def read_quantization(name: str) -> str:
    name = str(name).strip().lower()
    quantization = ALIASES.get(name, name)
    if quantization not in (*QUANTIZATIONS, *INTEGER_METHODS):
        raise LoadError(f"There is no quantisation {name!r}. Choose from {', '.join(QUANTIZATIONS)}.")
    return quantization
