"""The adapters that a blend is made of, as a runner reads them."""

from collections.abc import Sequence
from typing import NamedTuple

from budwood import cache
from budwood.checkpoints.locate import Source
from budwood.errors import LoadError


class Ingredient(NamedTuple):
    source: Source
    name: str
    digest: str  # of the adapter as it is served
    strength: float

    def check(self, digest: str) -> None:
        """`digest` is that of its files, as they were just read."""
        if digest != self.digest:
            raise LoadError(f"The files of {self.name} have changed since it was loaded. Load it again to blend it.")


def blend_digest(ingredients: Sequence[Ingredient]) -> str:
    return cache.digest([(one.digest, one.strength) for one in ingredients])
