"""From checkers' names, `NAME[:VALUE][?OPTION=VALUE&...]`, to loaded checkers. Each loads once."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from urllib.parse import parse_qsl

from budwood.checkpoints.locate import Source, locate
from budwood.errors import BudwoodError, LoadError, OtherBaseError, first_line, needs_extra, suggestion
from budwood.safety.checker import Checker
from budwood.safety.gate import TIMEOUT_SECONDS, Guard
from budwood.safety.llama_guard import LlamaGuard
from budwood.settings import SECONDS, SHARE, read_value

if TYPE_CHECKING:
    from budwood.api import Model

NONE = "none"  # among the names, it turns the recipes' checkers off
TOPICS = "drugs,politics,religion,medical advice,dating"
OPTIONS: dict[str, dict[str, str]] = {  # with their defaults. The value after the colon is the first.
    "salesforce": {"model": "Salesforce/safety-flan-t5-base"},
    "topics": {"topics": TOPICS, "model": "facebook/bart-large-mnli", "threshold": "0.8"},
    "llama-guard": {"model": "meta-llama/Llama-Guard-3-1B", "quantize": "auto"},
    "azure": {"severity": "1"},
    "classifier": {"model": "", "labels": "", "threshold": "0.5"},
}


class LoadModel(Protocol):
    """`budwood.load`, for a checker that runs on our own engine."""

    def __call__(self, model: Path, /, *, quantize: str) -> "Model": ...


class ServedBase(Protocol):
    """For a classifier that is an adapter of the model that it guards."""

    def find(self, name: str) -> Source | None:
        """The adapter that the model serves under that name."""

    def checker(self, name: str, source: Source, *, labels: list[str], threshold: float) -> Checker: ...


class Safety:
    """The main model's checkers guard every adapter. An adapter's recipe adds its own."""

    def __init__(
        self, chosen: Sequence[object], of_main: Sequence[str], load_model: LoadModel, served: ServedBase
    ) -> None:
        """`chosen` is the `safety` option, and `of_main` the list in the main model's recipe.

        They load now, so that a fault shows before the base loads. Only classifiers wait, since they may need it.
        """
        if not all(isinstance(one, str | Checker) for one in chosen):
            raise LoadError("A safety checker is a name, or an object with a `name` and a `check(text, prompt)`.")
        self._load_model = load_model
        self._served = served
        self._uses_recipes = NONE not in chosen
        self._lock = threading.Lock()
        self._loaded: dict[str, Guard] = {}
        self._names = [*(of_main if self._uses_recipes else ()), *(one for one in chosen if isinstance(one, str))]
        self._objects = [Guard(one) for one in chosen if isinstance(one, Checker)]
        self._named([name for name in self._names if not name.startswith("classifier")], download=True)

    def guards(self, of_recipe: Sequence[str], download: bool) -> tuple[Guard, ...]:
        own = self._named(of_recipe, download) if self._uses_recipes else []
        return tuple(dict.fromkeys([*self._named(self._names, download=True), *self._objects, *own]))

    def _named(self, names: Sequence[str], download: bool) -> list[Guard]:
        return [self._loaded.get(name) or self._load(name, download) for name in names if name != NONE]

    def _load(self, name: str, download: bool) -> Guard:
        with self._lock:
            try:
                if name not in self._loaded:  # another thread may have loaded it meanwhile
                    self._loaded[name] = self._make_guard(name, download)
            except Exception as error:
                cause = str(error) if isinstance(error, BudwoodError) else first_line(error)
                raise LoadError(f"The safety checker {name} cannot load. {cause}") from error
            return self._loaded[name]

    def _make_guard(self, name: str, download: bool) -> Guard:
        short_name, _, query = name.partition("?")
        kind, _, value = short_name.partition(":")
        options = _read_options(kind, value, query)
        timeout_seconds = read_value("timeout", options["timeout"], SECONDS)
        return Guard(self._make_checker(kind, short_name, options, download), timeout_seconds)

    def _make_checker(self, kind: str, name: str, options: dict[str, str], download: bool) -> Checker:
        if kind == "azure":
            with needs_extra("azure", "It"):
                from budwood.safety.azure import Azure
            return Azure(int(options["severity"]))
        threshold = read_value("threshold", options.get("threshold", 0), SHARE)  # before any download
        if kind == "classifier":
            return self._make_classifier(name, options["model"], _split(options["labels"]), threshold, download)
        folder = locate(options["model"], download=download).folder
        if kind == "llama-guard":
            return LlamaGuard(self._load_model(folder, quantize=options["quantize"]))
        with needs_extra("torch", "It"):
            from budwood.safety.classifiers import Salesforce, Topics
        if kind == "salesforce":
            return Salesforce(folder)
        return Topics(folder, topics=_split(options["topics"]), threshold=threshold)

    def _make_classifier(self, name: str, model: str, labels: list[str], threshold: float, download: bool) -> Checker:
        """On the served base if it is an adapter of that, and otherwise through transformers."""
        served = self._served.find(model)
        source = served or locate(model, download=download)
        if source.is_adapter:
            try:
                return self._served.checker(name, source, labels=labels, threshold=threshold)
            except OtherBaseError:
                if served:
                    raise
        with needs_extra("torch", "It is no adapter of the served base, so it"):
            from budwood.safety.classifiers import Classifier
        return Classifier(name, source.folder, labels=labels, threshold=threshold)


def _read_options(kind: str, value: str, query: str) -> dict[str, str]:
    if kind not in OPTIONS:
        raise LoadError(f"The checkers are {', '.join(OPTIONS)}.{suggestion(kind, OPTIONS)}")
    defaults = OPTIONS[kind] | {"timeout": str(TIMEOUT_SECONDS)}
    given = dict(parse_qsl(query, strict_parsing=True))
    for option in given:
        if option not in defaults:
            raise LoadError(f"Its options are {', '.join(defaults)}.{suggestion(option, defaults)}")
    if value:
        first_option = next(iter(defaults))
        given[first_option] = value
    return defaults | given


def _split(listed: str) -> list[str]:
    return [word.strip() for word in listed.split(",") if word.strip()]
