"""The settings that change a row of scores according to the tokens so far, in transformers' order."""

from collections import defaultdict

import numpy as np

from budwood.settings import Settings


class Penalties:
    def __init__(self, settings: Settings, prompt_length: int, end_ids: frozenset[int]) -> None:
        self._settings, self._prompt_length, self._end_ids = settings, prompt_length, list(end_ids)
        biases = settings.logit_bias or {}
        self._biased, self._biases = np.array(list(biases), int), np.array(list(biases.values()), np.float32)
        own_minimum = settings.min_new_tokens
        self._min_length = settings.min_length if own_minimum is None else prompt_length + own_minimum
        banned: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *before, last in settings.bad_words_ids:
            if before or last not in end_ids:
                banned[tuple(before)].append(last)
        self._banned = {before: np.array(ids) for before, ids in banned.items()}
        self._lengths = {len(before) for before in banned}
        self._counts = bool(settings.presence_penalty or settings.frequency_penalty)
        self._reads_history = self._counts or settings.repetition_penalty != 1 or settings.no_repeat_ngram_size
        self.are_idle = not (biases or banned or self._reads_history or self._min_length > prompt_length)

    def apply(self, scores: np.ndarray, tokens: list[int]) -> None:
        if len(self._biased):
            scores[self._biased] += self._biases
        if self._reads_history:
            self._discourage_repeats(scores, np.array(tokens))
        for length in self._lengths:
            if (ids := self._banned.get(tuple(tokens[-length:] if length else ()))) is not None:
                scores[ids] = -np.inf
        if len(tokens) < self._min_length:
            scores[self._end_ids] = -np.inf

    def _discourage_repeats(self, scores: np.ndarray, history: np.ndarray) -> None:
        settings = self._settings
        if (penalty := settings.repetition_penalty) != 1:
            seen = scores[history]
            scores[history] = np.where(seen < 0, seen * penalty, seen / penalty)
        if self._counts:
            generated = history[self._prompt_length :]
            scores[generated] -= settings.presence_penalty  # once for each distinct token
            np.subtract.at(scores, generated, np.float32(settings.frequency_penalty))
        if 0 < (size := settings.no_repeat_ngram_size) <= len(history):
            ends = np.arange(size - 1, len(history))
            for back in range(1, size):
                if not len(ends := ends[history[ends - back] == history[-back]]):
                    break
            scores[history[ends]] = -np.inf
