"""What the safety checkers know of the model that they guard. They are chosen before it is loaded."""

from collections.abc import Mapping
from pathlib import Path

from budwood.api.served_checker import ServedChecker
from budwood.checkpoints.locate import Source, locate
from budwood.engine.loop import Engine
from budwood.finetunes.adapters import adapter_in
from budwood.finetunes.base import Base
from budwood.options import Name


class ServedBase:
    def __init__(self, adapters: Mapping[str, Name], folder: Path | None) -> None:
        self._adapters = adapters
        self._folder = folder

    def start(self, base: Base, engine: Engine) -> None:
        self._base = base
        self._engine = engine

    def find(self, name: str) -> Source | None:
        if name in self._adapters:
            return locate(self._adapters[name])
        folder = adapter_in(self._folder, name)
        return Source(name, folder) if folder else None

    def checker(self, name: str, source: Source, *, labels: list[str], threshold: float) -> ServedChecker:
        finetune = self._base.attach(source.name, source)
        return ServedChecker(name, finetune, self._engine, labels=labels, threshold=threshold)
