"""The modules that a checkpoint must hold, and which of them give each site its weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from budwood.backends.operations import Linear, Norm, Vector
from budwood.checkpoints.experts import ExpertSet
from budwood.decoder.fields import Fields

HEAD = "lm_head"


class Projection(NamedTuple):
    """A linear module."""

    outputs: int
    inputs: int
    biased: bool = False
    transposed: bool = False  # stored as [inputs, outputs]
    role: Literal["plain", "router", "expert"] = "plain"


class EmbeddingTable(NamedTuple):
    rows: int
    width: int
    factor: float = 1  # of each row that is looked up


class Part(NamedTuple):
    """The rows of a projection that make one part of a linear. With experts, there is a projection for each."""

    modules: tuple[str, ...]
    row_count: int
    first_row: int = 0
    run: int = 0  # if set, it has this many rows and then skips as many, again and again

    @property
    def rows(self) -> np.ndarray:
        counted = np.arange(self.row_count)
        skipped = counted // self.run * self.run if self.run else 0
        return self.first_row + counted + skipped


class VectorSource(NamedTuple):
    """The tensors behind a norm or a vector."""

    weight: str
    shape: tuple[int, ...]
    bias: str | None = None  # of the shape [shape[0]]
    offset: float = 0
    factor: float = 1
    repeats: int = 1

    def prepared(self, stored: np.ndarray) -> np.ndarray:
        """As a back end takes it: a convolution's [channels, 1, taps] becomes [taps, channels]."""
        values = (stored.astype(np.float32) + self.offset) * self.factor
        return values[:, 0].T if values.ndim > 1 else values.repeat(self.repeats)


@dataclass
class Modules:
    """Each method notes what a site needs, and gives the site."""

    embeddings: dict[str, EmbeddingTable] = field(default_factory=dict)
    projections: dict[str, Projection] = field(default_factory=dict)
    expert_sets: list[ExpertSet] = field(default_factory=list)
    idle: list[str] = field(default_factory=list)  # modules that files may hold, and that have no effect
    # By site
    linears: dict[str, tuple[Part, ...]] = field(default_factory=dict)
    vectors: dict[str, VectorSource] = field(default_factory=dict)

    def linear(self, name: str, parts: Sequence[Part]) -> Linear:
        self.linears[name] = tuple(parts)
        inputs = self.projections[parts[0].modules[0]].inputs
        return Linear(name, inputs, outputs=tuple(part.row_count for part in parts))

    def parts(self, module: str, widths: Sequence[int], projection: Projection) -> list[Part]:
        """Of a module that holds them one under another. Its outputs are their sum."""
        self.projections[module] = projection._replace(outputs=sum(widths))
        return [Part((module,), width, first_row=sum(widths[:index])) for index, width in enumerate(widths)]

    def whole(self, module: str, projection: Projection) -> Linear:
        """A linear that is just one module."""
        return self.linear(module, self.parts(module, [projection.outputs], projection))

    def side_by_side(self, modules: Sequence[str], widths: Sequence[int], projection: Projection) -> list[Part]:
        """There is a module for each width, or one for all."""
        if len(modules) == 1:
            return self.parts(modules[0], widths, projection)
        pairs = zip(modules, widths, strict=True)
        return [part for module, width in pairs for part in self.parts(module, [width], projection)]

    def vector(self, name: str, source: VectorSource) -> Vector:
        self.vectors[name] = source
        return Vector(name)

    def tensor(self, name: str, width: int) -> Vector:
        """A vector that is not a module's weight."""
        return self.vector(name, VectorSource(name, shape=(width,)))

    def norm(self, module: str, fields: Fields, width: int | None = None) -> Norm:
        """Of the family's usual kind. Its width is the residual stream's, unless given."""
        family = fields.family
        bias = f"{module}.bias" if family.centred_norms else None
        self.vectors[module] = VectorSource(f"{module}.weight", (width or fields.hidden,), bias, family.norm_offset)
        return Norm(module, fields.epsilon, family.centred_norms)

    def optional_norm(self, layer: str, module: str | None, fields: Fields, width: int | None = None) -> Norm | None:
        return self.norm(f"{layer}.{module}", fields, width) if module else None
