"""Reads values as models write them: JSON, with Python's quotes and words, or Gemma's, as well."""

import json
import math
from collections.abc import Callable
from typing import Any

import regex

from budwood.text.replies.cursor import Cursor, MalformedError, Pattern, Reading, finish
from budwood.text.replies.formats import GEMMA_QUOTE

WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
SHORT_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f"}

_SURROGATES = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_ESCAPE = rf"""(?P<escape>{_SURROGATES}|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{{4}}|\\x[0-9a-f]{{2}}|\\[ntrbf"'/\\])"""
STRING_ENDS = {  # by the opening quote
    '"': regex.compile(f'"|{_ESCAPE}'),
    "'": regex.compile(f"'|{_ESCAPE}"),
    GEMMA_QUOTE: regex.compile(regex.escape(GEMMA_QUOTE)),
}
QUOTE = regex.compile(rf"""\s*("|'|{regex.escape(GEMMA_QUOTE)})""")
_BRACKET = regex.compile(r"\s*([[{])")
_WORD = regex.compile(r"\s*([^\s,\]})][^,\]})]*)(?=[,\]})])")
_NUMBER = regex.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_ASSIGNMENT = regex.compile(r"\s*[:=]")
_BARE_KEY = regex.compile(r"\s*([^\s:=,{}()][^:=,{}()]*)[:=]")
_COMMA = regex.compile(r"\s*,")
_CLOSINGS = {closing: regex.compile(rf"\s*{regex.escape(closing)}") for closing in "]})"}


def read_string(cursor: Cursor, ending: Pattern, receive: Callable[[str], None]) -> Reading[None]:
    """From after its opening quote."""
    cursor.is_in_string = True
    while escape := (yield from cursor.pass_on_until(ending, receive)).groupdict().get("escape"):
        if escape[1] == "u":
            receive(json.loads(f'"{escape}"'))
        elif escape[1] == "x":
            receive(chr(int(escape[2:], 16)))
        else:
            receive(SHORT_ESCAPES.get(escape[1], escape[1]))
    cursor.is_in_string = False


def read_whole_string(cursor: Cursor, ending: Pattern) -> Reading[str]:
    parts: list[str] = []
    yield from read_string(cursor, ending, parts.append)
    return "".join(parts)


def has_another(cursor: Cursor, closing: str, is_first: bool) -> Reading[bool]:
    """Moves to the next item between brackets, or past the closing one."""
    has_comma = is_first or (yield from cursor.take(_COMMA))
    if (yield from cursor.take(_CLOSINGS[closing])):
        return False
    if not has_comma:
        raise MalformedError
    return True


def read_key(cursor: Cursor) -> Reading[str]:
    """With the colon or equals sign after it."""
    if quote := (yield from cursor.take(QUOTE)):
        key = yield from read_whole_string(cursor, STRING_ENDS[quote[1]])
        yield from cursor.expect(_ASSIGNMENT)
        return key
    return (yield from cursor.expect(_BARE_KEY))[1].rstrip()


def read_value(cursor: Cursor) -> Reading[Any]:
    """A word that is no number or constant is a string that lacks its quotes."""
    if quote := (yield from cursor.take(QUOTE)):
        return (yield from read_whole_string(cursor, STRING_ENDS[quote[1]]))
    bracket = yield from cursor.take(_BRACKET)
    if not bracket:
        word = (yield from cursor.expect(_WORD))[1].rstrip()
        is_number = _NUMBER.fullmatch(word) and math.isfinite(float(word))
        return json.loads(word) if is_number else WORDS.get(word, word)
    if bracket[1] == "[":
        items: list[Any] = []
        while (yield from has_another(cursor, "]", is_first=not items)):
            items.append((yield from read_value(cursor)))
        return items
    members: dict[str, Any] = {}
    while (yield from has_another(cursor, "}", is_first=not members)):
        key = yield from read_key(cursor)
        members[key] = yield from read_value(cursor)
    return members


def value_of(text: str) -> Any:
    """The text itself, unless all of it is one value."""
    cursor = Cursor(f"{text},", has_ended=True)  # a word needs something after it
    try:
        value = finish(read_value(cursor))
    except (MalformedError, RecursionError):
        return text
    return value if cursor.unread.strip() == "," else text
