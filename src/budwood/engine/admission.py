"""Decides which sequences hold KV. The party that runs the fewest is served first, and the largest gives way."""

import heapq
import math
from collections.abc import Hashable, Iterable
from itertools import count

from budwood.engine.runner import Runner
from budwood.engine.sequences import MAX_RUNNING, Party, Sequence


class Admission:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._arrivals = count()
        self.parties: dict[Hashable, Party] = {}  # oldest first
        self.preemptions = 0

    @property
    def running(self) -> list[Sequence]:
        """Like `waiting`, it may be read from another thread."""
        return [sequence for party in list(self.parties.values()) for sequence in list(party.running)]

    @property
    def waiting(self) -> list[Sequence]:
        return [sequence for party in list(self.parties.values()) for sequence in list(party.waiting)]

    def party_of(self, sequence: Sequence) -> Party:
        return self.parties[sequence.origin.party]

    def add(self, sequence: Sequence) -> None:
        if sequence.origin.party not in self.parties:
            self.parties[sequence.origin.party] = Party(next(self._arrivals))
        self.party_of(sequence).waiting.append(sequence)

    def fork(self, parent: Sequence) -> Sequence:
        party = self.party_of(parent)
        child = Sequence(parent.tokens.copy(), parent.first_unscored, parent.origin, parent.needs_only_top_scores)
        if parent.cache:
            child.cache = parent.cache.fork()
            party.running.insert(party.running.index(parent) + 1, child)
        else:
            party.waiting.appendleft(child)
        return child

    def remove(self, sequence: Sequence) -> None:
        party = self.party_of(sequence)
        if sequence.cache:
            self._release(sequence)
        else:
            party.waiting.remove(sequence)
        if not party.running and not party.waiting:
            del self.parties[sequence.origin.party]

    def make_room(self) -> None:
        """For each running sequence's next tokens. The oldest party keeps one sequence, so one always finishes."""
        for sequence in self.running:
            while sequence.cache and not sequence.is_idle and not sequence.cache.reserve(len(sequence.tokens)):
                self._preempt(self._least_entitled(self.running))

    def admit(self) -> None:
        """Start waiting sequences, each with room for its whole prompt."""
        queue = [(len(party.active()), party.arrival, party) for party in self.parties.values() if party.waiting]
        if not queue:
            return
        heapq.heapify(queue)
        places = _Places(self.parties.values())
        refused_length = math.inf
        while queue:
            held, arrival, party = heapq.heappop(queue)
            sequence = party.next_to_start()
            if sequence is None or not places.has_one_for(held):
                continue
            # After a refusal, only a first sequence that is much shorter may pass. So a step makes few attempts.
            may_try = refused_length == math.inf or (held == 0 and len(sequence.tokens) <= refused_length / 2)
            if may_try and self._start(sequence, held):
                places.take(held)
                heapq.heappush(queue, (held + 1, arrival, party))
            elif may_try:
                refused_length = len(sequence.tokens)
                if held == 0 and not self._runs_any_older_than(party):
                    return  # it waits only for those that passed it, so no more may

    def _runs_any_older_than(self, party: Party) -> bool:
        return any(other.running and other.arrival < party.arrival for other in self.parties.values())

    def _start(self, sequence: Sequence, held: int) -> bool:
        """`held` is how many sequences its party runs already."""
        cache = self._runner.open(sequence.origin.adapter, sequence.origin.tenant)
        cache.reuse(sequence.tokens, sequence.first_unscored)
        if not cache.reserve(len(sequence.tokens)):
            giving_way = self._giving_way_to(sequence, held)
            while not cache.reserve(len(sequence.tokens)):
                if not giving_way:
                    cache.free()
                    return False
                victim = self._least_entitled(giving_way)
                giving_way.remove(victim)
                self._preempt(victim)
        sequence.cache = cache
        sequence.cached_tokens += len(cache.tokens)
        party = self.party_of(sequence)
        party.waiting.remove(sequence)
        party.running.append(sequence)
        return True

    def _giving_way_to(self, sequence: Sequence, held: int) -> list[Sequence]:
        """Idle sequences, and what other parties run beyond the share that this one asks for. None if it is no use."""
        kept = {other for party in self.parties.values() for other in party.active()[: held + 1]}
        if not self._runner.can_hold(len(one.tokens) for one in (*kept, sequence)):
            return []
        return [other for other in self.running if other not in kept]

    def _least_entitled(self, sequences: list[Sequence]) -> Sequence:
        """An idle one, else the newest of the largest party, and of equal parties the newest."""

        def rank(sequence: Sequence) -> tuple[bool, int, int]:
            party = self.party_of(sequence)
            return sequence.is_idle, len(party.running), party.arrival

        return max(reversed(sequences), key=rank)

    def _preempt(self, sequence: Sequence) -> None:
        """Its KV is computed again when it next starts."""
        self._release(sequence)
        self.party_of(sequence).waiting.appendleft(sequence)
        self.preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        assert sequence.cache
        sequence.cache.free()
        sequence.cache = None
        sequence.drop_excerpt()
        self.party_of(sequence).running.remove(sequence)


class _Places:
    """MAX_RUNNING places. When all are taken, a party still gets its equal share, and the sequences take turns."""

    def __init__(self, parties: Iterable[Party]) -> None:
        held = [len(party.active()) for party in parties if party.running]
        self._taken = sum(held)
        self._holders = sum(map(bool, held))

    def has_one_for(self, held: int) -> bool:
        sharers = self._holders if held else self._holders + 1
        return self._taken < MAX_RUNNING or held < MAX_RUNNING // sharers

    def take(self, held: int) -> None:
        self._taken += 1
        if held == 0:
            self._holders += 1
