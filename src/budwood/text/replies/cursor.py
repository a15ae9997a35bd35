"""Reading text that is still arriving. A reader is a generator, which yields whenever it needs more."""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

Value = TypeVar("Value")
Reading = Generator[None, None, Value]
Pattern = regex.Pattern[str]
Match = regex.Match[str]


class MalformedError(ValueError):
    """The text is not what its reader expects."""


class Cursor:
    """What it matches does not depend on how the text was split, if no match of a pattern could grow longer."""

    def __init__(self, text: str = "", has_ended: bool = False) -> None:
        self.unread = text
        self.has_ended = has_ended
        self.is_in_string = False

    def take(self, pattern: Pattern) -> Reading[Match | None]:
        """If the pattern comes next."""
        while (found := pattern.match(self.unread, partial=not self.has_ended)) and found.partial:
            yield
        if found:
            self.unread = self.unread[found.end() :]
        return found

    def expect(self, pattern: Pattern) -> Reading[Match]:
        found = yield from self.take(pattern)
        if not found:
            raise MalformedError
        return found

    def pass_on_until(self, pattern: Pattern, receive: Callable[[str], None]) -> Reading[Match]:
        """Gives the text before the pattern to `receive`, as it comes."""
        while found := pattern.search(self.unread, partial=not self.has_ended):
            receive(self.unread[: found.start()])
            self.unread = self.unread[found.start() if found.partial else found.end() :]
            if not found.partial:
                return found
            yield
        receive(self.unread)
        self.unread = ""
        raise MalformedError


def finish(reading: Reading[Value]) -> Value:
    """For a cursor whose text has ended, so that nothing waits."""
    try:
        next(reading)
    except StopIteration as end:
        value: Value = end.value
        return value
    raise AssertionError("A reader waited for more of a text that has ended.")
