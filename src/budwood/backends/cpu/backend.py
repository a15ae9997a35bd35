"""The CPU back end, as the decoder sees it."""

import mmap
from collections.abc import Sequence
from typing import cast

import numpy as np

from budwood.backends.cpu.isa import Isa, choose_isa
from budwood.backends.cpu.layout import dense_panels, pad, quantized_panels
from budwood.backends.cpu.plan import Buffer, Plan
from budwood.backends.cpu.pool import Walk
from budwood.backends.cpu.recorder import Recorder
from budwood.backends.cpu.tables import Table
from budwood.backends.interface import Forward, PagedChunk, PageKind, Patch, StateLayout
from budwood.backends.rows import scored_sources
from budwood.checkpoints.quantize import Quantized
from budwood.errors import EngineError
from budwood.machine import give_back, reserve_memory

LAYOUT_VERSION = 1
PAGE_GAP_BYTES = 8192  # page sizes are multiples of a large power of two; without a gap, all would share cache sets


class CpuProgram:
    def __init__(self, plan: Plan, base: Patch, outputs: list[Buffer], threads: int) -> None:
        self.plan = plan
        self._outputs = outputs
        self._threads = threads
        self._base = Table.of_base(base, plan.sites, plan.isa, plan.float_type)
        self._walk = Walk(plan.isa, plan.steps, threads=threads, scratch_bytes=plan.scratch_bytes)
        self._memories: dict[PageKind, mmap.mmap] = {}
        self._pages: dict[PageKind, np.ndarray] = {}  # uint8 [pages, page bytes]
        page_bytes = {kind: size + PAGE_GAP_BYTES for kind, size in plan.page_bytes.items()}
        self.state = StateLayout(page_bytes, plan.window_tokens)

    def allocate_pages(self, total_bytes: int) -> None:
        for kind, page_bytes in self.state.page_bytes.items():
            memory = self._memories[kind] = reserve_memory(total_bytes, huge_from=0)
            self._pages[kind] = np.ndarray((total_bytes // page_bytes, page_bytes), np.uint8, memory)
        for shape, sequences in self.plan.sequences.items():
            sequences.set(kv=self._pages[shape.kind], page_bytes=self.state.page_bytes[shape.kind])

    def copy_page(self, kind: PageKind, source: int, target: int) -> None:
        self._pages[kind][target] = self._pages[kind][source]

    def discard_page(self, kind: PageKind, page: int) -> None:
        page_bytes = self.state.page_bytes[kind]
        give_back(self._memories[kind], start=page * page_bytes, end=(page + 1) * page_bytes)

    def prepare(self, patch: Patch) -> Table:
        return self._base.patched(patch)

    def run(self, inputs: np.ndarray, chunks: Sequence[PagedChunk]) -> list[np.ndarray]:
        self._fill_inputs(inputs)
        self.describe(chunks, self._threads)
        self._walk.run()
        if self._walk.closed:
            raise EngineError("The model is closed.")
        return [output.values[: output.rows["count"], : output.width] for output in self._outputs]

    def describe(self, chunks: Sequence[PagedChunk], threads: int) -> None:
        """Fills the plan's tables. `threads` decides only how finely the work is cut, and never a result."""
        plan = self.plan
        tables = [cast(Table, chunk.cache.patched or self._base) for chunk in chunks]
        plan.all_rows.describe([chunk.row_count for chunk in chunks], tables, threads)
        plan.scored_rows.describe([chunk.scored_rows for chunk in chunks], tables, threads)
        plan.predicting_rows.describe([chunk.predicting_rows for chunk in chunks], tables, threads)
        sources = scored_sources(chunks)
        plan.scored_rows.sources[: len(sources)] = sources
        for sequences in plan.sequences.values():
            sequences.describe(chunks, threads)
        if PageKind.RECURRENT in self._pages:
            plan.recurrences.describe(chunks, self._pages[PageKind.RECURRENT])

    def _fill_inputs(self, inputs: np.ndarray) -> None:
        taken = 0
        for buffer in self.plan.inputs:
            for column, width in zip(buffer.part_columns, buffer.part_widths, strict=False):
                buffer.values[: len(inputs), column : column + width] = inputs[:, taken : taken + width]
                taken += width

    def close(self) -> None:
        self._walk.close()


class CpuBackend:
    def __init__(self, threads: int, isa: Isa | None = None) -> None:
        self.threads = threads
        self.isa = isa or choose_isa()
        noun = "threads" if threads > 1 else "thread"
        self.name = f"{threads} CPU {noun} ({self.isa.name})"
        self.arithmetic = self.isa.name
        self.layout = f"cpu {LAYOUT_VERSION} {self.isa.panel_width} {self.isa.weight_offset}"

    def pack(self, weights: np.ndarray | Quantized) -> np.ndarray:
        if isinstance(weights, Quantized):
            return quantized_panels(weights, self.isa).reshape(-1)
        panels = dense_panels(pad(weights), self.isa.panel_width)
        return np.ascontiguousarray(panels).reshape(-1).view(np.uint8)

    def record(self, forward: Forward, base: Patch, max_rows: int, exact: bool) -> CpuProgram:
        plan = Plan(self.isa, max_rows, exact)
        outputs = forward(Recorder(plan, base))
        return CpuProgram(plan, base, outputs, self.threads)
