"""Measures which matrices lose most by having 4 bits.

An adapter of random numbers adds noise like some matrices' rounding error, and the KL that it causes is their loss. The
first sets are each kind of matrix, in all layers. The set that loses most is then halved, again and again, since a
few layers often cause most of the loss.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from budwood.backends.cpu.calibration import search_int4
from budwood.backends.interface import Chunk, PartPatch, Patch
from budwood.checkpoints.quantize import INT4, INT8
from budwood.decoder.calibrated import MOST_BITS
from budwood.decoder.weights import progress_options
from budwood.engine.divergence import divergence
from budwood.engine.paged_runner import PagedRunner

TRIALS = 36  # forward passes
TEXT_TOKENS = 32  # from the start of each of a few texts
SAMPLED_ROWS = 64  # of a matrix, for the size of its errors
NOISE_RANK = 16
# The noise is made louder, most of all for few matrices, to stand out from the rounding of activations.
LEAST_LOUDNESS = 2.0
MOST_LOUDNESS = 6.0


class _Candidate(NamedTuple):
    """One module, or one for each of a layer's experts."""

    site: str
    modules: tuple[str, ...]
    weights: int


class _Set(NamedTuple):
    candidates: Sequence[_Candidate]
    loss: float

    @property
    def weights(self) -> int:
        return sum(candidate.weights for candidate in self.candidates)


def find_sensitive(runner: PagedRunner, texts: list[list[int]], energies: Mapping[str, np.ndarray]) -> set[str]:
    """The modules that are best kept in int8, as many as `MOST_BITS` allows."""
    trial = _Trial(runner, texts, energies)
    kinds = _kinds(runner)
    with tqdm(total=TRIALS, desc="Finding the most sensitive matrices", **progress_options()) as progress:

        def measured(candidates: Sequence[_Candidate], of_all: int) -> _Set:
            progress.update()
            loudness = min(MOST_LOUDNESS, LEAST_LOUDNESS * math.sqrt(of_all / len(candidates)))
            return _Set(candidates, trial.loss(candidates, loudness))

        layers = len(runner.decoder.architecture.layers)
        sets = [measured(kind, layers) for kind in kinds]
        for _ in range((TRIALS - len(kinds)) // 2):
            worst = max((one for one in sets if len(one.candidates) > 1), key=lambda one: one.loss, default=None)
            if worst is None:
                break
            sets.remove(worst)
            half = len(worst.candidates) // 2
            sets += [measured(worst.candidates[:half], layers), measured(worst.candidates[half:], layers)]

    spare_bytes = sum(one.weights for one in sets) * (MOST_BITS / 8 - INT4.weight_bytes)
    sensitive: set[str] = set()
    for one in sorted(sets, key=lambda one: -one.loss / one.weights):
        for candidate in one.candidates:
            extra_bytes = candidate.weights * (INT8.weight_bytes - INT4.weight_bytes)
            if extra_bytes <= spare_bytes:
                spare_bytes -= extra_bytes
                sensitive.update(candidate.modules)
    return sensitive


def _kinds(runner: PagedRunner) -> list[list[_Candidate]]:
    """Each in the order of the layers."""
    checkpoint = runner.decoder.weights.checkpoint
    kinds = defaultdict(list)
    for site, parts in checkpoint.architecture.modules.linears.items():
        for modules in dict.fromkeys(part.modules for part in parts):
            if checkpoint.takes_calibration(modules[0]):
                matrix = checkpoint.matrices[modules[0]]
                weights = len(modules) * matrix.outputs * matrix.inputs
                kinds[re.sub(r"\.\d+\.", ".", modules[0])].append(_Candidate(site, modules, weights))
    return list(kinds.values())


class _Trial:
    def __init__(self, runner: PagedRunner, texts: list[list[int]], energies: Mapping[str, np.ndarray]) -> None:
        self._runner = runner
        self._checkpoint = runner.decoder.weights.checkpoint
        self._energies = energies
        self._texts = [texts[0][:TEXT_TOKENS], texts[2][:TEXT_TOKENS], texts[-1][: 2 * TEXT_TOKENS]]
        self._random = np.random.default_rng(0)
        self._errors: dict[str, np.ndarray] = {}
        self._expected = self._logits({})

    def loss(self, candidates: Sequence[_Candidate], loudness: float) -> float:
        patch: Patch = {}
        for site, modules, _ in candidates:
            parts = self._checkpoint.architecture.modules.linears[site]
            patch[site] = [
                self._noise(modules, part.row_count, loudness) if part.modules == modules else PartPatch()
                for part in parts
            ]
        return divergence(self._expected, self._logits(patch)) / loudness**2

    def _noise(self, modules: tuple[str, ...], outputs: int, loudness: float) -> PartPatch:
        """Each entry of up @ down has the variance of its column's errors, times loudness**2."""
        errors = self._column_errors(modules[0])
        down = self._random.choice([-1.0, 1.0], (NOISE_RANK, len(errors))) * errors
        up = self._random.choice([-1.0, 1.0], (outputs, NOISE_RANK)) * loudness / math.sqrt(NOISE_RANK)
        if self._checkpoint.architecture.modules.projections[modules[0]].role == "expert":
            down, up = (np.stack([matrix.astype(np.float16)] * len(modules)) for matrix in (down, up))
        return PartPatch(down=down, up=up)

    def _column_errors(self, module: str) -> np.ndarray:
        """The root mean square for each input."""
        if module not in self._errors:
            matrix = self._checkpoint.matrices[module]
            rows = matrix.floats(0, min(SAMPLED_ROWS, matrix.outputs)).astype(np.float32)
            rounded = search_int4(rows, self._energies[module]).dense()[:, : matrix.inputs]
            self._errors[module] = np.sqrt(((rounded - rows) ** 2).mean(axis=0))
        return self._errors[module]

    def _logits(self, patch: Patch) -> np.ndarray:
        decoder = self._runner.decoder
        adapter = replace(decoder.base, patched=decoder.program.prepare(patch))
        caches = [self._runner.open(adapter, tenant=repr(self._random.random())) for _ in self._texts]
        chunks = []
        for text, own in zip(self._texts, caches, strict=True):
            own.reserve(len(text))
            chunks.append(Chunk(own, text, 0, scored_rows=len(text) * 3 // 4))
        results = self._runner.forward(chunks)
        scores = np.concatenate([logits.scores for logits in results if not isinstance(logits, Exception)])
        for own in caches:
            own.free()
        return scores
