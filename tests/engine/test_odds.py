"""Guesses that need no model, on machines whose step times are given."""

import numpy as np
import pytest

import budwood
from budwood.backends.interface import Chunk
from budwood.engine.odds import RowCosts
from budwood.engine.sequences import Sequence

MACHINES = {
    "waits for memory": lambda rows: 10 + rows / 100,
    "has a slow kernel for two rows": lambda rows: 10 if rows == 1 else 300 + rows / 100,
}


def generate_on(machine, folder, monkeypatch):
    """Gives the tokens, and each step's guesses."""
    guesses = []
    time_step = RowCosts.time_step

    def with_given_time(costs, chunks, seconds):
        guesses.append(sum(chunk.guessed_rows for chunk in chunks))
        time_step(costs, chunks, machine(sum(chunk.row_count for chunk in chunks)))

    prompt = np.random.default_rng(0).integers(5, 700, 200).tolist()
    with monkeypatch.context() as patch, budwood.load(folder, quantize="none", threads=1) as model:
        patch.setattr(RowCosts, "time_step", with_given_time)
        return model.generate(prompt, max_new_tokens=200, ignore_eos=True, regex="(tea|milk){150}").token_ids, guesses


def test_measured_times_decide_whether_drafts_get_their_rows(tiny, monkeypatch):
    (cheap_tokens, cheap), (dear_tokens, dear) = (
        generate_on(one, tiny.base(), monkeypatch) for one in MACHINES.values()
    )
    assert cheap_tokens == dear_tokens
    assert np.mean(np.array(cheap) > 0) > 0.7
    assert 0 < np.mean(np.array(dear) > 0) < 0.1  # it tries a few, to time them


@pytest.mark.parametrize(("guesses", "expected_tokens", "pay"), [(1, 0.9, False), (6, 0.9, False), (6, 3, True)])
def test_a_long_draft_can_pay_for_a_dear_second_row(guesses, expected_tokens, pay):
    costs = RowCosts(second_row_share=0)
    for rows, seconds in [(1, 10), (2, 25), (7, 26)] * 2:
        costs.time_step([Chunk(None, range(rows), guessed_rows=rows - 1)], seconds)
    sequence = Sequence([5], first_unscored=0, origin=None, draft=[6] * guesses)
    assert costs.drafts_pay([sequence], expected_tokens) == pay
