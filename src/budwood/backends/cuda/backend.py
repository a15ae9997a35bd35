"""The CUDA back end, as the decoder sees it."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np
import torch

from budwood.backends.cuda.batch import Shape
from budwood.backends.cuda.gpu import Gpu
from budwood.backends.cuda.graphs import Graphs, padded_shape
from budwood.backends.cuda.layout import VERSION, pack
from budwood.backends.cuda.recorder import Buffer, Recorder
from budwood.backends.cuda.tables import Table
from budwood.backends.interface import SHORTLIST, Forward, Logits, PagedChunk, PageKind, Patch, StateLayout
from budwood.errors import EngineError


class GpuRows:
    """An output, whose rows leave the card only when they are asked for."""

    def __init__(self, gpu: Gpu, values: torch.Tensor) -> None:
        self._gpu = gpu
        self._values = values

    def __getitem__(self, rows: slice) -> np.ndarray:
        with self._gpu.stepping():
            return self._values[rows].float().to("cpu", copy=True).numpy()

    def shortlist(self) -> Logits:
        with self._gpu.stepping():
            scores, ids = self._values.topk(min(SHORTLIST, self._values.shape[1]), sorted=False)
            ids, order = ids.sort()
            score_bits = scores.gather(dim=1, index=order).float().view(torch.int32)
            pairs = torch.stack([ids.int(), score_bits])  # so that both leave the card in one copy
            host_ids, host_score_bits = pairs.cpu().numpy()
            return Logits(scores=host_score_bits.view(np.float32), ids=host_ids)


class CudaProgram:
    def __init__(self, plan: Recorder, base: Patch, outputs: list[Buffer]) -> None:
        self.plan = plan
        self._gpu = plan.gpu
        self._outputs = outputs
        self._base = Table.of_base(plan.gpu, plan.dtype, plan.sites, base)
        self._body = Graphs(plan.body_steps, plan.max_rows)
        self._head = Graphs(plan.head_steps, plan.max_rows)
        self._running = threading.Lock()
        self._growing = threading.Lock()
        self._closed = False
        # Layers with a window keep all their positions too, so there is one kind of page.
        self.state = StateLayout({PageKind.FULL: plan.space.page_values * plan.dtype.itemsize})

    def allocate_pages(self, total_bytes: int) -> None:
        plan = self.plan
        count = total_bytes // max(1, self.state.page_bytes[PageKind.FULL])
        with self._gpu.loading("the KV pages"):
            plan.space.pages = self._gpu.empty(count, plan.space.page_values, dtype=plan.dtype)
        with self._gpu.loading("the CUDA graphs"):
            plan.batch.describe(chunks=[], tables=[], rows=plan.max_rows)
            self._body.capture(self._gpu)
            self._head.capture(self._gpu)

    def copy_page(self, kind: PageKind, source: int, target: int) -> None:
        with self._in_use():
            if not self._closed:
                pages = self.plan.space.pages
                pages[target].copy_(pages[source])

    def discard_page(self, kind: PageKind, page: int) -> None:
        raise AssertionError("no other kind of page could use the memory")

    def prepare(self, patch: Patch) -> Table:
        with self._gpu.loading("this adapter"), self._gpu.beside_steps():
            table = self._base.patched(patch)
            with self._growing:
                self.plan.batch.make_room(table.rank)
        return table

    def run(self, inputs: np.ndarray, chunks: Sequence[PagedChunk]) -> list[GpuRows]:
        rows = len(inputs)
        scored_rows = sum(chunk.scored_rows for chunk in chunks)
        predicting_rows = sum(chunk.predicting_rows for chunk in chunks)
        with self._in_use(), self._gpu.stepping():
            if self._closed:
                raise EngineError("The model is closed.")
            self.plan.input.values[:rows].copy_(torch.from_numpy(inputs))
            self._run_body(chunks, rows, scored_rows)
            self._run_head([chunk for chunk in chunks if chunk.predicting_rows], predicting_rows)
            self._gpu.wait()  # so that steps are timed truly, and an adapter may be freed at once
        return [GpuRows(self._gpu, one.values[: scored_rows if one.is_scored else rows]) for one in self._outputs]

    def _run_body(self, chunks: Sequence[PagedChunk], rows: int, scored_rows: int) -> None:
        tables = [cast(Table, chunk.cache.patched or self._base).address for chunk in chunks]
        if rows <= self._body.most_rows:
            shape = padded_shape(rows, _has_adapters(chunks))
            self.plan.batch.describe(chunks, tables, shape.rows)
        else:
            query_blocks = self.plan.batch.describe(chunks, tables, rows)
            shape = Shape(rows, max(scored_rows, 1), query_blocks, _has_adapters(chunks))
        self._body.run(shape)

    def _run_head(self, chunks: Sequence[PagedChunk], rows: int) -> None:
        """`chunks` are those that need logits, whose rows are the first of the scored ones."""
        if rows > self._head.most_rows:
            self._head.run(Shape(rows=rows, scored_rows=rows, query_blocks=0, has_adapters=_has_adapters(chunks)))
        elif rows:
            self._head.run(padded_shape(rows, _has_adapters(chunks)))

    def close(self) -> None:
        """Gives back the weights and the pages, at once or when the step in progress ends.

        It never waits: a finaliser may call it on the very thread that is in that step.
        """
        self._closed = True
        self._free_if_closed()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        try:
            with self._running:
                yield
        finally:
            self._free_if_closed()

    def _free_if_closed(self) -> None:
        if self._closed and self._running.acquire(blocking=False):
            try:
                self._body.clear()
                self._head.clear()
                self.plan.space.pages = torch.empty(0, 0)
            finally:
                self._running.release()


def _has_adapters(chunks: Sequence[PagedChunk]) -> bool:
    return any(chunk.cache.patched for chunk in chunks)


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
        with self.gpu.loading("the model"):
            recorder = Recorder(self.gpu, self.dtype, base, max_rows)
            outputs = forward(recorder)
            return CudaProgram(recorder, base, outputs)
