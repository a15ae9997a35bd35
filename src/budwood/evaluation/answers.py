"""An answer, the model's or a reference, in the form in which two are compared."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

from budwood.api import Completion, ToolCall
from budwood.text.json_text import as_text
from budwood.text.messages import Message

_THINKING = re.compile(r"\A\s*<think>.*?</think>", re.DOTALL)
_SPELT_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class Answer(NamedTuple):
    text: str
    calls: tuple[ToolCall, ...] = ()

    @classmethod
    def of_completion(cls, completion: Completion) -> "Answer":
        return cls(completion.content.strip(), tuple(completion.tool_calls))

    @classmethod
    def of_reference(cls, reply: Message) -> "Answer":
        text = _THINKING.sub("", reply["content"]).strip()
        functions = [call["function"] for call in reply.get("tool_calls", ())]
        functions += map(as_json, _SPELT_CALL.findall(text))
        calls = (ToolCall(one["name"], one.get("arguments", {})) for one in functions if _is_function(one))
        return cls(text, tuple(calls))

    @property
    def shown(self) -> str:
        """For people, and for a user's scorer."""
        if not self.calls:
            return self.text
        return as_text([{"name": call.name, "arguments": call.arguments} for call in self.calls])

    @property
    def label(self) -> str:
        """Letter case, Unicode's other spellings and a full stop make no other label."""
        return unicodedata.normalize("NFKC", self.shown).removesuffix(".").strip().casefold()

    def has_calls_of(self, other: "Answer") -> bool:
        """In any order."""
        return Counter(map(_call_by_value, self.calls)) == Counter(map(_call_by_value, other.calls))


def _call_by_value(call: ToolCall) -> Hashable:
    return call.name, by_value(call.arguments)


def _is_function(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("name"), str)


def as_json(text: str) -> dict[str, Any] | list[Any] | None:
    """The object or array that the whole text is."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text)
        if isinstance(value, dict | list):
            return value
    return None


def by_value(value: Any) -> Hashable:
    """Equal for equal JSON: the order of keys does not count, and 1 is 1.0, but true is not 1."""
    if isinstance(value, dict):
        return frozenset((key, by_value(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(by_value, value))
    return (bool, value) if isinstance(value, bool) else value
