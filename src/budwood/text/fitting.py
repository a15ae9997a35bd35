"""Renders a conversation so that nothing in it vanishes.

Templates refuse some messages, and drop others in silence. So a copy of the conversation, with a number in place of
each text, is rewritten in ever plainer ways, until the template shows every number.
"""

import re
import secrets
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from budwood.errors import RequestError
from budwood.text import rewrites
from budwood.text.chat_template import ChatTemplate
from budwood.text.messages import REASONING_FIELDS, Message
from budwood.text.replies.formats import Calls
from budwood.text.rewrites import Rewrite

_SLOT = f"slot{secrets.token_hex(8)}"  # with a number, it goes before the name of a call whose content is put in later
_NUMBER = re.compile(r"31415(\d{6})")


class Fitting(NamedTuple):
    steps: tuple[Rewrite, ...] = ()
    puts_content_before: str = ""  # a marker of calls, where the template has no place for what is said beside them

    def render(self, template: ChatTemplate, messages: list[Message], variables: Mapping[str, Any]) -> str:
        return self.render_rewritten(template, self.rewritten(messages), variables)

    def rewritten(self, messages: list[Message]) -> list[Message]:
        for step in self.steps:
            messages = step(messages)
        return messages

    def render_rewritten(self, template: ChatTemplate, messages: list[Message], variables: Mapping[str, Any]) -> str:
        if not self.puts_content_before:
            return template.render(messages, variables)
        text = template.render([_with_slot(message, place) for place, message in enumerate(messages)], variables)
        # An older format has a little JSON between the marker and the name.
        slots = re.compile(f"({re.escape(self.puts_content_before)}.{{0,16}}?){_SLOT}(\\d+)_")
        return slots.sub(lambda found: messages[int(found[2])]["content"] + found[1], text)


def _with_slot(message: Message, place: int) -> Message:
    if "tool_calls" not in message:
        return message
    first, *others = message["tool_calls"]
    function = first["function"] | {"name": f"{_SLOT}{place}_{first['function']['name']}"}
    return message | {"content": "", "tool_calls": [first | {"function": function}, *others]}


def _fittings(calls: Calls) -> Iterator[Fitting]:
    """The least change first."""
    as_content = partial(rewrites.calls_as_content, calls)
    for_calls = (
        Fitting(),
        Fitting((rewrites.one_call_each,)),
        Fitting(puts_content_before=calls.trigger if calls.trigger.startswith("[") else ""),
        Fitting((rewrites.content_apart, rewrites.one_call_each)),
        Fitting((as_content,)),
        Fitting((as_content, rewrites.results_from_user)),
    )
    for fitting in for_calls:
        for for_roles in (rewrites.unchanged, rewrites.alternating, rewrites.system_from_user):
            yield fitting._replace(steps=(*fitting.steps, for_roles))


def _numbered(messages: list[Message]) -> tuple[list[Message], dict[str, int]]:
    """The copy, and the place of each number's message."""
    numbers = count()
    places = {}

    def number(place: int) -> str:
        digits = f"{next(numbers):06}"
        places[digits] = place
        return f"31415{digits}"

    copies = []
    for place, message in enumerate(messages):
        copy = message | {name: "x" for name in REASONING_FIELDS if name in message}
        if message["content"]:
            copy["content"] = number(place)
        if "tools" in message and message["role"] == "system":
            copy["tools"] = number(place)
        if "tool_calls" in message:
            copy["tool_calls"] = [
                call | {"function": {"name": f"f{number(place)}", "arguments": {"key": number(place)}}}
                for call in message["tool_calls"]
            ]
        copies.append(copy)
    return copies, places


def find_fitting(
    template: ChatTemplate, calls: Calls, messages: list[Message], variables: Mapping[str, Any]
) -> Fitting:
    numbered, places = _numbered(messages)
    tried = []
    lost_place = None
    for fitting in _fittings(calls):
        attempt = fitting.rewritten(numbered), fitting.puts_content_before
        if attempt in tried:
            continue
        tried.append(attempt)
        try:
            text = fitting.render_rewritten(template, attempt[0], variables)
        except RequestError:
            continue
        lost = places.keys() - set(_NUMBER.findall(text))
        if not lost and _SLOT not in text:
            return fitting
        lost_place = places[min(lost)] if lost else lost_place
    if lost_place is None:
        return Fitting()  # the template's own error will say why, unless it was the numbers that it refused
    role = messages[lost_place]["role"]
    raise RequestError(
        f"The chat template would leave out a {role} message, in any form that we can give it.", "messages"
    )
