"""Answers and references that share their computation, against each computed by itself."""

import pytest
from support.real import PROSE

import budwood
from budwood.api.trials import Trial, run_trials


@pytest.mark.parametrize(
    ("family", "options"),
    [("llama", {"kv_memory": "600kB"}), ("mistral", {}), ("qwen3_5_text", {}), ("gpt_neox", {})],
    ids=["short of memory", "a window", "recurrent", "the second runner"],
)
def test_forks_change_nothing(tiny, family, options):
    with budwood.load(tiny.base(family), quantize="none", threads=1, **options) as model:
        ids = model.adapters.main.codec.encode(PROSE[:2000])
        prompts = [ids[:37], *(ids[:37] + ids[start : start + 9] for start in range(50, 130, 10)), ids[200:230]]
        expected = {}
        for index, prompt in enumerate(prompts):
            request = model.prepare(prompt, max_new_tokens=6, ignore_eos=True)
            answer = model.submit(request).result().token_ids
            references = [answer[: index % 7] + ids[300:340], answer[: 1 + index % 6]]  # they part at every position
            expected[Trial(request, references)] = answer
        outcomes = dict(run_trials(model, iter(expected)))
        for trial, answer in expected.items():
            assert outcomes[trial].completion.token_ids == answer
            for reference, logprob in zip(trial.references, outcomes[trial].logprobs, strict=True):
                alone = model.generate(trial.request.task.prompt + reference, max_new_tokens=0, prompt_logprobs=True)
                scores = alone.prompt_scores[-len(reference) :]
                assert logprob == pytest.approx(sum(score.logprob for score in scores), rel=1e-5, abs=1e-5)
        assert model.statistics().running_sequences == 0


def test_no_token_is_computed_twice(model, monkeypatch):
    prompts = [[1, *range(500, 520), own, own] for own in (600, 601, 602)]
    requests = [model.prepare(prompt, max_new_tokens=5, ignore_eos=True) for prompt in prompts]
    answers = [model.submit(request).result().token_ids for request in requests]
    trials = [Trial(request, [[*answer[:3], 5, 6, 7]]) for request, answer in zip(requests, answers, strict=True)]
    forward = model.engine.runner.forward
    rows = []
    monkeypatch.setattr(
        model.engine.runner, "forward", lambda chunks: rows.extend(len(one.tokens) for one in chunks) or forward(chunks)
    )
    list(run_trials(model, iter(trials)))
    assert sum(rows) == 21 + 3 * (2 + 4 + 2)  # the opening; then each prompt's end, its answer, and its reference's end
