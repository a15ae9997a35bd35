"""What calibration finds out about a base, and the matrices that are quantised by it."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from budwood.checkpoints.matrices import StoredMatrix
from budwood.checkpoints.quantize import INT4, Format, Quantized

MOST_BITS = 4.8  # a weight, on average, with the scales and the matrices that stay in int8

Search = Callable[[np.ndarray, np.ndarray], Quantized]  # takes weights, and their inputs' energies


class Calibration(NamedTuple):
    key: str
    energies: Mapping[str, np.ndarray]  # by module: the mean square of each input
    sensitive: frozenset[str]  # the modules that stay in int8
    search: Search


class CalibratedMatrix(StoredMatrix):
    def __init__(self, plain: StoredMatrix, energies: np.ndarray, search: Search) -> None:
        super().__init__(plain._tensors, plain._module, plain.outputs, plain.inputs)
        self.roles = plain.roles
        self.float_format = plain.float_format
        self._plain = plain
        self._energies = energies
        self._search = search

    def floats(self, start: int, end: int) -> np.ndarray:
        return self._plain.floats(start, end)

    def format(self, wanted: Format | None) -> Format:
        return INT4 if wanted == INT4 else self._plain.format(wanted)

    def rows(self, start: int, end: int, wanted: Format | None) -> np.ndarray | Quantized:
        if wanted == INT4:
            return self._search(self.floats(start, end), self._energies)
        return self._plain.rows(start, end, wanted)
