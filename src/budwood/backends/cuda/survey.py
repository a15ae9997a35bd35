"""Finds out whether the CUDA back end can run a forward pass, before any weights are prepared for it."""

from budwood.backends.operations import Attention, Linear, Norm, Operations
from budwood.errors import UnsupportedError

NOTHING = object()  # stands for every tensor


class Survey(Operations):
    """It does nothing, but declines all that the kernels lack."""

    def inputs(self, width: int) -> object:
        return NOTHING

    def scored(self, x: object) -> object:
        return NOTHING

    def norm(self, x: object, norm: Norm, add: object = None) -> object:
        return NOTHING

    def linear(self, x: object, linear: Linear, activation: str | None = None) -> object:
        return NOTHING

    def attention(self, qkv: object, attention: Attention) -> object:
        lacks = {
            "norms across heads": attention.norms_span_heads,
            "normalised values": attention.normalises_values,
            "keys that serve as values": attention.values_are_keys,
            "KV that layers share": attention.shares_kv_of,
            "attention sinks": attention.sinks,
            "queries that grow with their position": attention.query_growth,
        }
        for lack, is_needed in lacks.items():
            if is_needed:
                raise UnsupportedError(lack)
        return NOTHING
