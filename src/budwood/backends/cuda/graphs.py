"""Runs recorded steps: as a CUDA graph where the batch is small, and launch by launch otherwise."""

from collections.abc import Callable
from functools import partial

from triton import next_power_of_2

from budwood.backends.cuda.batch import DECODING_ROWS, Shape
from budwood.backends.cuda.gpu import Gpu

Step = Callable[[Shape], None]


def padded_shape(rows: int, has_adapters: bool) -> Shape:
    """It serves any batch of at most `rows`."""
    padded_rows = next_power_of_2(rows)
    return Shape(rows=padded_rows, scored_rows=padded_rows, query_blocks=padded_rows, has_adapters=has_adapters)


class Graphs:
    def __init__(self, steps: list[Step], max_rows: int) -> None:
        self._steps = steps
        self._replays: dict[Shape, Callable[[], None]] = {}
        powers = min(max_rows, DECODING_ROWS).bit_length()
        self._sizes = [2**power for power in range(powers)]
        self.most_rows = self._sizes[-1]  # of a graph

    def capture(self, gpu: Gpu) -> None:
        """The batch's table must be empty, since the steps run too."""
        if self._steps:
            shapes = [padded_shape(rows, has_adapters) for rows in self._sizes for has_adapters in (False, True)]
            self._replays = {shape: gpu.capture(partial(self._launch, shape)) for shape in shapes}

    def run(self, shape: Shape) -> None:
        if shape in self._replays:
            self._replays[shape]()
        else:
            self._launch(shape)

    def _launch(self, shape: Shape) -> None:
        for step in self._steps:
            step(shape)

    def clear(self) -> None:
        self._replays = {}
        self._steps.clear()
