"""The CPU's part in int4's calibration: it measures each linear's inputs, and searches the scales."""

import ctypes
from typing import NamedTuple

import numpy as np

from budwood.backends.cpu import records
from budwood.backends.cpu.backend import CpuBackend, CpuProgram
from budwood.backends.cpu.batch import Record
from budwood.backends.cpu.isa import choose_isa
from budwood.backends.cpu.library import kernel_address
from budwood.backends.cpu.plan import Buffer, Plan, Step, zeros
from budwood.backends.cpu.recorder import Recorder
from budwood.backends.interface import Forward, Patch
from budwood.backends.operations import ClampedGate, Linear
from budwood.checkpoints.quantize import GROUP, INT4, Quantized, pad_columns

_Kernel = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 6)  # a call lets other threads run


class Squares(NamedTuple):
    """Of one linear's inputs, over all the rows so far."""

    sums: np.ndarray  # [experts, inputs]
    counts: np.ndarray  # [experts]


class _MeasuringRecorder(Recorder):
    def __init__(self, plan: Plan, base: Patch, squares: dict[str, Squares]) -> None:
        super().__init__(plan, base)
        self._squares = squares

    def _multiply(
        self, x: Buffer, packed: np.ndarray, linear: Linear, activation: str | ClampedGate | None = None
    ) -> Buffer:
        experts = max(part.matrix.experts for part in self._base[linear.name] if part.matrix)
        sums = zeros(experts, x.groups * GROUP)
        self._squares[linear.name] = Squares(sums[:, : linear.inputs], counts=zeros(experts))
        arguments = Record(
            records.SquaresArguments,
            rows=x.rows,
            x=x.values,
            x_row_bytes=x.row_bytes,
            groups=x.groups,
            sums=sums,
            counts=self._squares[linear.name].counts,
            runs=1,
        )
        self._plan.steps.append(Step("sum_squares", arguments, arguments.address_of("runs"), items_per_count=x.groups))
        return super()._multiply(x, packed, linear, activation)


class MeasuringBackend(CpuBackend):
    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.squares: dict[str, Squares] = {}  # by the linear's name

    def record(self, forward: Forward, base: Patch, max_rows: int, exact: bool) -> CpuProgram:
        plan = Plan(self.isa, max_rows, exact)
        outputs = forward(_MeasuringRecorder(plan, base, self.squares))
        return CpuProgram(plan, base, outputs, self.threads)


def search_int4(weights: np.ndarray, energies: np.ndarray) -> Quantized:
    """`energies` are the inputs' mean squares."""
    padded = np.ascontiguousarray(pad_columns(weights), np.float32)
    shares = pad_columns((energies / energies.mean())[None]).astype(np.float32)
    codes = np.empty(padded.shape, np.uint8)
    scales = np.empty((len(padded), padded.shape[1] // GROUP), np.float32)
    arguments = Record(
        records.SearchArguments, weights=padded, energies=shares, groups=scales.shape[1], codes=codes, scales=scales
    )
    _Kernel(kernel_address(choose_isa(), "search"))(arguments.address, 0, 0, scales.size, 0, 0)
    return Quantized(INT4, codes, scales.astype(INT4.scale_type))
