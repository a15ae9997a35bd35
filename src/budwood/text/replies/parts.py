"""What a reply is read into."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from budwood.text.tools import ToolCall

TextKind = Literal["reasoning", "content"]


class TextPart(NamedTuple):
    kind: TextKind
    text: str


class CallStart(NamedTuple):
    name: str


class ArgumentsPart(NamedTuple):
    """More of the latest call's arguments, as JSON."""

    text: str


# A call is its start, its arguments in parts, and then the `ToolCall` itself, unless it was cut off or malformed.
Part = TextPart | CallStart | ArgumentsPart | ToolCall


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # those that are whole
    arguments: list[str] = field(default_factory=list)  # of every call that began

    @classmethod
    def of(cls, parts: Iterable[Part]) -> "Reply":
        reply = cls()
        for part in parts:
            match part:
                case TextPart("reasoning", text):
                    reply.reasoning += text
                case TextPart(_, text):
                    reply.content += text
                case CallStart():
                    reply.arguments.append("")
                case ArgumentsPart(text):
                    reply.arguments[-1] += text
                case ToolCall():
                    reply.tool_calls.append(part)
        return reply
