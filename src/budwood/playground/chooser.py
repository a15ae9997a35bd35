"""Each side's model and strength."""

from collections.abc import Sequence

import gradio as gr

from budwood.api import Model
from budwood.playground.parts import Values, set_note
from budwood.playground.sides import Choice, Side, writer_names

LABELS = ("Model", "Compare with")
NOBODY = "Nothing"
MAX_STRENGTH = 2  # either way. A stronger one can be typed, as a blend's name.


def first_names(model: Model) -> list[str]:
    """The fine-tune and its base, as far as they write."""
    writers = writer_names(model)
    names = writers[:1] or [model.name]
    base = model.base.finetune.name
    return [*names, base] if base in writers and base not in names else names


class Chooser:
    def __init__(self, model: Model, names: Sequence[str]) -> None:
        self._model = model
        self.menus: list[gr.Dropdown] = []
        self.strengths: list[gr.Slider] = []
        with gr.Row(elem_id="chooser"):
            for label, name in zip(LABELS, [*names, NOBODY], strict=False):
                with gr.Column(min_width=280):
                    self._add_side(label, name)
        self._problem = gr.HTML(visible=False, elem_id="problem")
        self.changes = [menu.change for menu in self.menus]
        self.inputs = [*self.menus, *self.strengths]
        self.outputs = [*self.strengths, self._problem]

    def _add_side(self, label: str, name: str) -> None:
        # It takes any name, since adapters come and go while the page is open, and a blend is a name too.
        self.menus.append(gr.Dropdown([name], value=name, label=label, allow_custom_value=True))
        self.strengths.append(
            gr.Slider(-MAX_STRENGTH, MAX_STRENGTH, 1, step=0.05, label="Strength", elem_classes="strength")
        )

    def names(self, values: Values) -> list[str]:
        left, right = ((values[menu] or "").strip() for menu in self.menus)
        return [left] if right in ("", NOBODY) else [left, right]

    def choices(self, values: Values) -> list[Choice]:
        strengths = (values[slider] for slider in self.strengths)
        return [Choice(name, strength) for name, strength in zip(self.names(values), strengths, strict=False)]

    def list_names(self) -> Values:
        names = writer_names(self._model)
        left, right = self.menus
        return {left: gr.update(choices=names), right: gr.update(choices=[NOBODY, *names])}

    def show(self, sides: Sequence[Side], problem: str = "") -> Values:
        shown = {slider: gr.update(interactive=False, value=1) for slider in self.strengths}
        for slider, side in zip(self.strengths, sides, strict=False):
            if side.has_strength:
                shown[slider] = gr.update(interactive=True)
        return shown | {self._problem: set_note(problem, "failed")}
