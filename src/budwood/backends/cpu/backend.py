"""The CPU back end, as the decoder sees it."""

from collections.abc import Callable, Sequence
from typing import cast

import numpy as np

from budwood.backends.cpu.isa import Isa, choose_isa
from budwood.backends.cpu.layout import dense_panels, pad_rows, quantized_panels
from budwood.backends.cpu.pool import Pool
from budwood.backends.cpu.recorder import Buffer, Recorder
from budwood.backends.cpu.tables import Table
from budwood.backends.interface import Operations, PagedChunk, Patch, Tensor
from budwood.backends.rows import scored_sources
from budwood.checkpoints.quantize import Quantized
from budwood.errors import EngineError
from budwood.machine import reserve_memory

LAYOUT_VERSION = 1
PAGE_GAP_BYTES = 8192  # page sizes are multiples of a large power of two; without a gap, all would share cache sets


class CpuProgram:
    def __init__(self, plan: Recorder, outputs: list[Buffer], threads: int) -> None:
        self.plan = plan
        self._outputs = outputs
        self._threads = threads
        self._base = Table.of_base(plan.sites, plan.isa, plan.float_type)
        self._first_slots = {site.name: slot for site, slot in plan.sites.items()}
        self._pool = Pool(plan.isa, plan.steps, threads=threads, scratch_bytes=plan.scratch_bytes)
        self.page_bytes: int = plan.page_bytes + PAGE_GAP_BYTES

    def allocate_pages(self, count: int) -> None:
        memory = reserve_memory(count * self.page_bytes, huge_from=0)
        self._pages: np.ndarray = np.ndarray((count, self.page_bytes), np.uint8, memory)
        self.plan.sequences.set(kv=self._pages, page_bytes=self.page_bytes)

    def copy_page(self, source: int, target: int) -> None:
        self._pages[target] = self._pages[source]

    def prepare(self, patch: Patch) -> Table:
        return self._base.patched(patch, self._first_slots)

    def run(self, inputs: np.ndarray, chunks: Sequence[PagedChunk]) -> list[np.ndarray]:
        plan = self.plan
        plan.input.values[: len(inputs), : plan.input.width] = inputs
        tables = [cast(Table, chunk.cache.patched or self._base) for chunk in chunks]
        plan.all_rows.describe([chunk.row_count for chunk in chunks], tables)
        plan.scored_rows.describe([chunk.scored_rows for chunk in chunks], tables)
        sources = scored_sources(chunks)
        plan.scored_rows.sources[: len(sources)] = sources
        plan.sequences.describe(chunks, plan.heads, self._threads)
        self._pool.run()
        if self._pool.closed:
            raise EngineError("The model is closed.")
        return [output.values[: output.rows.count, : output.width] for output in self._outputs]

    def close(self) -> None:
        self._pool.close()


class CpuBackend:
    def __init__(self, threads: int, isa: Isa | None = None) -> None:
        self.threads = threads
        self.isa = isa or choose_isa()
        noun = "threads" if threads > 1 else "thread"
        self.name = f"{threads} CPU {noun} ({self.isa.name})"
        self.layout = f"cpu {LAYOUT_VERSION} {self.isa.panel_width} {self.isa.weight_offset}"

    def pack(self, weights: np.ndarray | Quantized) -> np.ndarray:
        if isinstance(weights, Quantized):
            return quantized_panels(weights, self.isa).reshape(-1)
        panels = dense_panels(pad_rows(weights), self.isa.panel_width)
        return np.ascontiguousarray(panels).reshape(-1).view(np.uint8)

    def record(self, forward: Callable[[Operations], list[Tensor]], max_rows: int, exact: bool) -> CpuProgram:
        recorder = Recorder(self.isa, max_rows, exact)
        outputs = forward(recorder)
        return CpuProgram(recorder, outputs, self.threads)
