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
TRUSTED_MEAN = 0.9  # the rest of an input's mean counts as its spread, since other texts have other means


class Totals(NamedTuple):
    """Of one linear's inputs, over all the rows so far."""

    sums: np.ndarray  # [2, experts, inputs]: of the values, and of their squares
    counts: np.ndarray  # [experts]


class _MeasuringRecorder(Recorder):
    def __init__(self, plan: Plan, base: Patch, totals: dict[str, Totals]) -> None:
        super().__init__(plan, base)
        self._totals = totals

    def _multiply(
        self, x: Buffer, packed: np.ndarray, linear: Linear, activation: str | ClampedGate | None = None
    ) -> Buffer:
        experts = max(part.matrix.experts for part in self._base[linear.name] if part.matrix)
        sums = zeros(2, experts, x.groups * GROUP)
        self._totals[linear.name] = Totals(sums[..., : linear.inputs], counts=zeros(experts))
        arguments = Record(
            records.SumArguments,
            rows=x.rows,
            x=x.values,
            x_row_bytes=x.row_bytes,
            groups=x.groups,
            sums=sums[0],
            squares=sums[1],
            counts=self._totals[linear.name].counts,
            runs=1,
        )
        self._plan.steps.append(Step("sum_inputs", arguments, arguments.address_of("runs"), items_per_count=x.groups))
        return super()._multiply(x, packed, linear, activation)


class MeasuringBackend(CpuBackend):
    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.totals: dict[str, Totals] = {}  # by the linear's name

    def record(self, forward: Forward, base: Patch, max_rows: int, exact: bool) -> CpuProgram:
        plan = Plan(self.isa, max_rows, exact)
        outputs = forward(_MeasuringRecorder(plan, base, self.totals))
        return CpuProgram(plan, base, outputs, self.threads)


def search_int4(weights: np.ndarray, moments: np.ndarray) -> Quantized:
    """`moments` are [2, inputs]: each input's mean, and its mean square.

    A row's loss is taken as sum(variance * error**2) + sum(mean * error)**2. So the groups after an error can cancel
    the second part, each by its `room`. This is GPTQ's error feedback, for inputs that have only their means in common.
    """
    typical_square = moments[1].mean()
    means = TRUSTED_MEAN * moments[0] / np.sqrt(typical_square)
    variances = moments[1] / typical_square - means**2
    columns = pad_columns(np.stack([means, variances, means / variances]))
    means, variances, ratios = columns.reshape(3, -1, GROUP)  # each [groups, GROUP]
    room = (means * ratios).sum(axis=1, keepdims=True)
    room_from_here = room[::-1].cumsum(axis=0)[::-1]
    room_after = room_from_here - room

    padded = np.ascontiguousarray(pad_columns(weights), np.float32)
    codes = np.empty(padded.shape, np.uint8)
    scales = np.empty((len(padded), len(means)), np.float32)
    arguments = Record(
        records.SearchArguments,
        weights=padded,
        energies=(variances + means**2 / (1 + room_after)).astype(np.float32),
        means=means.astype(np.float32),
        pulls=(ratios / (1 + room_from_here)).astype(np.float32),
        levels=INT4.level_array,
        targets=np.empty(GROUP, np.float32),
        groups=len(means),
        codes=codes,
        scales=scales,
    )
    _Kernel(kernel_address(choose_isa(), "search"))(arguments.address, 0, 0, len(padded), 0, 0)
    return Quantized(INT4, codes, scales.astype(INT4.scale_type))
