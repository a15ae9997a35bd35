"""One press of Send: from what the page holds to a turn, shown again and again as its answers grow."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import gradio as gr

from budwood.api import Model
from budwood.errors import BudwoodError
from budwood.playground.chooser import Chooser
from budwood.playground.comparison import Question, compare, fail
from budwood.playground.details import Details
from budwood.playground.parts import Values
from budwood.playground.sides import find_sides
from budwood.playground.sliders import Sliders
from budwood.playground.tabs import Tab
from budwood.playground.transcript import Answer, State, Transcript, Turn
from budwood.playground.visit import Visit


@dataclass(frozen=True)
class Sender:
    """For one tab."""

    model: Model
    tab: Tab
    visit: gr.State
    chooser: Chooser
    sliders: Sliders
    details: Details

    @property
    def inputs(self) -> set[gr.components.Component]:
        return {self.visit, *self.chooser.inputs, *self.sliders.inputs, *self.tab.inputs, self.tab.board.memory}

    @property
    def outputs(self) -> list[gr.components.Component]:
        return [*self.tab.board.outputs, *self.tab.emptied(), *self.details.outputs]

    async def send(self, values: Values, request: gr.Request) -> AsyncGenerator[Values, None]:
        tab = self.tab
        visit: Visit = values[self.visit]
        stops_before = visit.stop_count
        transcript = visit.current(tab.id, tab.board.read(values))
        if tab.is_blank(values):
            yield tab.board.show(transcript.continued_by(transcript.choices))
            return
        transcript = transcript.continued_by(self.chooser.choices(values))
        turn = Turn(message=tab.message_in(values), answers=[Answer() for _ in transcript.choices])
        transcript.turns.append(turn)
        yield tab.board.show(transcript) | tab.emptied() | self.details.blank

        questions = await asyncio.to_thread(self._ask, transcript, values, request)
        left = turn.answers[0]
        details = self.details.blank
        if left.state is State.RUNNING:
            details = await asyncio.to_thread(self.details.show, questions[0], request)
        async with aclosing(compare(self.model, questions)) as comparison:
            async for _ in comparison:
                if visit.stop_count > stops_before or visit.current(tab.id, transcript) is not transcript:
                    break
                yield tab.board.show(transcript) | details
        turn.stop("Stopped.")

        current = visit.current(tab.id, transcript)
        has_details = current is transcript and left.state is not State.FAILED
        yield tab.board.show(current) | (details if has_details else self.details.blank)

    def _ask(self, transcript: Transcript, values: Values, request: gr.Request) -> list[Question]:
        """The last turn's questions. A side that cannot be asked has none, and its answer says why."""
        turn = transcript.turns[-1]
        try:
            sides = find_sides(self.model, [choice.scaled_name for choice in transcript.choices])
        except BudwoodError as error:
            for answer in turn.answers:
                fail(answer, error)
            return []
        if not self.tab.converses(sides):
            transcript.turns = [turn]

        options: dict[str, Any] = self.sliders.options(values) | self.tab.options
        salt = f"page {request.session_hash}"  # visitors share a password, but no cache
        questions = []
        for place, (side, answer) in enumerate(zip(sides, turn.answers, strict=True)):
            try:
                given = self.tab.input_for(side, values, transcript.history(place))
                prepared = self.model.prepare(given, adapter=side.finetune, cache_salt=salt, **options)
                questions.append(Question(side, given, options, prepared, answer))
            except BudwoodError as error:
                fail(answer, error)
        return questions
