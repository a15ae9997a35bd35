"""The options that several commands share."""

import inspect
import json
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from budwood import environment
from budwood.errors import BudwoodError
from budwood.options import OPTIONS, SERVE_OPTIONS
from budwood.settings import MEANINGS, Settings, read_settings

if TYPE_CHECKING:
    from budwood.api import Model

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hub id.", show_default=False)]
Command = Callable[..., None]

AS_JSON = ("allowed_token_ids", "bad_words_ids", "suppress_tokens", "logit_bias", "json_schema", "eos_token_id")
AS_TEXT = ("ebnf", "regex", "early_stopping")


class Flag(NamedTuple):
    kind: Any  # a type, for typer
    meaning: str
    placeholder: str | None

    def as_parameter(self, name: str) -> inspect.Parameter:
        only_on = [f"--{name.replace('_', '-')}"] if name.startswith("no_") else []  # which needs no opposite
        option = typer.Option(*only_on, help=self.meaning, metavar=self.placeholder, show_default=False)
        annotation = Annotated[self.kind | None, option]  # type: ignore[name-defined]
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _loading_flags(for_more_adapters: bool) -> dict[str, Flag]:
    return {
        name: Flag(option.kind.on_command_line, option.meaning, option.placeholder)
        for name, option in OPTIONS.items()
        if option.is_for_more_adapters == for_more_adapters
    }


def _setting_flag(name: str, default: object) -> Flag:
    if name in AS_JSON:
        return Flag(str, MEANINGS[name], "JSON")
    if name in AS_TEXT:
        return Flag(str, MEANINGS[name], "TEXT")
    if isinstance(default, tuple):
        return Flag(list[str], f"{MEANINGS[name]} Repeatable.", "TEXT")
    if isinstance(default, bool):
        return Flag(bool, MEANINGS[name], None)
    return Flag(str, MEANINGS[name], "N")


LOADING = _loading_flags(for_more_adapters=False)
ADAPTERS = {
    "adapter": Flag(list[str], "Another adapter for the same base. Repeatable.", "NAME=PATH"),
    **_loading_flags(for_more_adapters=True),
}
SERVING = {name: Flag(one.kind.on_command_line, one.meaning, one.placeholder) for name, one in SERVE_OPTIONS.items()}
GENERATION = {setting.name: _setting_flag(setting.name, setting.default) for setting in fields(Settings)}
EMBEDDING = {
    "prompt_name": Flag(str, "Which of an embedding model's own prompts to use, such as query.", "NAME"),
    "dimensions": Flag(int, "Keep only an embedding's first values.", "N"),
}


def with_options(**groups: dict[str, Flag]) -> Callable[[Command], Command]:
    """Adds each group's options to a command. Those that were given reach it as a dict, under the group's name."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def gather(**given: Any) -> None:
            for group, flags in groups.items():
                values = {name: given.pop(name) for name in flags}
                given[group] = {name: value for name, value in values.items() if value not in (None, [])}
            command(**given)

        own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name not in groups]
        added = [flag.as_parameter(name) for flags in groups.values() for name, flag in flags.items()]
        gather.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
        gather.__annotations__ = {parameter.name: parameter.annotation for parameter in own + added}
        return gather

    return decorate


def read_generation(given: dict[str, Any]) -> dict[str, Any]:
    for name in given.keys() & AS_JSON:
        try:
            given[name] = json.loads(given[name])
        except (ValueError, RecursionError) as error:
            raise BudwoodError(f"--{name.replace('_', '-')} is not JSON: {error}.") from error
    return read_settings(given)


def read_pairs(option: str, given: list[str] | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for text in given or ():
        name, equals, value = text.partition("=")
        if not equals or not name:
            raise BudwoodError(f"{option} takes a name, an equals sign and a value.")
        if name in pairs:
            raise BudwoodError(f"{option} gives {name!r} twice.")
        pairs[name] = value
    return pairs


def read_loading(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The options of `load`, and the adapters to add. Options win over the environment."""
    options = environment.load_options() | given
    adapters = read_pairs("--adapter", options.pop("adapter", None))
    return options, adapters


def open_model(name: str, given: dict[str, Any]) -> "Model":
    options, adapters = read_loading(given)
    from budwood.loading.load import load

    return load(name, **options, adapters=adapters)
