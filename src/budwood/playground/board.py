"""A transcript on the page, with a panel for each side. Every text in it is escaped."""

from html import escape

import gradio as gr

from budwood.playground.parts import Values, hidden_text, note
from budwood.playground.transcript import Answer, State, Transcript

PLACES = ("left", "right")
COPY_ON_CLICK = """
element.addEventListener("click", ({ target }) => {
    if (!target.matches(".copy")) return
    navigator.clipboard.writeText(target.closest(".turn").querySelector(".answer").textContent)
})
"""


class Board:
    def __init__(self, tab: str, empty: Transcript) -> None:
        self._tab = tab
        self.view = gr.HTML(self._draw(empty), js_on_load=COPY_ON_CLICK, apply_default_css=False, elem_classes="board")
        self.memory = hidden_text(empty.model_dump_json())
        self.outputs = [self.view, self.memory]

    def read(self, values: Values) -> Transcript:
        return Transcript.model_validate_json(values[self.memory])

    def show(self, transcript: Transcript) -> Values:
        return {self.view: self._draw(transcript), self.memory: transcript.model_dump_json()}

    def _draw(self, transcript: Transcript) -> str:
        panels = []
        for place, choice in enumerate(transcript.choices):
            turns = "".join(_draw_turn(turn.message, turn.answers[place]) for turn in transcript.turns)
            panels.append(
                f'<section class="panel-of-side" id="{self._tab}-{PLACES[place]}">'
                f"<h2>{escape(choice.scaled_name)}</h2>"
                f'<div class="scroller" role="log" tabindex="0"><div class="turns">{turns}</div></div>'
                "</section>"
            )
        return f'<div class="panels">{"".join(panels)}</div>'


def _draw_turn(message: str, answer: Answer) -> str:
    parts = []
    if message:
        parts.append(f'<div class="asked" dir="auto">{escape(message)}</div>')
    if answer.text:
        parts.append(f'<div class="answer" dir="auto">{escape(answer.text)}</div>')
    is_running = answer.state is State.RUNNING
    notes = "\n".join(answer.notes) or ("Writing…" if is_running else "")
    copy = '<button class="copy">Copy</button>' if answer.text and not is_running else ""
    parts.append(f'<div class="foot">{note(notes, answer.state)}{copy}</div>')
    return f'<div class="turn">{"".join(parts)}</div>'
