"""Chat messages as clients send them, checked and in one shape."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from budwood.errors import RequestError

Message = dict[str, Any]
ROLES = ("system", "user", "assistant", "tool", "developer", "ipython")
RESULT_ROLES = ("tool", "ipython")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # clients and templates differ on the name
MAX_MESSAGES = 4096


def read_messages(given: Sequence[Any]) -> list[Message]:
    """Checked messages whose content is a string, as text models' templates expect."""
    if not 0 < len(given) <= MAX_MESSAGES:
        raise RequestError(f"messages must hold 1 to {MAX_MESSAGES} messages.", "messages")
    return [_read_message(message, f"messages[{index}]") for index, message in enumerate(given)]


def _read_message(given: object, where: str) -> Message:
    if not isinstance(given, Mapping) or given.get("role") not in ROLES:
        raise RequestError(f"{where} needs a role, which is one of {', '.join(ROLES)}.", "messages")
    message = {key: value for key, value in given.items() if value is not None}
    may_be_empty = message.get("tool_calls") or reasoning_of(message)
    content = message.get("content", "" if may_be_empty else None)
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
    if not isinstance(function["name"], str):
        raise TypeError
    return {"name": function["name"], "arguments": arguments}


def reasoning_of(message: Message) -> str:
    return next((text for name in REASONING_FIELDS if isinstance(text := message.get(name), str) and text), "")


def with_system(messages: list[Message], text: str) -> list[Message]:
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]
