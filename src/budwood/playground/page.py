"""The page: where its parts are, and what each event does to them."""

from collections.abc import Sequence

import gradio as gr

from budwood import __version__
from budwood.api import Model
from budwood.errors import BudwoodError
from budwood.playground import tab_storage
from budwood.playground.chooser import Chooser, first_names
from budwood.playground.details import Details
from budwood.playground.form import FormTab
from budwood.playground.parts import QUIET, Values, note
from budwood.playground.sending import Sender
from budwood.playground.sides import Choice, Side, find_sides
from budwood.playground.sliders import Sliders
from budwood.playground.tabs import ChatTab, RawTab, Tab
from budwood.playground.transcript import Transcript
from budwood.playground.visit import Visit

IN_TURN = {"trigger_mode": "always_last"}  # an event that is still running comes again, with the values of that time


class Page:
    def __init__(self, model: Model, needs_key: bool) -> None:
        self._model = model
        names = first_names(model)
        sides, _ = self._look_up(names)
        first = sides[0].finetune if sides else model.adapters.main
        first_tab = "form" if first.recipe.fields else "chat" if first.chats else "raw"
        self._empty = Transcript(choices=list(map(Choice, names)))

        with gr.Blocks(title="budwood", analytics_enabled=False, fill_width=True) as self.blocks:
            self._visit = gr.State(Visit())
            gr.HTML("<h1>budwood</h1>" + note(f"{model.base.finetune.name} · {model.quantize} · {model.base.device}"))
            with gr.Row():
                with gr.Column(scale=4, min_width=280):
                    self._chooser = Chooser(model, names)
                    with gr.Tabs(selected=first_tab):
                        self._chat = ChatTab(self._empty)
                        raw = RawTab(self._empty)
                        self._form = FormTab(self._empty)
                    self._details = Details(model, needs_key)
                with gr.Column(scale=1, min_width=240):
                    self._sliders = Sliders(first, model.context)
            self._tabs: list[Tab] = [self._chat, raw, self._form]
            self._memories = [tab.board.memory for tab in self._tabs]
            self._boards = [part for tab in self._tabs for part in tab.board.outputs]
            self._connect_sending()
            self._connect_clearing()
            self._connect_choices(self._connect_restoring())

    def _connect_sending(self) -> None:
        for tab in self._tabs:
            sender = Sender(self._model, tab, self._visit, self._chooser, self._sliders, self._details)
            sent = gr.on(tab.triggers, sender.send, sender.inputs, sender.outputs, **IN_TURN, **QUIET)
            if tab is self._chat:
                self._chat.give_back_after(sent)
        gr.on([tab.stop.click for tab in self._tabs], self._stop, self._visit, **QUIET)

    def _connect_clearing(self) -> None:
        inputs = {self._visit, *self._chooser.menus, *self._memories}
        outputs = [*self._boards, *self._details.outputs]
        self._chat.clear.click(self._clear_chat, inputs, outputs, **QUIET)
        gr.on(self._chooser.changes, self._clear_other_models, inputs, outputs, **IN_TURN, **QUIET)

    def _connect_restoring(self) -> gr.events.Dependency:
        typed = [box for tab in self._tabs for box in tab.inputs]
        kept = [*self._chooser.inputs, *self._sliders.inputs, *typed, *self._memories, *self._details.outputs]
        key = f"budwood {__version__} {self._model.name} {self._model.context}"
        restored = tab_storage.keep(self.blocks, kept, key)
        self._chat.give_back_after(restored.then(self._redraw, set(self._memories), self._boards, **QUIET))
        return restored

    def _connect_choices(self, restored: gr.events.Dependency) -> None:
        chooser = self._chooser
        inputs = {*chooser.menus, *self._form.inputs}
        outputs = [*chooser.outputs, *self._form.outputs, self._chat.hint]
        restored.then(chooser.list_names, None, chooser.menus, **QUIET)
        restored.then(self._fit_to_models, inputs, outputs, **QUIET)
        gr.on(chooser.changes, self._fit_to_models, inputs, outputs, **IN_TURN, **QUIET)
        self._sliders.use_own.click(self._own_settings, set(chooser.menus), self._sliders.outputs, **QUIET)

    # Those that touch the visit are async, so that they run on the event loop, as the senders do.

    async def _stop(self, visit: Visit) -> None:
        visit.stop_count += 1

    async def _clear_chat(self, values: Values) -> Values:
        return self._clear(self._chat, values)

    async def _clear_other_models(self, values: Values) -> Values:
        """A reload also changes the menus, but to the models of the transcripts that it restores."""
        names = self._chooser.names(values)
        shown: Values = {}
        for tab in self._tabs:
            transcript = values[self._visit].current(tab.id, tab.board.read(values))
            if [choice.name for choice in transcript.choices] != names:
                shown |= self._clear(tab, values)
        return shown or gr.skip()

    def _clear(self, tab: Tab, values: Values) -> Values:
        choices = list(map(Choice, self._chooser.names(values)))
        fresh = values[self._visit].clear(tab.id, tab.board.read(values), choices)
        return tab.board.show(fresh) | self._details.blank

    def _redraw(self, values: Values) -> Values:
        """The transcripts that a reload has restored."""
        shown: Values = {}
        for tab in self._tabs:
            transcript = tab.board.read(values)
            for turn in transcript.turns:
                turn.stop("Stopped, since the page lost its connection.")
            if transcript != self._empty:
                shown |= tab.board.show(transcript)
        return shown or gr.skip()

    def _look_up(self, names: Sequence[str]) -> tuple[list[Side], str]:
        """The sides, or else why they cannot answer."""
        try:
            return find_sides(self._model, names), ""
        except BudwoodError as error:
            return [], str(error)

    def _fit_to_models(self, values: Values) -> Values:
        sides, problem = self._look_up(self._chooser.names(values))
        return self._chooser.show(sides, problem) | self._chat.show(sides) | self._form.show(sides, values)

    def _own_settings(self, values: Values) -> tuple[float, ...]:
        sides, _ = self._look_up(self._chooser.names(values))
        return self._sliders.own_values(sides[0].finetune) if sides else gr.skip()
