"""The settings that change a row of scores according to the tokens so far, in transformers' order."""

from collections import defaultdict

import numpy as np

from budwood.settings import Settings

HASH_BASE = np.uint64(0x9E3779B97F4A7C15)  # any large odd number


class Penalties:
    """It holds no state, so all the sequences of a request share one."""

    def __init__(self, settings: Settings, end_ids: frozenset[int]) -> None:
        self._settings = settings
        self._end_ids = np.array(list(end_ids), int)
        biases = settings.logit_bias or {}
        self._biased_ids = np.array(list(biases), int)
        self._biases = np.array(list(biases.values()), np.float32)

        banned_after: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for *before, last in settings.bad_words_ids:
            banned_after[tuple(before)].append(last)
        if settings.suppress_tokens:
            banned_after[()] += settings.suppress_tokens
        self._banned_after = {before: np.array(ids) for before, ids in banned_after.items()}
        self._ban_lengths = {len(before) for before in banned_after}

        self._counts_tokens = bool(settings.presence_penalty or settings.frequency_penalty)
        self._reads_history = self._counts_tokens or settings.repetition_penalty != 1 or settings.no_repeat_ngram_size

    def _min_length(self, prompt_length: int) -> int:
        settings = self._settings
        return settings.min_length if settings.min_new_tokens is None else prompt_length + settings.min_new_tokens

    def change_scores(self, prompt_length: int) -> bool:
        delays_end = self._min_length(prompt_length) > prompt_length
        return bool(len(self._biases) or self._banned_after or self._reads_history or delays_end)

    def apply(self, scores: np.ndarray, tokens: list[int], prompt_length: int) -> None:
        if len(self._biases):
            scores[self._biased_ids] += self._biases
        if self._reads_history:
            self._discourage_repeats(scores, np.array(tokens), prompt_length)
        for length in self._ban_lengths:
            before = tuple(tokens[-length:]) if length else ()
            if before in self._banned_after:
                scores[self._banned_after[before]] = -np.inf
        if len(tokens) < self._min_length(prompt_length):
            scores[self._end_ids] = -np.inf

    def _discourage_repeats(self, scores: np.ndarray, history: np.ndarray, prompt_length: int) -> None:
        settings = self._settings
        if settings.repetition_penalty != 1:
            seen = scores[history]
            scores[history] = np.where(seen < 0, seen * settings.repetition_penalty, seen / settings.repetition_penalty)
        if self._counts_tokens:
            generated = history[prompt_length:]
            scores[generated] -= settings.presence_penalty  # once for each distinct token
            np.subtract.at(scores, generated, np.float32(settings.frequency_penalty))
        if 0 < settings.no_repeat_ngram_size <= len(history):
            scores[_followers_of_end(history, settings.no_repeat_ngram_size - 1)] = -np.inf


def _followers_of_end(history: np.ndarray, length: int) -> np.ndarray:
    """The tokens that came after earlier occurrences of the last `length` tokens.

    Runs are compared by a 64-bit polynomial hash, so that the time does not depend on `length`.
    """
    powers = np.full(len(history) + 1, HASH_BASE).cumprod()
    sums = np.zeros(len(history) + 1, np.uint64)
    np.cumsum(history.astype(np.uint64) * powers[:-1], out=sums[1:])
    starts = len(history) - length + 1  # of runs; the last is the end itself
    hashes = (sums[length:] - sums[:starts]) * powers[:starts][::-1]  # each brought to the same power
    return history[length:][hashes[:-1] == hashes[-1]]
