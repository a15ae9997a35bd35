"""The operations that a forward pass is written in. Their arguments give sizes and names, and hold no weights.

A Linear, a Norm or a Vector is a site: a place whose weights are looked up by its name, in each row's adapter.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from budwood.errors import UnsupportedError

Tensor = Any  # [rows of the batch, width], in a form private to the back end


@dataclass(frozen=True)
class Linear:
    """One or more projections of the same input, side by side. Each is a part of the result."""

    name: str
    inputs: int
    outputs: tuple[int, ...]  # of each part


@dataclass(frozen=True)
class Norm:
    name: str
    epsilon: float
    centred: bool = False  # layer norm; otherwise RMS norm


@dataclass(frozen=True)
class Vector:
    """Weights that an operation uses as they are."""

    name: str


@dataclass(frozen=True, eq=False)
class Rotary:
    frequencies: np.ndarray  # float32 [rotated dimensions / 2]
    magnitude: float


@dataclass(frozen=True)
class QueryGrowth:
    """Queries are multiplied by 1 + rate * log(1 + position // period_tokens)."""

    rate: float
    period_tokens: int


@dataclass(frozen=True, eq=False)
class Attention:
    """Its input's parts are the queries, the keys and the values, as far as it has its own."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None = None
    window: int | None = None  # positions a query sees, its own included
    soft_cap: float | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    norms_span_heads: bool = False  # those two normalise all heads together
    normalises_values: bool = False  # like the keys, but with no weight
    values_are_keys: bool = False  # as they were before their norm and rotation
    shares_kv_of: "Attention | None" = None  # an earlier one
    sinks: Vector | None = None  # [heads]: a score that takes weight from the positions, and has no value
    query_growth: QueryGrowth | None = None


@dataclass(frozen=True)
class Convolution:
    """Of each channel with its own last positions. Its input has three parts, and it gives `c * convolved(a * b)`."""

    width: int
    taps: int  # positions, the row's own included
    weights: Vector  # [taps, width], and perhaps a bias


@dataclass(frozen=True)
class DeltaNet:
    """The gated delta rule. Its input's parts are the queries, keys, values, write strengths, decays and gates.

    The first three pass through a convolution. Each value head keeps a matrix from keys to values.
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    convolution: Vector  # [taps, queries and keys and values]
    log_decay_rates: Vector  # [value heads]
    decay_biases: Vector  # [value heads]
    norm: Norm  # of each head's output


@dataclass(frozen=True)
class ClampedGate:
    """With g = min(gate, limit), it gives g * sigmoid(slope * g) * (clamp(up, -limit, limit) + 1)."""

    limit: float
    slope: float


@dataclass(frozen=True)
class Experts:
    """Each row goes through the gated feed-forwards that its router scores highest, and gets their weighted sum."""

    count: int
    chosen: int  # for each row
    up: Linear  # of one expert: the gate, then what it multiplies
    down: Linear
    activation: str | ClampedGate
    scoring: Literal["softmax", "sigmoid"] = "softmax"  # from the router's logits to weights
    renormalises: bool = True  # so that the chosen weights sum to 1
    factor: float = 1  # of every weight, after that
    choice_biases: Vector | None = None  # [count]: added to the weights, but only for the choice
    scales: Vector | None = None  # [count]: each expert's own factor


class Operations(ABC):
    """A back end declines an operation by raising UnsupportedError, as it does for all that it does not override."""

    @abstractmethod
    def inputs(self, width: int) -> Tensor:
        """The next columns of what `Program.run` is given."""

    @abstractmethod
    def scored(self, x: Tensor) -> Tensor:
        """Keep only the rows that need logits or states."""

    @abstractmethod
    def norm(self, x: Tensor, norm: Norm, add: Tensor | None = None) -> Tensor:
        """Normalise `x`, after adding `add` to it in place."""

    @abstractmethod
    def linear(self, x: Tensor, linear: Linear, activation: str | None = None) -> Tensor:
        """With an activation, two parts give `activation(first) * second`."""

    @abstractmethod
    def attention(self, qkv: Tensor, attention: Attention) -> Tensor:
        """Store this step's keys and values in their pages, then attend to the pages."""

    def predicting(self, x: Tensor) -> Tensor:
        """Of the scored rows, the first ones: those that need logits, and not states. Keeping all is merely slower."""
        return x

    def input_parts(self, width: int, count: int) -> Tensor:
        """Like `inputs`, in several parts of one width."""
        raise UnsupportedError("embeddings for each layer")

    def part(self, x: Tensor, index: int) -> Tensor:
        raise UnsupportedError("gated outputs")

    def gate(self, gates: Tensor, x: Tensor, activation: str) -> Tensor:
        """activation(gates) * x. A single gate holds for its whole row."""
        raise UnsupportedError("gated outputs")

    def add(self, x: Tensor, y: Tensor, y_factor: float = 1, scale: Vector | None = None) -> Tensor:
        """(x + y * y_factor) * scale"""
        raise UnsupportedError("a residual stream that is scaled, or read without a norm")

    def convolution(self, x: Tensor, convolution: Convolution) -> Tensor:
        raise UnsupportedError("convolutions")

    def delta_net(self, x: Tensor, delta_net: DeltaNet) -> Tensor:
        raise UnsupportedError("recurrent layers")

    def experts(self, x: Tensor, router_logits: Tensor, experts: Experts) -> Tensor:
        raise UnsupportedError("experts")
