"""What a layer is made of. `transformer.py` runs it."""

from dataclasses import dataclass

from budwood.backends.operations import Attention, Convolution, DeltaNet, Experts, Linear, Norm, Vector


@dataclass(frozen=True)
class Mixer:
    """The half of a layer in which positions meet."""

    inputs: Linear
    operation: Attention | DeltaNet | Convolution
    output: Linear
    gate_part: int | None = None  # of `inputs`: it gates the operation's result

    @property
    def keeps_state(self) -> bool:
        return not (isinstance(self.operation, Attention) and self.operation.shares_kv_of)


@dataclass(frozen=True)
class Dense:
    up: Linear
    activation: str
    down: Linear
    gate: Linear | None = None  # one value, which gates the result
    after_norm: Norm | None = None


@dataclass(frozen=True)
class Routed:
    router: Linear
    experts: Experts
    router_norm: Norm | None = None  # of the residual stream, in place of the layer's `feed_forward_norm`
    norm: Norm | None = None  # the same for the experts
    after_norm: Norm | None = None


@dataclass(frozen=True)
class OwnInput:
    """What a layer does with its own embedding of the token."""

    norm: Norm  # of its part of `Architecture.layer_inputs`
    gate: Linear
    activation: str
    output: Linear
    after_norm: Norm


@dataclass(frozen=True, kw_only=True)
class Layer:
    mixer_norm: Norm | None
    mixer: Mixer
    after_mixer_norm: Norm | None
    feed_forward_norm: Norm | None
    dense: Dense | None  # it has this, the next, or both
    routed: Routed | None
    after_feed_forward_norm: Norm | None
    own_input: OwnInput | None
    scale: Vector | None  # of the residual stream, at the end
