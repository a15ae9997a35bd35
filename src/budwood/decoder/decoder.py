"""A base on a back end: token ids in, logits out."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from budwood import cache
from budwood.backends.interface import Output, Segment
from budwood.checkpoints.locate import Source
from budwood.checkpoints.peft_config import LoraConfig
from budwood.checkpoints.tensors import Tensors
from budwood.decoder.adapter import Adapter, base_adapter, build_adapter
from budwood.decoder.changes import Changes
from budwood.decoder.families import short_name
from budwood.decoder.transformer import forward
from budwood.decoder.weights import Weights


class Run(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    start: int
    scored: int  # how many of the last tokens need logits
    pages: Sequence[int]
    adapter: Adapter
    brief: bool = False  # a shortlist of each row will do


class Decoder:
    def __init__(self, weights: Weights, max_rows: int) -> None:
        self.weights, self.architecture, self.max_rows = weights, weights.architecture, max_rows
        self.program = weights.backend.record(partial(forward, weights), max_rows, exact=weights.quantize == "none")
        self.base = base_adapter(weights)

    def load_adapter(self, source: Source) -> Adapter:
        """Safe to call while another thread runs the decoder."""
        config, tensors = LoraConfig(source), Tensors(source, short_name)
        digest = cache.digest(tensors.digest, config.content)
        changes = Changes(tensors, config, self.architecture, self.weights.checkpoint.name)
        return build_adapter(changes, digest, self.weights, self.program)

    def forward(self, runs: Sequence[Run]) -> list[np.ndarray]:
        """Each run's logits, [scored, its adapter's vocabulary], or a shortlist. They last until the next call."""
        order = sorted(range(len(runs)), key=lambda index: runs[index].adapter.digest)  # an adapter's rows adjoin
        ordered = [runs[index] for index in order]
        segments = [Segment(run.start, len(run.tokens), run.scored, run.pages, run.adapter.patched) for run in ordered]
        logits, hidden = self.program.run(
            np.concatenate([self._embed(list(same)) for _, same in groupby(ordered, attrgetter("adapter"))]), segments
        )
        results, end, shortlist = {}, 0, None
        for index, run in zip(order, ordered, strict=True):
            rows = slice(end, end := end + run.scored)
            if run.brief and hasattr(logits, "shortlist") and self._scores_whole_head(run.adapter):
                shortlist = logits.shortlist() if shortlist is None else shortlist
                shortlist["score"][rows] = self._cap(shortlist["score"][rows])
                results[index] = shortlist[rows]
            else:
                results[index] = self._cap(self._fit_head(logits[rows], hidden, rows, run.adapter))
        return [results[index] for index in range(len(runs))]

    def _embed(self, runs: list[Run]) -> np.ndarray:
        """The runs share an adapter."""
        family, tables = self.architecture.family, runs[0].adapter.embeddings
        rows = tables[family.embedding].look_up(np.array([token for run in runs for token in run.tokens]))
        if family.scales_embedding:
            rows *= np.float32(self.architecture.embedding_scale)
        if family.positions:
            rows += tables[family.positions].look_up(
                np.concatenate([run.start + np.arange(len(run.tokens)) for run in runs])
            )
        return rows

    def _scores_whole_head(self, adapter: Adapter) -> bool:
        return adapter.vocabulary == self.architecture.vocabulary and not len(adapter.head_ids)

    def _fit_head(self, logits: np.ndarray, hidden: Output, rows: slice, adapter: Adapter) -> np.ndarray:
        if (added := adapter.vocabulary - logits.shape[1]) != 0:
            logits = np.pad(logits, ((0, 0), (0, added))) if added > 0 else logits[:, :added]
        if len(adapter.head_ids):
            for row, state in zip(logits, hidden[rows], strict=True):
                row[adapter.head_ids] = np.einsum("vh,h->v", adapter.head_rows, state) + adapter.head_bias
        return logits

    def _cap(self, logits: np.ndarray) -> np.ndarray:
        cap = self.architecture.logit_cap
        return np.tanh(logits / np.float32(cap)) * np.float32(cap) if cap else logits
