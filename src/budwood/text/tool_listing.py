"""Gets a request's tools into the prompt, whatever the chat template does with them."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from budwood.text.chat_template import QUESTION, ChatTemplate
from budwood.text.messages import Message, with_system
from budwood.text.replies.formats import Calls
from budwood.text.schemas import inlined
from budwood.text.tools import ToolCall

NOTE = "You can call these functions:\n{tools}\n\nTo call one, answer in this form, and with nothing else:\n{example}"
EXAMPLE = ToolCall("the_name", {"an_argument": "its value"})
_PLAIN_WORDS = re.compile(r"[A-Za-z0-9_]+(?: [A-Za-z0-9_]+){0,3}")  # which no template escapes


class ToolListing(NamedTuple):
    variable: list[Any] | None = None  # the template's `tools`
    system_field: str = ""
    note: str = ""  # for the system message

    def added_to(self, messages: list[Message]) -> list[Message]:
        if self.note:
            return with_system(messages, self.note)
        if self.system_field:
            system, *others = messages if messages[0]["role"] == "system" else with_system(messages, "")
            return [system | {"tools": self.system_field}, *others]
        return messages


def list_tools(template: ChatTemplate, calls: Calls, tools: list[Any], variables: Mapping[str, Any]) -> ToolListing:
    """As they were sent, if the template shows every function and parameter."""
    functions = [tool["function"] for tool in tools]
    if template.with_tools_in_system and not template.lists_tools:
        return ToolListing(system_field=json.dumps(functions, ensure_ascii=False))
    listed = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
    note = NOTE.format(tools=listed, example=calls.write([EXAMPLE]))
    if not template.lists_tools:
        return ToolListing(note=note)

    plain_tools = [{"type": "function", "function": _plain(function)} for function in functions]
    wanted = {words for tool in plain_tools for words in _words_to_show(tool["function"])}
    for candidate in (tools, plain_tools):
        text = template.attempt([QUESTION], **{**variables, "tools": candidate})
        if text and all(words in text for words in wanted):
            return ToolListing(candidate)
    return ToolListing(plain_tools if text else None, note=note)


def _plain(function: Mapping[str, Any]) -> dict[str, Any]:
    """Some templates follow no references, or fail on a missing field."""
    parameters = {"type": "object", "properties": {}} | inlined(function.get("parameters") or {})
    return {**function, "description": function.get("description") or "", "parameters": parameters}


def _words_to_show(function: Any) -> Iterator[str]:
    for text in (function["name"], function["description"], *_property_names(function["parameters"])):
        if words := _PLAIN_WORDS.search(str(text)):
            yield words[0]


def _property_names(schema: Any) -> Iterator[str]:
    if isinstance(schema, list):
        for item in schema:
            yield from _property_names(item)
    elif isinstance(schema, Mapping):
        properties = schema.get("properties")
        if isinstance(properties, Mapping):
            yield from properties
            yield from _property_names(list(properties.values()))
        yield from _property_names([schema.get(key) for key in ("items", "prefixItems", "anyOf", "oneOf", "allOf")])
