"""Fine-tunes that are added up and scaled. Clients make them up, so the latest few are kept, within a budget."""

import json
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from budwood.checkpoints.ingredients import Ingredient, blend_digest
from budwood.checkpoints.kinds import Kind
from budwood.checkpoints.peft_config import LoraConfig
from budwood.engine.runner import Adapter
from budwood.errors import BusyError, LoadError, RequestError
from budwood.finetunes.base import Base
from budwood.finetunes.finetune import Finetune
from budwood.recipes.recipe import Recipe
from budwood.settings import with_bans

KEPT_BLENDS = 16
RELEASE_SECONDS = 0.5  # the engine lets go of a request's blend just after its last token, and not before
POLL_SECONDS = 0.005
PROMPT_LIMITS = ("max_tokens", "max_total_tokens")

Parts = Sequence[tuple[Finetune, float]]  # each with its strength


class _Kept(NamedTuple):
    parts: list[weakref.ref[Finetune]]  # a blend does not keep its parts in memory
    blend: Finetune


class Blends:
    def __init__(self, base: Base, memory: int) -> None:
        """`memory` is in bytes, for the blends that are kept and those that requests still use."""
        self._base = base
        self._memory = memory
        self._kept: OrderedDict[str, _Kept] = OrderedDict()  # by name; least recently used first
        self._alive = weakref.WeakValueDictionary[str, Adapter]()  # by digest
        self._lock = threading.Lock()
        self._building = threading.Lock()

    def ready(self, name: str, parts: Parts) -> Finetune | None:
        """None unless it was made of these very fine-tunes."""
        with self._lock:
            kept = self._kept.get(name)
            if not kept or [held() for held in kept.parts] != [part for part, _ in parts]:
                return None
            self._kept.move_to_end(name)
            return kept.blend

    def get(self, name: str, parts: Parts) -> Finetune:
        with self._building:
            if found := self.ready(name, parts):
                return found
            finetunes = [part for part, _ in parts]
            _check_parts(finetunes)
            blend = _with_rules_of_all(finetunes, name, self._adapter(parts))
            with self._lock:
                self._kept.pop(name, None)
                self._kept[name] = _Kept(list(map(weakref.ref, finetunes)), blend)
                if len(self._kept) > KEPT_BLENDS:
                    self._kept.popitem(last=False)
            return blend

    def clear(self) -> None:
        with self._lock:
            self._kept.clear()

    def _adapter(self, parts: Parts) -> Adapter:
        strengths: dict[Finetune, float] = {}
        for part, strength in parts:
            strengths[part] = strengths.get(part, 0.0) + strength
        if list(strengths.values()) == [1]:
            return parts[0][0].adapter
        ingredients = [Ingredient(one.source, one.name, one.adapter.digest, strengths[one]) for one in strengths]
        if adapter := self._alive.get(blend_digest(ingredients)):
            return adapter
        for ingredient in ingredients:
            _check_files(ingredient)
        self._make_room(sum(part.adapter.nbytes for part in strengths))
        adapter = self._base.load_blend(ingredients)
        self._alive[adapter.digest] = adapter
        return adapter

    def _make_room(self, needed_bytes: int) -> None:
        """One blend by itself always has room."""
        deadline = time.monotonic() + RELEASE_SECONDS
        while self._alive and sum(one.nbytes for one in self._alive.values()) + needed_bytes > self._memory:
            if self._forget_oldest():
                continue
            if time.monotonic() > deadline:
                raise BusyError("Other blends are using all of the adapter memory. Try again shortly.", "adapter")
            time.sleep(POLL_SECONDS)

    def _forget_oldest(self) -> bool:
        """False if none is kept."""
        with self._lock:
            return bool(self._kept) and bool(self._kept.popitem(last=False))


def _check_files(ingredient: Ingredient) -> None:
    if not ingredient.source.is_adapter:
        raise LoadError(f"The files of {ingredient.name} are gone, and a blend is made from them.")
    if LoraConfig(ingredient.source)["use_dora"]:
        reason = "whose lengths would have to be worked out again from all of the base's weights"
        raise RequestError(f"{ingredient.name} cannot be scaled or blended: it is a DoRA, {reason}.", "adapter")


def _check_parts(parts: Sequence[Finetune]) -> None:
    first = parts[0]
    for other in parts:
        if not other.adapter.digest:
            raise RequestError(f"{other.name} is no adapter, so it cannot be scaled or blended.", "adapter")
        if other is not first and (obstacle := _obstacle(first, other)):
            raise RequestError(f"{first.name} and {other.name} cannot be blended: {obstacle}.", "adapter")


def _obstacle(first: Finetune, other: Finetune) -> str | None:
    if first.adapter.vocabulary != other.adapter.vocabulary or not first.codec.has_tokens_of(other.codec):
        return "they have different tokenizers"
    if first.kind is other.kind is Kind.CLASSIFIER:
        return "each has saved a head of its own"
    if other.kind not in (Kind.WRITER, first.kind):
        return f"the first part says what a blend gives, and only {other.name} can {other.kind.value}"
    return None


def _with_rules_of_all(parts: Sequence[Finetune], name: str, adapter: Adapter) -> Finetune:
    """The first part's prompt and defaults, with every part's checkers, bans and limits."""
    first = parts[0]
    recipes = [part.recipe for part in parts]
    limits = {
        key: min(filter(None, (getattr(one.prompt, key) for one in recipes)), default=None) for key in PROMPT_LIMITS
    }
    recipe = replace(
        reduce(Recipe.under, recipes),
        source=json.dumps([one.source for one in recipes]),
        prompt=replace(
            first.recipe.prompt, max_tokens=limits["max_tokens"], max_total_tokens=limits["max_total_tokens"]
        ),
    )
    return replace(
        first,
        name=name,
        first_part=first.name,
        adapter=adapter,
        recipe=recipe,
        defaults=reduce(with_bans, (part.defaults for part in parts)),
        guards=tuple(dict.fromkeys(guard for part in parts for guard in part.guards)),
    )
