"""`serve --config`: a deployment in a TOML file. Its paths start at that file's folder."""

import os
import re
import tomllib
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, unquote

from budwood.deployment import VERSION, Deployment, read_deployment
from budwood.errors import BudwoodError, first_line
from budwood.recipes.recipe import built_in_names
from budwood.text.files import read_text

MODEL_OPTIONS = ("base", "draft")  # each takes a folder or a Hub id
_CHECKERS_MODEL = re.compile(r"^(classifier|llama-guard|salesforce):(?P<value>[^?]+)|[?&]model=(?P<option>[^&]+)")


def read_config(path: Path) -> Deployment:
    text = read_text(path)
    try:
        table = tomllib.loads(text)
        if "version" not in map(str.lower, table):
            raise BudwoodError(f"the first line must be `version = {VERSION}`.")
        return _anchored(read_deployment(table), path.absolute().parent)
    except (BudwoodError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise BudwoodError(f"In the config {path}: {first_line(error)}") from error


def _anchored(deployment: Deployment, folder: Path) -> Deployment:
    loading = dict(deployment.loading)
    for name in MODEL_OPTIONS:
        if loading.get(name, "none") != "none":
            loading[name] = _folder_or_id(loading[name], folder)
    if "adapter_dir" in loading:
        loading["adapter_dir"] = _beside(loading["adapter_dir"], folder)
    if "recipe" in loading and loading["recipe"].lower() not in built_in_names():
        loading["recipe"] = _beside(loading["recipe"], folder)
    if "safety" in loading:
        loading["safety"] = [_anchored_checker(name, folder, deployment) for name in loading["safety"]]
    return replace(
        deployment,
        model=deployment.model and _folder_or_id(deployment.model, folder),
        loading=loading,
        adapters={name: _folder_or_id(path, folder) for name, path in deployment.adapters.items()},
    )


def _beside(path: str, folder: Path) -> str:
    return os.path.normpath(folder / os.path.expanduser(path))


def _folder_or_id(name: str, folder: Path) -> str:
    path = _beside(name, folder)
    if name.startswith((".", "/", "~")) or (name.strip() and os.path.exists(path)):
        return path
    if os.path.exists(name):  # it would be taken from the working folder, which a teammate does not share
        raise BudwoodError(f"paths start at the config's own folder, and there is no {path}.")
    return name


def _anchored_checker(name: str, folder: Path, deployment: Deployment) -> str:
    def anchored(found: re.Match[str]) -> str:
        if found["option"]:
            return found[0].removesuffix(found["option"]) + quote(_folder_or_id(unquote(found["option"]), folder))
        if found["value"] in deployment.adapters:
            return found[0]
        return found[0].removesuffix(found["value"]) + _folder_or_id(found["value"], folder)

    return _CHECKERS_MODEL.sub(anchored, name)
