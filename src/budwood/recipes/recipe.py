"""A recipe, and how its `budwood.toml` is found and read."""

import json
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from budwood.checkpoints.quantize import read_quantization
from budwood.errors import BudwoodError, LoadError, first_line, suggestion
from budwood.options import Name
from budwood.recipes.tables import OutputRules, PoolingMode, ProblemType, PromptRules, ReplyShape, TopLevel
from budwood.settings import read_settings, with_bans
from budwood.text.files import read_text

VERSION = 1
FILE_NAME = "budwood.toml"
BUILT_IN = Path(__file__).parent / "builtin"


@dataclass(frozen=True)
class Recipe:
    source: str = ""  # the content as sorted JSON: the same however the file is spelt, and in every release
    origin: str = field(default="", compare=False)  # its built-in name, or its file
    quantize: str | None = None
    draft: str | None = None  # a folder or a Hub id
    safety: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # this and the next are a classifier's
    problem_type: ProblemType | None = None
    pooling: PoolingMode | None = None  # this and the next are an embedding model's
    normalize: bool | None = None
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
        limits = {name: min(most, self.limits.get(name, most)) for name, most in operator.limits.items()}
        return replace(
            self, generation=with_bans(self.generation, operator.generation), limits={**self.limits, **limits}
        )


def built_in_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def find_recipe(name: Name) -> Path:
    """`name` is a built-in recipe or a file."""
    names = built_in_names()
    lowered = str(name).lower()
    if lowered in names:
        return BUILT_IN / f"{lowered}.toml"
    if not Path(name).is_file():
        raise LoadError(f"{name} is no file and no built-in recipe ({', '.join(names)}).{suggestion(lowered, names)}")
    return Path(name)


def recipe_in(folder: Path) -> Recipe:
    found = sorted(path for path in folder.iterdir() if path.name.lower() == FILE_NAME)
    return read_recipe(found[-1]) if found else Recipe()


def read_recipe(path: Path) -> Recipe:
    origin = path.stem if path.parent == BUILT_IN else str(path)
    try:
        return _parse(tomllib.loads(read_text(path)), origin, path.parent)
    except (BudwoodError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise LoadError(f"In the recipe {path}: {first_line(error)}") from error


def _parse(content: dict[str, Any], origin: str, folder: Path) -> Recipe:
    from budwood.recipes import validation  # importing pydantic is slow, and a model with no recipe needs none

    version = content.get("version")
    if isinstance(version, int) and version > VERSION:  # before its keys, which this release may not know
        raise LoadError(f"version {version} needs a newer budwood. This one reads version {VERSION}.")
    top = validation.read_table(TopLevel, content)
    if top.version != VERSION:
        raise LoadError(f"the first line must be `version = {VERSION}`.")
    prompt = validation.read_table(PromptRules, top.prompt, "prompt.")
    output = validation.read_table(OutputRules, top.output, "output.")
    reply = None if top.reply is None else validation.read_table(ReplyShape, top.reply, "reply.")
    validation.check_output(output)
    validation.check_aliases(top.aliases)
    fields = validation.read_fields(prompt, top.fields)
    validation.check_trimming(prompt)
    _decode_json_schema(content.get("generation", {}))  # so `source` is the same for a string and a table
    content.pop("draft", None)  # it changes no text, so a batch resumes with or without it
    return Recipe(
        source=json.dumps(content, sort_keys=True, default=str),
        origin=origin,
        quantize=None if top.quantize is None else read_quantization(top.quantize),
        draft=None if top.draft is None else _find_draft(top.draft, folder),
        safety=tuple(top.safety),
        labels=tuple(top.labels),
        problem_type=top.problem_type,
        pooling=top.pooling,
        normalize=top.normalize,
        fields=fields,
        prompt=prompt,
        generation=read_settings(content.get("generation", {})),
        limits=read_settings(content.get("limits", {})),
        aliases=top.aliases,
        output=output,
        reply=reply,
    )


def _find_draft(name: str, folder: Path) -> str:
    """A relative path starts at the recipe's folder."""
    if not name.strip():
        raise LoadError("draft is empty. Give a folder or a Hub id.")
    return str(folder / name) if (folder / name).is_dir() else name


def _decode_json_schema(generation: dict[str, Any]) -> None:
    """In place, if it was written as a string."""
    if isinstance(generation.get("json_schema"), str):
        try:
            generation["json_schema"] = json.loads(generation["json_schema"])
        except ValueError as error:
            raise LoadError(f"generation.json_schema is not JSON: {error}.") from error
