"""Decides which tokens each step computes. A step spends a budget of rows on the tokens that lack KV."""

from budwood.backends.interface import Chunk
from budwood.engine.admission import Admission
from budwood.engine.runner import Cache, Runner
from budwood.engine.sequences import MAX_RUNNING, Sequence


class Scheduler(Admission):
    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._max_rows = runner.max_rows
        self._step = 0

    def schedule(self) -> dict[Sequence, Chunk[Cache]]:
        """First a row for each decoding sequence, then prompts, then guesses."""
        self._step += 1
        self.make_room()
        self.admit()
        decoding, reading = self._candidates()

        half = self._max_rows // 2
        most_decoding = min(MAX_RUNNING, self._max_rows - half if reading else self._max_rows)
        rows = dict.fromkeys(decoding[:most_decoding], 1)
        spare_rows = self._max_rows - len(rows)
        if rows:
            spare_rows = min(spare_rows, half)  # bounds how long prompts delay the streams

        for sequence in reading:
            if not spare_rows:
                break
            if not _catch_up(sequence):
                continue
            rows[sequence] = min(spare_rows, sequence.pending_tokens)
            spare_rows -= rows[sequence]

        batch = {}
        for sequence, count in rows.items():
            batch[sequence] = _chunk(sequence, count, most_guesses=min(spare_rows, self._runner.max_guesses))
            spare_rows -= batch[sequence].guessed_rows
            sequence.last_step = self._step
        return batch

    def _candidates(self) -> tuple[list[Sequence], list[Sequence]]:
        """The sequences that lack one token's KV, and those that lack more. In both lists, parties take turns."""
        decoding: list[tuple[int, Sequence]] = []  # each with its turn within its party
        reading: list[tuple[int, Sequence]] = []
        for party in self.parties.values():
            own_decoding = [sequence for sequence in party.running if sequence.pending_tokens == 1]
            own_decoding.sort(key=lambda sequence: (sequence.last_step, len(sequence.tokens)))
            own_reading = [sequence for sequence in party.running if sequence.pending_tokens > 1]
            decoding += enumerate(own_decoding[: party.sequences_a_step])
            reading += enumerate(own_reading[: party.sequences_a_step])
        decoding.sort(key=lambda entry: (entry[0], entry[1].last_step))
        if self._step % 2:  # on alternate steps a short prompt may pass a long one
            reading.sort(key=lambda entry: (entry[0], entry[1].pending_tokens))
        else:
            reading.sort(key=lambda entry: entry[0])
        return [sequence for _, sequence in decoding], [sequence for _, sequence in reading]

    def drop_rejected(self, sequence: Sequence) -> None:
        """After a draft was checked, keep the KV of accepted tokens alone."""
        if sequence.cache and sequence.computed_tokens >= len(sequence.tokens):
            sequence.cache.truncate(len(sequence.tokens) - 1)


def _catch_up(sequence: Sequence) -> bool:
    """Another sequence may have computed more of this prompt since it started. False if it then lacks room to go on."""
    assert sequence.cache
    before = sequence.computed_tokens
    sequence.cache.reuse(sequence.tokens, sequence.first_unscored)
    sequence.cached_tokens += sequence.computed_tokens - before
    return sequence.computed_tokens == before or sequence.cache.reserve(len(sequence.tokens))


def _chunk(sequence: Sequence, count: int, most_guesses: int) -> Chunk[Cache]:
    """The next `count` pending tokens, and the draft if they are the last."""
    assert sequence.cache
    start = sequence.computed_tokens
    tokens = sequence.tokens[start : start + count]
    guesses = sequence.draft[:most_guesses] if count == sequence.pending_tokens else []
    if guesses and sequence.cache.reserve(start + count + len(guesses)):
        tokens += guesses
    scored_rows = max(0, start + len(tokens) - sequence.first_unscored)
    return Chunk(
        sequence.cache,
        tokens,
        first_position=start,
        scored_rows=scored_rows,
        needs_only_top_scores=sequence.needs_only_top_scores,
        guessed_rows=len(tokens) - count,
        needs_states=sequence.origin.needs_states,
    )
