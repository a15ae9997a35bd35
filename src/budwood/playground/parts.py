"""What the parts of the page share."""

import html
from typing import Any

import gradio as gr

Values = dict[gr.components.Component, Any]  # what components hold, or are to show
QUIET = {"show_progress": "hidden", "api_visibility": "private"}  # for every event


def note(text: str, style: str = "") -> str:
    return f'<p class="note {style}">{html.escape(text)}</p>' if text else ""


def hidden_text(text: str) -> gr.Textbox:
    """For what the browser is to remember. Gradio's `State` is on the server, and is lost with it."""
    return gr.Textbox(text, visible="hidden", max_lines=1, container=False)


def set_note(text: str, style: str = "") -> dict[str, Any]:
    """An update for a line that takes no room while it is empty."""
    return gr.update(value=note(text, style), visible=bool(text))
