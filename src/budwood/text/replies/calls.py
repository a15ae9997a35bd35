"""Reads the calls in a reply as they arrive, and gives their arguments as JSON, with the types of the schema."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import regex

from budwood.text.replies import values
from budwood.text.replies.cursor import Cursor, MalformedError, Pattern, Reading
from budwood.text.replies.formats import Calls, Syntax
from budwood.text.replies.parts import ArgumentsPart, CallStart, Part, TextPart
from budwood.text.schemas import argument_types, type_of
from budwood.text.tools import ToolCall, Tools

_XML_PARAMETER = regex.compile(r"\s*(?:<parameter=(?P<key>[^>\n]+)>(?:\n|(?=[^\n]))|</function>)")
_XML_VALUE_END = regex.compile(r"\n?</parameter>")
# With no escapes, a quote ends the string only where another argument or call follows, or the list ends.
_RAW_STRING_END = regex.compile(r"'(?=, [\w-]+=|\)(?:\]\s*\Z|, [\w.-]+\())")
_PYTHON = (Syntax.PYTHON, Syntax.RAW_PYTHON)


@cache
def _patterns(calls: Calls) -> tuple[Pattern, Pattern]:
    """What leads up to a call's arguments, and what may be left after the last call."""
    return regex.compile(f"(?:{calls.gap})*{calls.head}"), regex.compile(f"(?:{calls.gap})*")


def typed(value: Any, types: set[str]) -> Any:
    """As one of an argument's `types`, if the model only put quotes around it or left them out."""
    if not types or type_of(value) & types:
        return value
    if isinstance(value, str):
        return _unquoted(value, types)
    return json.dumps(value) if "string" in types and isinstance(value, int | float) else value


def _unquoted(text: str, types: set[str]) -> Any:
    """For a syntax that writes strings and other values alike."""
    value = values.value_of(text)
    fits = not types or type_of(value) & types
    return value if fits and not isinstance(value, str) else text


def calls_in(value: Any, tools: Tools) -> list[ToolCall]:
    """Of a whole JSON value. Empty unless all of it is calls."""
    calls = []
    for item in value if isinstance(value, list) else [value]:
        function = item.get("function", item) if isinstance(item, Mapping) else None
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            return []
        arguments = function.get("arguments", function.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = values.value_of(arguments)
        if not isinstance(arguments, Mapping):
            return []
        schema = tools.argument_schemas.get(function["name"], {})
        conformed = {key: typed(item, argument_types(schema, key)) for key, item in arguments.items()}
        calls.append(ToolCall(function["name"], conformed))
    return calls


def whole_call(call: ToolCall) -> list[Part]:
    return [CallStart(call.name), ArgumentsPart(json.dumps(call.arguments, ensure_ascii=False)), call]


class CallReader:
    """For one stretch of calls. Text that turns out to be none is given back as content."""

    def __init__(self, calls: Calls, tools: Tools, clean: Callable[[str], str], is_marked: bool) -> None:
        """If no marker announced the calls, only a known function's name makes one."""
        self._calls = calls
        self._tools = tools
        self._clean = clean  # takes the reader's own marks out of a text
        self.is_marked = is_marked
        self._cursor = Cursor()
        self._parts: list[Part] = []
        self._reading = self._read()
        self.has_found_call = False
        self.has_lost_track = False  # what is left is not the beginning of a call

    @property
    def is_in_string(self) -> bool:
        return self._cursor.is_in_string

    def add(self, text: str) -> list[Part]:
        self._cursor.unread += text
        next(self._reading, None)
        parts = self._parts
        self._parts = []
        return parts

    def close(self) -> list[Part]:
        self._cursor.has_ended = True
        return self.add("")

    def _is_callable(self, name: str) -> bool:
        return self.is_marked or name in self._tools.argument_schemas

    def _read(self) -> Reading[None]:
        cursor = self._cursor
        head_pattern, gap_pattern = _patterns(self._calls)
        try:
            while head := (yield from cursor.take(head_pattern)):
                if not self._is_callable(head["name"]):
                    cursor.unread = head[0] + cursor.unread
                    break
                yield from self._read_call(self._clean(head["name"]))
        except (MalformedError, RecursionError):
            pass  # the call stays unfinished, and what is left of it is content
        self.has_lost_track = True
        while not cursor.has_ended:
            yield
        self._read_rest(gap_pattern)

    def _read_rest(self, gap_pattern: Pattern) -> None:
        """It may be calls as JSON in another shape, such as with the name last."""
        rest = self._cursor.unread
        if self.has_found_call:
            gap = gap_pattern.match(rest)
            rest = rest[gap.end() if gap else 0 :]
        calls = calls_in(values.value_of(self._clean(rest)), self._tools)
        if calls and all(self._is_callable(call.name) for call in calls):
            self.has_found_call = True
            self._parts += [part for call in calls for part in whole_call(call)]
        else:
            self._parts.append(TextPart("content", rest))

    def _read_call(self, name: str) -> Reading[None]:
        self.has_found_call = True
        self._parts.append(CallStart(name))
        schema = self._tools.argument_schemas.get(name, {})
        written: list[str] = []

        def write(json_text: str) -> None:
            if json_text := self._clean(json_text):
                written.append(json_text)
                self._parts.append(ArgumentsPart(json_text))

        write("{")
        is_first = True
        while (key := (yield from self._next_key(is_first))) is not None:
            write(f"{'' if is_first else ', '}{json.dumps(key, ensure_ascii=False)}: ")
            yield from self._read_argument(argument_types(schema, key), write)
            is_first = False
        write("}")
        self._parts.append(ToolCall(name, json.loads("".join(written))))

    def _next_key(self, is_first: bool) -> Reading[str | None]:
        """None after the last argument."""
        if self._calls.syntax is Syntax.XML:
            return (yield from self._cursor.expect(_XML_PARAMETER))["key"]
        closing = ")" if self._calls.syntax in _PYTHON else "}"
        if (yield from values.has_another(self._cursor, closing, is_first)):
            return (yield from values.read_key(self._cursor))
        return None

    def _read_argument(self, types: set[str], write: Callable[[str], None]) -> Reading[None]:
        """A string streams. Any other value comes whole."""
        cursor = self._cursor
        is_xml = self._calls.syntax is Syntax.XML
        ending = _XML_VALUE_END if is_xml else (yield from self._string_ending())
        stays_string = types == {"string"} if is_xml else "string" in types or not types
        if ending and stays_string:
            write('"')
            yield from values.read_string(
                cursor, ending, lambda text: write(json.dumps(text, ensure_ascii=False)[1:-1])
            )
            write('"')
            return
        if ending:
            value = _unquoted((yield from values.read_whole_string(cursor, ending)), types)
        else:
            value = typed((yield from values.read_value(cursor)), types)
        write(json.dumps(value, ensure_ascii=False))

    def _string_ending(self) -> Reading[Pattern | None]:
        """Takes the opening quote, if a string comes next."""
        quote = yield from self._cursor.take(values.QUOTE)
        if not quote:
            return None
        is_raw = quote[1] == "'" and self._calls.syntax is Syntax.RAW_PYTHON
        return _RAW_STRING_END if is_raw else values.STRING_ENDS[quote[1]]
