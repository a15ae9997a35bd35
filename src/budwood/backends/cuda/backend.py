"""The CUDA back end, as the decoder sees it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

import numpy as np
import torch
from triton import next_power_of_2

from budwood.backends.cuda.batch import DECODING_ROWS, Shape
from budwood.backends.cuda.gpu import Gpu
from budwood.backends.cuda.layout import VERSION, pack
from budwood.backends.cuda.recorder import Buffer, Recorder
from budwood.backends.cuda.tables import Table
from budwood.backends.interface import SHORTLIST, Forward, Logits, PagedChunk, PageKind, Patch, StateLayout
from budwood.errors import BudwoodError, EngineError, LoadError, NoRoomError


@contextmanager
def _room_for(what: str, error: type[BudwoodError] = LoadError) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise error(f"The GPU has no memory left for {what}. A smaller --kv-memory leaves more.") from None


class GpuRows:
    """An output, whose rows leave the card only when they are asked for."""

    def __init__(self, values: torch.Tensor) -> None:
        self._values = values

    def __getitem__(self, rows: slice) -> np.ndarray:
        with _room_for("a step", NoRoomError):
            return self._values[rows].float().to("cpu", copy=True).numpy()

    def shortlist(self) -> Logits:
        with _room_for("a step", NoRoomError):
            scores, ids = self._values.topk(min(SHORTLIST, self._values.shape[1]), sorted=False)
            ids, order = ids.sort()
            score_bits = scores.gather(dim=1, index=order).float().view(torch.int32)
            pairs = torch.stack([ids.int(), score_bits])  # so that both leave the card in one copy
            host_ids, host_score_bits = pairs.cpu().numpy()
            return Logits(scores=host_score_bits.view(np.float32), ids=host_ids)


class CudaProgram:
    def __init__(self, plan: Recorder, base: Patch, outputs: list[Buffer]) -> None:
        self.plan = plan
        self._outputs = outputs
        self._base = Table.of_base(plan.gpu, plan.dtype, plan.sites, base)
        self._graphs: dict[int, Callable[[], None]] = {}  # by their rows, which are a power of two
        self._running = threading.Lock()
        self._growing = threading.Lock()
        self._closed = False
        # Layers with a window keep all their positions too, so there is one kind of page.
        self.state = StateLayout({PageKind.FULL: plan.space.page_values * plan.dtype.itemsize})

    def allocate_pages(self, total_bytes: int) -> None:
        plan = self.plan
        count = total_bytes // max(1, self.state.page_bytes[PageKind.FULL])
        most_rows = min(plan.max_rows, DECODING_ROWS)
        graph_rows = [2**power for power in range(most_rows.bit_length())]
        with _room_for("the KV pages"):
            plan.space.pages = torch.empty(count, plan.space.page_values, dtype=plan.dtype, device=plan.gpu.device)
            self._graphs = {rows: self._capture(rows) for rows in graph_rows}

    def _launch(self, shape: Shape) -> None:
        for step in self.plan.steps:
            step(shape)

    def _capture(self, rows: int) -> Callable[[], None]:
        """A step for any batch of at most `rows`."""
        launch = partial(self._launch, Shape(rows=rows, scored_rows=rows, query_blocks=rows))
        if not self.plan.gpu.is_real:
            return launch
        self.plan.batch.describe(chunks=[], tables=[], rows=rows)
        launch()  # compiles the kernels
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # another model may be running
            launch()
        return graph.replay

    def copy_page(self, kind: PageKind, source: int, target: int) -> None:
        with self._running:
            if not self._closed:
                pages = self.plan.space.pages
                pages[target].copy_(pages[source])

    def discard_page(self, kind: PageKind, page: int) -> None:
        raise AssertionError("no other kind of page could use the memory")

    def prepare(self, patch: Patch) -> Table:
        with _room_for("this adapter"):
            table = self._base.patched(patch)
            with self._growing:
                self.plan.batch.make_room(table.rank)
        return table

    def run(self, inputs: np.ndarray, chunks: Sequence[PagedChunk]) -> list[GpuRows]:
        plan = self.plan
        rows = len(inputs)
        scored_rows = sum(chunk.scored_rows for chunk in chunks)
        tables = [cast(Table, chunk.cache.patched or self._base).address for chunk in chunks]
        with self._running, _room_for("a step", NoRoomError):
            if self._closed:
                raise EngineError("The model is closed.")
            plan.input.values[:rows].copy_(torch.from_numpy(inputs))
            graph_rows = next_power_of_2(rows)
            if graph_rows in self._graphs:
                plan.batch.describe(chunks, tables, graph_rows)
                self._graphs[graph_rows]()
            else:
                query_blocks = plan.batch.describe(chunks, tables, rows)
                self._launch(Shape(rows=rows, scored_rows=max(scored_rows, 1), query_blocks=query_blocks))
            if plan.gpu.is_real:  # so that steps are timed truly, and an adapter may be freed at once
                torch.cuda.current_stream().synchronize()
            return [GpuRows(output.values[: scored_rows if output.is_scored else rows]) for output in self._outputs]

    def close(self) -> None:
        """Gives back the weights and the pages."""
        with self._running:
            self._closed = True
            self._graphs = {}
            self.plan.space.pages = self.plan.gpu.zeros(0, 0)
            self.plan.steps.clear()


class CudaBackend:
    layout = f"cuda {VERSION}"
    pack = staticmethod(pack)

    def __init__(self, gpu: Gpu, dtype: str) -> None:
        """`dtype` is that of activations, KV, adapters and unquantised weights."""
        self.gpu = gpu
        self.dtype: torch.dtype = getattr(torch, dtype)
        self.name = f"{gpu.name} ({dtype})"
        self.arithmetic = f"{self.name} {torch.__version__}"

    def record(self, forward: Forward, base: Patch, max_rows: int, exact: bool) -> CudaProgram:
        with _room_for("the model"):
            recorder = Recorder(self.gpu, self.dtype, base, max_rows)
            outputs = forward(recorder)
            return CudaProgram(recorder, base, outputs)
