"""Where a reply stands: before its thinking, within it, or at its answer. Stops and grammars are for the answer."""

from enum import Enum, auto
from typing import NamedTuple

from budwood.text.replies.markers import REAL, Markers

LONGEST_LEAD_IN = 64  # bytes, of white space too


class Phase(Enum):
    START = auto()
    THINKING = auto()
    LEAD_IN = auto()  # to the answer
    ANSWER = auto()


class Script(NamedTuple):
    """The tokens that are written for the model, where it has no choice."""

    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()
    closing_end: tuple[int, ...] = ()  # the closing's last character
    lead_in: tuple[int, ...] = ()


class ThoughtRules(NamedTuple):
    markers: Markers
    opening: bytes
    closing: bytes
    lead_in: bytes
    script: Script
    budget_tokens: int | None
    has_grammar: bool  # so the answer must begin at a known token


class Thought(NamedTuple):
    """It never changes, so forks share it."""

    rules: ThoughtRules
    phase: Phase
    recent: bytes = b""  # what may be the beginning of the next marker
    tokens: int = 0  # of thinking
    forced: tuple[int, ...] = ()  # the next tokens

    def after(self, token: int) -> "Thought":
        if self.phase is Phase.ANSWER:
            return self
        return self._read(self.rules.markers.token_bytes(token))._replace(forced=self.forced[1:]).scripted()

    def _read(self, data: bytes) -> "Thought":
        rules = self.rules
        recent = self.recent + data
        if self.phase is Phase.THINKING:
            _, closing, following = recent.partition(rules.closing)
            if not closing:
                return self._replace(recent=recent[-len(rules.closing) :], tokens=self.tokens + 1)
            return self._replace(phase=Phase.LEAD_IN, recent=b"")._read(following)
        text = recent.lstrip()
        if self.phase is Phase.START and text.startswith(rules.opening):
            return self._replace(phase=Phase.THINKING, recent=b"")
        may_open = self.phase is Phase.START and rules.opening.startswith(text)
        may_go_on = (may_open or rules.lead_in.startswith(text)) and len(recent) < LONGEST_LEAD_IN
        return self._replace(recent=recent) if may_go_on or rules.has_grammar else self._replace(phase=Phase.ANSWER)

    def scripted(self) -> "Thought":
        """With the tokens that must come next, if any."""
        rules, script = self.rules, self.rules.script
        if self.forced:
            return self
        if self.phase is Phase.THINKING:
            if rules.has_grammar and script.closing_end and self.recent.endswith(rules.closing[:-1]):
                return self._replace(forced=script.closing_end + script.lead_in)  # or a token could run past its end
            if rules.budget_tokens is not None and self.tokens >= rules.budget_tokens:
                return self._replace(forced=script.closing + script.lead_in)
        if self.phase is Phase.LEAD_IN and rules.has_grammar:
            has_lead_in_to_write = script.lead_in and not self.recent
            return self._replace(forced=script.lead_in) if has_lead_in_to_write else self._replace(phase=Phase.ANSWER)
        return self


def is_answer(before: Thought, after: Thought) -> bool:
    """Of the token between the two."""
    if before.phase is Phase.ANSWER:
        return True
    if before.forced or Phase.THINKING in (before.phase, after.phase):
        return False
    if before.phase is Phase.START:  # white space, or part of a tag, may be all that the answer has
        return not after.recent.startswith(REAL) or after.phase is Phase.ANSWER
    return after.phase is Phase.ANSWER
