"""The options that several commands share."""

import inspect
import json
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

import typer

from budwood import environment
from budwood.errors import BudwoodError
from budwood.settings import MEANINGS, Settings, read_settings

if TYPE_CHECKING:
    from budwood.api import Model

Options = dict[str, tuple[Any, str, str | None]]  # type, help and the placeholder of each
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A folder or a Hub id.", show_default=False)]

LOADING: Options = {
    "quantize": (str, "auto (the default), none, int8, nf4 or fp4.", "KIND"),
    "base": (str, "The adapter's base, in place of the one that it names.", "MODEL"),
    "same_base": (list[str], "Adapters that name this base were trained on the one served. Repeatable.", "NAME"),
    "revision": (str, "MODEL's branch, tag or commit on the Hub.", "NAME"),
    "recipe": (str, "A built-in recipe or a file, in place of MODEL's budwood.toml.", "NAME|FILE"),
    "device": (str, "auto (the default), cpu or cuda.", "NAME"),
    "threads": (int, "By default, one for each usable core.", "N"),
    "kv_memory": (str, "The most memory for KV, such as 2GB.", "SIZE"),
    "safety": (list[str], "A safety checker. Repeatable. `none` turns the recipes' off.", "NAME"),
    "speculate": (bool, "Guess tokens ahead, which changes only the speed. On by default.", None),
    "trust_remote_code": (bool, "Let the model run its own Python code.", None),
}
ADAPTERS: Options = {
    "adapter": (list[str], "Another adapter for the same base. Repeatable.", "NAME=PATH"),
    "adapter_dir": (str, "Each subfolder is an adapter, loaded on first use.", "DIR"),
    "adapter_memory": (str, "The most memory for those. By default 2GB.", "SIZE"),
}
AS_JSON = ("bad_words_ids", "suppress_tokens", "logit_bias", "json_schema", "eos_token_id")


def _setting(name: str, default: Any) -> tuple[Any, str, str | None]:
    if name in AS_JSON:
        return str, MEANINGS[name], "JSON"
    if isinstance(default, tuple):
        return list[str], f"{MEANINGS[name]} Repeatable.", "TEXT"
    if isinstance(default, bool) and name != "early_stopping":
        return bool, MEANINGS[name], None
    return str, MEANINGS[name], "TEXT" if name in ("regex", "early_stopping") else "N"


GENERATION: Options = {setting.name: _setting(setting.name, setting.default) for setting in fields(Settings)}


def with_options(**groups: Options) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Adds each group's options to a command. Those that were given reach it as a dict, under the group's name."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def gather(**given: Any) -> None:
            values = {group: {name: given.pop(name) for name in options} for group, options in groups.items()}
            chosen = {group: {k: v for k, v in some.items() if v not in (None, [])} for group, some in values.items()}
            command(**given, **chosen)

        own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name not in groups]
        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[kind | None, typer.Option(help=meaning, metavar=placeholder, show_default=False)],
            )
            for options in groups.values()
            for name, (kind, meaning, placeholder) in options.items()
        ]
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
    for name, equals, value in (text.partition("=") for text in given or ()):
        if not equals or not name:
            raise BudwoodError(f"{option} takes a name, an equals sign and a value.")
        if name in pairs:
            raise BudwoodError(f"{option} gives {name!r} twice.")
        pairs[name] = value
    return pairs


def read_loading(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The options of `load`, and the adapters to add. Options win over the environment."""
    options = environment.load_options() | given
    return options, read_pairs("--adapter", options.pop("adapter", None))


def open_model(name: str, given: dict[str, Any]) -> "Model":
    options, adapters = read_loading(given)
    from budwood.api.loading import load_with

    return load_with(name, options, adapters)
