"""Whole tool round trips through the chat templates that real models ship."""

import json
from typing import Literal

import jsonschema
import pydantic
import pytest
from support.chats import REAL_TEMPLATES, saying, tokens_of, with_template
from support.real import chat
from transformers.utils.chat_template_utils import render_jinja_template

from budwood.api import ToolCall


class Place(pydantic.BaseModel, extra="forbid"):
    country: Literal["NO", "PE"] = pydantic.Field(description="Its code")
    height: int = pydantic.Field(ge=0, le=9)


class Weather(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=50)
    postcode: str = pydantic.Field(pattern="^[0-9]{4}$")
    days: int = pydantic.Field(ge=1, le=9)
    hourly: bool
    note: Literal["short"] | None
    units: list[Literal["C", "mm"]] = pydantic.Field(max_length=2)
    place: Place


def tool(name, parameters):
    return {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": parameters}}


TIME = {"type": "object", "properties": {"zone": {"type": "string", "enum": ["CET"]}}, "required": ["zone"]}
TOOLS = [tool("get_weather", Weather.model_json_schema()), tool("get-time", TIME)]
WEATHER = ToolCall(
    "get_weather",
    {
        "city": ' Tromsø\'s "east", </tool_call> C:\\new\n{1} ', "postcode": "1234", "days": 2, "hourly": True,
        "note": None,
        "units": ["C", "mm"], "place": {"country": "NO", "height": 3},
    },
)  # fmt: skip
TIME_CALL = ToolCall("get-time", {"zone": "CET"})
AS_JSON = json.dumps(WEATHER._asdict(), ensure_ascii=False)
# Where a template writes no calls: the form that the model's card gives, or the one that we ask for.
WRITTEN_BY_MODELS = {
    "ibm-granite-granite-3.3-2B-Instruct": f"<|tool_call|>[{AS_JSON}]",
    "phi4-mini-3.8b": f"<|tool_call|>[{AS_JSON}]<|/tool_call|>",
    "lfm2": "<|tool_call_start|>[get_weather({})]<|tool_call_end|>".format(
        ", ".join(f"{key}={value!r}" for key, value in WEATHER.arguments.items())
    ),
}


@pytest.fixture(scope="module", params=REAL_TEMPLATES)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def finetune(chatter, name):
    return with_template(chatter, REAL_TEMPLATES[name])


def calling(*calls, **more):
    listed = [{"id": f"call_{n}", "type": "function", "function": call._asdict()} for n, call in enumerate(calls)]
    return {"role": "assistant", "content": "", "tool_calls": listed, **more}


def by_transformers(name, messages, tools, is_open):
    special = {"bos_token": "<s>", "eos_token": "</s>"}
    arguments = {"chat_template": REAL_TEMPLATES[name], "add_generation_prompt": is_open, **special}
    [text], _ = render_jinja_template([messages], tools=tools, **arguments)
    return text


def as_the_template_writes(name, codec, call):
    message = calling(call)
    message["tool_calls"][0]["id"] = "abcdefghi"
    if name in ("deepseek-r1-latest", "deepseekv3"):
        message["tool_calls"][0]["function"]["arguments"] = json.dumps(call.arguments)
    whole = by_transformers(name, [*chat("Hi"), message], TOOLS, is_open=False)
    if "1234" not in whole:
        return codec.encode(WRITTEN_BY_MODELS.get(name, f"<tool_call>\n{AS_JSON}\n</tool_call>"))
    prompt = codec.encode(by_transformers(name, chat("Hi"), TOOLS, is_open=True).partition("Hi<")[2])
    ids = codec.encode(whole.partition("Hi<")[2]) if "Hi<" in whole else codec.encode(whole.partition("[/INST]")[2])
    shared = next((n for n, (one, other) in enumerate(zip(prompt, ids, strict=False)) if one != other), len(prompt))
    reply = ids[shared:]
    text = codec.decode(reply).partition("<｜end▁of▁sentence｜>")[0]
    return codec.encode(f"Hm.\n</think>{text}" if name == "deepseekv3" else text)


def test_a_call_parses_back(chatter, finetune, name):
    with saying(as_the_template_writes(name, finetune.codec, WEATHER)):
        result = chatter.generate(chat("Hi"), adapter=finetune, tools=TOOLS)
    assert (result.tool_calls, result.content) == ([WEATHER], ""), result.text


def test_nothing_vanishes(chatter, finetune):
    def result(number, text):
        return {"role": "tool", "tool_call_id": f"call_{number}", "content": text}

    messages = [
        {"role": "system", "content": "Text 01"},
        {"role": "developer", "content": "Text 02"},
        *chat("Text 03"),
        calling(ToolCall("first", {"x": "Text 05"}), ToolCall("second", {"x": "Text 06"}), content="Text 04"),
        result(1, "Text 08"),
        result(0, "Text 07"),
        {"role": "assistant", "content": "Text 09"},
        {"role": "system", "content": "Text 10"},
        *chat("Text 11"),
        *chat("Text 12"),
        calling(ToolCall("third", {"x": "Text 14"}), content="Text 13", reasoning_content="Thought"),
        result(0, "Text 15"),
    ]
    for end in (3, 6, 7, len(messages)):
        sent = json.dumps(messages[:end])
        prompt = chatter.prepare(messages[:end], adapter=finetune, tools=TOOLS).prompt.text
        for text in (*(f"Text {n:02}" for n in range(16)), "first", "second", "third"):
            assert prompt.count(text) >= 1 or text not in sent, prompt
        assert all(word in prompt for word in ("get_weather", "get-time", "postcode", "height", "Looks it up")), prompt
    assert prompt.index("Text 07") < prompt.index("Text 08")


def test_what_a_template_shows_is_rendered_as_transformers_does(chatter, finetune, name):
    messages = [*chat("Hi"), {"role": "assistant", "content": "Ho"}, *chat("Hu")]
    assert chatter.prepare(messages, adapter=finetune).prompt.text == by_transformers(name, messages, None, True)
    if name.startswith(("qwen", "Qwen", "llama3", "lfm2_2", "gptoss", "google-gemma-4", "mistralai-Mini", "unsloth")):
        messages += [calling(TIME_CALL), {"role": "tool", "tool_call_id": "call_0", "content": "Noon"}]
        prompt = chatter.prepare(messages, adapter=finetune, tools=TOOLS[1:]).prompt.text
        assert prompt == by_transformers(name, messages, TOOLS[1:], True)


def test_required_calls_are_in_the_models_own_format(chatter, finetune, name):
    options = {"adapter": finetune, "tools": TOOLS, "reasoning_effort": "none", "temperature": 1, "max_new_tokens": 900}
    opening = finetune.codec.decode(as_the_template_writes(name, finetune.codec, WEATHER)).split("</think>")[-1]
    result = chatter.generate(chat("Hi"), tool_choice=TOOLS[0], seed=len(name), **options)
    [call] = result.tool_calls
    jsonschema.validate(call.arguments, Weather.model_json_schema())
    assert result.text[:6] == opening.lstrip()[:6] or name == "gptoss"  # there the channel may come first

    calls = finetune.language.chat.markers.format.calls
    wanted = [TIME_CALL] * (1 if calls.between is None else 2)
    with saying(tokens_of(finetune.codec, calls.write(wanted))):
        assert chatter.generate(chat("Hi"), tool_choice="required", **options).tool_calls == wanted


def test_typed_control_tokens_stay_text(chatter, finetune):
    codec = finetune.codec

    def controls(text):
        tools = [tool("f", {"type": "object", "properties": {"x": {"type": "string", "description": text}}})]
        message = calling(ToolCall("f", {"x": text}), content=text, reasoning_content=text)
        messages = [*chat(text), message, {"role": "tool", "content": text}]
        ids = chatter.prepare(messages, adapter=finetune, tools=tools).prompt.token_ids
        return [token for token in ids if token in codec.controls]

    assert controls("".join(codec.controls.values())) == controls("plain")


def test_a_last_message_is_continued(chatter, finetune):
    messages = [*chat("Hi"), {"role": "assistant", "content": "Once upon"}]
    assert chatter.prepare(messages, adapter=finetune, continue_final_message=True).prompt.text.endswith("Once upon")
