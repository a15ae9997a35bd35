"""Chats and tools as trainers' data files hold them, in OpenAI's form."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from warnings import catch_warnings

from budwood.errors import RequestError
from budwood.text.json_text import as_text
from budwood.text.messages import Message, read_messages

SPEAKERS = {  # ShareGPT's and LLaMA-Factory's names for roles
    "human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant",
    "observation": "tool", "function": "tool", "function_response": "tool",
}  # fmt: skip
CALLER = "function_call"  # in ShareGPT, the speaker of an assistant's tool calls
SHAREGPT_KEYS = ("from", "value")
_CHAT_OPENING = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")


def is_structured(value: Any) -> bool:
    """Whether it is a list or an object, or a cell that spells one."""
    return isinstance(value, list | dict) or (isinstance(value, str) and value.lstrip().startswith(("[", "{")))


def decoded(value: Any, what: str) -> Any:
    """A cell holds a list or an object as JSON, or as Python prints it, which is how pandas saves one."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError), catch_warnings(action="ignore"):
        return json.loads(json.dumps(ast.literal_eval(value.strip())))
    raise RequestError(f"Cannot read {what} as JSON: {value!a:.60}.")


def _is_message(value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    has_reply = "content" in value or "tool_calls" in value or CALLER in value
    return ("role" in value and has_reply) or value.keys() >= set(SHAREGPT_KEYS)


def is_chat(value: Any) -> bool:
    """Whether it is messages, or one message, rather than text or other JSON."""
    if isinstance(value, str):
        return bool(_CHAT_OPENING.match(value))
    return _is_message(value) or (isinstance(value, list) and any(map(_is_message, value)))


def read_chat(value: Any) -> list[Message]:
    given = decoded(value, "the messages")
    return [_read_turn(turn) for turn in (given if isinstance(given, list) else [given])]


def _read_turn(turn: Any) -> Message:
    if not isinstance(turn, Mapping):
        raise RequestError(f"A message is an object with a role and its content, not {turn!a:.60}.")
    speaker = str(turn.get("role") or turn.get("from")).strip().lower()
    message = {key: value for key, value in turn.items() if key not in (*SHAREGPT_KEYS, CALLER)}
    message["role"] = SPEAKERS.get(speaker, speaker)
    if "value" in turn:
        message.setdefault("content", turn["value"])
    calls = turn.get("tool_calls") or turn.get(CALLER)
    if speaker == CALLER:
        calls = message.get("content")
        message |= {"role": "assistant", "content": ""}
    if calls:
        message["tool_calls"] = _as_functions(calls, "the tool calls")
    if message["role"] == "tool" and isinstance(message.get("content"), dict):
        message["content"] = as_text(message["content"])
    return message


def _as_functions(value: Any, what: str) -> list[Any]:
    """OpenAI wraps each tool and each call in an object, and LLaMA-Factory does not."""
    given = decoded(value, what)
    items = given if isinstance(given, list) else [given]
    return [
        {"type": "function", "function": item} if isinstance(item, dict) and "function" not in item else item
        for item in items
    ]


def read_tools(value: Any) -> list[Any]:
    return _as_functions(value, "the tools")


def read_history(value: Any) -> list[Message]:
    """Earlier turns: messages, or Alpaca's pairs of a question and its answer."""
    turns = decoded(value, "the history")
    if is_chat(turns):
        return read_chat(turns)
    if not isinstance(turns, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
        raise RequestError("The history must be a list of pairs: a question and its answer.")
    messages = []
    for question, answer in turns:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return messages


def split_off_reply(messages: list[Message]) -> tuple[list[Message], Message | None]:
    """A chat up to the assistant's last turn, and that turn, if the chat ends with it."""
    end = len(messages)
    while end and messages[end - 1]["role"] == "assistant":
        end -= 1
    return messages[:end], first_reply(messages[end:])


def first_reply(messages: list[Message]) -> Message | None:
    """What the assistant says before anyone else speaks, as one message. None if that is nothing."""
    turn = []
    for message in messages:
        if message["role"] != "assistant":
            break
        if message.get("content") or message.get("tool_calls"):
            turn.append(message)
    if not turn:
        return None
    turn = read_messages(turn)
    reply = turn[0] | {"content": "\n".join(message["content"] for message in turn if message["content"])}
    calls = [call for message in turn for call in message.get("tool_calls", ())]
    return reply | {"tool_calls": calls} if calls else reply
