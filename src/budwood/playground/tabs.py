"""The ways to ask: what each tab has on the page, and the input that it makes for a side."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import gradio as gr

from budwood.api import Input
from budwood.playground.board import Board
from budwood.playground.parts import QUIET, Values, set_note
from budwood.playground.sides import Side
from budwood.playground.transcript import Transcript

ONE_MESSAGE = "This recipe has room for one message, so each is answered by itself. This is no conversation."
GIVE_BACK = "(typed, transcript) => typed || JSON.parse(transcript).unanswered_message"


class Tab(ABC):
    id: ClassVar[str]
    title: ClassVar[str]
    options: ClassVar[dict[str, Any]] = {}  # of its requests

    board: Board
    inputs: list[gr.Textbox]
    triggers: list[Callable[..., Any]]  # the events that send
    stop: gr.Button

    def __init__(self, empty: Transcript) -> None:
        with gr.Tab(self.title, id=self.id, elem_id=self.id, render_children=True):
            self._lay_out(empty)

    @abstractmethod
    def _lay_out(self, empty: Transcript) -> None: ...

    @abstractmethod
    def input_for(self, side: Side, values: Values, history: list[dict[str, str]]) -> Input: ...

    def message_in(self, values: Values) -> str:
        """What is shown above the answers."""
        return ""

    def is_blank(self, values: Values) -> bool:
        """Whether there is nothing to send."""
        return False

    def emptied(self) -> Values:
        """What sending takes out of the boxes."""
        return {}

    def converses(self, sides: Sequence[Side]) -> bool:
        """Whether earlier turns stay, on the page and in the prompt."""
        return False

    def _add_buttons(self, action: str) -> None:
        self.triggers = [gr.Button(action, variant="primary", min_width=80).click]
        self.stop = gr.Button("Stop", min_width=80)


class ChatTab(Tab):
    id = "chat"
    title = "Chat"

    def _lay_out(self, empty: Transcript) -> None:
        self.hint = gr.HTML(visible=False)
        self.board = Board(self.id, empty)
        self._message = gr.Textbox(
            label="Message",
            placeholder="Type a message and press Enter",
            show_label=False,
            container=False,
            max_lines=5,
        )
        with gr.Row():
            self._add_buttons("Send")
            self.clear = gr.Button("Clear", min_width=80)
        self.triggers.append(self._message.submit)
        self.inputs = [self._message]

    def input_for(self, side: Side, values: Values, history: list[dict[str, str]]) -> Input:
        typed = self.message_in(values)
        rules = side.finetune.recipe.prompt
        if rules.string and not rules.messages:  # as a message, it would bypass the recipe's format
            return typed
        return [*history, {"role": "user", "content": typed}]

    def message_in(self, values: Values) -> str:
        return values[self._message] or ""

    def is_blank(self, values: Values) -> bool:
        return not self.message_in(values).strip()

    def emptied(self) -> Values:
        return {self._message: ""}

    def give_back_after(self, event: gr.events.Dependency) -> None:
        """A message that got no answer returns to the box, unless the next is being typed there."""
        event.then(None, [self._message, self.board.memory], self._message, js=GIVE_BACK, **QUIET)

    def converses(self, sides: Sequence[Side]) -> bool:
        return not any(side.takes_one_message for side in sides)

    def show(self, sides: Sequence[Side]) -> Values:
        return {self.hint: set_note("" if self.converses(sides) else ONE_MESSAGE)}


class RawTab(Tab):
    id = "raw"
    title = "Raw completion"
    options: ClassVar[dict[str, Any]] = {"raw": True}

    def _lay_out(self, empty: Transcript) -> None:
        self._text = gr.Textbox(label="Raw prompt", lines=3, placeholder="It is continued as it is, with no template.")
        with gr.Row():
            self._add_buttons("Continue")
        self.board = Board(self.id, empty)
        self.inputs = [self._text]

    def input_for(self, side: Side, values: Values, history: list[dict[str, str]]) -> Input:
        return values[self._text] or ""
