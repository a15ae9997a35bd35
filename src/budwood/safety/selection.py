"""From checkers' names, `NAME[:VALUE][?OPTION=VALUE&...]`, to loaded checkers. Each loads once."""

import threading
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import parse_qsl

from budwood.checkpoints.locate import locate
from budwood.errors import BudwoodError, LoadError, first_line, needs_extra, suggestion
from budwood.safety.checker import Checker
from budwood.safety.gate import TIMEOUT_SECONDS, Guard
from budwood.safety.llama_guard import LlamaGuard
from budwood.settings import RULES, SHARE, read_value

TOPICS = "drugs,politics,religion,medical advice,dating"
OPTIONS: dict[str, dict[str, str]] = {  # with their defaults. The value after the colon is the first.
    "salesforce": {"model": "Salesforce/safety-flan-t5-base"},
    "topics": {"topics": TOPICS, "model": "facebook/bart-large-mnli", "threshold": "0.8"},
    "llama-guard": {"model": "meta-llama/Llama-Guard-3-1B", "quantize": "auto"},
    "azure": {"severity": "1"},
    "classifier": {"model": "", "labels": "", "threshold": "0.5"},
}


class Safety:
    """The main model's checkers guard every adapter. An adapter's recipe adds its own."""

    def __init__(self, chosen: Sequence[object], of_main: Sequence[str], load_model: Callable[..., Any]) -> None:
        self._load_model, self._lock, self._uses_recipes = load_model, threading.Lock(), "none" not in chosen
        self._loaded: dict[str, Guard] = {}
        if not all(isinstance(one, str | Checker) for one in chosen):
            raise LoadError("A safety checker is a name, or an object with a `name` and a `check(text, prompt)`.")
        named = [one for one in (*(of_main if self._uses_recipes else ()), *chosen) if isinstance(one, str)]
        self._everywhere = [*self._load(named, True), *(Guard(one) for one in chosen if isinstance(one, Checker))]

    def guards(self, of_recipe: Sequence[str], download: bool) -> tuple[Guard, ...]:
        return tuple(dict.fromkeys([*self._everywhere, *self._load(of_recipe if self._uses_recipes else (), download)]))

    def _load(self, names: Sequence[str], download: bool) -> list[Guard]:
        for name in (name for name in names if name != "none" and name not in self._loaded):
            with self._lock:
                try:
                    self._loaded[name] = self._loaded.get(name) or self._make(name, download)
                except Exception as error:
                    cause = str(error) if isinstance(error, BudwoodError) else first_line(error)
                    raise LoadError(f"The safety checker {name} cannot load. {cause}") from error
        return [self._loaded[name] for name in names if name != "none"]

    def _make(self, name: str, download: bool) -> Guard:
        head, _, query = name.partition("?")
        kind, _, value = head.partition(":")
        if kind not in OPTIONS:
            raise LoadError(f"The checkers are {', '.join(OPTIONS)}.{suggestion(kind, OPTIONS)}")
        defaults = OPTIONS[kind] | {"timeout": str(TIMEOUT_SECONDS)}
        options = (
            defaults | dict(parse_qsl(query, strict_parsing=True)) | ({next(iter(defaults)): value} if value else {})
        )
        for option in options.keys() - defaults.keys():
            raise LoadError(f"Its options are {', '.join(defaults)}.{suggestion(option, defaults)}")
        timeout = read_value("timeout", options["timeout"], RULES["max_time"])
        threshold = read_value("threshold", options.get("threshold", 0), SHARE)
        if kind == "azure":
            with needs_extra("azure", "It"):
                from budwood.safety.azure import Azure
            return Guard(Azure(int(options["severity"])), timeout)
        folder = locate(options["model"], download=download).folder
        if kind == "llama-guard":
            return Guard(LlamaGuard(self._load_model(folder, quantize=options["quantize"])), timeout)
        with needs_extra("torch", "It"):
            from budwood.safety.classifiers import Classifier, Salesforce, Topics
        if kind == "salesforce":
            return Guard(Salesforce(folder), timeout)
        listed = [
            word.strip() for word in options["topics" if kind == "topics" else "labels"].split(",") if word.strip()
        ]
        return Guard(
            Topics(folder, listed, threshold) if kind == "topics" else Classifier(head, folder, listed, threshold),
            timeout,
        )
