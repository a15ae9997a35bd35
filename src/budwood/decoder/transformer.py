"""The forward pass."""

from budwood.backends.operations import Attention, DeltaNet, Norm, Operations, Tensor, Vector
from budwood.decoder.architecture import Architecture
from budwood.decoder.layers import Layer, Mixer, OwnInput


def forward(model: Architecture, ops: Operations, layers: list[Layer] | None = None) -> list[Tensor]:
    """From embedded tokens to the scored rows' logits, if there is a head, and hidden states.

    `layers` keeps only those.
    """
    layers = layers or model.layers
    last_with_state = next(layer for layer in reversed(layers) if layer.mixer.keeps_state)
    stream = _Stream(ops, ops.inputs(model.hidden), model.update_factor)
    layer_inputs: list[Tensor] = []  # a projection and an embedding, each with a part for every layer
    if model.layer_inputs:
        widths = model.layer_inputs.outputs
        layer_inputs = [ops.linear(stream.read(), model.layer_inputs), ops.input_parts(widths[0], len(widths))]

    for index, layer in enumerate(layers):
        mixed = _mix(ops, stream.read(layer.mixer_norm), layer.mixer)
        if layer is last_with_state:  # the other rows have left their state, which is all that they are for
            stream.keep_scored_rows()
            mixed, *layer_inputs = (ops.scored(x) for x in (mixed, *layer_inputs))
        stream.add(_normed(ops, ops.linear(mixed, layer.mixer.output), layer.after_mixer_norm))
        stream.add(_normed(ops, _feed_forward(ops, stream, layer), layer.after_feed_forward_norm))
        if layer.own_input:
            projected, embedded = (ops.part(x, index) for x in layer_inputs)
            stream.add(_take_in(ops, stream.read(), projected, embedded, layer.own_input))
        if layer.scale:
            stream.settle(layer.scale)

    hidden = stream.read(model.final_norm)
    return [ops.linear(ops.predicting(hidden), model.head), hidden] if model.head else [hidden]


def _mix(ops: Operations, x: Tensor, mixer: Mixer) -> Tensor:
    inputs = ops.linear(x, mixer.inputs)
    if isinstance(mixer.operation, Attention):
        mixed = ops.attention(inputs, mixer.operation)
    elif isinstance(mixer.operation, DeltaNet):
        mixed = ops.delta_net(inputs, mixer.operation)
    else:
        mixed = ops.convolution(inputs, mixer.operation)
    return mixed if mixer.gate_part is None else ops.gate(ops.part(inputs, mixer.gate_part), mixed, "sigmoid")


def _feed_forward(ops: Operations, stream: "_Stream", layer: Layer) -> Tensor:
    x = stream.read(layer.feed_forward_norm)
    results = []
    if dense := layer.dense:
        result = ops.linear(ops.linear(x, dense.up, dense.activation), dense.down)
        if dense.gate:
            result = ops.gate(ops.linear(x, dense.gate), result, "sigmoid")
        results.append(_normed(ops, result, dense.after_norm))
    if routed := layer.routed:
        logits = ops.linear(stream.read(routed.router_norm) if routed.router_norm else x, routed.router)
        result = ops.experts(stream.read(routed.norm) if routed.norm else x, logits, routed.experts)
        results.append(_normed(ops, result, routed.after_norm))
    return ops.add(*results) if len(results) > 1 else results[0]


def _take_in(ops: Operations, x: Tensor, projected: Tensor, embedded: Tensor, own: OwnInput) -> Tensor:
    token = ops.add(ops.norm(projected, own.norm), embedded)
    gated = ops.gate(ops.linear(x, own.gate), token, own.activation)
    return ops.norm(ops.linear(gated, own.output), own.after_norm)


def _normed(ops: Operations, x: Tensor, norm: Norm | None) -> Tensor:
    return ops.norm(x, norm) if norm else x


class _Stream:
    """The residual stream. An update waits for the next norm, which adds it in the same pass."""

    def __init__(self, ops: Operations, x: Tensor, update_factor: float) -> None:
        self._ops = ops
        self._x = x
        self._update_factor = update_factor
        self._update: Tensor | None = None

    def add(self, update: Tensor) -> None:
        self._update = update

    def settle(self, scale: Vector | None = None) -> None:
        if self._update is not None:
            self._x = self._ops.add(self._x, self._update, self._update_factor, scale)
            self._update = None

    def read(self, norm: Norm | None = None) -> Tensor:
        if norm is None or self._update_factor != 1:
            self.settle()
        update, self._update = self._update, None
        return self._ops.norm(self._x, norm, add=update) if norm else self._x

    def keep_scored_rows(self) -> None:
        self._x = self._ops.scored(self._x)
