"""The scheduler and the page pool, with no weights. A page holds its tokens, so that wrong KV shows."""

from copy import deepcopy
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from budwood.backends.interface import PAGE_TOKENS, RECURRENT_GUESSES, PageKind, StateLayout
from budwood.engine.memory import KvMemory
from budwood.engine.pages import PagedCache
from budwood.engine.scheduler import Scheduler
from budwood.engine.sequences import MAX_RUNNING, Origin, Sequence

ADAPTERS = [SimpleNamespace(digest=digest) for digest in "ab"]
FULL, WINDOW, RECURRENT = PageKind
LAYOUTS = {  # pages of different sizes, so that one kind must give its bytes to another
    "full": StateLayout({FULL: 1}),
    "window": StateLayout({WINDOW: 1}, window_tokens=20),
    "both": StateLayout({FULL: 1, WINDOW: 3}, window_tokens=40),
    "recurrent": StateLayout({FULL: 2, RECURRENT: 5}),
}


class Paper:
    """A runner whose state for a token is the token itself, with its adapter and tenant."""

    max_guesses = RECURRENT_GUESSES

    def __init__(self, pages, max_rows, layout):
        """It has room for `pages` of each kind of KV, and one recurrent state."""
        self.max_rows = max_rows
        self.layout = layout
        self.content = {}  # by kind and page: what it holds for each position
        total = sum(size if kind is RECURRENT else size * pages for kind, size in layout.page_bytes.items())
        self.memory = KvMemory(total, layout, max_rows, store=self)

    def copy_page(self, kind, source, target):
        self.content[kind, target] = deepcopy(self.content.get((kind, source), {}))

    def discard_page(self, kind, page):
        self.content.pop((kind, page), None)

    def open(self, adapter, tenant):
        return PagedCache(self.memory, adapter, tenant)

    def can_hold(self, lengths):
        return sum(map(self.memory.bytes_for, lengths)) <= self.memory.total_bytes

    def compute(self, batch):
        for chunk in batch.values():
            chunk.cache.begin_step(chunk)
        for sequence, chunk in batch.items():
            owner = (sequence.origin.adapter.digest, sequence.origin.tenant)
            expected = [(token, owner) for token in (sequence.tokens + sequence.draft)[: chunk.end_position]]
            for kind in self.layout.page_bytes:
                (self._recur if kind is RECURRENT else self._attend)(kind, chunk, expected)
        for chunk in batch.values():
            chunk.cache.end_step(chunk)
        assert sum(self.layout.page_bytes[kind] for kind, _ in self.content) <= self.memory.total_bytes

    def _attend(self, kind, chunk, expected):
        def page(position):
            return self.content.setdefault((kind, chunk.cache.pages(kind)[position // PAGE_TOKENS]), {})

        for position in range(chunk.first_position, chunk.end_position):
            page(position)[position % PAGE_TOKENS] = expected[position]
        first_seen = max(0, chunk.first_position - self.layout.window_tokens + 1) if kind is WINDOW else 0
        assert [page(at)[at % PAGE_TOKENS] for at in range(first_seen, chunk.end_position)] == expected[first_seen:]

    def _recur(self, kind, chunk, expected):
        page, position, snapshots = chunk.cache.recurrence
        state = self.content.get((kind, page)) if chunk.first_position else {"seen": [], "guesses": []}
        assert len(state["seen"]) == position
        assert state["seen"] + state["guesses"][: chunk.first_position - position] == expected[: chunk.first_position]
        certain_end = chunk.end_position - chunk.guessed_rows
        self.content[kind, page] = {"seen": expected[:certain_end], "guesses": expected[certain_end:]}
        for snapshot_position, snapshot in snapshots.items():
            assert position < snapshot_position <= certain_end
            self.content[kind, snapshot] = {"seen": expected[:snapshot_position], "guesses": []}


@dataclass(eq=False)
class Work:
    """A prompt that forks, and whose forks go on apart or, like beams, in step."""

    prompt: list
    new_tokens: int
    forks: int = 1
    in_step: bool = False
    guesses: int = 0
    right_guesses: int = 0
    arrival: int = 0
    cancelled_at: int | None = None
    adapter: int = 0
    tenant: str = ""
    party: object = field(default_factory=object)
    live: list = field(default_factory=list)
    first_token_at: int | None = None


class Simulation:
    def __init__(self, pages, max_rows, layout="full"):
        self.runner = Paper(pages, max_rows, LAYOUTS[layout])
        self.scheduler = Scheduler(self.runner)
        self.works = {}
        self.steps = 0

    def add(self, work):
        origin = Origin(ADAPTERS[work.adapter], work.tenant, work.party)
        work.live = [Sequence(list(work.prompt), len(work.prompt) - 1, origin)]
        self.works[origin] = work
        self.scheduler.add(work.live[0])
        return work

    def remove(self, work, sequences):
        for sequence in list(sequences):
            work.live.remove(sequence)
            self.scheduler.remove(sequence)

    def step(self):
        self.steps += 1
        batch = self.scheduler.schedule()
        assert bool(batch) == any(work.live for work in self.works.values()), "a step with work to do did none"
        assert sum(len(chunk.tokens) for chunk in batch.values()) <= self.runner.max_rows
        self.runner.compute(batch)
        for sequence, chunk in batch.items():
            if chunk.scored_rows:
                self.advance(self.works[sequence.origin], sequence)
        memory = self.runner.memory
        assert memory.held_bytes <= sum(memory.bytes_for(len(one.tokens + one.draft)) for one in self.scheduler.running)
        return batch

    def advance(self, work, sequence):
        sequence.first_unscored = len(sequence.tokens)
        if work.in_step and not all(one.is_idle for one in work.live):
            return
        growing = list(work.live) if work.in_step else [sequence]
        if work.first_token_at is None:
            work.first_token_at = self.steps
            work.live += [self.scheduler.fork(sequence) for _ in range(work.forks - 1)]
            growing = list(work.live)
        for one in growing:
            one.tokens += one.cache.tokens[len(one.tokens) :][: work.right_guesses] if one.cache else []
            one.tokens.append(1000 + work.live.index(one))  # never the guess
            one.first_unscored = len(one.tokens) - 1
            self.scheduler.drop_rejected(one)
            tokens_left = len(work.prompt) + work.new_tokens - len(one.tokens)
            one.draft = [7] * min(0 if work.in_step else work.guesses, tokens_left - 1)
            if not tokens_left:
                self.remove(work, [one])


WORKS = st.builds(
    Work,
    prompt=st.builds(lambda token, length: [token] * length, st.integers(1, 2), st.sampled_from([1, 31, 32, 33, 90])),
    new_tokens=st.sampled_from([1, 2, 35]),
    forks=st.sampled_from([1, 1, 3, 9]),
    in_step=st.booleans(),
    guesses=st.sampled_from([0, 3, 12]),
    right_guesses=st.sampled_from([0, 2, 12]),
    arrival=st.integers(0, 30),
    cancelled_at=st.none() | st.integers(31, 60),
    adapter=st.integers(0, 1),
    tenant=st.sampled_from("ab"),
    party=st.integers(0, 5),
)


@settings(max_examples=300)
@given(
    works=st.lists(WORKS, min_size=1, max_size=7),
    pages=st.sampled_from([4, 5, 9, 60]),
    rows=st.sampled_from([1, 7, 64]),
    layout=st.sampled_from(list(LAYOUTS)),
)
def test_all_work_ends_under_any_pressure_and_leaks_no_page(works, pages, rows, layout):
    simulation = Simulation(pages, rows, layout)
    most_steps = 31 + sum(work.forks * work.new_tokens * (len(work.prompt) + work.new_tokens) for work in works)
    while simulation.steps <= 30 or any(work.live for work in works):
        assert simulation.steps <= most_steps, "even computing each sequence anew for each token would have ended"
        for work in works:
            if work.arrival == simulation.steps:
                simulation.add(work)
            if work.cancelled_at == simulation.steps:
                simulation.remove(work, work.live)
        simulation.step()
    assert (simulation.runner.memory.held_bytes, simulation.scheduler.parties) == (0, {})


@given(
    hogs=st.lists(
        st.tuples(st.sampled_from([1, 128]), st.sampled_from([1, 200]), st.booleans()), min_size=1, max_size=3
    ),
    pages=st.sampled_from([40, 150, 2000]),
    head_start=st.integers(0, 6),
)
@settings(max_examples=40)
def test_one_token_comes_within_two_steps_beside_any_large_requests(hogs, pages, head_start):
    simulation = Simulation(pages, 256)
    for party, (prompts, length, in_step) in enumerate(hogs):
        for place in range(prompts):
            simulation.add(Work([place] * length, 60, 2 if prompts > 1 else 128, in_step, party=party))
    for _ in range(head_start):
        simulation.step()
    small = simulation.add(Work([5, 6], 1))
    simulation.step(), simulation.step()
    assert not small.live


def test_large_requests_get_equal_rows():
    simulation = Simulation(2000, 256)
    works = [simulation.add(Work([1], 50, forks)) for forks in (128, 100)]
    simulation.step()
    for _ in range(20):
        batch = simulation.step()
        assert [sum(sequence in batch for sequence in work.live) for work in works] == [MAX_RUNNING // 2] * 2
    for work in works:
        lengths = [len(sequence.tokens) for sequence in work.live]
        assert max(lengths) - min(lengths) <= 1


@given(
    large=st.sampled_from([Work([1] * 300, 5), Work([1] * 40, 5, forks=20, in_step=True), Work([1] * 40, 5, forks=20)])
)
def test_a_stream_of_small_requests_starves_no_large_one(large):
    simulation = Simulation(10, 64)
    for step in range(400):
        if step == 20:
            large.first_token_at = None
            simulation.add(large)
        if len(simulation.scheduler.waiting) < 30:
            simulation.add(Work([2, step], 12))
        simulation.step()
    assert large.first_token_at and not large.live


def test_a_small_request_passes_one_that_must_wait():
    simulation = Simulation(10, 256)
    _, blocked, small = (simulation.add(Work([length] * length, 50)) for length in (200, 250, 3))
    simulation.step()
    assert (blocked.first_token_at, small.first_token_at) == (None, 1)


def test_a_request_that_is_slow_to_choose_gets_few_rows():
    simulation = Simulation(500, 256)
    work = simulation.add(Work([1], 9, forks=30))
    simulation.step()
    simulation.scheduler.party_of(work.live[0]).sequences_a_step = 4
    assert len(simulation.step()) == 4


def finish(simulation, work):
    """Gives its sequence."""
    [sequence] = simulation.add(work).live
    while work.live:
        simulation.step()
    return sequence


def test_a_window_holds_the_same_bytes_at_any_length():
    simulation = Simulation(5, 64, "window")
    assert len(finish(simulation, Work(list(range(3000)), 100)).tokens) == 3100
    assert simulation.scheduler.preemptions == 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_chats_next_turn_hits(layout):
    simulation = Simulation(60, 64, layout)
    prompt = list(range(100, 230))
    first_turn = finish(simulation, Work(prompt, 100)).tokens
    assert finish(simulation, Work([*first_turn, 5, 6], 1)).cached_tokens == 224
    assert finish(simulation, Work([*prompt[:-5], *[9] * 40], 1)).cached_tokens == 96  # with the thinking left out


def test_a_shared_start_gets_a_snapshot_once_a_second_prompt_has_shown_it():
    simulation = Simulation(60, 256, "recurrent")
    system = list(range(100, 200))
    assert [finish(simulation, Work(system + [token] * 90, 1)).cached_tokens for token in (1, 2, 3)] == [0, 0, 96]
