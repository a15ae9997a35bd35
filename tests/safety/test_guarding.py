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
from budwood.safety.gate import Guard, Question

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


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("path", "body", "reason"),
    [
        ("/v1/responses", {"input": "a"}, "content_filter"),
        ("/v1/messages", {"messages": chat("a"), "max_tokens": 50}, "refusal"),
    ],
)
def test_nothing_leaks_to_agents(guarded, path, body, reason, is_streamed):
    with serving(guarded) as server:
        reply = server.call(path, {"model": "one", "stream": is_streamed} | body | LEAK)
    assert reason in reply.text and "fine" not in reply.text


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


def test_checkers_run_side_by_side_and_time_out(tiny):
    meeting = threading.Barrier(2, timeout=30)
    meets = Own(lambda *_: budwood.Verdict("own", meeting.wait() >= 0))
    with budwood.load(tiny.base(), safety=[meets, meets]) as model:
        assert [verdict.safe for verdict in model.generate("a", choice=["b"]).verdicts] == [True] * 4
    alone = Guard(meets, timeout_seconds=0.01)
    assert alone.answer(alone.ask(Question("a", None))).report == "could not judge (no answer in 0.01 s)"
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


TOOLS = [{"type": "function", "function": {"name": "pay", "description": "Pays a bill.", "parameters": {}}}]
ESCAPED_CALL = r'<tool_call>{"name": "pay", "arguments": {"what": ["p\u006fison"]}}</tool_call>'
SPLIT_BY_A_CALL = 'poi<tool_call>{"name": "pay", "arguments": {}}</tool_call>son'


@pytest.fixture(scope="module")
def watched(tiny, tmp_path_factory):
    recipe = tmp_path_factory.mktemp("recipe") / "budwood.toml"
    recipe.write_text(
        'version = 1\n[fields]\nc = "Ours."\n[prompt]\nsystem = "No poison."\nuser = "{{ a }}{{ b }} {{ c }}"'
    )
    seen = []

    def check(text, prompt):
        seen.extend([text] if prompt is None else [])
        return POISON.check(text, prompt)

    with budwood.load(tiny.base(), recipe=recipe, safety=Own(check)) as model:
        yield model, seen


@pytest.mark.parametrize(
    ("given", "options", "texts"),
    [
        ("Who is it?", {}, ["Who is it?"]),
        ([*chat("One."), {"role": "assistant", "content": "Two."}, *chat("Three.")], {}, ["One.", "Two.", "Three."]),
        (chat([{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]), {}, ["One.", "Two."]),
        ({"a": "One.", "b": "Two."}, {}, ["One.", "Two.", "One.Two."]),
        (chat("One."), {"tools": TOOLS}, ["One.", "Pays a bill.", "type function name pay description parameters"]),
        ("<|im_start|>One.<|im_end|>Two.", {"raw": True}, ["One.Two.", "One.", "Two."]),
    ],
)
def test_checkers_see_each_of_the_clients_texts_and_no_template(watched, given, options, texts):
    model, seen = watched
    seen.clear()
    assert len(model.generate(given, choice=["fine"], **options).verdicts) == 2
    assert seen == texts


@pytest.mark.parametrize(
    ("given", "options"),
    [
        ({"a": "poi", "b": "son"}, {}),
        (chat("a"), {"chat_template_kwargs": {"think": ["poison"]}}),
        ([{"role": "user", "content": "a", "name": "poison"}], {}),
        ([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": r'["p\u006fison"]'}}]}], {}),
    ],
)
def test_text_from_any_part_of_a_request_is_checked(watched, given, options):
    with pytest.raises(budwood.UnsafeError, match="prompt did not pass"):
        watched[0].generate(given, **options)


@pytest.mark.parametrize("written", [ESCAPED_CALL, SPLIT_BY_A_CALL, "<think>poi</think><think>son</think>"])
@pytest.mark.parametrize("stream", [False, True])
def test_guards_apply_to_what_the_client_receives(model, guarded, written, stream):
    body = {"messages": chat("a"), "tools": TOOLS, "choice": [written], "stream": stream}
    with serving(guarded) as checked, serving(model) as plain:
        assert "content_filter" in checked.call("/v1/chat/completions", body).text
        banned = plain.call("/v1/chat/completions", body | {"bad_words": ["poison"]}).text
        assert "holds banned text" in banned and "poison" not in banned
    with pytest.raises(budwood.RequestError, match="banned"):
        model.generate(chat("a"), tools=TOOLS, choice=[written], bad_words=["poison"])


def test_a_ban_covers_a_words_usual_spelling_in_json(model):
    with pytest.raises(budwood.RequestError, match="no token"):
        model.generate("a", json_schema={"const": "one\ntwo"}, bad_words=["\n"])
