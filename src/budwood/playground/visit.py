"""What the server knows of one open page: how its Stop and Clear reach the answers that are being written.

Gradio's own way to cancel leaves an event no last word, and may let its updates arrive after Clear's.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from budwood.playground.sides import Choice
from budwood.playground.transcript import Transcript


@dataclass
class Visit:
    stop_count: int = 0
    _fresh: dict[str, Transcript] = field(default_factory=dict)  # by tab: the empty one that its last Clear left

    def clear(self, tab: str, old: Transcript, choices: Sequence[Choice]) -> Transcript:
        self._fresh[tab] = Transcript(choices=list(choices), number=self.current(tab, old).number + 1)
        return self._fresh[tab]

    def current(self, tab: str, transcript: Transcript) -> Transcript:
        """That transcript, unless it has been cleared."""
        fresh = self._fresh.get(tab)
        return fresh if fresh and fresh.number > transcript.number else transcript
