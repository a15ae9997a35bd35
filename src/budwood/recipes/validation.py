"""Checks a recipe's tables against their declarations, and puts the first fault into one line."""

import re
from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any, Literal, TypeVar, get_args, get_origin

import jinja2.meta
import pydantic
from pydantic_core import ErrorDetails

from budwood.errors import LoadError, first_line, suggestion
from budwood.recipes.tables import OutputRules, PromptRules, ReplyShape, TopLevel
from budwood.settings import POSITIVE, RULES, Settings, read_value
from budwood.text.templates import RECIPE

Declared = TypeVar("Declared", TopLevel, PromptRules, OutputRules, ReplyShape)

SECTIONS = {"prompt": PromptRules, "output": OutputRules, "reply": ReplyShape, "generation": Settings}
EXPECTED = {  # by the type of pydantic's error
    "string_type": "a string",
    "int_type": "a whole number",
    "bool_type": "true or false",
    "dict_type": "a table",
    "list_type": "a list",
}


def _key_types(declaration: type) -> dict[str, object]:
    return {key.name: key.type for key in fields(declaration)}


def _validator(declaration: type) -> type[pydantic.BaseModel]:
    """Any key may be left out, none may be added, and no value is converted."""
    keys: dict[str, Any] = {name: (kind, None) for name, kind in _key_types(declaration).items()}
    config = pydantic.ConfigDict(strict=True, extra="forbid")
    return pydantic.create_model(declaration.__name__, __config__=config, **keys)


_VALIDATORS = {table: _validator(table) for table in (TopLevel, PromptRules, OutputRules, ReplyShape)}


def read_table(declaration: type[Declared], table: Mapping[str, Any], prefix: str = "") -> Declared:
    """`prefix` goes before a key in an error."""
    try:
        _VALIDATORS[declaration].model_validate(table)
    except pydantic.ValidationError as error:
        keys = list(table)
        first_in_file = min(error.errors(), key=lambda fault: keys.index(str(fault["loc"][0])))
        raise _explained(first_in_file, _key_types(declaration), prefix) from error
    return declaration(**table)


def _explained(fault: ErrorDetails, key_types: Mapping[str, object], prefix: str) -> LoadError:
    key = str(fault["loc"][0])
    full_key = prefix + key
    is_nested = len(fault["loc"]) > 1  # in the key's own list or table
    if fault["type"] == "extra_forbidden":
        for section, declaration in SECTIONS.items():
            if key in _key_types(declaration):
                return LoadError(f"the key {full_key!r} belongs under [{section}].")
        return _unknown("the key", full_key, [prefix + name for name in key_types])
    if fault["type"] == "literal_error":
        what = f"in {full_key}," if is_nested else f"{full_key} ="
        return _unknown(what, fault["input"], _choices(key_types[key]))
    what = f"each value in {full_key}" if is_nested else full_key
    return LoadError(f"{what} must be {EXPECTED[fault['type']]}.")


def _choices(kind: object) -> list[str]:
    """The values of the Literal within a type."""
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    return [choice for part in get_args(kind) for choice in _choices(part)]


def _unknown(what: str, value: object, known: Collection[str]) -> LoadError:
    hint = suggestion(str(value), known) or f" Known: {', '.join(known) or 'none'}."
    return LoadError(f"{what} {value!r:.60} is unknown.{hint}")


def check_output(output: OutputRules) -> None:
    if (output.after or output.when) and not output.extract:
        raise LoadError("output.after and output.when need output.extract.")


def check_aliases(aliases: Mapping[str, str]) -> None:
    for setting in aliases.values():
        if setting not in RULES:
            raise _unknown("the setting", setting, RULES)


def read_fields(prompt: PromptRules, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The templates' variables, each with its default or None. It checks that `prompt`'s keys go together."""
    has_messages = prompt.system is not None or prompt.user is not None
    if prompt.template is not None and has_messages:
        raise LoadError("give prompt.template, or prompt.system and prompt.user, but not both.")
    sources = {"template": prompt.template, "system": prompt.system, "user": prompt.user}
    variables = {key: _variables(key, source) for key, source in sources.items() if source is not None}
    if prompt.raw and (has_messages or prompt.string):
        raise LoadError("prompt.raw leaves strings as they are, so it goes with no prompt.string, system or user.")
    for key, names in variables.items():
        if not names and key != "system":
            raise LoadError(f"prompt.{key} uses no field. Write a field as {{{{ name }}}}.")

    found = {name: defaults.get(name) for names in variables.values() for name in names}
    for name in (*defaults, *prompt.messages.values(), prompt.string, prompt.trim_field):
        if name is not None and name not in found:
            raise _unknown("the field", name, found)
    return found


def check_trimming(prompt: PromptRules) -> None:
    if (prompt.trim == "field") != (prompt.trim_field is not None):
        raise LoadError('prompt.trim = "field" and prompt.trim_field go together.')
    if prompt.max_tokens is not None:
        read_value("prompt.max_tokens", prompt.max_tokens, POSITIVE)
    if prompt.max_total_tokens is not None:
        read_value("prompt.max_total_tokens", prompt.max_total_tokens, POSITIVE)


def _variables(key: str, source: str) -> list[str]:
    """In the order of their first use."""
    try:
        names = jinja2.meta.find_undeclared_variables(RECIPE.parse(source)) - RECIPE.globals.keys()
    except jinja2.TemplateError as error:
        raise LoadError(f"prompt.{key} is not a valid template: {first_line(error)}") from error
    tags = re.findall(r"\{[{%].*?[%}]\}", source, re.DOTALL)
    words_in_tags = re.findall(r"\w+", " ".join(tags))
    order = [*words_in_tags, *sorted(names)]
    return sorted(names - {"bos_token", "eos_token"}, key=order.index)
