"""The grammar of calls, in a model's own format."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import regex_to_lark

from budwood.text.grammar_source import MAX_CHARACTERS, GrammarSource, checked_source, json_rule, patterns_in, unusable
from budwood.text.replies.formats import GEMMA_QUOTE, NAME, Syntax
from budwood.text.replies.markers import Markers
from budwood.text.schemas import Schema, alternatives, can_follow, moved, resolved, types_of
from budwood.text.tools import Tools

SETTING = "tools"
ANY_KEY = "/[A-Za-z_][A-Za-z0-9_]*/"
NOTHING = '""'
CLOSED = {"type": "object", "additionalProperties": False}  # a function takes no arguments but those that it lists
ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")


def call_grammar(markers: Markers, tools: Tools, or_answer: Schema | None = None) -> GrammarSource:
    """With `or_answer`, the reply may be JSON of that schema instead."""
    calls = markers.format.calls
    rules = _Rules(markers)
    functions = []
    try:
        for name, schema in tools.argument_schemas.items():
            arguments = _Arguments(rules, CLOSED | schema, calls.syntax).all()
            functions.append(f"{rules.format_text(calls.start, name)} {arguments} {rules.format_text(calls.end)}")
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise unusable(SETTING, "a function's parameters are no JSON schema.") from error
    call = rules.add(" | ".join(functions))
    more = f"({rules.format_text(calls.between)} {call})*" if tools.allows_several and calls.between is not None else ""
    start = f"{rules.format_text(calls.before)} {call} {more} {rules.format_text(calls.after)}"
    if or_answer is not None:
        start += f" | {rules.format_text(markers.format.thinking.answer_header)} {rules.add(json_rule(or_answer))}"
    patterns = patterns_in([or_answer, *tools.argument_schemas.values()])
    return checked_source(SETTING, "\n".join([f"start: {start}", *rules.lines]), patterns)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Rules:
    def __init__(self, markers: Markers) -> None:
        self.markers = markers
        self.lines: list[str] = []
        self._name_count = 0
        self._characters = 0

    def new_name(self) -> str:
        self._name_count += 1
        return f"rule_{self._name_count}"

    def add(self, body: str, name: str = "", is_lazy: bool = False) -> str:
        """Gives its name. A lazy rule ends as soon as it can."""
        name = name or self.new_name()
        self._characters += len(body)
        if self._characters > MAX_CHARACTERS:
            raise unusable(SETTING, f"their grammar has more than {MAX_CHARACTERS} characters.")
        self.lines.append(f"{name}{'[lazy]' if is_lazy else ''}: {body}")
        return name

    def format_text(self, text: str, function: str = NAME) -> str:
        """The format's added tokens go by their ids, which text cannot spell."""
        pieces = self.markers.split(text)
        spelt = (f"<[{one}]>" if isinstance(one, int) else _quoted(one.replace(NAME, function)) for one in pieces)
        return " ".join(spelt) or NOTHING


class _Arguments:
    """Of one function. What these rules leave open is validated afterwards."""

    def __init__(self, rules: _Rules, root: Schema, syntax: Syntax) -> None:
        self._rules = rules
        self._root = root
        self._syntax = syntax
        self._referred: dict[str, str] = {}  # the rule for each `$ref`

    def all(self) -> str:
        schema = resolved(self._root, self._root)
        if self._syntax is Syntax.JSON:
            return self._rules.add(json_rule(self._root))
        if self._syntax is Syntax.GEMMA:
            return f'"{{" {self._members(schema, ",")} "}}"'
        if self._syntax is Syntax.XML:
            return self._members(schema, "")
        return f'"(" {self._members(schema, ", ")} ")"'

    def _members(self, schema: Schema, separator: str) -> str:
        properties = dict(schema.get("properties", {}))
        if not properties:
            others = schema.get("additionalProperties", True)
            if others is False:
                return NOTHING
            member = self._rules.add(self._member(ANY_KEY, others))
            return f"({member} ({_quoted(separator)} {member})*)?"
        keys = sorted(properties, key=str.lower) if self._syntax is Syntax.GEMMA else list(properties)
        from_first = after_others = NOTHING  # the members from here on
        for key in reversed(keys):
            member = self._rules.add(self._member(_quoted(key), properties[key]))
            is_required = key in schema.get("required", ())
            from_first = self._rules.add(f"{member} {after_others}" + ("" if is_required else f" | {from_first}"))
            after_others = self._rules.add(
                f"({_quoted(separator)} {member}){'' if is_required else '?'} {after_others}"
            )
        return from_first

    def _member(self, key: str, schema: Any) -> str:
        schema = schema if isinstance(schema, Mapping) else {}
        if self._syntax is Syntax.GEMMA:
            return f'{key} ":" {self._gemma_value(schema)}'
        if self._syntax is Syntax.XML:
            return f'"<parameter=" {key} ">\\n" {self._xml_value(schema)}'
        return f'{key} "=" {self._python_value(schema)}'

    def _json(self, schema: Schema) -> str:
        if "$ref" in json.dumps(schema):
            place = "#/$defs/root"
            schema = {**moved(schema, place), "$defs": {"root": moved(self._root, place)}}
        return self._rules.add(json_rule(schema))

    def _python_words(self, schema: Schema) -> list[str]:
        """Templates write these constants as Python does."""
        types = types_of(schema, self._root)
        words = {"boolean": ['"True"', '"False"'], "null": ['"None"']}
        return [word for name in sorted(types & words.keys()) for word in words[name]]

    def _python_value(self, schema: Schema) -> str:
        return self._rules.add(" | ".join([self._json(schema), *self._python_words(schema)]))

    def _xml_value(self, schema: Schema) -> str:
        closing = "\n</parameter>\n"
        options = []
        for one in alternatives(schema, self._root):
            types = types_of(one, self._root)
            if "string" in types or not types:
                options.append(self._text(one, closing))
            if types - {"string"}:
                others = {**one, "type": sorted(types - {"string"})}
                options.append(f"{self._python_value(others)} {_quoted(closing)}")
        return self._rules.add(" | ".join(options))

    def _text(self, schema: Schema, closing: str) -> str:
        """A string with no escapes, and what closes it."""
        ending = self._rules.format_text(closing)
        if listed := [value for value in _listed_values(schema) if isinstance(value, str)]:
            return f"({' | '.join(map(_quoted, listed))}) {ending}"
        most = int(schema["maxLength"]) if "maxLength" in schema else ""
        text = f"/(?s:.{{{int(schema.get('minLength', 0))},{most}}})/"
        pattern = schema.get("pattern", "")
        if pattern.startswith("^") and pattern.endswith("$") and can_follow(pattern):
            text = f"{text} & /{regex_to_lark(pattern, 'dw')}/"
        terminal = self._rules.add(text, self._rules.new_name().upper())
        if ending.startswith("<["):
            return f"{terminal} {ending}"
        return self._rules.add(f"{terminal} {ending}", is_lazy=True)

    def _gemma_value(self, schema: Any) -> str:
        schema = schema if isinstance(schema, Mapping) else {}
        key = schema.get("$ref", "") if schema else "any"
        if key in self._referred:
            return self._referred[key]
        name = self._rules.new_name()
        if key:
            self._referred[key] = name  # first, since it may refer to itself
        options = [
            self._gemma_of_type(one, kind)
            for one in alternatives(schema, self._root)
            for kind in sorted(types_of(one, self._root)) or ALL_TYPES
        ]
        return self._rules.add(" | ".join(options), name)

    def _gemma_of_type(self, schema: Schema, kind: str) -> str:
        if kind == "string":
            return f"{self._rules.format_text(GEMMA_QUOTE)} {self._text(schema, GEMMA_QUOTE)}"
        if kind == "object":
            return f'"{{" {self._members(schema, ",")} "}}"'
        if kind != "array":
            return self._json({**schema, "type": kind})
        if fixed := schema.get("prefixItems"):
            return '"[" ' + ' "," '.join(map(self._gemma_value, fixed)) + ' "]"'
        item = self._gemma_value(schema.get("items"))
        least = int(schema.get("minItems", 0))
        if schema.get("maxItems") == 0:
            return '"[]"'
        most = int(schema["maxItems"]) - 1 if "maxItems" in schema else ""
        return f'"[" ({item} ("," {item}){{{max(0, least - 1)},{most}}}){"" if least else "?"} "]"'


def _listed_values(schema: Schema) -> Sequence[Any]:
    return [schema["const"]] if "const" in schema else schema.get("enum", ())
