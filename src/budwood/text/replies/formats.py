"""How each family writes its thinking and its calls. Patterns are the `regex` package's."""

import json
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import regex

from budwood.text.json_text import as_text
from budwood.text.messages import REASONING_FIELDS
from budwood.text.tools import ToolCall

NAME = "NAME"  # stands for the function's name in `Calls.start`
GEMMA_QUOTE = '<|"|>'
CALLS_FIELD = "tool_calls"
# A chat template is shown this call, and tools with this name, to see how it writes them.
PROBE_CALL = ToolCall("probe_function", {"probe_key": "back\\slash"})


class Syntax(Enum):
    """Of a call's arguments."""

    JSON = auto()  # {"city": "Oslo"}
    PYTHON = auto()  # (city='Oslo')
    RAW_PYTHON = auto()  # the same, but nothing is escaped in an argument's single quotes
    GEMMA = auto()  # {city:<|"|>Oslo<|"|>}
    XML = auto()  # <parameter=city>\nOslo\n</parameter>\n


class Thinking(NamedTuple):
    sign: str  # in a chat template's source
    opening: str
    closing: str
    resumption: str = ""  # what follows the closing
    answer_header: str = ""  # and then an answer, but not a call
    framing: str = ""  # a pattern for what stands around an answer, and is no part of it
    is_always_on: bool = False


class Calls(NamedTuple):
    """Calls are written as: before, start, arguments, end, between, start, ..., end, after."""

    signs: tuple[str, ...]  # any of these, in what the template makes of the probe
    start: str
    opening: str  # a pattern: where a reply's calls begin
    head: str  # a pattern for what follows, up to the arguments' first bracket. It captures `name`.
    gap: str = r"\s"  # a pattern for one of the things that may stand around calls
    closing: str = ""  # without it, calls run to the end of the reply
    before: str = ""
    end: str = ""
    between: str | None = ""  # None if a reply has room for only one call
    after: str = ""
    syntax: Syntax = Syntax.JSON
    turn_ends: tuple[str, ...] = ()  # control tokens with which the model asks for the results

    @property
    def trigger(self) -> str:
        """What a model has written once it is sure to call."""
        start, _, _ = self.start.partition(NAME)
        first_line, _, _ = (self.before or start).partition("\n")
        return first_line.removesuffix("[")

    def write(self, calls: Sequence[ToolCall]) -> str:
        written = [
            self.start.replace(NAME, name) + _arguments(values, self.syntax) + self.end for name, values in calls
        ]
        return self.before + (self.between or "").join(written) + self.after


def _arguments(values: Any, syntax: Syntax) -> str:
    if syntax is Syntax.JSON or not isinstance(values, Mapping):
        return json.dumps(values, ensure_ascii=False)
    if syntax is Syntax.GEMMA:
        return _in_gemma_syntax(values)
    if syntax is Syntax.XML:
        return "".join(f"<parameter={key}>\n{as_text(value)}\n</parameter>\n" for key, value in values.items())
    listed = (f"{key}={_in_python_syntax(value)}" for key, value in values.items())
    return f"({', '.join(listed)})"


def _in_python_syntax(value: Any) -> str:
    return repr(value) if isinstance(value, bool | None) else json.dumps(value, ensure_ascii=False)


def _in_gemma_syntax(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_in_gemma_syntax(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_in_gemma_syntax, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else json.dumps(value)


THINK_TAGS = Thinking(sign="", opening="<think>", closing="</think>", resumption="\n\n")
THINKING = (  # the first whose sign is there
    Thinking(  # gpt-oss
        sign="<|channel|>analysis",
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        resumption="<|start|>assistant",
        answer_header="<|channel|>final<|message|>",
        framing=r"<\|start\|>assistant|<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>\w+)?<\|message\|>",
        is_always_on=True,
    ),
    Thinking(sign="<|channel>thought", opening="<|channel>thought\n", closing="<channel|>"),  # Gemma 4
    Thinking(sign="[THINK]", opening="[THINK]", closing="[/THINK]"),  # Mistral
    THINK_TAGS._replace(sign="<response></response>", framing="</?response>"),  # Granite 3.3
    THINK_TAGS,
)

_FUNCTION = r"(?P<name>[\w.:/-]+)"
_OBJECT_START = '{"name": "NAME", "arguments": '
OBJECTS = Calls(  # JSON objects, each with a name and arguments
    signs=(),
    opening="",
    start=_OBJECT_START,
    end="}",
    head=r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"(?P<name>[^"\\]+)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{',
    gap=r'[\s,;[\]}]|"id"\s*:\s*"[^"]*"',
)
TAGGED = OBJECTS._replace(  # Qwen 2.5 and 3, SmolLM3, Granite 4, and any model with no format of its own
    opening="<tool_call>",
    closing="</tool_call>",
    start=f"<tool_call>\n{_OBJECT_START}",
    end="}\n</tool_call>",
    between="\n",
)
_LISTED = OBJECTS._replace(between=", ", after="]")
_DEEPSEEK = Calls(
    signs=("<｜tool▁call▁begin｜>",),
    opening="<｜tool▁calls▁begin｜>",
    closing="<｜tool▁calls▁end｜>",
    head=rf"<｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>{_FUNCTION}\s+```(?:json)?|{_FUNCTION}<｜tool▁sep｜>)\s*\{{",
    gap=r"[\s`]|<｜tool▁call▁end｜>",
    before="<｜tool▁calls▁begin｜>",
    start="<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>",
    end="<｜tool▁call▁end｜>",
    after="<｜tool▁calls▁end｜>",
)
_LFM2 = Calls(
    signs=("<|tool_call_start|>", "<|tool_list_start|>", "List of tools: ["),
    opening=r"<\|tool_call_start\|>",
    closing="<|tool_call_end|>",
    head=rf"{_FUNCTION}\(",
    gap=r"[\s,[\]]",
    before="<|tool_call_start|>[",
    start=NAME,
    between=", ",
    after="]<|tool_call_end|>",
    syntax=Syntax.PYTHON,
)
PHI4 = _LISTED._replace(
    signs=("<|/tool|>",),
    opening=r"<\|tool_call\|>|functools(?=\[)",
    closing="<|/tool_call|>",
    before="<|tool_call|>[",
    after="]<|/tool_call|>",
)
CALLS = (  # the first with a sign that is there, else TAGGED
    Calls(  # gpt-oss. The recipient may stand before the channel or after it.
        signs=("to=functions.",),
        opening=r"(?:<\|channel\|>\w+ | (?<=(?:\A|<\|start\|>assistant) ))to=functions\.",
        closing="<|call|>",
        head=rf"{_FUNCTION}(?:[ <][^{{]*)?<\|message\|>\s*\{{",
        start="<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
        between=None,
        turn_ends=("<|call|>",),
    ),
    Calls(  # Gemma 4
        signs=("<|tool_call>call:",),
        opening=r"<\|tool_call>",
        closing="<tool_call|>",
        head=rf"call:{_FUNCTION}\{{",
        start="<|tool_call>call:NAME",
        end="<tool_call|>",
        syntax=Syntax.GEMMA,
        turn_ends=("<|tool_response>",),
    ),
    TAGGED._replace(  # Qwen3-Coder, and Qwen3.5 on
        signs=(f"<function={PROBE_CALL.name}>\n<parameter=",),
        head=r"<function=(?P<name>[^>\n]+)>",
        gap=r"\s",
        start="<tool_call>\n<function=NAME>\n",
        end="</function>\n</tool_call>",
        syntax=Syntax.XML,
    ),
    _DEEPSEEK._replace(  # V3 and R1
        signs=("<｜tool▁call▁begin｜>function",),
        start="<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\n",
        end="\n```<｜tool▁call▁end｜>",
        between="\n",
    ),
    _DEEPSEEK,
    Calls(  # Mistral, from Small 3.2 on
        signs=("[ARGS]",),
        opening=r"\[TOOL_CALLS\]",
        head=rf"{_FUNCTION}(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*\{{",
        gap=r"\s|\[TOOL_CALLS\]",
        start="[TOOL_CALLS]NAME[ARGS]",
    ),
    _LISTED._replace(signs=("[TOOL_CALLS]",), opening=r"\[TOOL_CALLS\]", before="[TOOL_CALLS]["),  # earlier Mistral
    _LFM2._replace(signs=("probe_key='back\\slash'",), syntax=Syntax.RAW_PYTHON),
    _LFM2,
    OBJECTS._replace(  # Llama 3, which most often leaves the tag out
        signs=('"parameters": {"probe_key": ',),
        opening=r"<\|python_tag\|>",
        start='{"name": "NAME", "parameters": ',
        between="; ",
        turn_ends=("<|eom_id|>",),
    ),
    PHI4,
    _LISTED._replace(  # Granite 3
        signs=("<|start_of_role|>available_tools", "<|start_of_role|>tools"),
        opening=r"<\|tool_call\|>|<tool_call>(?=\s*\[)",
        before="<|tool_call|>[",
    ),
)


class ReplyFormat(NamedTuple):
    thinking: Thinking
    calls: Calls
    own_template: Mapping[str, Any] | None = None  # the tokenizer's `response_template`

    @classmethod
    def choose(cls, source: str, probed: str, own_template: Mapping[str, Any] | None = None) -> "ReplyFormat":
        """`source` is the chat template, and `probed` what it makes of `PROBE_CALL`."""
        thinking = next(one for one in THINKING if one.sign in source)
        calls = next((one for one in CALLS if any(sign in probed for sign in one.signs)), TAGGED)
        for name, field in (own_template or {}).get("fields", {}).items():
            markers = field.get("open"), field.get("close")
            is_literal = all(isinstance(marker, str) for marker in markers)
            if name in REASONING_FIELDS and is_literal and markers[0].strip() != thinking.opening.strip():
                thinking = Thinking(sign="", opening=markers[0], closing=markers[1])
        return cls(thinking, calls, own_template)

    def response_template(self, with_calls: bool) -> dict[str, Any]:
        """For transformers' parser. In our own, calls are plain text, so that their arguments can stream."""
        template = dict(self.own_template or {"start_anchor_pattern": r"\A", "fields": self._template_fields()})
        fields = {name: field for name, field in template["fields"].items() if with_calls or name != CALLS_FIELD}
        return template | {"fields": fields}

    def _template_fields(self) -> dict[str, dict[str, Any]]:
        thinking, calls = self.thinking, self.calls
        opening = regex.escape(thinking.opening.rstrip())
        if thinking.opening.startswith(THINK_TAGS.opening):  # within an answer, these tags are text
            opening += rf"(?<=(?:\A|{thinking.closing})\s*{opening})"
        return {
            "reasoning_content": {"open_pattern": opening, "close": thinking.closing},
            CALLS_FIELD: {"open_pattern": calls.opening} | ({"close": calls.closing} if calls.closing else {}),
            "content": {"close_pattern": thinking.framing} if thinking.framing else {},
        }

    def mentions(self, control: str) -> bool:
        """Whether a control token is one of this format's markers."""
        texts = [*self.thinking, *self.calls._replace(signs=(), turn_ends=()), GEMMA_QUOTE]
        if self.own_template:
            texts.append(json.dumps(self.own_template["fields"], ensure_ascii=False))
        return any(control in text.replace("\\", "") for text in texts if isinstance(text, str))
