"""Chat messages to the text of a prompt."""

import secrets
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from budwood.errors import RequestError
from budwood.text import rewrites
from budwood.text.chat_template import PROBE, QUESTION, ChatTemplate
from budwood.text.codec import Codec
from budwood.text.fitting import find_fitting
from budwood.text.messages import Message
from budwood.text.replies.formats import ReplyFormat
from budwood.text.replies.markers import Markers
from budwood.text.tool_listing import ToolListing, list_tools

_CUT = f"cut{secrets.token_hex(8)}"  # marks the end of a message that is to be continued


class ChatFormat:
    def __init__(
        self, templates: Mapping[str, str], codec: Codec, response_template: Mapping[str, Any] | None = None
    ) -> None:
        self.templates = templates
        self._codec = codec
        self._response_template = response_template
        self.default = ChatTemplate(templates.get("default", ""), codec.special_tokens)
        self._for_tools = self.default
        if "tool_use" in templates:
            self._for_tools = ChatTemplate(templates["tool_use"], codec.special_tokens)

    @cached_property
    def markers(self) -> Markers:
        """With the format of its replies. The template decides that, since fine-tunes change templates."""
        source = "".join(self.templates.values())
        return Markers(self._codec, ReplyFormat.choose(source, self._for_tools.probed, self._response_template))

    @cached_property
    def can_think(self) -> bool:
        opening = self.markers.format.thinking.opening.strip()
        is_known = opening in self.default.source or self._codec.tokenizer.token_to_id(opening) is not None
        return is_known or bool(self.default.thinking_switches) or self.default.takes_effort

    def render(
        self, messages: list[Message], tools: list[Any] | None, variables: Mapping[str, Any], continues: bool = False
    ) -> str:
        """With `continues`, the text ends within the last message."""
        if "default" not in self.templates:
            raise RequestError("This model has no chat template. Send plain text, or give it a recipe.", "messages")
        template = self._for_tools if tools else self.default
        reply_format = self.markers.format
        listing = list_tools(template, reply_format.calls, tools, variables) if tools else ToolListing()
        variables = {**variables, "tools": listing.variable}
        if continues:
            variables["add_generation_prompt"] = False
            messages = [*messages[:-1], _marked_for_cut(messages[-1])]

        messages = listing.added_to(messages)
        if any(message["role"] not in ("system", "user") for message in messages):
            messages = rewrites.results_in_order(rewrites.with_ids(messages, template.takes_only_short_ids))
            messages = rewrites.reasoning_under(template.reasoning_field, reply_format.thinking, messages)
        text = find_fitting(template, reply_format.calls, messages, variables).render(template, messages, variables)
        return _cut(text) if continues else text

    def end_ids(self) -> set[int]:
        """The control token that the template puts right after an assistant's text, and those that end calls."""
        answer = {"role": "assistant", "content": PROBE}
        _, _, after = self.default.attempt([QUESTION, answer], add_generation_prompt=False).partition(PROBE)
        following = self._codec.encode(after.lstrip())[:1]
        return {token for token in following if token in self._codec.controls} | self.markers.end_ids


def _marked_for_cut(message: Message) -> Message:
    if "tool_calls" in message:
        raise RequestError("A message with tool calls cannot be continued.", "continue_final_message")
    return message | {"content": f"{message['content']}{_CUT} "}


def _cut(text: str) -> str:
    """A template that strips a message would strip the space after the mark, and then the space before it goes too."""
    before, found, after = text.rpartition(_CUT)
    if not found:
        raise RequestError("The chat template changes the last message, so it cannot be continued.", "messages")
    return before if after.startswith(" ") else before.rstrip()
