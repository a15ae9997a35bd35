"""A draft model saves steps and changes nothing."""

import logging
from contextlib import contextmanager
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.commands import serving
from support.real import PROSE, SMOL, chat
from support.tiny import VOCABULARY

import budwood
from budwood.engine import excerpts
from budwood.engine.step_times import Curve, StepTimes
from budwood.loading import devices
from budwood.recipes.recipe import read_recipe

TEXT = [5 + ord(letter) * place % 300 for place, letter in enumerate(PROSE[:700])]
SAMPLED = {"temperature": 0.7, "top_p": 0.95, "seed": 5, "ignore_eos": True, "max_new_tokens": 40}
CONTROLS = {
    "greedy": {"temperature": 0},
    "sampled": {},
    "n": {"num_return_sequences": 3, "logprobs": 2},
    "penalties": {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "no_repeat_ngram_size": 2, "top_k": 0},
    "bans": {"bad_words": ["e", " t"], "logit_bias": {9: 3}, "stop": ["is is"]},
    "grammar": {"regex": "[a-m]{5} [n-z ]{150}"},
}


class FixedTimes(StepTimes):
    """So that how much is guessed does not depend on this machine."""

    def __init__(self, seconds):
        super().__init__()
        self.fixed = Curve({rows: seconds(rows) for rows in (1, 2000)})

    def curve(self, load, step):
        return self.fixed

    def record_prompt(self, rows, seconds):
        pass


def fix_times(model, step=lambda rows: 1 + 0.002 * rows, draft_pass=lambda rows: 0.02):
    speculation = model.engine.speculation
    speculation.model._step_times = FixedTimes(step)
    speculation.model._pass_times = FixedTimes(draft_pass)
    speculation.costs.time_step = lambda *_, **__: None
    speculation.costs.break_even_chance = 0.45  # good copies pay, and nothing is learnt from other requests
    return model


@contextmanager
def opened(tiny, family="llama", rows=256, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "CPU_ROWS", rows)
        model = budwood.load(tiny.base(family), **{"quantize": "nf4", "threads": 1} | options)
    with model:
        if family == "llama":
            model.add_adapter("grown", tiny.adapter("grown-head"))
        yield fix_times(model) if options.get("draft") else model


@pytest.fixture(scope="module")
def plain(tiny):
    """Gives a family's model with no speculation."""
    models = {}

    def of(family="llama"):
        if family not in models:
            context = opened(tiny, family, speculate=False)
            models[family] = context, context.__enter__()
        return models[family][1]

    yield of
    for context, _ in models.values():
        context.__exit__(None, None, None)


@pytest.fixture(scope="module")
def own_draft(tiny):
    """It is its own draft, so every guess must be right."""
    with opened(tiny, draft=tiny.base()) as model:
        yield model


def counted(model, *arguments, **options):
    """The result, and the steps, the draft's checked and accepted guesses, and its rows."""

    def counts():
        now = model.speculation_statistics()
        return now.steps, now.from_draft.checked, now.from_draft.accepted, now.draft_rows

    before = counts()
    result = model.generate(*arguments, **options)
    return result, *(after - earlier for after, earlier in zip(counts(), before, strict=True))


@pytest.mark.parametrize("name", CONTROLS)
def test_the_draft_draws_with_the_requests_bits_and_rules(plain, own_draft, name):
    options = SAMPLED | CONTROLS[name]
    result, steps, checked, accepted, _ = counted(own_draft, TEXT[:50], **options)
    assert result.sequences == plain().generate(TEXT[:50], **options).sequences
    assert checked == accepted > len(result.token_ids) / 2 > steps


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "lfm2", "gemma4_text"])
def test_a_draft_with_a_window_or_a_recurrence_takes_back_wrong_guesses(tiny, plain, family):
    """Its rows would be wrong for good after one bad rewind."""
    with opened(tiny, family, draft=tiny.base(family)) as model:
        guess = model.engine.speculation.guess

        def spoil_third_guess(running):
            guess(running)
            for sequence in running:
                del sequence.draft[3:]
                sequence.draft[2:] = [7]

        model.engine.speculation.guess = spoil_third_guess
        options = SAMPLED | {"max_new_tokens": 90}
        result, steps, *_ = counted(model, TEXT[:50], **options)
        assert result.sequences == plain(family).generate(TEXT[:50], **options).sequences
        assert steps == 31  # three tokens each, after the first


REQUESTS = st.lists(
    st.tuples(
        st.sampled_from([0, 0, 100]),  # shared starts meet in the prefix cache
        st.sampled_from([1, 31, 33, 150, 300]),
        st.sampled_from(["greedy", "sampled", "n", "penalties"]),
    ),
    min_size=1,
    max_size=4,
)


@cache
def alone(model, adapter, first, length, control):
    return model.generate(TEXT[first : first + length], adapter=adapter, **SAMPLED | CONTROLS[control]).sequences


@settings(max_examples=7)
@given(
    requests=REQUESTS,
    rows=st.sampled_from([7, 33, 256]),
    room=st.sampled_from([2.1, 3, 30]),
    excerpt=st.sampled_from([64, 1536]),
)
@pytest.mark.parametrize(
    ("family", "draft"), [("llama", "llama"), ("llama", "lfm2"), ("lfm2", "lfm2"), ("gemma4_text", "gemma4_text")]
)
def test_any_batch_preemption_and_excerpt(tiny, plain, family, draft, requests, rows, room, excerpt):
    """Under an adapter the base's guesses are often right and often wrong. `room` is in sequences."""
    adapter = "grown" if family == "llama" else "base"
    kv_memory = int(room * plain(family).engine.runner.memory.bytes_for(340))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(excerpts, "MAX_EXCERPT_TOKENS", excerpt)
        with opened(tiny, family, rows, draft=tiny.base(draft), kv_memory=kv_memory) as model:
            for _ in range(2):
                streams = [
                    model.stream(TEXT[first : first + length], adapter=adapter, **SAMPLED | CONTROLS[control])
                    for first, length, control in requests
                ]
                expected = [alone(plain(family), adapter, *request) for request in requests]
                assert [stream.result().sequences for stream in streams] == expected
            statistics = model.speculation_statistics()
            assert statistics.draft_rows > 0 or rows == 7  # which two requests can fill
            assert model.statistics().kv_pages_in_use == statistics.draft_kv_pages_in_use == 0
            assert model.engine.runner.memory.total_bytes + model.base.draft.runner.memory.total_bytes == kv_memory


def test_an_adapters_added_tokens_and_a_padded_draft(tiny, plain):
    options = SAMPLED | {"adapter": "grown", "logit_bias": {VOCABULARY + 1: 4}, "repetition_penalty": 1.1}
    prompt = [*TEXT[:20], VOCABULARY + 2, 9]
    expected = plain().generate(prompt, **options)
    assert VOCABULARY + 1 in expected.token_ids
    with opened(tiny, draft=tiny.base(vocab_size=VOCABULARY + 30)) as model:
        result, *_, rows = counted(model, prompt, **options)
        assert result.sequences == expected.sequences and rows > len(prompt)
        assert model.generate(TEXT[:9], **SAMPLED).sequences == plain().generate(TEXT[:9], **SAMPLED).sequences


def test_the_draft_reads_little_and_shares_it_only_within_a_tenant(own_draft, monkeypatch):
    def rows(prompt, salt, tokens=4):
        return counted(own_draft, prompt, **SAMPLED | {"max_new_tokens": tokens}, cache_salt=salt)[-1]

    assert rows(TEXT[:300], "first", tokens=1) == rows(TEXT[:300], "first", tokens=2) == 0
    first, again, other = (rows(TEXT[:300], salt) for salt in ("first", "first", "other"))
    assert again < 32 and 300 < first == other
    monkeypatch.setattr(excerpts, "MAX_EXCERPT_TOKENS", 256)
    assert 64 < rows(TEXT, "long") < 128


def test_it_steps_aside_for_a_short_reply_a_full_batch_and_wrong_guesses(tiny):
    with opened(tiny, draft=tiny.base("qwen3")) as model:  # whose guesses are as good as random
        fix_times(model, step=lambda rows: 1 + 0.2 * rows, draft_pass=lambda rows: 0.1 * rows)
        assert counted(model, TEXT[:20], **SAMPLED, num_return_sequences=32)[-1] == 0

        pass_times = model.engine.speculation.model._pass_times
        pass_times.rows_of_least, pass_times.least_row_seconds = 256, 0.02
        assert counted(model, TEXT[:500], **SAMPLED | {"max_new_tokens": 8})[-1] == 0

        _, steps, checked, *_ = counted(model, TEXT[:20], **SAMPLED | {"max_new_tokens": 300})
        assert 0 < checked < steps / 10


def test_real_times_lead_to_guesses_and_the_same_text(tiny, plain):
    """Rows that were never timed count as cheap, so whatever the times are, it tries."""
    with budwood.load(tiny.base(), draft=tiny.base(), quantize="nf4", threads=2) as model:
        model.engine.speculation.costs.time_step = lambda *_, **__: None
        model.engine.speculation.model._step_times.record_prompt(rows=256, seconds=0)
        result, *_, rows = counted(model, TEXT[:8], **SAMPLED)
        assert result.sequences == plain().generate(TEXT[:8], **SAMPLED).sequences and rows > 0


def test_a_cancelled_request_frees_the_drafts_pages(own_draft):
    with own_draft.stream(TEXT[:40], **SAMPLED | {"max_new_tokens": 900}) as stream:
        next(stream), next(stream)
    own_draft.generate(TEXT[:3], max_new_tokens=1)
    assert own_draft.speculation_statistics().draft_kv_pages_in_use == 0


def test_metrics(own_draft):
    names = ['guessed_tokens_total{source="draft"}', 'accepted_tokens_total{source="draft"}', "steps_total"]
    with serving(own_draft) as server:
        before = [server.metric(name) for name in names]
        body = {"prompt": TEXT[200:220], "max_tokens": 19, "temperature": 1, "seed": 1, "ignore_eos": True}
        assert server.call("/v1/completions", body).status == 200
        checked, accepted, steps = (server.metric(name) - old for name, old in zip(names, before, strict=True))
        assert checked == accepted == 19 - steps > 0
        assert server.metric("draft_rows_total") > 0 == server.metric("draft_kv_pages_in_use")


def test_refusals(tiny):
    for draft, reason in (
        (tiny.base(style="pieces"), r"another tokenizer than .*: the id 5 is '<0x00>' in the draft, and '!' in the"),
        (tiny.adapter("plain"), "is an adapter"),
        ("./missing folder", "Cannot get the draft. There is no folder"),
        (True, "draft takes a folder"),
    ):
        with pytest.raises(budwood.LoadError, match=reason):
            budwood.load(tiny.base(), draft=draft)


def test_the_second_runner_has_no_speculation(tiny, caplog):
    other = tiny.base(hidden_act="mish")
    with caplog.at_level(logging.WARNING, "budwood"), budwood.load(other, draft=tiny.base()) as model:
        assert "has no speculation, so the draft" in caplog.text and model.base.draft is None
    with pytest.raises(budwood.LoadError, match="a draft needs the fast path"):
        budwood.load(tiny.base(), draft=other)


def test_a_recipe_names_a_draft_beside_it(tiny, tmp_path):
    folder = tiny.copy(tiny.base(), tmp_path / "model")
    tiny.copy(tiny.base(), folder / "small")
    recipe = folder / "budwood.toml"
    recipe.write_text('version = 1\nquantize = "nf4"\n')
    source = read_recipe(recipe).source
    recipe.write_text('version = 1\nquantize = "nf4"\ndraft = "small"\n')
    assert read_recipe(recipe).source == source  # a batch's output stays resumable
    for options, has_draft in (({}, True), ({"draft": "None"}, False), ({"speculate": False}, False)):
        with budwood.load(folder, **options) as model:
            assert bool(model.base.draft) == has_draft


def test_the_135m_guesses_for_the_360m():
    """Guesses from the text alone give about 1.2 tokens a step. The times are a 1.7B's with AVX-512, in ms."""
    options = {"temperature": 0.7, "top_k": 40, "top_p": 0.95, "max_new_tokens": 48, "seed": 1}
    with budwood.load(SMOL.replace("135M", "360M"), draft=SMOL, threads=1) as model:
        fix_times(model, step=lambda rows: 17 + rows, draft_pass=lambda rows: 2)
        result, steps, _, accepted, _ = counted(model, chat("Why is the sky blue?"), **options)
        assert len(result.token_ids) / steps > 1.5
        assert accepted > len(result.token_ids) / 3  # the draft model alone gives that much
        model.engine.speculation = None
        assert model.generate(chat("Why is the sky blue?"), **options).token_ids == result.token_ids
