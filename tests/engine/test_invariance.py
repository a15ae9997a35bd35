"""Same seed, same text: logits are bit-identical however a request is run."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tiny import WITH_EXPERTS

import budwood
from budwood.backends.interface import PAGE_TOKENS
from budwood.loading import devices

TEXT = np.random.default_rng(1).integers(5, 40, 700).tolist()

STATEFUL = ["qwen3_5_moe_text", "lfm2", "gemma4_text", "gpt_oss"]
REQUESTS = st.lists(
    st.tuples(
        st.sampled_from([0, 0, 100]),  # shared starts meet in the prefix cache
        st.sampled_from([1, 31, 32, 33, 64, 150, 257, 400]),
        st.sampled_from(["base", "plain", "dora"]),
        st.sampled_from([(0, 1), (1.0, 1), (0.3, 1), (1.0, 3)]),
    ),
    min_size=1,
    max_size=8,
)


def open_model(tiny, quantize, rows, family="llama", **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "CPU_ROWS", rows)
        model = budwood.load(tiny.base(family), quantize=quantize, **options)
    for kind in ("plain", "dora"):
        is_on_experts = kind == "plain" and family in WITH_EXPERTS
        model.add_adapter(kind, tiny.adapter("experts-routers" if is_on_experts else kind, family))
    return model


@cache
def page_bytes(tiny, quantize):
    with open_model(tiny, quantize, 256) as model:
        return model.base.kv_bytes_per_token * PAGE_TOKENS


def start(model, first, length, adapter, sampling):
    options = {"temperature": sampling[0], "num_return_sequences": sampling[1], "seed": 5, "ignore_eos": True}
    return model.stream(TEXT[first : first + length], adapter=adapter, max_new_tokens=40, logprobs=3, **options)


@cache
def alone(tiny, quantize, request, family="llama"):
    with open_model(tiny, quantize, 256, family, threads=1, speculate=False) as model:
        return start(model, *request).result().sequences


@settings(max_examples=40)
@given(
    quantize=st.sampled_from(["nf4", "int8", "none"]),
    requests=REQUESTS,
    rows=st.sampled_from([7, 33, 256]),
    threads=st.sampled_from([1, 2, 5]),
    pages=st.sampled_from([15, 20, 200]),
)
def test_any_batch_chunking_cache_preemption_and_threads(tiny, quantize, requests, rows, threads, pages):
    with open_model(tiny, quantize, rows, threads=threads, kv_memory=pages * page_bytes(tiny, quantize)) as model:
        for _ in range(2):
            streams = [start(model, *request) for request in requests]
            assert [s.result().sequences for s in streams] == [alone(tiny, quantize, r) for r in requests]
        assert model.statistics().kv_pages_in_use == 0


def test_preemption_and_cache_hits_do_happen(tiny):
    requests = [(first, 150, "plain", (1.0, 1)) for first in (0, 1, 2)]
    with open_model(tiny, "nf4", 256, kv_memory=15 * page_bytes(tiny, "nf4")) as model:
        results = [stream.result() for stream in [start(model, *request) for request in requests]]
        assert model.engine.scheduler.preemptions > 0
        assert [result.sequences for result in results] == [alone(tiny, "nf4", request) for request in requests]
        assert start(model, *requests[-1]).result().cached_tokens == 128
        assert start(model, 2, 150, "dora", (1.0, 1)).result().cached_tokens == 0


def test_logits_are_bit_identical_in_chunks(tiny):
    with open_model(tiny, "nf4", 256, threads=1) as whole, open_model(tiny, "nf4", 5, threads=3) as chunked:
        np.testing.assert_array_equal(whole.logits(TEXT, "dora"), chunked.logits(TEXT, "dora"))


def test_beams_survive_having_room_for_one(tiny):
    options = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 50, "ignore_eos": True}
    with (
        open_model(tiny, "nf4", 256) as roomy,
        open_model(tiny, "nf4", 256, kv_memory=3 * page_bytes(tiny, "nf4")) as tight,
    ):
        assert tight.generate(TEXT[:40], **options).sequences == roomy.generate(TEXT[:40], **options).sequences
        assert (tight.engine.scheduler.preemptions > 0, tight.statistics().kv_pages_in_use) == (True, 0)


def guess_eagerly(model):
    """Rows count as free, so that how much is drafted does not depend on this machine's timing."""
    model.engine.speculation.costs.time_step = lambda *_, **__: None
    model.engine.speculation.costs.break_even_chance = 0.02


def memory_for(tiny, quantize, family, tokens):
    with open_model(tiny, quantize, 256, family) as model:
        return model.engine.runner.memory.bytes_for(tokens)


@settings(max_examples=8)
@given(
    quantize=st.sampled_from(["nf4", "none"]),
    requests=REQUESTS,
    rows=st.sampled_from([7, 33, 256]),
    threads=st.sampled_from([1, 2, 5]),
    sequences=st.sampled_from([1, 2, 30]),
)
@pytest.mark.parametrize("family", STATEFUL)
def test_the_same_with_windows_recurrence_and_experts(tiny, family, quantize, requests, rows, threads, sequences):
    kv_memory = sequences * memory_for(tiny, quantize, family, tokens=440)
    with open_model(tiny, quantize, rows, family, threads=threads, kv_memory=kv_memory) as model:
        guess_eagerly(model)
        for _ in range(2):
            streams = [start(model, *request) for request in requests]
            assert [s.result().sequences for s in streams] == [alone(tiny, quantize, r, family) for r in requests]
        assert model.statistics().kv_pages_in_use == 0


@pytest.mark.parametrize("family", STATEFUL)
def test_right_and_wrong_guesses_and_a_next_turn_change_nothing(tiny, family):
    """A bias leaves few tokens, so that copies are often right, and often wrong."""
    options = {"adapter": "plain", "max_new_tokens": 150, "logprobs": 0, "ignore_eos": True}
    options["logit_bias"] = {5: 12, 6: 10}
    with open_model(tiny, "nf4", 256, family) as eager, open_model(tiny, "nf4", 256, family, speculate=False) as plain:
        guess_eagerly(eager)
        first = eager.generate(TEXT[:50], **options, temperature=1, seed=1)
        assert eager.engine.steps < 120 and len(set(first.token_ids)) > 1
        next_prompt = [*TEXT[:50], *first.token_ids, 7, 8]
        second = eager.generate(next_prompt, **options)
        assert second.cached_tokens == 192
        assert second.sequences == plain.generate(next_prompt, **options).sequences
        assert first.sequences == plain.generate(TEXT[:50], **options, temperature=1, seed=1).sequences


@pytest.mark.parametrize("family", STATEFUL)
def test_beams_survive_preemption_in_every_kind_of_state(tiny, family):
    options = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 40, "ignore_eos": True}
    least = memory_for(tiny, "nf4", family, tokens=80)
    with open_model(tiny, "nf4", 256, family) as roomy, open_model(tiny, "nf4", 256, family, kv_memory=least) as tight:
        assert tight.generate(TEXT[:40], **options).sequences == roomy.generate(TEXT[:40], **options).sequences
        assert tight.engine.scheduler.preemptions > 0
