"""A server, written down: its model, adapters and options. A config file holds one, as do a cluster's `args`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from budwood import environment
from budwood.errors import BudwoodError, suggestion
from budwood.options import OPTIONS, SERVE_OPTIONS, Option

VERSION = 1
SIZES = ("kv_memory", "adapter_memory")  # may be a number of bytes too
NEEDS: dict[object, str] = {
    str: "a string",
    int: "a whole number",
    bool: "true or false",
    list[str]: "a list of strings",
}


@dataclass(frozen=True)
class Deployment:
    """It has only what was given."""

    model: str | None = None
    loading: Mapping[str, Any] = field(default_factory=dict)  # for `load`
    adapters: Mapping[str, str] = field(default_factory=dict)
    serving: Mapping[str, Any] = field(default_factory=dict)  # for `ServeOptions`

    def under(self, other: "Deployment") -> "Deployment":
        """The other's values win. A revision belongs to its model, and goes when that is replaced."""
        keeps_model = self.model is None or other.model in (None, self.model)
        own = {name: value for name, value in self.loading.items() if keeps_model or name != "revision"}
        return Deployment(
            model=other.model or self.model,
            loading={**own, **other.loading},
            adapters={**self.adapters, **other.adapters},
            serving={**self.serving, **other.serving},
        )

    def load_options(self) -> dict[str, Any]:
        return {**self.loading, "adapters": self.adapters, "hide_paths": True}


def over_environment(given: Deployment) -> Deployment:
    """With the environment's values for what it lacks."""
    model = given.model or environment.model_name()
    return Deployment(model, environment.load_options(), serving=environment.serve_options()).under(given)


def read_deployment(table: Mapping[str, Any]) -> Deployment:
    values = {str(key).lower().replace("-", "_"): value for key, value in table.items() if value is not None}
    if len(values) < sum(value is not None for value in table.values()):
        raise BudwoodError("a key is given twice, in two spellings.")
    version = values.pop("version", VERSION)
    if type(version) is int and version > VERSION:  # before its keys, which this release may not know
        raise BudwoodError(f"version {version} needs a newer budwood. This one reads version {VERSION}.")
    if type(version) is not int or version != VERSION:
        raise BudwoodError(f"version must be the number {VERSION}.")
    known = ("version", "model", "adapters", *OPTIONS, *SERVE_OPTIONS)
    for key in values:
        if key not in known:
            raise BudwoodError(f"the key {key!r:.60} is unknown.{suggestion(key, known)}")

    adapters = values.get("adapters", {})
    if not isinstance(adapters, Mapping):
        raise BudwoodError("adapters must be a table, from each name to its folder or Hub id.")
    for name, path in adapters.items():
        if not isinstance(path, str):
            hint = " Options go above [adapters]." if name in known else ""
            raise BudwoodError(f"the adapter {name!r:.60} must be a folder or a Hub id.{hint}")
    if not isinstance(values.get("model", ""), str):
        raise BudwoodError("model must be a string.")
    return Deployment(values.get("model"), _checked(values, OPTIONS), adapters, _checked(values, SERVE_OPTIONS))


def _checked(values: Mapping[str, Any], declared: Mapping[str, Option]) -> dict[str, Any]:
    """No error shows a value, which may be a key."""
    checked = {}
    for name in values.keys() & declared.keys():
        value = values[name]
        kind = declared[name].kind.on_command_line
        if kind == list[str]:
            value = [value] if isinstance(value, str) else value
            fits = isinstance(value, list) and all(isinstance(item, str) for item in value)
        else:
            fits = type(value) is kind or (name in SIZES and type(value) is int)
        if not fits:
            raise BudwoodError(f"{name} must be {NEEDS[kind]}.")
        checked[name] = value
    return checked
