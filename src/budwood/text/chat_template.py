"""One chat template, and what it does with each thing that a client may send. That is found out by rendering."""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from budwood.errors import RequestError
from budwood.text import rewrites
from budwood.text.messages import REASONING_FIELDS, Message
from budwood.text.replies.formats import PROBE_CALL
from budwood.text.templates import CHAT, render

PROBE = "2718281828"  # text to look for in what a template renders
QUESTION = {"role": "user", "content": "Hello"}
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": PROBE_CALL.name,
        "description": "",
        "parameters": {"type": "object", "properties": {"probe_key": {"type": "string", "description": ""}}},
    },
}
THINKING_SWITCHES = ("enable_thinking", "thinking")


def _round(call_id: str, **more: str) -> list[Message]:
    """A question, and the probe's call."""
    call = {"id": call_id, "type": "function", "function": PROBE_CALL._asdict()}
    return [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call], **more}]


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        self._special_tokens = special_tokens

    def render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        if any("tool_calls" in message for message in messages) and self._takes_arguments_as_text:
            messages = rewrites.arguments_as_text(messages)
        if self._takes_parts:
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        return self._render(messages, variables)

    def _render(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        defaults = {"add_generation_prompt": True, "documents": None, "tools": None}
        return render(CHAT, self.source, {**defaults, **variables, **self._special_tokens, "messages": messages})

    def attempt(self, messages: list[Message], **variables: Any) -> str:
        """Empty if the template refuses."""
        with suppress(RequestError):
            return self.render(messages, variables)
        return ""

    def _shows(self, text: str, messages: list[Message]) -> bool:
        with suppress(RequestError):
            return text in self._render(messages, {})
        return False

    @cached_property
    def _takes_parts(self) -> bool:
        """Some templates show content only if it is a list of parts."""
        as_text = QUESTION | {"content": PROBE}
        as_parts: Message = {"role": "user", "content": [{"type": "text", "text": PROBE}]}
        return not self._shows(PROBE, [as_text]) and self._shows(PROBE, [as_parts])

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        messages = _round("a" * rewrites.ID_LENGTH)
        as_json = json.dumps(PROBE_CALL.arguments)
        shows_object = self._shows("slash", messages) and not self._shows(repr(PROBE_CALL.arguments), messages)
        return not shows_object and self._shows(as_json, rewrites.arguments_as_text(messages))

    @cached_property
    def takes_only_short_ids(self) -> bool:
        return bool(self.attempt(_round("a" * rewrites.ID_LENGTH))) and not self.attempt(_round("call_1"))

    @cached_property
    def reasoning_field(self) -> str | None:
        """The name under which it shows the thinking behind a call."""
        rounds = {name: _round("a" * rewrites.ID_LENGTH, **{name: PROBE}) for name in REASONING_FIELDS}
        return next((name for name, messages in rounds.items() if PROBE in self.attempt(messages)), None)

    @cached_property
    def lists_tools(self) -> bool:
        return PROBE_CALL.name in self.attempt([QUESTION], tools=[PROBE_TOOL])

    @cached_property
    def with_tools_in_system(self) -> str:
        """Empty unless it takes tools as a field of the system message, as Phi-4's does."""
        text = self.attempt([{"role": "system", "content": "", "tools": PROBE}, QUESTION])
        return text if PROBE in text else ""

    @cached_property
    def probed(self) -> str:
        """All that it makes of tools and of a call."""
        messages = _round("a" * rewrites.ID_LENGTH)
        return self.with_tools_in_system + (self.attempt(messages, tools=[PROBE_TOOL]) or self.attempt(messages))

    def heeds(self, variable: str, one: object, other: object) -> bool:
        """Whether the variable's two values give different prompts."""
        return self.attempt([QUESTION], **{variable: one}) != self.attempt([QUESTION], **{variable: other})

    @cached_property
    def takes_effort(self) -> bool:
        return self.heeds("reasoning_effort", "low", "high")

    @cached_property
    def thinking_switches(self) -> list[str]:
        return [name for name in THINKING_SWITCHES if self.heeds(name, True, False)]
