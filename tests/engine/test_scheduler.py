"""The scheduler and the page pool, with no weights. A page holds its tokens, so that wrong KV shows."""

from dataclasses import dataclass, field
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from budwood.backends.interface import PAGE_TOKENS
from budwood.engine.pages import PagedCache, PagePool, pages_for
from budwood.engine.scheduler import Scheduler
from budwood.engine.sequences import MAX_RUNNING, Origin, Sequence

ADAPTERS = [SimpleNamespace(digest=digest) for digest in "ab"]


class Paper:
    """A runner whose KV for a token is the token itself, with its adapter and tenant."""

    def __init__(self, pages, max_rows):
        self.max_rows = max_rows
        self.content = [{} for _ in range(pages)]
        self.pool = PagePool(pages, lambda source, target: self.content[target].update(self.content[source]))

    def open(self, adapter, tenant):
        return PagedCache(self.pool, adapter, tenant)

    def can_hold(self, lengths):
        return sum(map(pages_for, lengths)) <= self.pool.count

    def compute(self, sequence, chunk):
        cache, owner = chunk.cache, (sequence.origin.adapter.digest, sequence.origin.tenant)
        for position, token in enumerate(chunk.tokens, len(cache.tokens)):
            self.content[cache.pages[position // PAGE_TOKENS]][position % PAGE_TOKENS] = (token, owner)
        cache.extend(chunk.tokens)
        read = [self.content[cache.pages[at // PAGE_TOKENS]][at % PAGE_TOKENS] for at in range(len(cache.tokens))]
        assert read == [(token, owner) for token in (sequence.tokens + sequence.draft)[: len(read)]]


@dataclass(eq=False)
class Work:
    """A prompt that forks, and whose forks go on apart or, like beams, in step."""

    prompt: list
    new_tokens: int
    forks: int = 1
    in_step: bool = False
    guesses: int = 0
    arrival: int = 0
    cancelled_at: int | None = None
    adapter: int = 0
    tenant: str = ""
    party: object = field(default_factory=object)
    live: list = field(default_factory=list)
    first_token_at: int | None = None


class Simulation:
    def __init__(self, pages, max_rows):
        self.runner = Paper(pages, max_rows)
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
        for sequence, chunk in batch.items():
            self.runner.compute(sequence, chunk)
        for sequence, chunk in batch.items():
            if chunk.scored_rows:
                self.advance(self.works[sequence.origin], sequence)
        held = {page for sequence in self.scheduler.running for page in sequence.cache.pages}
        assert len(held) == self.runner.pool.in_use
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
            one.tokens.append(1000 + work.live.index(one))  # never the guess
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
    guesses=st.sampled_from([0, 3]),
    arrival=st.integers(0, 30),
    cancelled_at=st.none() | st.integers(31, 60),
    adapter=st.integers(0, 1),
    tenant=st.sampled_from("ab"),
    party=st.integers(0, 5),
)


@settings(max_examples=150)
@given(
    works=st.lists(WORKS, min_size=1, max_size=7),
    pages=st.sampled_from([4, 5, 9, 60]),
    rows=st.sampled_from([1, 7, 64]),
)
def test_all_work_ends_under_any_pressure_and_leaks_no_page(works, pages, rows):
    simulation = Simulation(pages, rows)
    most_steps = 31 + sum(work.forks * work.new_tokens * (len(work.prompt) + work.new_tokens) for work in works)
    while simulation.steps <= 30 or any(work.live for work in works):
        assert simulation.steps <= most_steps, "even computing each sequence anew for each token would have ended"
        for work in works:
            if work.arrival == simulation.steps:
                simulation.add(work)
            if work.cancelled_at == simulation.steps:
                simulation.remove(work, work.live)
        simulation.step()
    assert (simulation.runner.pool.in_use, simulation.scheduler.parties) == (0, {})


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
