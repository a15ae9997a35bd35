"""All that one prompt's reply is read and guided by."""

from collections.abc import Sequence
from typing import NamedTuple

from budwood.text.replies.markers import Markers
from budwood.text.replies.thought import Phase, Thought
from budwood.text.tools import Tools


class ReplyPlan(NamedTuple):
    markers: Markers
    tools: Tools | None  # those that it may call
    prompt: str
    thought: Thought | None  # at its start. None after a raw prompt, whose reply is plain text.
    bad_words: Sequence[str] = ()

    @property
    def starts_in_thought(self) -> bool:
        return self.thought is not None and self.thought.phase is Phase.THINKING

    @property
    def hides_thought(self) -> bool:
        """Under a grammar, a reply's text is only what the grammar describes."""
        return self.thought is not None and self.thought.rules.has_grammar

    def count_thinking(self, token_ids: Sequence[int]) -> int:
        thought = self.thought
        for token in token_ids:
            if thought is None or thought.phase is Phase.ANSWER:
                break
            thought = thought.after(token)
        return thought.tokens if thought else 0

    def may_have_parts(self, text: str) -> bool:
        """If not, all of the text is content, and no parser need be imported."""
        reply_format = self.markers.format
        if self.tools or self.starts_in_thought or reply_format.own_template or reply_format.thinking.framing:
            return True
        return reply_format.thinking.opening.strip() in text or self.markers.pattern.search(text) is not None
