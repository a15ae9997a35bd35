"""Finds out whether the CUDA back end can run a forward pass, and what kinds of work it has, without running it."""

from collections.abc import Hashable

from budwood.backends.interface import Patch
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


class Traits(Survey):
    """It notes all that can decide which binary an operation launches. Equal traits mean the same binaries."""

    def __init__(self, base: Patch) -> None:
        self._base = base
        self.found: set[Hashable] = set()

    def norm(self, x: object, norm: Norm, add: object = None) -> object:
        self.found.add((Norm, norm.centred, add is None))
        return NOTHING

    def linear(self, x: object, linear: Linear, activation: str | None = None) -> object:
        parts = tuple((part.matrix and part.matrix.format, part.bias is None) for part in self._base[linear.name])
        self.found.add((Linear, linear.inputs, linear.outputs, activation, parts))
        return NOTHING

    def attention(self, qkv: object, attention: Attention) -> object:
        sizes = (attention.heads, attention.kv_heads, attention.head_size)
        rotary_pairs = len(attention.rotary.frequencies) if attention.rotary else 0
        self.found.add((Attention, sizes, rotary_pairs, attention.soft_cap, attention.key_norm is None))
        return NOTHING
