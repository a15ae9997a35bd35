"""Generation controls, against transformers' own processors and `generate`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import oracle
from support.tiny import END_OF_TURN, EOS
from transformers import generation as hf

import budwood
from budwood.engine.penalties import Penalties
from budwood.engine.sampling import candidates, draw, random_bits, ranked_ids
from budwood.settings import Settings

PROMPT = [1, 50, 60, 70, 50, 60, 80]


@pytest.fixture(scope="module")
def reference(tiny):
    return oracle.reference(tiny.base(), tiny.adapter("plain"))


@given(
    seed=st.integers(0, 1000),
    size=st.sampled_from([5, 700, 20000]),
    temperature=st.sampled_from([0.3, 1.0, 2.5]),
    top_k=st.sampled_from([0, 1, 40, 900]),
    top_p=st.sampled_from([1.0, 0.9, 0.3, 0.0]),
    min_p=st.sampled_from([0.0, 0.1]),
    typical_p=st.sampled_from([1.0, 0.6]),
)
def test_filters(seed, size, **options):
    scores = np.random.default_rng(seed).normal(0, 2, size).astype(np.float32)
    steps = [hf.TemperatureLogitsWarper(options["temperature"]), hf.TopKLogitsWarper(options["top_k"] or size)]
    steps += [hf.TopPLogitsWarper(options["top_p"]), hf.MinPLogitsWarper(options["min_p"])]
    steps += [hf.TypicalLogitsWarper(options["typical_p"])] if options["typical_p"] < 1 else []
    expected = hf.LogitsProcessorList(steps)(None, torch.tensor(scores[None]).double()).softmax(-1)[0].numpy()
    ids, weights = candidates(scores, Settings(**options))
    actual = np.zeros(size)
    actual[ids] = weights / weights.sum()
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_draws_follow_the_probabilities():
    shares = np.array([0.5, 0.0, 0.3, 0.2])
    with np.errstate(divide="ignore"):
        scores = np.log(shares).astype(np.float32)
    tokens = [draw(candidates(scores, Settings(top_k=0)), random_bits(1, 0, position)) for position in range(20000)]
    np.testing.assert_allclose(np.bincount(tokens) / len(tokens), shares, atol=0.01)
    assert 1 not in tokens


def test_ties_at_the_last_place_survive_top_k():
    scores = np.zeros(5000, np.float32)
    scores[[7, 4999, 300]] = 2, 1, 1
    assert candidates(scores, Settings(top_k=2))[0].tolist() == [7, 300, 4999]
    assert ranked_ids(scores, 2).tolist() == [7, 300]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.3},
        {"repetition_penalty": 0.3, "no_repeat_ngram_size": 1},
        {"repetition_penalty": 0.3, "no_repeat_ngram_size": 3},
        {"num_beams": 3},
        {"num_beams": 4, "num_return_sequences": 3, "length_penalty": 0.0},
        {"num_beams": 4, "num_return_sequences": 4, "length_penalty": 2.0},
        {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True},
        {"num_beams": 3, "length_penalty": 1.5, "early_stopping": "never"},
        {"num_beams": 2, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 9},
        {"min_new_tokens": 20},
        {"min_length": 25},
    ],
    ids=str,
)
@pytest.mark.parametrize("ends", [[], list(range(100, 160)), list(range(90, 700))], ids=len)
def test_same_tokens_as_generate(model, reference, options, ends):
    options = options | {"max_new_tokens": 24, "eos_token_id": [EOS, END_OF_TURN, *ends]}
    ours = [sequence.token_ids for sequence in model.generate(PROMPT, adapter="one", **options).sequences]
    assert ours == oracle.generate(reference, PROMPT, **options)


@given(history=st.lists(st.integers(0, 2), min_size=1, max_size=40), size=st.integers(1, 12))
def test_repeated_runs_of_any_length(history, size):
    scores = np.zeros(3, np.float32)
    Penalties(Settings(no_repeat_ngram_size=size), frozenset()).apply(scores, history, 1)
    expected = hf.NoRepeatNGramLogitsProcessor(size)(torch.tensor([history]), torch.zeros(1, 3))
    assert scores.tolist() == expected[0].tolist()


def test_bad_words_ids_count_the_prompt(model, reference):
    free = model.generate(PROMPT, adapter="one", max_new_tokens=8).token_ids
    for banned in ([[free[2]]], [[PROMPT[-1], free[0]]], [free[1:4], [EOS]]):
        ours = model.generate(PROMPT, adapter="one", max_new_tokens=8, bad_words_ids=banned).token_ids
        assert free != ours == oracle.generate(reference, PROMPT, max_new_tokens=8, bad_words_ids=banned)[0]


def test_presence_frequency_and_bias(model):
    bias = {50: 9.0, 51: 8.0}
    result = model.generate(PROMPT, max_new_tokens=12, presence_penalty=0.7, frequency_penalty=1.1, logit_bias=bias)
    rows = model.logits(PROMPT + result.token_ids)[len(PROMPT) - 1 :]
    for place, token in enumerate(result.token_ids):
        counts = np.bincount(result.token_ids[:place], minlength=rows.shape[1])
        rows[place, [50, 51]] += 9, 8
        assert token == (rows[place] - 1.1 * counts - 0.7 * (counts > 0)).argmax()
    assert result.token_ids.count(50) > 1 and len(set(result.token_ids)) > 2


def test_logprobs_are_the_models_own(model, reference):
    options = {"temperature": 0.5, "repetition_penalty": 2, "logprobs": 2, "prompt_logprobs": True}
    result = model.generate(PROMPT, adapter="one", max_new_tokens=5, ignore_eos=True, **options)
    ids = PROMPT + result.token_ids
    expected = torch.tensor(oracle.logits(reference, ids)).log_softmax(-1)
    for row, token, score in zip(expected[:-1], ids[1:], result.prompt_scores + result.scores, strict=True):
        assert score.logprob == pytest.approx(float(row[token]), abs=1e-4)
        assert [token for token, _ in score.top] == row.topk(2).indices.tolist()


def test_seeds_and_sequences(model):
    def texts(**options):
        return [one.text for one in model.generate(PROMPT, temperature=1, max_new_tokens=9, **options).sequences]

    three = texts(seed=1, num_return_sequences=3)
    assert len(set(three)) == 3 and three[:1] == texts(seed=1) != texts(seed=2)
    assert texts() != texts()
    assert texts(seed=1, num_beams=3) == texts(seed=1, num_beams=3) != texts(seed=2, num_beams=3)


def test_max_time_truncate_and_no_tokens(model):
    late = model.generate(PROMPT, max_time=0)
    assert (len(late.token_ids), late.finish_reason, late.ended_by) == (1, "length", "time")
    cut = model.generate(PROMPT, truncate=3, max_new_tokens=0)
    assert (cut.prompt_token_ids, cut.trimmed_tokens, cut.token_ids) == ([1, 60, 80], 4, [])


def test_one_requests_failure_harms_no_other(model):
    expected = model.generate(PROMPT, max_new_tokens=200, ignore_eos=True).text
    healthy = model.stream(PROMPT, max_new_tokens=200, ignore_eos=True)
    with pytest.raises(budwood.RequestError, match="no token"):
        model.generate(PROMPT, choice=["a"], bad_words=["a"])
    assert healthy.result().text == expected
