"""The left side's exact prompt, and its request as code."""

import gradio as gr

from budwood.api import Model
from budwood.playground.comparison import Question
from budwood.playground.curl_snippet import as_curl
from budwood.playground.parts import Values
from budwood.playground.python_snippet import as_python

LABELS = {"prompt": "Exact prompt", "curl": "curl", "python": "Python"}


class Details:
    def __init__(self, model: Model, needs_key: bool) -> None:
        self._model = model
        self._needs_key = needs_key
        with gr.Accordion("The exact prompt, and this request as code", open=False):
            self.outputs = [
                gr.Textbox(label=label, elem_id=name, elem_classes="code", interactive=False, buttons=["copy"])
                for name, label in LABELS.items()
            ]
        self.blank: Values = dict.fromkeys(self.outputs, "")

    def show(self, question: Question, request: gr.Request) -> Values:
        url = request.headers.get("origin") or f"http://{request.headers['host']}"
        prompt, curl, python = self.outputs
        return {
            prompt: question.request.prompt.text,
            curl: as_curl(self._model, question, url, self._needs_key),
            python: as_python(self._model, question),
        }
