"""What was asked and answered in one tab. The browser holds it, so it outlives the server."""

from collections.abc import Sequence
from enum import StrEnum

from pydantic import BaseModel, computed_field

from budwood.playground.sides import Choice


class State(StrEnum):
    RUNNING = "running"
    DONE = "done"
    STOPPED = "stopped"
    FAILED = "failed"


class Answer(BaseModel):
    text: str = ""
    state: State = State.RUNNING
    notes: list[str] = []  # what it waits for, or its speed and safety reports, or the error

    @property
    def is_history(self) -> bool:
        """Safety checks release no text until they have passed, so a turn that they did not pass has none."""
        return self.state is State.DONE or (self.state is State.STOPPED and bool(self.text))

    def end(self, state: State, *notes: str) -> None:
        """Only the first ending counts."""
        if self.state is State.RUNNING:
            self.state = state
            self.notes = list(notes)


class Turn(BaseModel):
    message: str  # empty except in a chat
    answers: list[Answer]  # one for each side

    @property
    def is_unanswered(self) -> bool:
        return not any(answer.is_history for answer in self.answers)

    def stop(self, note: str) -> None:
        for answer in self.answers:
            answer.end(State.STOPPED, note)


class Transcript(BaseModel):
    choices: list[Choice]  # all its answers are from these
    number: int = 0  # how many were cleared before it
    turns: list[Turn] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def unanswered_message(self) -> str:
        """The browser reads it."""
        return self.turns[-1].message if self.turns and self.turns[-1].is_unanswered else ""

    def continued_by(self, choices: Sequence[Choice]) -> "Transcript":
        """What the next turn follows. Other models or strengths start afresh."""
        turns = self.turns if self.choices == list(choices) else []
        answered = [turn for turn in turns if not turn.is_unanswered]
        return Transcript(choices=list(choices), number=self.number, turns=answered)

    def history(self, place: int) -> list[dict[str, str]]:
        """The messages that one side has been sent and has answered."""
        messages = []
        for turn in self.turns:
            answer = turn.answers[place]
            if answer.is_history:
                messages.append({"role": "user", "content": turn.message})
                messages.append({"role": "assistant", "content": answer.text})
        return messages
