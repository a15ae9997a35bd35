"""Splits a reply, as it arrives, into thinking, content and calls. transformers' parser finds where each begins."""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import regex

from budwood.text.messages import REASONING_FIELDS
from budwood.text.replies import values
from budwood.text.replies.calls import CallReader, calls_in, whole_call
from budwood.text.replies.formats import CALLS_FIELD, OBJECTS
from budwood.text.replies.markers import DEFUSER
from budwood.text.replies.parts import Part, TextPart
from budwood.text.replies.plan import ReplyPlan
from budwood.text.replies.tidying import Tidier

if TYPE_CHECKING:
    from transformers.utils.chat_parsing import ResponseParser

_BARE_CALL = regex.compile(r'\s*\[?\s*\{\s*"(?:name|type|arguments|parameters)"')


def parser_class() -> "type[ResponseParser]":
    """The import takes about a second, which a reply with no parts is spared."""
    from transformers.utils.chat_parsing import ResponseParser

    return ResponseParser


def _undefused(text: str) -> str:
    return text.replace(DEFUSER, "")


class ReplyReader:
    """Joined, the parts are the same however the text was split into tokens."""

    def __init__(self, plan: ReplyPlan, keeps_markers: bool = False) -> None:
        """With `keeps_markers`, those that mean nothing where they stand are left in the text."""
        self._plan = plan
        self._format = plan.markers.format
        self._keeps_markers = keeps_markers
        self._tidier = Tidier(plan)
        self._ordinary_end = ""  # of the text since the last real marker
        self._unsettled = ""  # what the parser was given, and has not given back as text or as a call
        self._calls: CallReader | None = None
        self._content_start: str | None = "" if plan.tools else None  # until it is clear whether it is a call

        if self._format.own_template:
            self._start_parser(plan.prompt if plan.thought else "")
        else:
            self._start_parser(self._format.thinking.opening if plan.starts_in_thought else "")
        if any(event["field"] in REASONING_FIELDS for event in self._parser.initial_events):
            self._tidier.add([TextPart("reasoning", "")])

    def _start_parser(self, prefix: str) -> None:
        tools = self._plan.tools
        template = self._format.response_template(with_calls=tools is not None)
        self._parser = parser_class()(template, prefix=prefix, tools=tools.definitions if tools else None)

    def add(self, text: str, token: int | None = None) -> list[Part]:
        """`text` is what `token` made ready."""
        marker = self._plan.markers.texts.get(token, "") if token is not None else ""
        if not text.endswith(marker):
            marker = ""
        ordinary = self._defused(text.removesuffix(marker))
        if marker:
            self._ordinary_end = ""
        parts = []
        # A tag that closes calls may be ordinary text, and then it may stand in an argument too.
        closing = self._format.calls.closing
        for stretch in re.split("(?=>)", ordinary) if self._plan.tools else [ordinary]:
            if (
                self._calls
                and self._calls.is_in_string
                and closing
                and (self._unsettled + stretch[:1]).endswith(closing)
            ):
                stretch = DEFUSER + stretch
            parts += self._feed(stretch)
        return self._tidier.add(parts + self._feed(marker))

    def _feed(self, text: str) -> list[Part]:
        self._unsettled += text
        try:
            events = self._parser.feed(text) if text else []
        except (ValueError, KeyError, RecursionError):
            return self._give_up()
        return [part for event in events for part in self._parts(event)]

    def close(self, is_cut: bool) -> list[Part]:
        """Of a reply that `is_cut` short, what may be the beginning of a call is left out."""
        parts: list[Part] = []
        if not (is_cut and self._plan.tools):
            try:
                _, events = self._parser.finalize()
            except (ValueError, KeyError, RecursionError):
                parts = self._give_up()
            else:
                parts = [part for event in events for part in self._parts(event)] + self._end_calls()
        elif self._calls and self._calls.has_lost_track and not (self._calls.is_marked or self._calls.has_found_call):
            parts = self._end_calls()
        return self._tidier.add(parts) + self._tidier.close()

    def _give_up(self) -> list[Part]:
        """The tokenizer's own template could not read a part, so that is content."""
        parts = [*self._end_calls(), TextPart("content", _undefused(self._unsettled))]
        self._unsettled = ""
        self._start_parser("")
        return parts

    def _defused(self, text: str) -> str:
        """With a mark before the last character of each marker that it completes."""
        markers = self._plan.markers
        if not markers.texts:
            return text
        known = len(self._ordinary_end)
        joined = self._ordinary_end + text
        self._ordinary_end = joined[-markers.longest :]
        ends = [found.end() - known for found in markers.pattern.finditer(joined) if found.end() > known]
        for end in reversed(ends):
            text = text[: end - 1] + DEFUSER + text[end - 1 :]
        return text

    def _clean(self, text: str) -> str:
        return _undefused(text if self._keeps_markers else self._plan.markers.pattern.sub("", text))

    def _parts(self, event: Mapping[str, Any]) -> list[Part]:
        if event["field"] == CALLS_FIELD:
            return self._own_call_parts(event) if self._format.own_template else self._call_parts(event)
        if event["type"] != "region_chunk":
            return [TextPart("reasoning", "")] if event["field"] in REASONING_FIELDS else []
        _, _, self._unsettled = self._unsettled.partition(event["text"])
        if event["field"] in REASONING_FIELDS:
            return [TextPart("reasoning", self._clean(event["text"]))]
        return self._content_parts(event["text"])

    def _content_parts(self, text: str) -> list[Part]:
        """In any format, a reply that begins as a call's JSON may be one."""
        tools = self._plan.tools
        if tools and self._content_start is not None:
            text = self._content_start + text
            found = _BARE_CALL.match(text, partial=True)
            self._content_start = text if found and found.partial else None
            if self._content_start is not None:
                return []
            if found:
                self._calls = CallReader(OBJECTS, tools, _undefused, is_marked=False)
        if self._calls:
            return self._calls.add(text)
        return [TextPart("content", self._clean(text))]

    def _end_calls(self) -> list[Part]:
        parts: list[Part] = [TextPart("content", self._content_start or "")]
        self._content_start = None
        if self._calls:
            parts += self._calls.close()
            self._calls = None
        return [part._replace(text=self._clean(part.text)) if isinstance(part, TextPart) else part for part in parts]

    def _call_parts(self, event: Mapping[str, Any]) -> list[Part]:
        assert self._plan.tools
        if event["type"] == "region_open":
            parts = self._end_calls()
            self._calls = CallReader(self._format.calls, self._plan.tools, _undefused, is_marked=True)
            return parts
        assert self._calls
        if event["type"] == "region_chunk":
            return self._calls.add(event["text"])
        calls = self._calls
        parts = self._end_calls()
        written = self._settle_calls(self._format.calls.closing)
        if calls.has_found_call:
            return parts
        return [TextPart("content", _undefused(written))]

    def _own_call_parts(self, event: Mapping[str, Any]) -> list[Part]:
        """The tokenizer's own template reads a call only once it is whole."""
        assert self._plan.tools
        if event["type"] != "region_close":
            return self._end_calls()
        calls = calls_in(values.value_of(_undefused(json.dumps(event["value"], ensure_ascii=False))), self._plan.tools)
        written = self._settle_calls("")
        return [part for call in calls for part in whole_call(call)] or [TextPart("content", _undefused(written))]

    def _settle_calls(self, closing: str) -> str:
        """Gives the calls that have just ended as they were written, with their tags."""
        written, found, self._unsettled = self._unsettled.partition(closing) if closing else (self._unsettled, "", "")
        return written + found
