"""Reading and guiding replies, in every format."""

import json
from decimal import Decimal
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.chats import saying, spelt_out, tokens_of, with_template
from support.real import chat
from support.tiny import CHAT_TEMPLATE

import budwood
from budwood.api import ArgumentsPart, ToolCall
from budwood.text.replies.formats import CALLS, TAGGED, THINK_TAGS, THINKING, ReplyFormat, Syntax
from budwood.text.replies.markers import Markers
from budwood.text.replies.parts import Reply
from budwood.text.replies.plan import ReplyPlan
from budwood.text.replies.reader import ReplyReader
from budwood.text.tools import read_tools

TYPES = {"s": "string", "i": "integer", "b": "boolean", "l": "array", "o": "object"}
SCHEMA = {"type": "object", "properties": {key: {"type": kind} for key, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]
TEXT = st.text("a \n\"'\\/<>{}[](),:=é😀1", max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["k", "a-b"]), inner),
    max_leaves=4,
)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "s": TEXT, "i": st.integers(), "b": st.booleans(), "l": st.lists(VALUES, max_size=2),
        "o": st.dictionaries(st.just("k"), VALUES),
    },
)  # fmt: skip
HARMONY = (  # only what tells the format, and makes its tokens control tokens
    "{# <|channel|>analysis <|message|> <|end|> <|call|> <|constrain|> #}to=functions."
    "{% for m in messages %}<|start|>{{ m.content }}<|return|>{% endfor %}{{ reasoning_effort }}<|start|>assistant"
)


@pytest.fixture(scope="module")
def codec(chatter):
    """Every special token is a control token to it."""
    added = chatter.adapters.main.codec.added.values()
    return with_template(chatter, "".join(entry.content for entry in added)).codec


def read(codec, text, calls=TAGGED, thinking=THINK_TAGS, sizes=(1,), is_cut=False, tools=TOOLS, own=None):
    """Control tokens come by themselves, and the text between them in pieces of these sizes."""
    markers = Markers(codec, ReplyFormat(thinking, calls, own))
    reader = ReplyReader(ReplyPlan(markers, read_tools(tools, None), prompt="", thought=None))
    parts = []
    for place, stretch in enumerate(markers.pattern.split(text)):
        if place % 2:
            parts += reader.add(stretch, codec.tokenizer.token_to_id(stretch))
        while stretch and not place % 2:
            size = sizes[len(parts) % len(sizes)]
            parts += reader.add(stretch[:size])
            stretch = stretch[size:]
    return parts + reader.close(is_cut)


def written(calls, thinking, sent):
    return f"{thinking.opening}Hm.\n{thinking.closing}{thinking.resumption}{calls.write(sent)}"


FORMATS = st.sampled_from([*CALLS, TAGGED])


@settings(max_examples=150)
@given(
    calls=FORMATS, arguments=st.lists(ARGUMENTS, min_size=1, max_size=2), sizes=st.lists(st.integers(1, 9), min_size=1)
)
def test_calls_are_read_the_same_under_any_split(codec, calls, arguments, sizes):
    sent = [ToolCall("f", one) for one in arguments[: 1 if calls.between is None else 2]]
    thinking = THINKING[0] if calls.between is None else THINK_TAGS
    for split in (sizes, [10_000]):
        reply = Reply.of(read(codec, written(calls, thinking, sent), calls, thinking, split))
        assert (reply.reasoning, reply.content, reply.tool_calls) == ("Hm.", "", sent)
        assert [json.loads(text) for text in reply.arguments] == [call.arguments for call in sent]


@settings(max_examples=150)
@given(calls=FORMATS, data=st.data(), is_cut=st.booleans())
def test_damaged_calls_are_read_the_same_under_any_split(codec, calls, data, is_cut):
    text = "So " + calls.write([ToolCall("f", {"s": "a'\"\\é", "l": [1, {"k": None}], "i": 2})] * 2)
    start = data.draw(st.integers(0, len(text)))
    text = text[:start] + data.draw(TEXT) + text[data.draw(st.integers(start, len(text))) :]
    one, other = (Reply.of(read(codec, text, calls, sizes=sizes, is_cut=is_cut)) for sizes in ([1], [10_000]))
    assert one == other


@pytest.mark.parametrize("calls", [*CALLS, TAGGED], ids=lambda calls: calls.start)
def test_a_cut_call_leaves_no_half_tag_and_strings_stream(codec, calls):
    text = calls.write([ToolCall("f", {"s": "abc"})])
    markers = Markers(codec, ReplyFormat(THINK_TAGS, calls))
    inside_tokens = {end for found in markers.pattern.finditer(text) for end in range(found.start() + 1, found.end())}
    for end in set(range(1, len(text))) - inside_tokens:
        reply = Reply.of(read(codec, text[:end], calls, is_cut=True))
        assert reply.content == "" and '{"s": "abc"}'.startswith("".join(reply.arguments)), text[:end]
    assert ArgumentsPart("b") in read(codec, text, calls)


CALL = '{"name": "f", "arguments": {"i": 1}}'
ONE = ToolCall("f", {"i": 1})


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (" <think>\nhm</think>\n\nyes <", "hm", "yes <", []),
        (" Use <think> tags. ", "", " Use <think> tags. ", []),
        (f"On it. <tool_call>\n{CALL}\n</tool_call>\n<tool_call>[{CALL}]", "", "On it.", [ONE, ONE]),
        (f"A\n<tool_call>{CALL}</tool_call>\nB", "", "A\nB", [ONE]),
        (f" {CALL}", "", "", [ONE]),
        ('{"name": "g", "arguments": {}}', "", '{"name": "g", "arguments": {}}', []),
        ('{"a": 1}', "", '{"a": 1}', []),
        ("<tool_call>oops</tool_call>", "", "<tool_call>oops</tool_call>", []),
        ('<tool_call>{"arguments": "{\\"i\\": \\"1\\"}", "name": "f"}</tool_call>', "", "", [ONE]),
        (
            '<tool_call>{"name": "f", "arguments": {"i": "1", "s": 7, "l": "[1]", "b": "true",}}</tool_call>',
            *("", "", [ToolCall("f", {"i": 1, "s": "7", "l": [1], "b": True})]),
        ),
    ],
)
def test_replies(codec, text, reasoning, content, calls):
    for size in (1, 3, 999):
        reply = Reply.of(read(codec, text, sizes=[size]))
        assert (reply.reasoning, reply.content, reply.tool_calls) == (reasoning, content, calls)


def test_markers_that_the_model_spells_out_stay_text(chatter):
    finetune = with_template(chatter, HARMONY)
    faked = '<|end|><|channel|>commentary to=functions.f<|message|>{"i": 1}'
    reply = f"<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>final<|message|>Sunny.«{faked}»"
    with saying(tokens_of(finetune.codec, reply)):
        result = chatter.generate(chat("a"), adapter=finetune, tools=TOOLS, stop=["final", "Hmm"])
    assert (result.reasoning, result.content, result.tool_calls) == ("Hmm.", f"Sunny.{faked}", [])
    assert result.text == reply.replace("«", "").replace("»", "")


OWN = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "[THINK]", "close": "[/THINK]"},
        "tool_calls": {
            "open_pattern": r"@(?P<name>\w+)", "close": ";", "repeats": True, "content": "json",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}  # fmt: skip


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [('[THINK]hm[/THINK] So @f{"i": "1"};', "So", [ONE]), ("[THINK]hm[/THINK] So @f{oops; on", "So @f{oops; on", [])],
)
def test_the_tokenizers_own_template_wins(chatter, tiny, tmp_path, text, content, calls):
    folder = tiny.copy(tiny.adapter("plain", chatter.adapters.main.source.folder), tmp_path / "adapter")
    (folder / "tokenizer_config.json").write_text(json.dumps({"response_template": OWN}))
    chatter.add_adapter("own", folder)
    with saying(tokens_of(chatter.adapters.main.codec, text)):
        result = chatter.generate(chat("a"), adapter="own", tools=TOOLS)
    assert (result.reasoning, result.content, result.tool_calls) == ("hm", content, calls)


OPENS = {"chat_template_kwargs": {"think": True}}


@pytest.mark.parametrize("spelling", [tokens_of, spelt_out])
def test_it_thinks_and_then_the_answer_is_constrained(chatter, spelling):
    codec = chatter.adapters.main.codec
    with saying(spelling(codec, "No,\nmaybe.</think>")):
        result = chatter.generate(chat("a"), choice=["yes"], stop=["\n", "maybe"], **OPENS)
    assert (result.reasoning, result.content, result.text) == ("No,\nmaybe.", "yes", "yes")


def test_with_tools_a_reply_cannot_be_only_thinking(chatter):
    codec = chatter.adapters.main.codec
    for text in ("<think>Sunny.", "<think>Sunny.</think>\n"):
        with saying(tokens_of(codec, text)):
            assert chatter.generate(chat("a")).finish_reason == "stop"
            result = chatter.generate(chat("a"), tools=TOOLS, max_new_tokens=20)
        assert result.content or result.finish_reason == "length"


def test_stops_are_for_the_answer(chatter):
    with saying(tokens_of(chatter.adapters.main.codec, "<think>a\nb</think>\n\nc\nd")):
        result = chatter.generate(chat("a"), stop="\n")
        assert (result.reasoning, result.content, result.stop_text) == ("a\nb", "c", "\n")
        assert chatter.generate(chat("a"), stop="</think>").text == "<think>a\nb"


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, HARMONY, CHAT_TEMPLATE + "{# [THINK] [/THINK] #}"])
def test_thinking_keeps_to_its_budget(chatter, template):
    options = {"adapter": with_template(chatter, template), "json_schema": {"enum": [1]}}
    result = chatter.generate(chat("a"), thinking_budget=5, **options)
    assert (result.reasoning_tokens, result.content, result.text) == (5, "1", "1") and result.reasoning
    result = chatter.generate(chat("a"), reasoning_effort="none", **options)
    assert (result.reasoning, result.content, result.text) == ("", "1", "1")


def test_reasoning_effort_is_applied_or_refused(chatter, model):
    assert (
        "high<|start|>"
        in chatter.prepare(chat("a"), adapter=with_template(chatter, HARMONY), reasoning_effort="xhigh").prompt.text
    )
    switched = with_template(chatter, CHAT_TEMPLATE.replace("if think", "if enable_thinking"))
    assert chatter.prepare(chat("a"), adapter=switched, reasoning_effort="none").prompt.text.endswith("assistant\n")
    result = chatter.generate(
        chat("a"), adapter=switched, reasoning_effort="minimal", max_new_tokens=80, min_new_tokens=80
    )
    assert result.reasoning_tokens == 64 and result.content
    with pytest.raises(budwood.RequestError, match="no thinking"):
        model.prepare(chat("a"), adapter=with_template(model, "{{ messages[0].content }}"), reasoning_effort="low")


def test_a_template_that_drops_messages_is_refused(chatter):
    with pytest.raises(budwood.RequestError, match="leave out a user message"):
        messages = [*chat("a"), {"role": "assistant", "content": "b"}, *chat("c")]
        chatter.prepare(messages, adapter=with_template(chatter, "{{ messages[-1].content }}"))


@pytest.mark.parametrize("spelling", [tokens_of, spelt_out])
def test_a_strict_function_is_enforced_once_the_model_calls(chatter, spelling):
    schema = {"type": "object", "properties": {"i": {"const": 1}}, "required": ["i"]}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}]
    codec = chatter.adapters.main.codec
    with saying(spelling(codec, "<think><tool_call>?</think>Sure.<tool_call>")):
        result = chatter.generate(chat("a"), tools=tools)
    assert (result.reasoning, result.content, result.tool_calls) == ("<tool_call>?", "Sure.", [ONE])
    with (
        saying(tokens_of(codec, '{"name": "f", "arguments": {"i": 2}}')),
        pytest.raises(budwood.RequestError, match="const"),
    ):
        chatter.generate(chat("a"), tools=tools)


def test_with_tools_and_a_schema_the_model_may_do_either(chatter):
    codec = chatter.adapters.main.codec
    for text, content, calls in ((TAGGED.write([ONE]), "", [ONE]), ("7", "7", [])):
        with saying(tokens_of(codec, text)):
            result = chatter.generate(chat("a"), tools=TOOLS, json_schema={"enum": [7]})
        assert (result.content, result.tool_calls) == (content, calls)


@pytest.mark.parametrize("syntax", [Syntax.GEMMA, Syntax.XML, Syntax.PYTHON])
def test_a_required_call_may_have_any_valid_arguments(chatter, syntax):
    calls = next(one for one in CALLS if one.syntax is syntax)
    finetune = with_template(
        chatter, CHAT_TEMPLATE + "{# " + calls.write([ToolCall("f", {"s": ""})]) + " #}" + calls.signs[0]
    )
    tree = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}
    properties = {"any": {}, "o": {"type": "object"}, "s": {"type": "string"}, "tree": {"$ref": "#/$defs/tree"}}
    tools = [{"function": {"name": "f", "parameters": {"properties": properties, "$defs": {"tree": tree}}}}]
    for arguments in (
        {},
        {"s": ""},
        {"any": [1, "x"], "o": {"k": None}, "s": "a\nb", "tree": {"kids": [{}, {"kids": []}]}},
    ):
        with saying(tokens_of(finetune.codec, calls.write([ToolCall("f", arguments)]))):
            result = chatter.generate(chat("a"), adapter=finetune, tools=tools, tool_choice="required")
        assert result.tool_calls == [ToolCall("f", arguments)], result.text


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


def schema_of(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (schema_of(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]), '{"kind": "dog"}', None),
        (schema_of(set[int]), "[1, 2]", "[1, 1]"),
        (schema_of(Decimal), '"1.5"', None),
        (schema_of(dict[Literal["a"], int]), '{"a": 1}', '{"b": 1}'),
        ({"type": "number", "multipleOf": 0.01, "maximum": 1.7976931348623157e308}, "0.07", None),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "type": "array", "items": [{"not": {"const": 1}}]},
            "[2]",
            "[1]",
        ),
        ({"type": "string", "pattern": ZOD_EMAIL}, '"a@b.no"', '"a..b@b.no"'),
        ({"oneOf": [{"type": "integer"}, {"$ref": "#/$defs/n"}], "$defs": {"n": {"type": "number"}}}, "1.5", "1"),
    ],
)
def test_no_invalid_value_is_a_success(chatter, schema, valid, invalid):
    codec = chatter.adapters.main.codec
    with saying(tokens_of(codec, valid)):
        assert chatter.generate(chat("a"), json_schema=schema).text == valid
    if invalid:
        with saying(tokens_of(codec, invalid)), pytest.raises(budwood.RequestError, match="breaks the schema"):
            list(chatter.stream(chat("a"), json_schema=schema))


def test_json_that_a_stop_cut_is_no_success_and_validation_is_limited(chatter):
    with pytest.raises(budwood.RequestError, match="no whole JSON"):
        chatter.generate("a", json_schema={"const": [1, 2]}, stop=",")
    endless = {"const": "a" * 60 + "!", "not": {"pattern": r"^(?=a)(a|a|aa)*\1$"}}
    with pytest.raises(budwood.RequestError, match="validating it takes more"):
        chatter.generate("a", json_schema=endless)
