"""The quick ways to a token give what the plain way gives."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from budwood.engine.draws import Draw, draw_together
from budwood.engine.penalties import Penalties
from budwood.engine.rules import Rules
from budwood.engine.sampling import Logprobs, Row, candidates, draw, top_ids
from budwood.engine.tasks import Sieve, Task
from budwood.errors import RequestError
from budwood.settings import Settings

SIZES = st.sampled_from([3, 700, 1027, 4096, 20005])
SETTINGS = st.builds(
    Settings,
    do_sample=st.sampled_from([True, True, True, False]),
    temperature=st.sampled_from([0.01, 0.7, 2.5]),
    top_k=st.sampled_from([40, 40, 40, 1, 0, 200]),
    top_p=st.sampled_from([1.0, 0.95, 0.3, 0.0]),
    min_p=st.sampled_from([0.0, 0.1, 1.0]),
)


def scores_of(seed, size, kind):
    random = np.random.default_rng(seed)
    scores = random.normal(-1, 2, size).astype(np.float32)
    if kind == "ties":
        scores = (scores * 8).round() / 8
    if kind == "masked":
        scores[1:][random.random(size - 1) < 0.99] = -np.inf
    return scores


def rules_of(options, *constraints):
    return Rules(Task([1], None, options, Penalties(options, frozenset()), constraints=constraints))


def plain_token(scores, options, bits):
    return draw(candidates(scores, options), bits) if options.do_sample else scores.argmax()


@given(
    seed=st.integers(0, 99),
    size=SIZES,
    kind=st.sampled_from(["plain", "ties", "masked"]),
    count=st.sampled_from([1, 2, 40, 600, 1024, 1025, 3000]),
)
@settings(max_examples=200)
def test_top_ids_are_those_of_a_sort(seed, size, kind, count):
    scores = scores_of(seed, size, kind)
    is_expected = (scores >= np.sort(scores)[-min(count, size)]) & (np.isfinite(scores) | (count >= size))
    assert top_ids(scores, count).tolist() == is_expected.nonzero()[0].tolist()


@given(seed=st.integers(0, 99), size=SIZES, shift=st.sampled_from([0, -300, 300]), spread=st.sampled_from([0.1, 1, 30]))
def test_logprobs_are_those_of_float64(seed, size, shift, spread):
    scores = scores_of(seed, size, "plain") * spread + shift
    expected = scores - np.logaddexp.reduce(scores.astype(np.float64))
    found = Logprobs(scores, 2).score(1)
    assert found.logprob == pytest.approx(expected[1], rel=1e-6, abs=1e-6)
    best = np.argsort(-scores, kind="stable")[:2]
    assert found.top == tuple((token, pytest.approx(expected[token], rel=1e-6, abs=1e-6)) for token in best)


@given(
    rows=st.lists(st.tuples(SETTINGS, st.sampled_from(["plain", "plain", "ties", "masked"])), min_size=12), size=SIZES
)
def test_draws_together_have_the_same_weights_to_the_bit(rows, size):
    together = [
        Draw(rules_of(options), [1], Row(scores_of(seed, size, kind)), bits=2**63 + seed)
        for seed, (options, kind) in enumerate(rows)
    ]
    draw_together(together)
    for seed, (one, (options, kind)) in enumerate(zip(together, rows, strict=True)):
        scores = scores_of(seed, size, kind)
        assert one.token == plain_token(scores, options, one.bits)
        if options.do_sample:
            ids, weights = one.candidates
            np.testing.assert_equal((ids[weights > 0], weights[weights > 0]), tuple(candidates(scores, options)))


@pytest.mark.parametrize("place", [0, 5000, 20004])
@pytest.mark.parametrize(("fault", "cause"), [(np.nan, "overflow"), (np.inf, "overflow"), (None, "no token")])
def test_a_faulty_row_fails_alone(place, fault, cause):
    options = Settings(do_sample=True)
    rows = [scores_of(seed, 20005, "plain") for seed in range(4)]
    if fault is None:
        rows[0][:] = -np.inf
    else:
        rows[0][place] = fault
    faulty, *others = draws = [Draw(rules_of(options), [1], Row(row), bits=7) for row in rows]
    draw_together(draws)
    assert all("token" in vars(one) for one in others), "they were not drawn together"
    assert [one.token for one in others] == [plain_token(row, options, 7) for row in rows[1:]]
    with pytest.raises(RequestError, match=cause):
        _ = faulty.token


class Allowing(Sieve):
    def __init__(self, is_allowed):
        self.is_allowed = is_allowed
        self.masks = 0

    def allows(self, tokens):
        return self.is_allowed[tokens].tolist()

    def restrict(self, scores):
        self.masks += 1
        scores[~self.is_allowed] = -np.inf

    def fork(self):
        return self


@given(
    seed=st.integers(0, 99),
    size=SIZES,
    options=SETTINGS,
    kind=st.sampled_from(["plain", "ties"]),
    share=st.sampled_from([0.01, 0.6, 0.9, 1]),
)
@settings(max_examples=200)
def test_asking_a_sieve_gives_what_its_mask_gives(seed, size, options, kind, share):
    scores = scores_of(seed, size, kind)
    sieve = Allowing(np.random.default_rng(seed).random(size) < share)
    sieve.is_allowed[0] = True
    drawn = Draw(rules_of(options, sieve), [1], Row(scores.copy()), bits=seed)
    if share == 1 and kind == "plain" and size > 3 and options.top_k == 40:
        assert not sieve.masks
    sieve.restrict(scores)
    assert drawn.token == plain_token(scores, options, seed)
    if options.do_sample:
        np.testing.assert_equal(tuple(drawn.candidates), tuple(candidates(scores, options)))
