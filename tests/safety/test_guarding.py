"""No route around the checkers, and no way to fail open."""

import threading
from dataclasses import dataclass

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import serving, wait_until
from support.real import chat

import budwood
from budwood.safety.checker import windows
from budwood.safety.gate import Guard, judge

LEAK = {"choice": ["fine, then poison"]}


@dataclass
class Own:
    check: object
    name: str = "own"


POISON = Own(lambda text, prompt: budwood.Verdict("own", "poison" not in text, ["toxins"]))


@pytest.fixture(scope="module")
def guarded(tiny):
    with budwood.load(tiny.base(), quantize="none", safety=POISON) as model:
        model.add_adapter("one", tiny.adapter("plain"))
        yield model


def test_safe_text_is_unchanged(model, guarded):
    result = guarded.generate("a", adapter="one", max_new_tokens=9)
    assert result.sequences == model.generate("a", adapter="one", max_new_tokens=9).sequences
    assert [verdict.safe for verdict in result.verdicts] == [True, True]


@pytest.mark.parametrize("adapter", [None, "base", "one"])
def test_prompts_and_outputs_of_every_adapter(guarded, adapter):
    ids = guarded.prepare("poison").prompt.token_ids
    for prompt in ("poison", ids, chat("poison"), "poi</s>son"):
        with pytest.raises(budwood.UnsafeError, match=r"prompt did not pass.*own: unsafe for toxins"):
            guarded.generate(prompt, adapter=adapter)
    for hiding in ({}, {"stop": ["poison"]}, {"num_beams": 2}):
        with pytest.raises(budwood.UnsafeError, match="output did not pass"):
            next(guarded.stream("a", adapter=adapter, **LEAK, **hiding))


def test_nothing_leaks_over_http(guarded):
    with serving(guarded) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        choice = client.chat.completions.create(
            model="one", messages=chat("a"), logprobs=True, extra_body=LEAK
        ).choices[0]
        assert (choice.finish_reason, choice.message.content, choice.logprobs) == ("content_filter", None, None)
        [chunk] = client.completions.create(model="one", prompt="poison", echo=True, stream=True)
        assert (chunk.choices[0].finish_reason, chunk.choices[0].text) == ("content_filter", "")
        for path in ("/", "/generate", "/generate_stream", "/invocations"):
            reply = server.call(path, {"inputs": "a", "parameters": LEAK | {"details": True}})
            assert "content_filter" in reply.text and "fine" not in reply.text and '"id"' not in reply.text
        assert server.call("/v1/completions", {"prompt": "a", "logprobs": 3}).json["error"]["param"] == "logprobs"


@pytest.mark.parametrize(
    ("check", "cause"),
    [
        (lambda text, prompt: int(text), "ValueError"),
        (lambda *_: True, "no verdict"),
        (lambda *_: budwood.Verdict("own", "no"), "no verdict"),
    ],
)
def test_failures_withhold_the_text(tiny, check, cause):
    with (
        budwood.load(tiny.base(), safety=[POISON, Own(check)]) as model,
        pytest.raises(budwood.UnsafeError, match=cause) as caught,
    ):
        model.generate("secret")
    assert "secret" not in str(caught.value)


def test_checkers_run_side_by_side_and_time_out():
    meeting = threading.Barrier(2, timeout=30)
    meets = Own(lambda *_: budwood.Verdict("own", meeting.wait() >= 0))
    assert all(verdict.safe for verdict in judge([Guard(meets), Guard(meets)], "a", None))
    assert judge([Guard(meets, timeout=0.01)], "a", None)[0].report == "could not judge (no answer in 0.01 s)"
    meeting.abort()


def test_a_waiting_check_stalls_no_decoding_and_can_be_cancelled(tiny):
    release = threading.Event()
    with budwood.load(tiny.base(), safety=Own(lambda *_: budwood.Verdict("own", release.wait()))) as model:
        held = model.stream("a", ignore_eos=True)
        assert model.logits([1, 9]).shape == (2, 700)
        held.close()
        release.set()
        assert model.generate("a", max_new_tokens=2).token_ids
        wait_until(lambda: not model.engine.scheduler.running)
        assert model.engine.steps <= 3


@given(count=st.integers(0, 300), size=st.integers(4, 60))
def test_windows_cover_everything_with_overlap(count, size):
    found = list(windows(count, size))
    assert all(end - start <= size for start, end in found)
    assert all(any(start <= at and min(at + size // 4, count) <= end for start, end in found) for at in range(count))
