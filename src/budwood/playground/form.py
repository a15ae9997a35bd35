"""The tab with a box for each field of the sides' recipes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import gradio as gr
from pydantic import BaseModel

from budwood.api import Input
from budwood.errors import RequestError
from budwood.playground.board import Board
from budwood.playground.parts import Values, hidden_text, set_note
from budwood.playground.sides import Side
from budwood.playground.tabs import Tab
from budwood.playground.transcript import Transcript

MAX_FIELDS = 12
NO_FIELDS = "A form needs a recipe with fields, and this model has none."


class _Memory(BaseModel):
    """Boxes are reused for other fields, so what was typed is kept by the field's name."""

    defaults: dict[str, str] = {}  # of the fields that have a box, in the boxes' order
    typed: dict[str, str] = {}


class FormTab(Tab):
    id = "form"
    title = "Form"

    def _lay_out(self, empty: Transcript) -> None:
        self._hint = gr.HTML(visible=False)
        self._boxes = [gr.Textbox(lines=2, visible=False) for _ in range(MAX_FIELDS)]
        with gr.Row():
            self._add_buttons("Answer")
        self.board = Board(self.id, empty)
        self._memory = hidden_text(_Memory().model_dump_json())
        self.inputs = [*self._boxes, self._memory]
        self.outputs = [*self.inputs, self._hint]

    def _read(self, values: Values) -> tuple[_Memory, dict[str, str]]:
        """The memory, and each box's text by its field."""
        memory = _Memory.model_validate_json(values[self._memory])
        return memory, {name: values[box] or "" for name, box in zip(memory.defaults, self._boxes, strict=False)}

    def input_for(self, side: Side, values: Values, history: list[dict[str, str]]) -> Input:
        recipe = side.finetune.recipe
        if not recipe.fields:
            raise RequestError(NO_FIELDS)
        _, texts = self._read(values)
        if missing := [name for name in recipe.required_fields if not texts.get(name, "").strip()]:
            raise RequestError(f"Fill in {', '.join(missing)}.")
        return {name: _value_of(texts[name], default) for name, default in recipe.fields.items() if name in texts}

    def show(self, sides: Sequence[Side], values: Values) -> Values:
        fields = _fields_of(sides)
        names = list(fields)[:MAX_FIELDS]
        shown = {box: gr.update(visible=False) for box in self._boxes}
        for box, name in zip(self._boxes, names, strict=False):
            shown[box] = gr.update(visible=True, label=f"{name} (required)" if fields[name] is None else name)
        shown[self._hint] = set_note(_hint(list(fields)))

        memory, texts = self._read(values)
        defaults = {name: _text_of(fields[name]) for name in names}
        if list(defaults.items()) == list(memory.defaults.items()):
            return shown  # which leaves alone what is being typed meanwhile
        typed = {name: text for name, text in (memory.typed | texts).items() if text != memory.defaults.get(name)}
        for box, name in zip(self._boxes, names, strict=False):
            shown[box]["value"] = typed.get(name, defaults[name])
        return shown | {self._memory: _Memory(defaults=defaults, typed=typed).model_dump_json()}


def _fields_of(sides: Sequence[Side]) -> dict[str, Any]:
    """Each one's default. Those that a side requires come first, with None."""
    recipes = [side.finetune.recipe for side in sides]
    fields: dict[str, Any] = {name: None for recipe in recipes for name in recipe.required_fields}
    for recipe in recipes:
        for name, default in recipe.fields.items():
            fields.setdefault(name, default)
    return fields


def _hint(names: Sequence[str]) -> str:
    if len(names) > MAX_FIELDS:
        return f"There is no room for {', '.join(names[MAX_FIELDS:])}."
    return "" if names else NO_FIELDS


def _text_of(default: Any) -> str:
    if default is None or isinstance(default, str):
        return default or ""
    return json.dumps(default, ensure_ascii=False, default=str)


def _value_of(text: str, default: Any) -> Any:
    """A field whose default is a number, a switch or a list is typed as JSON."""
    if default is not None and not isinstance(default, str):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text
