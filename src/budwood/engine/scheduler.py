"""Decides which tokens each step computes. A step spends a budget of rows on the tokens that lack KV."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from budwood.engine.runner import Cache, Chunk, Runner

MAX_RUNNING = 128


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    scored: int  # logits are still needed for this position and those after it
    adapter: Any
    job: Any = None
    cache: Cache | None = None  # None while waiting
    draft: list[int] = field(default_factory=list)  # guesses at what follows, checked if there is room
    reused: int = 0  # tokens that the prefix cache supplied
    brief: bool = False  # only the highest scores matter to it

    @property
    def computed(self) -> int:
        return len(self.cache.tokens) if self.cache else 0

    @property
    def pending(self) -> int:
        """0 for a beam that waits for its siblings."""
        return len(self.tokens) - self.computed if self.scored < len(self.tokens) else 0


class Scheduler:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.preemptions = 0
        self._steps = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def fork(self, parent: Sequence) -> Sequence:
        child = Sequence(parent.tokens.copy(), parent.scored, parent.adapter, parent.job, brief=parent.brief)
        if parent.cache:
            child.cache = self.runner.fork(parent.cache)
            self.running.insert(self.running.index(parent) + 1, child)
        else:
            self.waiting.appendleft(child)
        return child

    def remove(self, sequence: Sequence) -> None:
        if sequence.cache:
            self.runner.free(sequence.cache)
            sequence.cache = None
            self.running.remove(sequence)
        else:
            self.waiting.remove(sequence)

    def drop_rejected(self, sequence: Sequence) -> None:
        """After a draft was checked, keep the KV of accepted tokens alone."""
        if sequence.computed >= len(sequence.tokens):
            self.runner.truncate(sequence.cache, len(sequence.tokens) - 1)

    def schedule(self) -> list[tuple[Sequence, Chunk]]:
        self._steps += 1
        while True:
            self._make_room()
            self._admit()
            if (batch := self._spend()) or not self.running:
                return batch
            self._preempt(self.running[-1])  # only waiting beams hold pages, and their siblings need them

    def _preempt(self, sequence: Sequence) -> None:
        self.remove(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _make_room(self) -> None:
        """The newest sequences give way to the oldest, so that one always finishes."""
        for sequence in self.running.copy():
            while sequence.cache and sequence.pending and not self.runner.reserve(sequence.cache, len(sequence.tokens)):
                self._preempt(self.running[-1])

    def _admit(self) -> None:
        """In order of arrival, with room for the whole prompt."""
        while len(self.running) < MAX_RUNNING and (sequence := next((s for s in self.waiting if s.pending), None)):
            cache = self.runner.open(sequence.adapter)
            self.runner.reuse(cache, sequence.tokens, sequence.scored)
            if not self.runner.reserve(cache, len(sequence.tokens)):
                self.runner.free(cache)
                return
            sequence.cache, sequence.reused = cache, sequence.reused + len(cache.tokens)
            self.waiting.remove(sequence)
            self.running.append(sequence)

    def _spend(self) -> list[tuple[Sequence, Chunk]]:
        budget = self.runner.max_rows
        rows = dict.fromkeys([sequence for sequence in self.running if sequence.pending == 1][:budget], 1)
        prompts = [sequence for sequence in self.running if sequence.pending > 1]
        budget = min(budget - len(rows), budget // 2 if rows else budget)  # bounds how long prompts delay the streams
        if self._steps % 2:  # on alternate steps a short prompt may pass a long one
            prompts.sort(key=lambda sequence: sequence.pending // self.runner.max_rows)
        for sequence in prompts:
            if budget:
                before = sequence.computed
                self.runner.reuse(sequence.cache, sequence.tokens, sequence.scored)
                sequence.reused += sequence.computed - before
                rows[sequence] = min(budget, sequence.pending)
                budget -= rows[sequence]
        batch = []
        for sequence, count in rows.items():
            start = sequence.computed
            draft = sequence.draft[:budget] if count == sequence.pending else []
            if draft and not self.runner.reserve(sequence.cache, start + count + len(draft)):
                draft = []
            budget -= len(draft)
            tokens = sequence.tokens[start : start + count] + draft
            scored = max(0, start + len(tokens) - sequence.scored)
            batch.append((sequence, Chunk(sequence.cache, tokens, scored, sequence.brief)))
        return batch
