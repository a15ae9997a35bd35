"""The last step in reading a reply: its white space, the limit on calls, and the bans."""

from budwood.errors import RequestError
from budwood.text.replies.parts import CallStart, Part, TextKind, TextPart
from budwood.text.replies.plan import ReplyPlan
from budwood.text.tools import ToolCall


class Tidier:
    """White space that only sets thinking or calls apart from the content is dropped."""

    def __init__(self, plan: ReplyPlan) -> None:
        self._plan = plan
        self._held_space: dict[TextKind, str] = {"reasoning": "", "content": ""}  # given only if more text follows
        self._given_end: dict[TextKind, str] = {"reasoning": "", "content": ""}  # for the bans
        self._longest_ban = max([1, *map(len, plan.bad_words)])
        self._latest_kind: TextKind | None = "content"  # None after a call
        self._skips_space = False
        self._call_count = 0
        self._held_call: list[Part] = []

    def add(self, parts: list[Part]) -> list[Part]:
        ready: list[Part] = []
        for part in parts:
            ready += self._text(part) if isinstance(part, TextPart) else self._call(part)
        return ready

    def close(self) -> list[Part]:
        space = "" if self._call_count else self._held_space["content"]
        return self._checked("content", space)

    def _text(self, part: TextPart) -> list[Part]:
        kind, text = part
        if kind == "reasoning" and not self._given_end["content"]:
            self._held_space["content"] = ""
        if kind != self._latest_kind and (text or kind == "reasoning"):
            self._latest_kind = kind
            self._skips_space = kind == "content" or not self._given_end[kind]
        if self._skips_space:
            text = text.lstrip()
            self._skips_space = not text
        text = self._held_space[kind] + text
        passes_space = kind == "content" and not self._plan.tools and (self._given_end[kind] or text.strip())
        ready = text if passes_space else text.rstrip()
        self._held_space[kind] = text[len(ready) :]
        return self._checked(kind, ready)

    def _checked(self, kind: TextKind, text: str) -> list[Part]:
        joined = self._given_end[kind] + text
        self._check_bans([joined])
        self._given_end[kind] = joined[-self._longest_ban :]
        return [TextPart(kind, text)] if text else []

    def _call(self, part: Part) -> list[Part]:
        assert self._plan.tools
        self._latest_kind = None
        if isinstance(part, CallStart):
            self._call_count += 1
            self._held_call = []
        if self._call_count > 1 and not self._plan.tools.allows_several:
            return []
        if not self._plan.bad_words:
            return [part]
        self._held_call.append(part)  # until it can be checked
        if not isinstance(part, ToolCall):
            return []
        self._check_bans(part.texts())
        return self._held_call

    def _check_bans(self, texts: list[str]) -> None:
        """The bans held on what the model wrote. Decoding a call, or joining the text around one, may undo that."""
        if any(word in text for text in texts for word in self._plan.bad_words):
            raise RequestError("Once decoded, the reply holds banned text, so it is withheld.", "bad_words")
