"""The adapters that a model answers to: those added by name, the subfolders of a folder, and blends of them."""

import dataclasses
import logging
import os
import threading
from collections import OrderedDict, defaultdict
from pathlib import Path
from typing import NamedTuple

from budwood.checkpoints.files import State, states
from budwood.checkpoints.kinds import Kind
from budwood.checkpoints.locate import Source
from budwood.errors import AdapterFolderError, LoadError, RequestError, UnknownAdapterError, suggestion
from budwood.finetunes.base import Base
from budwood.finetunes.blend_names import read_blend
from budwood.finetunes.blends import Blends
from budwood.finetunes.finetune import Finetune
from budwood.recipes.recipe import Recipe
from budwood.safety.selection import Safety

log = logging.getLogger("budwood")

BASE_NAME = "base"
NAMES_IN_ERRORS = 50
LOADS_AT_ONCE = 2
LONGEST_NAME = 256
LONGEST_LOOKED_UP_NAME = 300  # too long for any folder already, so what follows cannot matter


class Loaded(NamedTuple):
    finetune: Finetune
    states: dict[str, State]  # of the files, when last looked at
    failure: str | None = None  # why the files, as they are now, did not replace it


def adapter_in(parent: Path | None, name: str) -> Path | None:
    if not parent or not name.isprintable() or name.startswith(".") or {"/", "\\"} & set(name):
        return None
    folder = Path(os.path.realpath(parent / name[:LONGEST_LOOKED_UP_NAME]))
    is_inside = parent in folder.parents
    return folder if is_inside and os.path.isfile(folder / "adapter_config.json") else None


class Adapters:
    """A request keeps the `Finetune` that it started with, so replacing or evicting one disturbs nothing."""

    def __init__(
        self, base: Base, *, main: Finetune, folder: Path | None, memory: int, safety: Safety, operator: Recipe
    ) -> None:
        """The bans and limits of the `operator`'s recipe hold under every name."""
        self._operator = operator
        self._base = base
        self._folder = folder
        self._safety = safety
        self.memory = memory  # bytes, for the adapters of the folder. Blends have as much again.
        self.load_count = 0
        self._blends = Blends(base, memory)
        main = self._guarded(main)
        bare = self._guarded(base.finetune)
        self._fixed = {name: one for one in (bare, main) for name in (one.source.name, one.name)}
        self._aliases = {BASE_NAME: bare, "tgi": main, "dummy": main}  # clients send the last two for no name
        self._added: dict[str, Finetune] = {}
        self._loaded: OrderedDict[str, Loaded] = OrderedDict()  # from the folder; least recently used first
        self._lock = threading.Lock()
        self._load_turns = threading.Semaphore(LOADS_AT_ONCE)
        self._name_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self.main = main

    def _guarded(self, finetune: Finetune, download: bool = True) -> Finetune:
        guards = self._safety.guards(finetune.recipe.safety, download)
        return dataclasses.replace(finetune, guards=guards, recipe=finetune.recipe.under(self._operator))

    def names(self) -> list[str]:
        inside = sorted(os.listdir(self._folder)) if self._folder and self._folder.is_dir() else []
        found = [name for name in inside if self._subfolder(name)]
        return list(dict.fromkeys([self.main.name, self._base.finetune.name, *self._added, *found]))

    def in_memory(self) -> dict[str, Loaded]:
        """By name, without blends."""
        with self._lock:
            always = {one.name: Loaded(one, {}) for one in (*self._fixed.values(), *self._added.values())}
            return {**self._loaded, **always}

    def resident_names(self) -> list[str]:
        """Those that are always in memory."""
        return [*self._fixed, *self._added, *(name for name in self._aliases if not self._subfolder(name))]

    def add(self, finetune: Finetune, replace: bool) -> None:
        finetune = self._guarded(finetune)
        with self._lock:
            self.check_name(finetune.name, replace)
            self._added[finetune.name] = finetune

    def check_name(self, name: str, replace: bool) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= LONGEST_NAME or not name.isprintable():
            raise RequestError(f"An adapter's name is 1 to {LONGEST_NAME} printable characters.", "adapter")
        if name in self._fixed:
            raise RequestError(f"{name!r} names the model itself or its base. Choose another name.", "adapter")
        if not replace and (name in self._added or self._subfolder(name)):
            raise RequestError(f"There is already an adapter named {name!r}.", "adapter")

    def remove(self, name: str) -> None:
        if self._added.pop(name, None):
            self._blends.clear()
            return
        if name in self._fixed:
            raise RequestError(f"{name!r} is the model itself or its base, which cannot be removed.", "adapter")
        if self._subfolder(name):
            raise RequestError(f"{name!r} is in the adapter folder. Remove it from there.", "adapter")
        raise self._unknown(name)

    def ready(self, name: str | None) -> Finetune | None:
        """The fine-tune, unless it has to be loaded first."""
        if name is None:
            return self.main
        if not isinstance(name, str):
            raise RequestError("An adapter is chosen by its name, a string.", "adapter")
        terms = self._terms(name)
        if not terms:
            return self._ready_by_itself(name)
        parts = [(part, strength) for term, strength in terms if (part := self._ready_by_itself(term))]
        return self._blends.ready(name, parts)

    def has(self, name: str) -> bool:
        """Of exactly this name."""
        return name in self._fixed or name in self._added or name in self._aliases or bool(self._subfolder(name))

    def is_blend(self, name: str) -> bool:
        return bool(self._terms(name))

    def _terms(self, name: str) -> list[tuple[str, float]] | None:
        """None unless it is a blend. An adapter with exactly that name wins."""
        return None if self.has(name) else read_blend(name, self.has)

    def _ready_by_itself(self, name: str) -> Finetune | None:
        if found := self._fixed.get(name) or self._added.get(name):
            return found
        folder = self._subfolder(name)
        if not folder and name in self._aliases:
            return self._aliases[name]
        if not folder:
            with self._lock:
                self._loaded.pop(name, None)
            return None
        current = states(folder)
        with self._lock:
            loaded = self._loaded.get(name)
            if loaded and loaded.states == current:
                self._loaded.move_to_end(name)
                return loaded.finetune
        return None

    def get(self, name: str | None) -> Finetune:
        if found := self.ready(name):
            return found
        terms = self._terms(str(name))
        if not terms:
            return self._get_by_itself(str(name))
        for term, _ in terms:  # before any is loaded
            if not self.has(term):
                raise self._unknown(term)
        parts = {term: self._get_by_itself(term) for term, _ in terms}
        try:
            return self._blends.get(str(name), [(parts[term], strength) for term, strength in terms])
        except LoadError as error:
            raise self._without_paths(error) from error

    def kind_of(self, name: str) -> Kind:
        """It makes no blend."""
        terms = self._terms(name)
        return self._get_by_itself(terms[0][0] if terms else name).kind

    def _get_by_itself(self, name: str) -> Finetune:
        if found := self._ready_by_itself(name):
            return found
        folder = self._subfolder(name)
        if not folder:
            raise self._unknown(name)
        with self._name_locks[name], self._load_turns:
            return self._ready_by_itself(name) or self._load(name, folder)

    def _without_paths(self, error: Exception) -> AdapterFolderError:
        message = str(error).replace(f"{self._folder}{os.sep}", "")
        for known in self._fixed.values():
            message = message.replace(known.source.name, known.name) if os.path.isabs(known.source.name) else message
        return AdapterFolderError(message)

    def _load(self, name: str, folder: Path) -> Finetune:
        before = states(folder)
        failure = None
        try:
            finetune = self._guarded(self._base.attach(name, Source(name, folder)), download=False)
        except (LoadError, OSError) as error:
            old = self._loaded.get(name)
            if not old:
                raise self._without_paths(error) from error
            log.warning("%s keeps its earlier weights: %s", name, error)
            finetune = old.finetune
            failure = str(self._without_paths(error))
        with self._lock:
            self.load_count += 1
            self._loaded[name] = Loaded(finetune, before, failure)
            self._loaded.move_to_end(name)
            while len(self._loaded) > 1 and self.nbytes > self.memory:
                self._loaded.popitem(last=False)
        return finetune

    @property
    def nbytes(self) -> int:
        """Of the adapters loaded from the folder."""
        return sum(loaded.finetune.adapter.nbytes for loaded in list(self._loaded.values()))

    def _subfolder(self, name: str) -> Path | None:
        return adapter_in(self._folder, name)

    def _unknown(self, name: str) -> UnknownAdapterError:
        names = self.names()
        listed = ", ".join(names[:NAMES_IN_ERRORS])
        if len(names) > NAMES_IN_ERRORS:
            listed += f" and {len(names) - NAMES_IN_ERRORS} more"
        known = f"Known: {listed}."
        return UnknownAdapterError(f"There is no adapter {name!a:.80}.{suggestion(name, names)} {known}", "adapter")
