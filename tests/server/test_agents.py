"""What agents send, through OpenAI's and Anthropic's own clients, streamed and whole."""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from support.chats import saying, tokens_of
from support.commands import serving
from support.real import chat

ARGUMENTS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
TWO_CALLS = f"<think>\nHm.\n</think>\n\nLooking.\n{CALL % 'Oslo'}\n{CALL % 'Lima'}"
CITIES = [{"city": "Oslo"}, {"city": "Lima"}]
CHAT_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": ARGUMENTS}}]
RESPONSES_TOOLS = [{"type": "function", "name": "weather", "parameters": ARGUMENTS, "strict": True}]
ANTHROPIC_TOOLS = [{"name": "weather", "input_schema": ARGUMENTS}]


class Day(pydantic.BaseModel):
    day: Literal["Mon", "Tue"]


@pytest.fixture(scope="module")
def server(chatter):
    with serving(chatter, api_keys=("key",)) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0, _strict_response_validation=True)


@pytest.fixture(scope="module")
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="key", max_retries=0)


@pytest.fixture
def says(chatter):
    return lambda text: saying(tokens_of(chatter.adapters.main.codec, text))


@pytest.fixture
def prompts(chatter, monkeypatch):
    seen = []
    submit = chatter.submit
    monkeypatch.setattr(chatter, "submit", lambda request: seen.append(request.prompt.text) or submit(request))
    return seen


def assert_replayed(prompt):
    results = "<tool_response>" in prompt or "tool\nCold" in prompt
    assert f"assistant\n{TWO_CALLS}<|im_end|>" in prompt and results and prompt.index("Cold") < prompt.index("Warm")


def test_chat_completions(client, says, prompts):
    request = {"model": "base", "messages": chat("a"), "tools": CHAT_TOOLS}
    with says(TWO_CALLS):
        whole = client.chat.completions.create(**request).choices[0]
        with client.chat.completions.stream(**request) as stream:
            deltas = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
            streamed = stream.get_final_completion().choices[0]
        single = client.chat.completions.create(**request, parallel_tool_calls=False).choices[0]
    for choice in (whole, streamed):
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hm.", "Looking.", "tool_calls")
        assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES
    assert len(deltas) > 6 and len(single.message.tool_calls) == 1

    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(whole.message.tool_calls, ("Cold", "Warm"), strict=True)
    ]
    client.chat.completions.create(**request | {"messages": [*chat("a"), whole.message, *results]}, max_tokens=1)
    assert_replayed(prompts[-1])


def test_a_cut_call(chatter, client, claude, says):
    text = CALL % "Oslo"
    length = len(tokens_of(chatter.adapters.main.codec, text[: text.index("slo")]))
    with says(text):
        choice = client.chat.completions.create(
            model="base", messages=chat("a"), tools=CHAT_TOOLS, max_tokens=length
        ).choices[0]
        response = client.responses.create(model="base", input="a", tools=RESPONSES_TOOLS, max_output_tokens=length)
        message = claude.messages.create(model="base", messages=chat("a"), tools=ANTHROPIC_TOOLS, max_tokens=length)
    assert (choice.finish_reason, choice.message.content) == ("length", None)
    assert choice.message.tool_calls[0].function.arguments.startswith('{"city": "O')
    assert (response.incomplete_details.reason, [item.status for item in response.output]) == (
        "max_output_tokens",
        ["incomplete"],
    )
    assert (message.stop_reason, [block.input for block in message.content]) == ("max_tokens", [{}])


def test_responses(client, says, prompts):
    request = {"model": "base", "instructions": "Be brief.", "input": "a", "tools": RESPONSES_TOOLS}
    with says(TWO_CALLS):
        whole = client.responses.create(**request)
        events = list(client.responses.create(**request, stream=True))
        with client.responses.stream(**request) as stream:
            streamed = stream.get_final_response()
    for response in (whole, streamed):
        thought, _, *calls = response.output
        assert (response.status, thought.content[0].text, response.output_text) == ("completed", "Hm.", "Looking.")
        assert [json.loads(call.arguments) for call in calls] == CITIES
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert "".join(deltas) == "".join(map(json.dumps, CITIES))

    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(whole.output[2:], ("Cold", [{"type": "input_text", "text": "Warm"}]), strict=True)
    ]
    client.responses.create(**request | {"input": [*chat("a"), *whole.output, *results]}, max_output_tokens=1)
    assert_replayed(prompts[-1])
    assert "system\nBe brief." in prompts[-1]


def test_structured_output_after_thinking(client, claude):
    response = client.responses.parse(model="base", input="a", text_format=Day, reasoning={"effort": "minimal"})
    assert response.output[0].type == "reasoning" and isinstance(response.output_parsed, Day)
    thinking = {"type": "enabled", "budget_tokens": 3}
    message = claude.messages.parse(
        model="base", messages=chat("a"), max_tokens=99, output_format=Day, thinking=thinking
    )
    assert message.content[0].type == "thinking" and isinstance(message.parsed_output, Day)


@pytest.mark.parametrize(
    ("more", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "x"}]}]}, "input_image"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ({"background": True}, "background"),
        ({"max_output_tokens": -1}, "max_output_tokens"),
    ],
)
def test_responses_refuses_by_name(client, more, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.responses.create(**{"model": "base", "input": "a"} | more)


def test_messages(claude, says, prompts):
    request = {
        "model": "base",
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": chat("a"),
        "tools": ANTHROPIC_TOOLS,
    }
    with says(TWO_CALLS):
        whole = claude.messages.create(**request, max_tokens=20_000)  # more than the context
        with claude.messages.stream(**request, max_tokens=999) as stream:
            streamed = stream.get_final_message()
    for message in (whole, streamed):
        thought, text, *calls = message.content
        assert (message.stop_reason, thought.thinking, text.text) == ("tool_use", "Hm.", "Looking.")
        assert [call.input for call in calls] == CITIES and thought.signature
        prompt_tokens = message.usage.input_tokens + message.usage.cache_read_input_tokens
        assert prompt_tokens == claude.messages.count_tokens(**request).input_tokens

    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": text}
        for call, text in zip(whole.content[2:], ("Cold", [{"type": "text", "text": "Warm"}]), strict=True)
    ]
    messages = [*chat("a"), {"role": "assistant", "content": whole.content}, {"role": "user", "content": results}]
    claude.messages.create(**request | {"messages": messages}, max_tokens=1)
    assert_replayed(prompts[-1])


def test_messages_continue_stop_and_choose(claude, says, prompts):
    messages = [*chat("a"), {"role": "assistant", "content": "Once"}]
    with says(" upon a time"):
        message = claude.messages.create(model="base", messages=messages, max_tokens=20, stop_sequences=["x", " a t"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" upon", "stop_sequence", " a t")
    assert prompts[-1].endswith("assistant\nOnce")
    tools = [{"name": name, "input_schema": Day.model_json_schema()} for name in ("book", "cancel")]
    choice = {"type": "tool", "name": "cancel"}
    [call] = claude.messages.create(
        model="base", messages=chat("a"), max_tokens=99, tools=tools, tool_choice=choice
    ).content
    assert call.name == "cancel" and Day(**call.input)


def test_errors_have_each_protocols_shape(server, client, claude, says):
    long = chat("é" * 9000)
    for create in (
        lambda: client.chat.completions.create(model="base", messages=long),
        lambda: client.completions.create(model="base", prompt="a", max_tokens=9000),
        lambda: client.responses.create(model="base", input=long),
    ):
        with pytest.raises(openai.BadRequestError, match="This model's maximum context length is") as caught:
            create()
        assert caught.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as caught:
        claude.messages.create(model="base", messages=long, max_tokens=1)
    assert caught.value.body["error"]["type"] == "invalid_request_error"
    assert claude.messages.count_tokens(model="base", messages=long).input_tokens > 9000
    with pytest.raises(anthropic.BadRequestError, match="web_search"):
        claude.messages.create(
            model="base", messages=chat("a"), max_tokens=1, tools=[{"type": "web_search_20250305", "name": "s"}]
        )
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        claude.with_options(api_key="other").messages.create(model="base", messages=chat("a"), max_tokens=1)
    with pytest.raises(anthropic.NotFoundError):
        claude.messages.create(model="other", messages=chat("a"), max_tokens=1)

    text_format = {"type": "json_schema", "name": "set", "schema": {"type": "array", "uniqueItems": True}}
    with says("[1, 1]"):
        with pytest.raises(openai.APIError, match="uniqueItems"):
            list(client.responses.create(model="base", input="a", text={"format": text_format}, stream=True))
        with pytest.raises(anthropic.APIStatusError, match="uniqueItems"):
            output = {"format": text_format}
            list(
                claude.messages.create(
                    model="base", messages=chat("a"), max_tokens=9, output_config=output, stream=True
                )
            )


SEVEN = {"const": 7}


@pytest.mark.parametrize(
    "more",
    [
        {"response_format": {"type": "json_object", "schema": SEVEN}},
        {"response_format": {"type": "json_schema", "schema": SEVEN}},
        {"response_format": {"type": "json_schema", "json_schema": SEVEN}},
        {"response_format": {"type": "json_schema", "value": {"name": "n", "schema": SEVEN}}},
        {"response_format": {"type": "json", "value": json.dumps(SEVEN)}},
        {"guided_json": json.dumps(SEVEN)},
        {"guided_grammar": 'root ::= seven\nseven ::= "7"'},
        {"structured_outputs": {"grammar": 'start: "7"'}},
        {"structured_outputs": {"json": SEVEN}},
        {"structured_outputs": {"choice": ["7"], "regex": None}},
    ],
)
def test_a_grammar_in_each_peers_form(client, more):
    reply = client.chat.completions.create(model="base", messages=chat("a"), max_tokens=9, extra_body=more)
    assert reply.choices[0].message.content == "7"


def test_vllms_and_tgis_extras(chatter, client, prompts):
    def create(messages, **more):
        return client.chat.completions.create(model="base", messages=messages, max_tokens=4, extra_body=more).choices

    [seven] = chatter.adapters.main.codec.encode("7")
    assert [one.message.content for one in create(chat("a"), allowed_token_ids=[seven], n=2, temperature=0)] == [
        "7777"
    ] * 2
    begun = [*chat("a"), {"role": "assistant", "content": "Once"}]
    for more, ending in (
        ({}, "Once"),
        ({"add_generation_prompt": False}, "Once<|im_end|>\n"),
        ({"add_generation_prompt": True}, "assistant\n"),
    ):
        create(begun, **more)
        assert prompts[-1].endswith(ending)
    [choice] = create(chat("a"), thinking_token_budget=0, chat_template_kwargs={"think": True}, ignore_eos=True)
    assert "reasoning_content" not in choice.message.to_dict() and choice.message.content
    with pytest.raises(openai.BadRequestError, match="structural_tag"):
        create(chat("a"), structured_outputs={"structural_tag": "{}"})
