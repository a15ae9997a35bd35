"""Guesses save steps and change nothing."""

import pytest
from support.real import PIRATE, PROSE, chat

import budwood

COPY = chat(f"Repeat this text in full:\n\n{PROSE[60:400]}")


@pytest.fixture(scope="module")
def plain():
    with budwood.load(PIRATE, speculate=False) as model:
        yield model


@pytest.fixture
def eager(pirate, monkeypatch):
    """Rows count as free, so that how much is drafted does not depend on this machine's timing."""
    monkeypatch.setattr(pirate.engine.speculation.costs, "time_step", lambda *_, **__: None)
    monkeypatch.setattr(pirate.engine.speculation.costs, "break_even_chance", 0.02)
    return pirate


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.7, "top_p": 0.9, "num_return_sequences": 2},
        {"temperature": 0.4, "repetition_penalty": 1.02, "frequency_penalty": 0.05, "no_repeat_ngram_size": 9},
        {"bad_words": ["data"], "stop": ["identity"], "min_new_tokens": 20, "regex": "[^!]+"},
    ],
)
def test_same_tokens_and_scores_in_fewer_steps(plain, eager, options):
    options, before = options | {"adapter": "base", "max_new_tokens": 60, "logprobs": 2, "seed": 1}, eager.engine.steps
    result = eager.generate(COPY, **options)
    assert result.sequences == plain.generate(COPY, **options).sequences
    assert eager.engine.steps - before < max(len(one.token_ids) for one in result.sequences)
    assert eager.statistics().kv_pages_in_use == 0
