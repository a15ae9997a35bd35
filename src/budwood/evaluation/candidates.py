"""What is compared: a trainer's checkpoints and final weights, more adapters, and the base."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from budwood.api import Finetune, Model
from budwood.checkpoints.locate import Source, locate
from budwood.errors import BudwoodError
from budwood.finetunes.adapters import BASE_NAME
from budwood.loading.load import load
from budwood.options import Name
from budwood.recipes.recipe import find_recipe, read_recipe, recipe_in

FINAL_NAME = "final"
_CHECKPOINT = re.compile(r"checkpoint-(\d+)", re.IGNORECASE)


@dataclass(frozen=True)
class Candidate:
    name: str
    location: Name | None  # None for the base of the adapters that it runs with
    revision: str | None = None
    recipe: Name | None = None  # in place of its own
    is_whole: bool = False  # a model, and not an adapter
    step: int | None = None  # of the training

    def open(self, options: Mapping[str, Any]) -> Model:
        assert self.location is not None
        own = {"revision": self.revision, "recipe": self.recipe} | ({"base": None} if self.is_whole else {})
        return load(self.location, **{**options, **own})

    def attach_to(self, model: Model) -> Finetune:
        """The model does not hold on to it, so it is freed with its last request."""
        if self.location is None:
            return base_prompted_like(model, model.adapters.main)
        recipe = read_recipe(find_recipe(self.recipe)) if self.recipe else None
        return model.base.attach(self.name, locate(self.location, self.revision), recipe)


class Team(NamedTuple):
    """Candidates that share one loaded base."""

    members: list[Candidate]
    hosts: list[Candidate]  # the first of them that loads brings that base


def base_prompted_like(model: Model, finetune: Finetune) -> Finetune:
    """With the fine-tune's recipe and pooling, and with its chat template if the base has none and knows its tokens."""
    base = replace(model.base.finetune, recipe=finetune.recipe, readout=finetune.readout)
    if not base.language.chat.templates and finetune.codec.size <= base.adapter.vocabulary:
        return replace(base, language=finetune.language)
    return base


def find_teams(model: Name, adapters: Mapping[str, Name], options: Mapping[str, Any]) -> list[Team]:
    """`options` are those of `load`."""
    own = _candidates_in(model, options)
    for name in adapters:
        if name in (BASE_NAME, *(candidate.name for candidate in own)):
            raise BudwoodError(f"{name!r} already names a candidate. Give that adapter another name.")
    added = [
        Candidate(name, path, recipe=None if _recipe_file(Path(path)) else options.get("recipe"))
        for name, path in adapters.items()
    ]
    if added and len(own) == 1 and own[0].is_whole and not options.get("base"):
        base = replace(own[0], name=BASE_NAME)
        return [Team([*added, base], hosts=[base])]

    teams = [Team([candidate], hosts=[candidate]) for candidate in own if candidate.is_whole]
    on_one_base = [candidate for candidate in own if not candidate.is_whole] + added
    if on_one_base:
        teams.append(Team([*on_one_base, Candidate(BASE_NAME, None)], hosts=on_one_base))
    elif options.get("base"):
        last = own[-1]
        recipe = last.recipe or _recipe_file(Path(str(last.location)))
        base = Candidate(BASE_NAME, options["base"], recipe=recipe, is_whole=True)
        teams.append(Team([base], hosts=[base]))
    return teams


def _candidates_in(model: Name, options: Mapping[str, Any]) -> list[Candidate]:
    folder = Path(model).expanduser()
    subfolders = sorted(path for path in folder.iterdir() if path.is_dir()) if folder.is_dir() else []
    steps = {path: int(found[1]) for path in subfolders if (found := _CHECKPOINT.fullmatch(path.name))}
    if not steps or options.get("revision"):
        source = locate(model, options.get("revision"), remote_code=bool(options.get("trust_remote_code")))
        return [Candidate(str(model), model, options.get("revision"), options.get("recipe"), not source.is_adapter)]

    def candidate(name: str, path: Path) -> Candidate:
        recipe = options.get("recipe") or (None if _recipe_file(path) else _recipe_file(folder))
        return Candidate(name, path, recipe=recipe, is_whole=_holds_whole_model(path), step=steps.get(path))

    found_candidates = [candidate(path.name, path) for path in sorted(steps, key=steps.__getitem__)]
    finals = {path.name: path for path in subfolders if path.name.lower().startswith(FINAL_NAME)}
    finals[str(model) if FINAL_NAME in finals else FINAL_NAME] = folder
    return found_candidates + [candidate(name, path) for name, path in finals.items() if _holds_weights(path)]


def _holds_whole_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() and not Source(str(folder), folder).is_adapter


def _holds_weights(folder: Path) -> bool:
    """Some trainers write a config into their output folder before they start."""
    return any(any(folder.glob(pattern)) for pattern in ("*model*.safetensors", "*model*.bin"))


def _recipe_file(folder: Path) -> str | None:
    return (recipe_in(folder).origin or None) if folder.is_dir() else None
