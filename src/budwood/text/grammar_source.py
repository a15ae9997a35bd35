"""A schema, a regular expression, choices or EBNF as llguidance's grammar, within the limits on its size."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from budwood.errors import RequestError, first_line
from budwood.settings import Settings
from budwood.text.schemas import for_grammar

MAX_CHARACTERS = 1_100_000  # the largest list of choices just fits
MAX_OPERATORS = 2000  # in one pattern. One token can cost their number squared, which llguidance's own limits miss.
# Where only one text can follow, llguidance writes all of it out to choose its usual tokens. That costs 250 bytes for
# each character, so it is turned off for a grammar whose counts could force more than this.
MAX_FORCED_CHARACTERS = 65_536
NO_FORCING = '%llguidance {"no_forcing": true}\n'
# Free white space lets a small model write nothing else.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
LENIENCE = {"lenient": True, "coerce_one_of": True}  # what that leaves out is validated afterwards

_ESCAPE = re.compile(r"\\.", re.DOTALL)
_OPERATOR = re.compile(r"[?*+{(]")
_LEAST_COUNT = re.compile(r"\{\s*(\d{1,12})")


class GrammarSource(NamedTuple):
    setting: str  # the one that asked for it
    lark: str


def unusable(setting: str, cause: str) -> RequestError:
    return RequestError(f"The {setting} cannot be used: {cause:.300}", setting)


def grammar_source(settings: Settings) -> GrammarSource | None:
    if settings.regex:
        return checked_source("regex", f"start: /{regex_to_lark(settings.regex, '')}/", [settings.regex])
    if settings.choice:
        choices = " | ".join(json.dumps(one, ensure_ascii=False) for one in settings.choice)
        return checked_source("choice", f"start: {choices}", [])
    if settings.ebnf:
        try:
            lark = any_to_lark(settings.ebnf)
        except Exception as error:  # the converter raises plain exceptions
            raise unusable("ebnf", first_line(error)) from error
        return checked_source("ebnf", lark, [lark])
    if settings.json_schema is None:
        return None
    return checked_source("json_schema", f"start: {json_rule(settings.json_schema)}", patterns_in(settings.json_schema))


def json_rule(schema: Mapping[str, Any]) -> str:
    try:
        style = JSON_STYLE | LENIENCE | schema.get("x-guidance", {})
        return "%json " + json.dumps(for_grammar(schema) | {"x-guidance": style}, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise unusable("json_schema", first_line(error)) from error


def patterns_in(schema: Any) -> Iterator[str]:
    if isinstance(schema, list):
        for item in schema:
            yield from patterns_in(item)
    elif isinstance(schema, dict):
        if isinstance(schema.get("pattern"), str):
            yield schema["pattern"]
        if isinstance(schema.get("patternProperties"), dict):
            yield from map(str, schema["patternProperties"])
        if isinstance(schema.get("x-guidance"), dict):
            yield from map(str, schema["x-guidance"].values())
        if isinstance(schema.get("minLength"), int | float):
            yield f".{{{int(schema['minLength'])}}}"
        yield from patterns_in(list(schema.values()))


def checked_source(setting: str, lark: str, patterns: Iterable[str]) -> GrammarSource:
    if len(lark) > MAX_CHARACTERS:
        raise unusable(setting, f"it has more than {MAX_CHARACTERS} characters.")
    options = ""
    for pattern in patterns:
        bare = _ESCAPE.sub("", pattern)
        if len(_OPERATOR.findall(bare)) > MAX_OPERATORS:
            raise unusable(setting, f"a pattern may have at most {MAX_OPERATORS} groups and repetitions.")
        repeats = math.prod(max(1, int(count)) for count in _LEAST_COUNT.findall(bare))
        if repeats * len(pattern) > MAX_FORCED_CHARACTERS:
            options = NO_FORCING
    return GrammarSource(setting, options + lark)
