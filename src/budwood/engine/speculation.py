"""Guesses the next tokens of the sequences that have just grown. A guess saves a step, and never changes the text."""

from collections.abc import Callable, Mapping
from functools import lru_cache

from budwood.backends.interface import Chunk
from budwood.engine.draft_model import DraftModel
from budwood.engine.drafter import Drafter, Draws, GuessCounts, Memory
from budwood.engine.excerpts import Draft
from budwood.engine.odds import HitRates, RowCosts
from budwood.engine.runner import Cache, Runner
from budwood.engine.sequences import Sequence
from budwood.engine.successors import Successors

MAX_TENANTS = 256  # whose hit rates are kept
MAX_SUCCESSOR_TABLES = 8  # one for each tenant and adapter


class Speculation:
    """What sequences share. All that is learnt from text is kept for each tenant, since timing would show it."""

    def __init__(self, runner: Runner, draft: Draft | None) -> None:
        self.costs = RowCosts(runner.second_row_share)
        self.model = DraftModel(draft, runner) if draft else None
        self.counts = GuessCounts()
        self.waiting: list[Drafter] = []  # of the sequences that grew in this step
        self._hit_rates: Callable[[str], HitRates] = lru_cache(MAX_TENANTS)(lambda _tenant: HitRates())
        self._successors: Callable[[str, str], Successors] = lru_cache(MAX_SUCCESSOR_TABLES)(
            lambda _tenant, _adapter_digest: Successors()
        )

    def drafter_for(self, sequence: Sequence, draws: Draws) -> Drafter:
        origin = sequence.origin
        memory = Memory(self._hit_rates(origin.tenant), self._successors(origin.tenant, origin.adapter.digest))
        return Drafter(sequence, draws, memory, self.costs, self.counts)

    def time_step(self, batch: Mapping[Sequence, Chunk[Cache]], seconds: float) -> None:
        chunks = list(batch.values())
        self.costs.time_step(chunks, seconds)
        if self.model:
            self.model.time_step(chunks, seconds)

    def guess(self, running: list[Sequence]) -> None:
        """Gives each waiting sequence its draft."""
        drafters = [drafter for drafter in self.waiting if drafter.sequence.cache]  # its job may have failed since
        self.waiting = []
        served = self.model.guess(drafters, running) if self.model and drafters else set()
        for drafter in drafters:
            if drafter not in served:
                drafter.draft()
        expected_tokens = sum(drafter.expected_tokens for drafter in drafters)
        if expected_tokens and not served and not self.costs.drafts_pay(running, expected_tokens):
            for drafter in drafters:
                drafter.sequence.draft = []  # its guesses are still counted, so their chances stay known
