"""The forward pass."""

from dataclasses import replace

from budwood.backends.interface import Norm, Operations, Tensor
from budwood.decoder.architecture import HEAD
from budwood.decoder.weights import Weights


def forward(weights: Weights, ops: Operations, depth: int | None = None) -> list[Tensor]:
    """From embedded tokens to the scored rows' logits and hidden states. `depth` keeps only the first layers."""
    architecture, family = weights.architecture, weights.architecture.family
    layers = list(architecture.attention)[:depth]

    def optional_norm(layer: str, module: str | None) -> Norm | None:
        return weights.norm(f"{layer}.{module}") if module else None

    x, update = ops.inputs(architecture.hidden), None
    for layer in layers:
        attention = replace(
            architecture.attention[layer],
            query_norm=optional_norm(layer, family.query_norm),
            key_norm=optional_norm(layer, family.key_norm),
        )
        normed = ops.norm(x, weights.norm(f"{layer}.{family.attention_norm}"), add=update)
        attended = ops.attention(ops.linear(normed, weights.linear(f"{layer}.qkv")), attention)
        if layer == layers[-1]:  # the other rows have left their keys and values, which is all that they are for
            x, attended = ops.scored(x), ops.scored(attended)
        update = ops.linear(attended, weights.linear(f"{layer}.output"))
        if norm := optional_norm(layer, family.after_attention_norm):
            update = ops.norm(update, norm)

        normed = ops.norm(x, weights.norm(f"{layer}.{family.mlp_norm}"), add=update)
        activated = ops.linear(normed, weights.linear(f"{layer}.up"), architecture.activation)
        update = ops.linear(activated, weights.linear(f"{layer}.down"))
        if norm := optional_norm(layer, family.after_mlp_norm):
            update = ops.norm(update, norm)

    hidden = ops.norm(x, weights.norm(family.final_norm), add=update)
    return [ops.linear(hidden, weights.linear(HEAD)), hidden]
