"""The one or two fine-tunes that the page compares, and the recipe that each answers by."""

from collections.abc import Sequence
from typing import NamedTuple

from budwood.api import Finetune, Kind, Model


class Choice(NamedTuple):
    name: str
    strength: float = 1

    @property
    def scaled_name(self) -> str:
        """As a request names it."""
        return self.name if self.strength == 1 else f"{self.name}*{self.strength:g}"


class Side(NamedTuple):
    own: Finetune  # as any other client gets it
    lender: Finetune | None  # the other side, where this one takes its recipe

    @property
    def finetune(self) -> Finetune:
        return self.own.with_recipe_of(self.lender) if self.lender else self.own

    @property
    def has_strength(self) -> bool:
        """A whole model has none, and a blend has its strengths in its name."""
        return bool(self.own.adapter.digest) and not self.own.first_part

    @property
    def takes_one_message(self) -> bool:
        """Its recipe puts a message into a field, which leaves no place for earlier ones."""
        rules = self.finetune.recipe.prompt
        return bool(rules.messages or rules.string)


def find_sides(model: Model, names: Sequence[str]) -> list[Side]:
    """A side with no recipe takes the other's, so that a base gets the prompt that its fine-tune gets.

    It may have to load an adapter.
    """
    finetunes = [model.adapters.get(name) for name in names]
    for finetune in finetunes:
        finetune.require(Kind.WRITER)
    lender = next((one for one in finetunes if one.recipe.origin), None)
    return [Side(one, None if one.recipe.origin else lender) for one in finetunes]


def writer_names(model: Model) -> list[str]:
    """It includes all in the adapter folder, since their kinds are known only once they are loaded."""
    adapters = model.adapters
    others = {name for name in adapters.resident_names() if adapters.get(name).kind is not Kind.WRITER}
    return [name for name in adapters.names() if name not in others]
