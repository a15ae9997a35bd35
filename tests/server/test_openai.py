import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from support.real import chat

ARGUMENTS = {
    "type": "object",
    "properties": {"day": {"$ref": "#/$defs/day"}},
    "required": ["day"],
    "$defs": {"day": {"enum": ["Mon", "Tue"]}},
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": ARGUMENTS}} for name in ("book", "cancel")]


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def test_completions(model, client):
    expected = model.generate_many(
        ["a", [1, 9, 10]], adapter="one", max_new_tokens=6, temperature=1, seed=2, top_k=5, num_return_sequences=2
    )
    texts = [one.text for result in expected for one in result.sequences]
    request = {
        "model": "one",
        "prompt": ["a", [1, 9, 10]],
        "max_tokens": 6,
        "temperature": 1,
        "seed": 2,
        "n": 2,
        "extra_body": {"top_k": 5},
    }
    reply = client.completions.create(**request)
    assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
        (i, text, "length") for i, text in enumerate(texts)
    ]
    *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert ["".join(c.choices[0].text for c in chunks if c.choices[0].index == i) for i in range(4)] == texts
    assert (last.choices, last.usage, reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        [],
        reply.usage,
        5,
        24,
    )


def test_echo_scores_a_prompt(model, client):
    choice = client.completions.create(model="tgi", prompt="The type", max_tokens=0, echo=True, logprobs=2).choices[0]
    scores = model.generate("The type", max_new_tokens=0, prompt_logprobs=True).prompt_scores
    assert choice.text == "The type" and choice.logprobs.token_logprobs == [None, *(score.logprob for score in scores)]
    assert "".join(choice.logprobs.tokens) == "<s>The type" and len(choice.logprobs.top_logprobs[1]) in (2, 3)
    assert choice.logprobs.text_offset[:3] == [0, 0, len(choice.logprobs.tokens[1])]


def test_chat(model, client):
    expected = model.generate(chat("a"), adapter="two", max_new_tokens=6, logprobs=2)
    request = {
        "model": "two",
        "messages": chat([{"type": "text", "text": "a"}]),
        "max_completion_tokens": 6,
        "logprobs": True,
        "top_logprobs": 2,
    }
    choice = client.chat.completions.create(**request).choices[0]
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert [(e.logprob, len(e.top_logprobs)) for e in choice.logprobs.content] == [
        (s.logprob, 2) for s in expected.scores
    ]
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    assert (
        "".join(chunk.delta.content or "" for chunk in chunks) == expected.text and chunks[-1].finish_reason == "length"
    )


def test_response_format(client):
    schema = {"name": "day", "schema": ARGUMENTS | {"additionalProperties": False}}
    reply = client.chat.completions.create(
        model="one", messages=chat("a"), response_format={"type": "json_schema", "json_schema": schema}
    )
    assert json.loads(reply.choices[0].message.content)["day"] in ("Mon", "Tue")


@pytest.mark.parametrize(
    "options",
    [
        {"tool_choice": {"type": "function", "function": {"name": "cancel"}}},
        {"tool_choice": "required", "parallel_tool_calls": False, "extra_body": {"bad_words": ['"b']}},
        {"extra_body": {"choice": ['<tool_call>{"name": "cancel", "arguments": {"day": "Mon"}}</tool_call>']}},
    ],
)
def test_tool_calls(client, options):
    request = {"model": "one", "messages": chat("a"), "tools": TOOLS, **options}
    choice = client.chat.completions.create(**request).choices[0]
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0]
    for one in (choice, streamed):
        [call] = one.message.tool_calls
        assert (one.finish_reason, call.function.name, list(json.loads(call.function.arguments))) == (
            "tool_calls",
            "cancel",
            ["day"],
        )
    answer = {"role": "tool", "tool_call_id": call.id, "content": "done"}
    assert client.chat.completions.create(
        model="one", messages=[*chat("a"), choice.message, answer], max_tokens=1
    ).choices


def test_models_and_errors(client):
    assert {"one", "two"} < {entry.id for entry in client.models.list()} and client.models.retrieve("one").id == "one"
    with pytest.raises(openai.NotFoundError, match="one, two"):
        client.completions.create(model="three", prompt="a")
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="one", prompt="a", max_tokens=5000)
    assert caught.value.param == "max_tokens"
    with pytest.raises(openai.APIError, match="no token"):
        list(
            client.completions.create(
                model="one", prompt="a", stream=True, extra_body={"choice": ["ab"], "bad_words": ["b"]}
            )
        )


def test_a_seeded_request_alone_and_among_32_others(client):
    def text(name, seed):
        return (
            client.completions.create(
                model=name, prompt="a", max_tokens=80, temperature=1, seed=seed, extra_body={"ignore_eos": True}
            )
            .choices[0]
            .text
        )

    with ThreadPoolExecutor(33) as pool:
        crowd = list(pool.map(text, ["two", "base"] * 8 + ["one"] + ["two", "base"] * 8, range(33)))
    assert crowd[16] == text("one", 16)
