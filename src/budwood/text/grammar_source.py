"""A schema, a regular expression or a list of choices as llguidance's grammar, within the limits on its size."""

import json
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from budwood.errors import RequestError, first_line
from budwood.settings import Settings

MAX_CHARACTERS = 1_100_000  # the largest list of choices just fits
MAX_OPERATORS = 2000  # in one pattern. One token can cost their number squared, which llguidance's own limits miss.
# Where only one text can follow, llguidance writes all of it out to choose its usual tokens. That costs 250 bytes for
# each character, so it is turned off for a grammar whose counts could force more than this.
MAX_FORCED_CHARACTERS = 65_536
NO_FORCING = '%llguidance {"no_forcing": true}\n'
# Free white space lets a small model write nothing else.
JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_ESCAPE = re.compile(r"\\.", re.DOTALL)
_OPERATOR = re.compile(r"[?*+{(]")
_LEAST_COUNT = re.compile(r"\{\s*(\d{1,12})")


class GrammarSource(NamedTuple):
    setting: str  # json_schema, regex or choice
    lark: str


def unusable(setting: str, cause: str) -> RequestError:
    return RequestError(f"The {setting} cannot be used: {cause:.300}", setting)


def grammar_source(settings: Settings) -> GrammarSource | None:
    if settings.regex:
        return _checked("regex", f"/{regex_to_lark(settings.regex, '')}/", [settings.regex])
    if settings.choice:
        return _checked("choice", " | ".join(json.dumps(one, ensure_ascii=False) for one in settings.choice), [])
    if settings.json_schema is None:
        return None
    try:
        style = JSON_STYLE | settings.json_schema.get("x-guidance", {})
        rule = "%json " + json.dumps(settings.json_schema | {"x-guidance": style}, allow_nan=False)
        patterns = [*_patterns_in(settings.json_schema), *map(str, style.values())]
    except (ValueError, TypeError, RecursionError) as error:
        raise unusable("json_schema", first_line(error)) from error
    return _checked("json_schema", rule, patterns)


def _patterns_in(schema: Any) -> Iterator[str]:
    if isinstance(schema, list):
        for item in schema:
            yield from _patterns_in(item)
    elif isinstance(schema, dict):
        if isinstance(schema.get("pattern"), str):
            yield schema["pattern"]
        if isinstance(schema.get("patternProperties"), dict):
            yield from map(str, schema["patternProperties"])
        if isinstance(schema.get("minLength"), int | float):
            yield f".{{{int(schema['minLength'])}}}"
        yield from _patterns_in(list(schema.values()))


def _checked(setting: str, rule: str, patterns: list[str]) -> GrammarSource:
    if len(rule) > MAX_CHARACTERS:
        raise unusable(setting, f"it has more than {MAX_CHARACTERS} characters.")
    options = ""
    for pattern in patterns:
        bare = _ESCAPE.sub("", pattern)
        if len(_OPERATOR.findall(bare)) > MAX_OPERATORS:
            raise unusable(setting, f"a pattern may have at most {MAX_OPERATORS} groups and repetitions.")
        repeats = math.prod(max(1, int(count)) for count in _LEAST_COUNT.findall(bare))
        if repeats * len(pattern) > MAX_FORCED_CHARACTERS:
            options = NO_FORCING
    return GrammarSource(setting, f"{options}start: {rule}")
