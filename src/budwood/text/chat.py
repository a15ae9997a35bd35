"""Chat messages to the text of a prompt."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from budwood.errors import RequestError
from budwood.text.codec import Codec
from budwood.text.templates import CHAT, render

Message = dict[str, Any]
ROLES = ("system", "user", "assistant", "tool", "developer", "ipython")
MAX_MESSAGES = 4096
PROBE = "2718281828"  # text to look for in what a template renders
TOOLS_NOTE = (
    "You can call these functions:\n{tools}\n\nTo call one, answer with"
    ' <tool_call>{{"name": "the name", "arguments": {{...}}}}</tool_call> and nothing else.'
)


def read_messages(given: Sequence[Any]) -> list[Message]:
    """Checked messages whose content is a string, as text models' templates expect."""
    if not 0 < len(given) <= MAX_MESSAGES:
        raise RequestError(f"messages must hold 1 to {MAX_MESSAGES} messages.", "messages")
    return [_read_message(message, f"messages[{index}]") for index, message in enumerate(given)]


def _read_message(given: object, where: str) -> Message:
    if not isinstance(given, Mapping) or given.get("role") not in ROLES:
        raise RequestError(f"{where} needs a role, which is one of {', '.join(ROLES)}.", "messages")
    message = {key: value for key, value in given.items() if value is not None}
    content = message.get("content", "" if message.get("tool_calls") else None)
    if isinstance(content, list):
        if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in content):
            raise RequestError(f"{where} has content that is not text, and this model reads only text.", "messages")
        content = "\n".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise RequestError(f"{where} needs its content as a string.", "messages")
    if calls := message.pop("tool_calls", None):
        try:
            message["tool_calls"] = [call | {"function": _read_call(call["function"])} for call in calls]
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"Each tool call in {where} needs a name and JSON arguments.", "messages") from error
    role = "system" if message["role"] == "developer" else message["role"]
    return message | {"role": role, "content": content}


def _read_call(function: Mapping[str, Any]) -> dict[str, Any]:
    arguments = function["arguments"]
    if isinstance(arguments, str):
        arguments = json.loads(arguments or "{}")
    return {"name": function["name"], "arguments": arguments}


class ChatFormat:
    def __init__(self, templates: Mapping[str, str], codec: Codec) -> None:
        self.templates = templates
        self._codec = codec

    def render(self, messages: list[Message], tools: list[Any] | None, variables: Mapping[str, Any]) -> str:
        if "default" not in self.templates:
            raise RequestError("This model has no chat template. Send plain text, or give it a recipe.", "messages")
        source = self.templates.get("tool_use" if tools else "default", self.templates["default"])
        if "tool_calls" not in source:
            messages = [_spell_out_calls(message) for message in messages]
        if tools and "tools" not in source:
            listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            messages = with_system(messages, TOOLS_NOTE.format(tools=listed))
        values = {"add_generation_prompt": True, "documents": None, **variables, **self._codec.special_tokens}
        values["tools"] = tools
        if messages[0]["role"] == "system" and len(messages) > 1 and not self._shows_system(source, values):
            system, first, *rest = messages
            messages = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        return self._render(source, values, messages)

    def _render(self, source: str, values: dict[str, Any], messages: list[Message]) -> str:
        if _takes_parts(source):
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        return render(CHAT, source, values | {"messages": messages})

    def _shows_system(self, source: str, values: dict[str, Any]) -> bool:
        """Some templates refuse a system message, and some drop it."""
        probe = [{"role": "system", "content": PROBE}, {"role": "user", "content": "Hello"}]
        with suppress(RequestError):
            return PROBE in self._render(source, values, probe)
        return False

    def end_of_turn(self) -> list[int]:
        """The control token that the template puts right after an assistant's text, if any."""
        probe = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": PROBE}]
        with suppress(RequestError):
            _, _, after = self.render(probe, tools=None, variables={"add_generation_prompt": False}).partition(PROBE)
            following = self._codec.encode(after.lstrip())
            if following and following[0] in self._codec.controls:
                return [following[0]]
        return []


@lru_cache(256)
def _takes_parts(source: str) -> bool:
    """Some templates show content only if it is a list of parts, and drop a string in silence."""

    def shows(content: str | list[dict[str, str]]) -> bool:
        with suppress(RequestError):
            values = {"messages": [{"role": "user", "content": content}], "bos_token": "", "eos_token": ""}
            return PROBE in render(CHAT, source, values)
        return False

    return not shows(PROBE) and shows([{"type": "text", "text": PROBE}])


def with_system(messages: list[Message], text: str) -> list[Message]:
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _spell_out_calls(message: Message) -> Message:
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ()))
    return message | {"content": message["content"] + "".join(f"<tool_call>{call}</tool_call>" for call in calls)}
