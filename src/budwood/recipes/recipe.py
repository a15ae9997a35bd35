"""What a recipe declares, and how `budwood.toml` is read."""

import json
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import jinja2.meta

from budwood.checkpoints.quantize import read_quantization
from budwood.errors import BudwoodError, LoadError, first_line, suggestion
from budwood.options import Name
from budwood.settings import BANS, POSITIVE, RULES, read_settings, read_value
from budwood.text.files import read_text
from budwood.text.templates import RECIPE

VERSION = 1
FILE_NAME = "budwood.toml"
BUILT_IN = Path(__file__).parent / "builtin"
REPLY_VALUES = ("text", "token_ids", "time", "prompt", "messages", "finish_reason")
LIMITED = ("max_new_tokens", "num_return_sequences", "num_beams", "temperature", "top_k", "top_p", "max_time")
SECTIONS: dict[str, dict[str, Any]] = {  # each key's type, or the values that it takes
    "prompt": {
        "raw": bool, "template": str, "system": str, "user": str, "string": str, "messages": dict, "max_tokens": int,
        "max_total_tokens": int, "trim": ("refuse", "keep-end", "field"), "trim_field": str,
        "other_values": ("refuse", "text"),
    },
    "output": {"include_prompt": bool, "strip": bool, "after": str, "extract": ("list", "object", "line", "rest"),
               "when": str},
    "reply": {"array": bool, "fields": dict, "debug": dict},
}  # fmt: skip
TOP_LEVEL = {"version": int, "quantize": str, "safety": list} | dict.fromkeys(
    ("fields", "generation", "limits", "aliases", *SECTIONS), dict
)


@dataclass(frozen=True)
class PromptRules:
    raw: bool = False  # a string is raw text everywhere, also where it would become a chat message
    template: str | None = None
    system: str | None = None
    user: str | None = None
    string: str | None = None  # the field that a plain string fills
    messages: Mapping[str, str] = field(default_factory=dict)  # role: the field that its message fills
    max_tokens: int | None = None
    max_total_tokens: int | None = None
    trim: str = "refuse"
    trim_field: str | None = None
    other_values: str = "refuse"

    @property
    def formats_strings(self) -> bool:
        return self.system is not None or self.user is not None or self.string is not None


@dataclass(frozen=True)
class OutputRules:
    include_prompt: bool = False
    strip: bool = False
    after: str | None = None
    extract: str | None = None
    when: str | None = None  # the request's switch that turns extraction on


@dataclass(frozen=True)
class ReplyShape:
    array: bool = False
    fields: Mapping[str, str] = field(default_factory=lambda: {"generated_text": "text"})
    debug: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Recipe:
    source: str = ""  # the content as sorted JSON: the same however the file is spelt, and in every release
    origin: str = field(default="", compare=False)  # its built-in name, or its file
    quantize: str | None = None
    safety: tuple[str, ...] = ()
    fields: Mapping[str, Any] = field(default_factory=dict)  # each one's default; None if it is required
    prompt: PromptRules = PromptRules()
    generation: Mapping[str, Any] = field(default_factory=dict)
    limits: Mapping[str, Any] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)  # a request's own name for a setting: ours
    output: OutputRules = OutputRules()
    reply: ReplyShape | None = None

    @property
    def required_fields(self) -> list[str]:
        return [name for name, default in self.fields.items() if default is None]

    def under(self, operator: "Recipe") -> "Recipe":
        """With the bans and limits of an operator's recipe too."""
        bans = {
            name: tuple(dict.fromkeys((*self.generation.get(name, ()), *operator.generation[name])))
            for name in BANS
            if name in operator.generation
        }
        limits = {name: min(most, self.limits.get(name, most)) for name, most in operator.limits.items()}
        return replace(self, generation={**self.generation, **bans}, limits={**self.limits, **limits})


def built_in_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def find_recipe(name: Name) -> Path:
    """`name` is a built-in recipe or a file."""
    if (known := str(name).lower()) in (names := built_in_names()):
        return BUILT_IN / f"{known}.toml"
    if not Path(name).is_file():
        raise LoadError(f"{name} is no file and no built-in recipe ({', '.join(names)}).{suggestion(known, names)}")
    return Path(name)


def recipe_in(folder: Path) -> Recipe:
    found = sorted(path for path in folder.iterdir() if path.name.lower() == FILE_NAME)
    return read_recipe(found[-1]) if found else Recipe()


def read_recipe(path: Path) -> Recipe:
    try:
        return replace(
            _parse(tomllib.loads(read_text(path))), origin=path.stem if path.parent == BUILT_IN else str(path)
        )
    except (BudwoodError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise LoadError(f"In the recipe {path}: {first_line(error)}") from error


def _one_of(what: str, value: Any, known: Collection[str]) -> None:
    if not isinstance(value, str) or value not in known:
        hint = suggestion(str(value), known) or f" Known: {', '.join(known) or 'none'}."
        raise LoadError(f"{what} {value!r:.60} is unknown.{hint}")


def _check_table(table: Mapping[str, Any], kinds: Mapping[str, Any], prefix: str = "") -> None:
    names = {str: "a string", int: "a whole number", bool: "true or false", dict: "a table", list: "a list"}
    for key, value in table.items():
        if key not in kinds and (
            homes := [name for name, keys in {**SECTIONS, "generation": RULES}.items() if key in keys]
        ):
            raise LoadError(f"the key {prefix + key!r} belongs under [{homes[0]}].")
        _one_of("the key", prefix + key, [prefix + name for name in kinds])
        if isinstance(kinds[key], tuple):
            _one_of(f"{prefix}{key} =", value, kinds[key])
        elif type(value) is not kinds[key]:
            raise LoadError(f"{prefix}{key} must be {names[kinds[key]]}.")


def _parse(content: dict[str, Any]) -> Recipe:
    if isinstance(version := content.get("version"), int) and version > VERSION:
        raise LoadError(f"version {version} needs a newer budwood. This one reads version {VERSION}.")
    _check_table(content, TOP_LEVEL)
    if version != VERSION:
        raise LoadError(f"the first line must be `version = {VERSION}`.")
    for name, kinds in SECTIONS.items():
        _check_table(content.get(name, {}), kinds, f"{name}.")
    prompt, output = PromptRules(**content.get("prompt", {})), OutputRules(**content.get("output", {}))
    reply = ReplyShape(**content["reply"]) if "reply" in content else None
    for value in (*reply.fields.values(), *reply.debug.values()) if reply else ():
        _one_of("the reply value", value, REPLY_VALUES)
    if (output.after or output.when) and not output.extract:
        raise LoadError("output.after and output.when need output.extract.")
    for name in content.get("limits", {}):
        _one_of("the limit", name, LIMITED)
    for name in content.get("aliases", {}).values():
        _one_of("the setting", name, RULES)
    if not all(isinstance(name, str) for name in content.get("safety", ())):
        raise LoadError("safety must be a list of checkers' names.")
    generation = content.get("generation", {})
    if isinstance(generation.get("json_schema"), str):
        try:
            generation["json_schema"] = json.loads(generation["json_schema"])
        except ValueError as error:
            raise LoadError(f"generation.json_schema is not JSON: {error}.") from error
    return Recipe(
        source=json.dumps(content, sort_keys=True, default=str),
        quantize=read_quantization(content["quantize"]) if "quantize" in content else None,
        safety=tuple(content.get("safety", ())),
        fields=_check_prompt(prompt, content.get("fields", {})),
        prompt=prompt,
        generation=read_settings(generation),
        limits=read_settings(content.get("limits", {})),
        aliases=content.get("aliases", {}),
        output=output,
        reply=reply,
    )


def _variables(key: str, source: str) -> list[str]:
    """In the order of their first use."""
    try:
        names = jinja2.meta.find_undeclared_variables(RECIPE.parse(source)) - RECIPE.globals.keys()
    except jinja2.TemplateError as error:
        raise LoadError(f"prompt.{key} is not a valid template: {first_line(error)}") from error
    in_tags = re.findall(r"\w+", " ".join(re.findall(r"\{[{%].*?[%}]\}", source, re.DOTALL)))
    return sorted(names - {"bos_token", "eos_token"}, key=[*in_tags, *sorted(names)].index)


def _check_prompt(prompt: PromptRules, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Gives the fields, which are the templates' variables."""
    if prompt.template is not None and (prompt.system is not None or prompt.user is not None):
        raise LoadError("give prompt.template, or prompt.system and prompt.user, but not both.")
    sources = {key: source for key in ("template", "system", "user") if (source := getattr(prompt, key)) is not None}
    fields = {name: defaults.get(name) for key, source in sources.items() for name in _variables(key, source)}
    if prompt.raw and (sources.keys() - {"template"} or prompt.string):
        raise LoadError("prompt.raw leaves strings as they are, so it goes with no prompt.string, system or user.")
    for key in sources.keys() - {"system"}:
        if not _variables(key, sources[key]):
            raise LoadError(f"prompt.{key} uses no field. Write a field as {{{{ name }}}}.")
    for role in prompt.messages:
        _one_of("the role", role, ("system", "user"))
    for name in (*defaults, *prompt.messages.values(), *{prompt.string, prompt.trim_field} - {None}):
        _one_of("the field", name, fields)
    if (prompt.trim == "field") != (prompt.trim_field is not None):
        raise LoadError('prompt.trim = "field" and prompt.trim_field go together.')
    for key in ("max_tokens", "max_total_tokens"):
        if getattr(prompt, key) is not None:
            read_value(f"prompt.{key}", getattr(prompt, key), POSITIVE)
    return fields
