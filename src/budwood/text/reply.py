"""Splits a chat reply, as it arrives, into thinking, content and tool calls."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from budwood.errors import RequestError
from budwood.text.tools import ToolCall, Tools

THINKING_START, THINKING_END = "<think>", "</think>"
CALL_START, CALL_END = "<tool_call>", "</tool_call>"


class TextPart(NamedTuple):
    kind: Literal["reasoning", "content"]
    text: str


Part = TextPart | ToolCall


class ReplyParser:
    """Each state is a method that takes what it can of the unread text, and may name the next state."""

    def __init__(self, prompt: str, tools: Tools | None, bad_words: Sequence[str] = ()) -> None:
        self._tools = tools
        self._bad_words = bad_words
        self._longest_bad_word = max(map(len, bad_words), default=0)
        self._given = {"reasoning": "", "content": ""}  # the end of each, for the bans
        self._unread = ""
        self._skips_space = False
        is_thinking = prompt.rstrip().endswith(THINKING_START) and not (tools and tools.required)
        self._state: Callable[[bool], list[Part]] = self._thinking if is_thinking else self._start

    def add(self, text: str, last: bool = False) -> list[Part]:
        self._unread += text
        parts: list[Part] = []
        previous_state = None
        while self._state != previous_state:
            previous_state = self._state
            if self._skips_space:
                self._unread = self._unread.lstrip()
                self._skips_space = not self._unread
            parts += self._state(last)
        parts = [part for part in parts if isinstance(part, ToolCall) or part.text]
        if self._bad_words:
            for part in parts:
                self._check_bans(part)
        return parts

    def _check_bans(self, part: Part) -> None:
        """The bans held on what the model wrote. Decoding a call, or joining the text around one, may undo that."""
        if isinstance(part, ToolCall):
            texts = part.texts()
        else:
            texts = [self._given[part.kind] + part.text]
            self._given[part.kind] = texts[0][-self._longest_bad_word :]
        if any(word in text for text in texts for word in self._bad_words):
            raise RequestError("Once decoded, the reply holds banned text, so it is withheld.", "bad_words")

    def _start(self, last: bool) -> list[Part]:
        text = self._unread.lstrip()
        if text.startswith(THINKING_START):
            self._unread = text.removeprefix(THINKING_START)
            self._skips_space = True
            self._state = self._thinking
        elif self._tools and text.startswith(("{", "[")):
            self._state = self._bare_call
        elif last or not THINKING_START.startswith(text):
            self._state = self._content
        return []

    def _take_until(self, marker: str, last: bool) -> tuple[str, bool]:
        """The text before the marker, and whether it came. What may be its beginning stays unread."""
        before, found, self._unread = self._unread.partition(marker)
        if not found and not last:
            begun = next((length for length in range(len(marker) - 1, 0, -1) if before.endswith(marker[:length])), 0)
            self._unread = before[len(before) - begun :]
            before = before[: len(before) - begun]
        return before, bool(found)

    def _thinking(self, last: bool) -> list[Part]:
        text, has_ended = self._take_until(THINKING_END, last)
        if has_ended:
            self._skips_space = True
            self._state = self._start
        return [TextPart("reasoning", text)]

    def _content(self, last: bool) -> list[Part]:
        if not self._tools:
            text = self._unread
            self._unread = ""
            return [TextPart("content", text)]
        text, is_call_next = self._take_until(CALL_START, last)
        if is_call_next:
            self._state = self._tagged_call
        return [TextPart("content", text)]

    def _calls_in(self, text: str) -> list[Part]:
        with suppress(ValueError, RecursionError):
            return [*self._tools.read_calls(json.loads(text))] if self._tools else []
        return []

    def _tagged_call(self, last: bool) -> list[Part]:
        if CALL_END not in self._unread and not last:
            return []
        text, closing, self._unread = self._unread.partition(CALL_END)
        calls = self._calls_in(text)
        self._skips_space = bool(calls)
        self._state = self._content
        return calls or [TextPart("content", CALL_START + text + closing)]

    def _bare_call(self, last: bool) -> list[Part]:
        """A reply that is nothing but JSON may be a call."""
        if not last:
            return []
        calls = self._calls_in(self._unread)
        if calls:
            self._unread = ""
        self._state = self._content
        return calls
