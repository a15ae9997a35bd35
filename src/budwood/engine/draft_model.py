"""Runs the draft model between two steps, for the sequences and as deep as it pays."""

import time
from collections.abc import Callable
from functools import lru_cache
from statistics import fmean

from budwood.backends.interface import Chunk, Logits
from budwood.engine.depth import MAX_DEPTH, Depth
from budwood.engine.drafter import Drafter
from budwood.engine.excerpts import Draft, Excerpt
from budwood.engine.lines import Line
from budwood.engine.odds import LONG_STEP_ROWS, HitRates
from budwood.engine.runner import Cache, Runner
from budwood.engine.sequences import Sequence
from budwood.engine.step_times import StepTimes

MAX_HIT_RATES = 256  # one for each tenant and adapter
LEAST_EXPECTED_TOKENS = 32  # a reply is expected to go on for this many, and as many again as it has
MOST_ROWS_IN_FIRST_PASS = MAX_DEPTH + 2  # of one sequence. More than this is read in passes of its own.


class DraftModel:
    def __init__(self, draft: Draft, target: Runner) -> None:
        self._draft = draft
        self._target = target
        self._hit_rates: Callable[[str, str], HitRates] = lru_cache(MAX_HIT_RATES)(
            lambda _tenant, _adapter_digest: HitRates()
        )
        self._step = 0
        self._step_times = StepTimes()
        self._pass_times = StepTimes()  # by their sequences. They include the draws.
        self.computed_rows = 0

    def time_step(self, chunks: list[Chunk[Cache]], seconds: float) -> None:
        """Of the large model."""
        self._step += 1
        self._step_times.record_step(chunks, seconds, self._step)

    def guess(self, drafters: list[Drafter], running: list[Sequence]) -> set[Drafter]:
        """Gives those whose drafts it has made."""
        spare_rows = self._target.max_rows - len(running)
        if spare_rows < len(drafters) or any(sequence.pending_tokens > 1 for sequence in running):
            return set()  # the next step is full, or spends its spare rows on a prompt
        lines = [Line(drafter, self._hit_rates_of(drafter)) for drafter in drafters]
        depth = self._depth(lines, running)
        if depth is None or not depth.seconds_saved:
            for hit_rates in {self._hit_rates_of(drafter) for drafter in drafters}:
                hit_rates.fade()  # or a bad run would never be forgiven
            return set()

        lines = self._caught_up([line for line in lines if line.wants_guess()], depth)
        self._run_passes(lines, depth, rows=len(running))
        lines = [line for line in lines if line.has_guessed]
        least_chance = depth.least_chance([chance for line in lines for chance in line.chances], rows=len(running))
        for line in lines:
            line.hand_over(least_chance)
        return {line.drafter for line in lines}

    def _hit_rates_of(self, drafter: Drafter) -> HitRates:
        origin = drafter.sequence.origin
        return self._hit_rates(origin.tenant, origin.adapter.digest)

    def _depth(self, lines: list[Line], running: list[Sequence]) -> Depth | None:
        """None until steps like the next have been timed."""
        steps = self._step_times.curve_of(running, self._step)
        if not steps:
            return None
        return Depth(
            steps=steps,
            passes=self._pass_times.curve(None, self._step),
            sequences=len(running),
            guessing=len(lines),
            hit_rate=fmean(line.hit_rate for line in lines),
        )

    def _caught_up(self, lines: list[Line], depth: Depth) -> list[Line]:
        """Those whose text the draft model has read, or nearly. It reads at most one step's rows at a time."""
        spare_rows = self._draft.runner.max_rows
        most_unread = min(MOST_ROWS_IN_FIRST_PASS, spare_rows // max(1, len(lines)))
        caught_up = []
        for line in lines:
            excerpt = self._excerpt_of(line.sequence)
            if excerpt.unread_tokens > most_unread:
                excerpt.reuse()
            if excerpt.unread_tokens > most_unread and spare_rows and self._is_worth_reading(line, excerpt, depth):
                spare_rows -= self._read(line.sequence, excerpt, min(spare_rows, excerpt.unread_tokens - 1))
            if line.sequence.excerpt and excerpt.unread_tokens <= most_unread:
                caught_up.append(line)
        return caught_up

    def _excerpt_of(self, sequence: Sequence) -> Excerpt:
        if sequence.excerpt and sequence.excerpt.is_outgrown_by(sequence.tokens):
            sequence.drop_excerpt()
        if sequence.excerpt:
            sequence.excerpt.follow(sequence.tokens)
        else:
            sequence.excerpt = Excerpt(self._draft, sequence.origin.tenant, sequence.tokens)
        return sequence.excerpt

    def _is_worth_reading(self, line: Line, excerpt: Excerpt, depth: Depth) -> bool:
        """A short reply to a long prompt is not."""
        rules = line.drafter.draws.rules
        expected_tokens = min(rules.tokens_left, LEAST_EXPECTED_TOKENS + rules.new_tokens)
        has_timed_reading = self._pass_times.rows_of_least >= LONG_STEP_ROWS
        row_seconds = self._pass_times.least_row_seconds if has_timed_reading else 0
        return expected_tokens * depth.seconds_saved > excerpt.unread_tokens * row_seconds

    def _read(self, sequence: Sequence, excerpt: Excerpt, rows: int) -> int:
        """Gives the rows that it computed."""
        chunk = excerpt.next_chunk(rows, is_scored=False)
        if chunk is None:
            sequence.drop_excerpt()  # its pages let another go on
            return 0
        started = time.perf_counter()
        self._forward({sequence: chunk})
        self._pass_times.record_prompt(rows, time.perf_counter() - started)
        return rows

    def _run_passes(self, lines: list[Line], depth: Depth, rows: int) -> None:
        """`rows` are those that the step has without guesses."""
        for _ in range(min(MAX_DEPTH, self._target.max_guesses)):
            started = time.perf_counter()
            lines = sorted(lines, key=lambda line: -line.chance)[: self._target.max_rows - rows]
            lines = lines[: depth.worth_a_pass([line.chance for line in lines], rows)]
            results = self._forward({line.sequence: chunk for line in lines if (chunk := _next_chunk(line))})
            if not results:
                return
            lines = [line for line in lines if line.sequence in results]
            for line in lines:
                line.guess(results[line.sequence], self._draft.shared_tokens)
            self._pass_times.record(None, len(lines), time.perf_counter() - started, self._step)
            rows += len(lines)
            lines = [line for line in lines if line.wants_guess()]

    def _forward(self, chunks: dict[Sequence, Chunk[Cache]]) -> dict[Sequence, Logits]:
        """Where it fails, as when a GPU is short of memory, a sequence just goes without guesses."""
        if not chunks:
            return {}
        self.computed_rows += sum(chunk.row_count for chunk in chunks.values())
        results = {}
        for sequence, result in zip(chunks, self._draft.runner.forward(list(chunks.values())), strict=True):
            if isinstance(result, Exception):
                sequence.drop_excerpt()
            else:
                results[sequence] = result
        return results


def _next_chunk(line: Line) -> Chunk[Cache] | None:
    sequence = line.sequence
    assert sequence.excerpt
    if line.tokens:
        chunk = sequence.excerpt.chunk_of_guess(line.tokens[-1])
    else:
        chunk = sequence.excerpt.next_chunk(sequence.excerpt.unread_tokens, is_scored=True)
    return chunk._replace(needs_only_top_scores=sequence.needs_only_top_scores) if chunk else None
