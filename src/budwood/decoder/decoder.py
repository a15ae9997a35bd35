"""A base on a back end: token ids in, logits out."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Protocol

import numpy as np

from budwood import cache
from budwood.backends.interface import Chunk, Logits, Output, Paged
from budwood.checkpoints.ingredients import Ingredient, blend_digest
from budwood.checkpoints.locate import Source
from budwood.checkpoints.peft_config import LoraConfig
from budwood.decoder.adapter import Adapter, base_adapter, build_adapter
from budwood.decoder.architecture import LAYER_EMBEDDING
from budwood.decoder.blending import blend_changes
from budwood.decoder.changes import AdapterChanges, read_changes
from budwood.decoder.transformer import forward
from budwood.decoder.weights import Weights


class Adapted(Paged, Protocol):
    @property
    def adapter(self) -> Adapter: ...


class Decoder:
    def __init__(self, weights: Weights, max_rows: int) -> None:
        self.weights = weights
        self.architecture = weights.architecture
        self.max_rows = max_rows
        self.program = weights.backend.record(
            partial(forward, self.architecture), weights.as_patch(), max_rows, exact=weights.quantize == "none"
        )
        self.base = base_adapter(weights)

    def load_adapter(self, source: Source) -> Adapter:
        """Safe to call while another thread runs the decoder."""
        changes, digest = self._read_adapter(source)
        return build_adapter(changes, digest, self.weights, self.program)

    def load_blend(self, ingredients: Sequence[Ingredient]) -> Adapter:
        """It reads their files again, since an adapter keeps only the back end's form of its weights."""
        parts = []
        for ingredient in ingredients:
            changes, digest = self._read_adapter(ingredient.source)
            ingredient.check(digest)
            changes.name = ingredient.name
            parts.append((changes, ingredient.strength))
        return build_adapter(blend_changes(parts), blend_digest(ingredients), self.weights, self.program)

    def _read_adapter(self, source: Source) -> tuple[AdapterChanges, str]:
        config = LoraConfig(source)
        tensors = self.architecture.open_tensors(source)
        digest = cache.digest(tensors.digest, config.content)
        return read_changes(tensors, config, self.architecture, self.weights.checkpoint.name), digest

    def forward(self, chunks: Sequence[Chunk[Adapted]]) -> list[Logits]:
        """Each chunk's logits, over its adapter's vocabulary, or its states. They last until the next call."""

        def rank(place: int) -> tuple[bool, str]:
            return chunks[place].needs_states, chunks[place].cache.adapter.digest

        order = sorted(range(len(chunks)), key=rank)
        ordered = [chunks[place] for place in order]  # an adapter's rows adjoin
        by_adapter = groupby(ordered, lambda chunk: chunk.cache.adapter)
        inputs = np.concatenate([self._embed(adapter, list(own)) for adapter, own in by_adapter])
        outputs = self.program.run(inputs, ordered)
        scores, hidden = outputs[0], outputs[-1]  # with no head, every chunk needs states

        # A device hands over only a shortlist of each row, where that will do.
        takes_shortlist = [not isinstance(scores, np.ndarray) and self._can_take_shortlist(one) for one in ordered]
        shortlist = scores.shortlist() if not isinstance(scores, np.ndarray) and any(takes_shortlist) else None
        results: dict[int, Logits] = {}
        first_row = 0
        for place, chunk, is_short in zip(order, ordered, takes_shortlist, strict=True):
            rows = slice(first_row, first_row + chunk.scored_rows)
            first_row = rows.stop
            if chunk.needs_states:
                results[place] = Logits(hidden[rows])
            elif shortlist and shortlist.ids is not None and is_short:
                results[place] = Logits(self._finish(shortlist.scores[rows]), shortlist.ids[rows])
            else:
                results[place] = Logits(self._finish(self._fit_head(scores[rows], hidden, rows, chunk.cache.adapter)))
        return [results[place] for place in range(len(chunks))]

    def _embed(self, adapter: Adapter, chunks: Sequence[Chunk[Adapted]]) -> np.ndarray:
        """[rows, hidden], followed by every layer's own embedding where there are such."""
        family = self.architecture.family
        tables = self.architecture.modules.embeddings

        def look_up(module: str, ids: np.ndarray) -> np.ndarray:
            found = adapter.embeddings[module].look_up(ids)
            return found if tables[module].factor == 1 else found * np.float32(tables[module].factor)

        tokens = np.array([token for chunk in chunks for token in chunk.tokens])
        rows = look_up(family.embedding, tokens)
        if family.positions:
            positions = np.concatenate([np.arange(chunk.first_position, chunk.end_position) for chunk in chunks])
            rows += look_up(family.positions, positions)
        return np.concatenate([rows, look_up(LAYER_EMBEDDING, tokens)], axis=1) if LAYER_EMBEDDING in tables else rows

    def _can_take_shortlist(self, chunk: Chunk[Adapted]) -> bool:
        """Only if the kernels scored every token of the adapter's."""
        adapter = chunk.cache.adapter
        has_own_rows = adapter.vocabulary != self.architecture.vocabulary or len(adapter.head_ids) > 0
        return chunk.needs_only_top_scores and not has_own_rows

    def _fit_head(self, scores: np.ndarray, hidden: Output, rows: slice, adapter: Adapter) -> np.ndarray:
        """To the adapter's vocabulary, with its own rows of the head."""
        added_tokens = adapter.vocabulary - scores.shape[1]
        if added_tokens > 0:
            scores = np.pad(scores, ((0, 0), (0, added_tokens)))
        elif added_tokens < 0:
            scores = scores[:, : adapter.vocabulary]
        if len(adapter.head_ids):
            for row, state in zip(scores, hidden[rows], strict=True):
                row[adapter.head_ids] = np.einsum("vh,h->v", adapter.head_rows, state) + adapter.head_bias
        return scores

    def _finish(self, scores: np.ndarray) -> np.ndarray:
        """In place."""
        if self.architecture.logit_factor != 1:
            scores *= np.float32(self.architecture.logit_factor)
        if cap := np.float32(self.architecture.logit_cap):
            scores /= cap
            np.tanh(scores, out=scores)
            scores *= cap
        return scores
