"""A question as a Python program, which loads the model as the server did and prints the page's answer.

Its paths are absolute, so it runs in any folder.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

from budwood.api import Finetune, Model
from budwood.options import LoadOptions, as_list
from budwood.playground.comparison import Question

PASSED_ON = ("quantize", "same_base", "revision", "device", "trust_remote_code")  # others hold paths, or change no text
CHOSEN_BY_MEMORY = ("none", "int8", "int4", "nf4")  # `auto` may choose another of them, with the server running
CHECKERS_WITH_MODELS = ("classifier", "llama-guard", "salesforce")  # `KIND:MODEL`


def as_python(model: Model, question: Question) -> str:
    side = question.side
    lines = ["import budwood", "", *_loading(model, [one for one in (side.own, side.lender) if one])]
    adapter = _name(model, side.own.name)
    if side.lender:
        lender = f"model.adapters.get({_name(model, side.lender.name)})"
        lines.append(f"finetune = model.adapters.get({adapter}).with_recipe_of({lender})")
        adapter = "finetune"
    arguments = [repr(question.given), f"adapter={adapter}", *_keywords(question.options)]
    return "\n".join([*lines, _call("result = model.generate", arguments), "print(result.text)"])


def _loading(model: Model, used: Sequence[Finetune]) -> list[str]:
    options = model.options
    given = {name: getattr(options, name) for name in PASSED_ON}
    loading = {name: value for name, value in given.items() if value != getattr(LoadOptions, name)}
    if model.quantize in CHOSEN_BY_MEMORY:
        loading["quantize"] = model.quantize
    base = model.base.finetune.source
    if model.source.is_adapter and (options.base or _location(base.name) != base.name):
        loading["base"] = _location(base.name)
    if options.recipe:
        loading["recipe"] = _recipe(model.adapters.main)

    lines = []
    checkers = as_list(options.safety)
    checker_names = [one for one in checkers if isinstance(one, str)]
    if len(checker_names) < len(checkers):
        lines.append("# The server also has safety checkers that are Python objects. Add them to `safety`.")
    if checker_names:
        loading["safety"] = [_checker(model, name) for name in checker_names]

    for finetune in (model.adapters.main, *used):
        checker_names += finetune.recipe.safety
    adapters = _adapters_in(model, [*(one.name for one in used), *checker_names])
    with_other_recipes = [one for one in adapters if not _has_own_recipe(one)]
    if plain := {one.name: str(one.source.folder) for one in adapters if one not in with_other_recipes}:
        loading["adapters"] = plain
    lines.append(_call("model = budwood.load", [repr(_location(model.source.name)), *_keywords(loading)]))
    for one in with_other_recipes:
        lines.append(f"model.add_adapter({one.name!r}, {str(one.source.folder)!r}, recipe={_recipe(one)!r})")
    return lines


def _as_part(name: str) -> str:
    """A pattern for a name by itself, in a blend, or as a checker's model."""
    return rf"(?<![^+:= ]){re.escape(name)}(?![^+*?& ])"


def _adapters_in(model: Model, texts: Sequence[str]) -> list[Finetune]:
    """Those that any of the texts names, besides the model itself and its base."""
    others = [name for name in model.adapters.names() if name not in (model.name, model.base.finetune.name)]
    return [model.adapters.get(name) for name in others if any(re.search(_as_part(name), text) for text in texts)]


def _name(model: Model, name: str) -> str:
    """An expression, since the program's model and its base may go by other names than the server's."""
    if name == model.base.finetune.name and name != model.name:
        return "model.base.finetune.name"
    if name in model.adapters.names() and name != model.name:
        return repr(name)
    pieces = re.split(f"({_as_part(model.name)})", name)
    return " + ".join("model.name" if piece == model.name else repr(piece) for piece in pieces if piece)


def _location(name: str) -> str:
    """A folder's absolute path. A Hub id stays as it is."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.is_dir() else name


def _recipe(finetune: Finetune) -> str:
    """A file's absolute path. A built-in recipe's name stays as it is."""
    path = Path(finetune.recipe.origin)
    return str(path.absolute()) if path.is_file() else finetune.recipe.origin


def _has_own_recipe(finetune: Finetune) -> bool:
    """Or none, so that its folder alone gives it."""
    return not finetune.recipe.origin or Path(finetune.recipe.origin).parent == finetune.source.folder


def _checker(model: Model, name: str) -> str:
    """With the absolute path of its model, unless that is one of the served adapters."""

    def located(checkers_model: str) -> str:
        return checkers_model if model.adapters.has(checkers_model) else _location(checkers_model)

    short_name, _, query = name.partition("?")
    kind, _, value = short_name.partition(":")
    if value and kind in CHECKERS_WITH_MODELS:
        short_name = f"{kind}:{located(value)}"
    options = {option: located(given) if option == "model" else given for option, given in parse_qsl(query)}
    return f"{short_name}?{urlencode(options, safe='/,')}" if options else short_name


def _keywords(values: Mapping[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in values.items()]


def _call(function: str, arguments: Sequence[str]) -> str:
    return "".join([f"{function}(\n", *(f"    {argument},\n" for argument in arguments), ")"])
