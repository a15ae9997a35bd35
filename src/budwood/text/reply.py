"""Splits a chat reply, as it arrives, into thinking, content and tool calls."""

import json
from contextlib import suppress
from typing import Any

from budwood.text.tools import ToolCall, Tools
from budwood.text.transcript import unfinished

THINK, THOUGHT, CALL, CALLED = "<think>", "</think>", "<tool_call>", "</tool_call>"

Part = tuple[str, Any]  # reasoning or content, with its text; or call, with a ToolCall


class ReplyParser:
    def __init__(self, prompt: str, tools: Tools | None) -> None:
        self._tools, self._text, self._strips = tools, "", False
        is_thinking = prompt.rstrip().endswith(THINK) and not (tools and tools.required)  # the template opened it
        self._state = self._thinking if is_thinking else self._start

    def add(self, text: str, last: bool = False) -> list[Part]:
        self._text += text
        parts: list[Part] = []
        while True:  # each state takes what it can, and may name the next
            state = self._state
            self._text = self._text.lstrip() if self._strips else self._text
            self._strips &= not self._text
            parts += state(last)
            if self._state == state:
                return [part for part in parts if part[1]]

    def _start(self, last: bool) -> list[Part]:
        text = self._text.lstrip()
        if text.startswith(THINK):
            self._text, self._state, self._strips = text.removeprefix(THINK), self._thinking, True
        elif self._tools and text.startswith(("{", "[")):
            self._state = self._bare_call
        elif last or not THINK.startswith(text):
            self._state = self._content
        return []

    def _take_until(self, marker: str, last: bool) -> tuple[str, bool]:
        before, found, self._text = self._text.partition(marker)
        if not found and not last:
            ready = len(before) - unfinished(before, [marker])
            before, self._text = before[:ready], before[ready:]
        return before, bool(found)

    def _thinking(self, last: bool) -> list[Part]:
        text, ended = self._take_until(THOUGHT, last)
        if ended:
            self._state, self._strips = self._start, True
        return [("reasoning", text)]

    def _content(self, last: bool) -> list[Part]:
        if not self._tools:
            text, self._text = self._text, ""
            return [("content", text)]
        text, is_call = self._take_until(CALL, last)
        if is_call:
            self._state = self._tagged_call
        return [("content", text)]

    def _calls(self, text: str) -> list[ToolCall]:
        with suppress(ValueError, RecursionError):
            return self._tools.read_calls(json.loads(text)) if self._tools else []
        return []

    def _tagged_call(self, last: bool) -> list[Part]:
        if CALLED not in self._text and not last:
            return []
        text, closing, self._text = self._text.partition(CALLED)
        calls = self._calls(text)
        self._state, self._strips = self._content, bool(calls)
        return [("call", call) for call in calls] or [("content", CALL + text + closing)]

    def _bare_call(self, last: bool) -> list[Part]:
        """A reply that is nothing but JSON may be a call."""
        if not last:
            return []
        calls, self._state = self._calls(self._text), self._content
        self._text = "" if calls else self._text
        return [("call", call) for call in calls]
