"""What can differ between model families. The defaults are Llama's, and `families.py` has the table."""

import re
from dataclasses import dataclass, field
from typing import Literal

_WRAPPERS = re.compile(r"(?:(?:base_model|model|language_model|transformer)\.)*")
# Towers for images and sound, a head that drafts tokens, and buffers that older releases of transformers saved
_NOT_TEXT_WEIGHTS = re.compile(
    r"(vision_tower|vision_embedder|visual|multi_modal_projector|audio_tower|embed_vision|embed_audio|mtp)\..*"
    r"|.*\.(inv_freq|attn\.(masked_)?bias)"
)


def short_name(stored: str) -> str | None:
    """A tensor's name without the wrappers that differ between ways of saving. None if text never uses it."""
    name = _WRAPPERS.sub("", stored, count=1)
    return None if _NOT_TEXT_WEIGHTS.fullmatch(name) else name


@dataclass(frozen=True)
class Mixture:
    """A family's experts. Names are within a layer."""

    module: str = "mlp.experts"
    each: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # where each expert has modules of its own
    router: str = "mlp.gate"
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    choice_biases: str | None = None
    scales: str | None = None
    biased: bool = False  # the router and the experts
    # Of the tensors that hold all experts
    transposed: bool = False  # [experts, inputs, outputs]
    interleaved: bool = False  # the gate's rows and the others take turns

    keeps_dense: bool = False  # the dense feed-forward runs too, and the two are added
    dense_gate: str | None = None
    after_dense_norm: str | None = None
    # With these, the router and the experts each read the residual stream for themselves.
    router_scale: str | None = None
    norm: str | None = None
    after_norm: str | None = None


@dataclass(frozen=True)
class Family:
    embedding: str = "embed_tokens"
    positions: str | None = None  # learned, in place of rotary
    layers: str = "layers"
    final_norm: str = "norm"
    renames: dict[str, str] = field(default_factory=dict)  # from how some files spell part of a name, to ours

    # Within a layer. One name in `qkv`, or in `up` when gated, is a fused module.
    mixer_norm: str | None = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    query_norm: str | None = None
    key_norm: str | None = None
    sinks: str | None = None
    output: str = "self_attn.o_proj"
    delta_net: str | None = None  # the mixer of "linear_attention" layers
    convolution: str | None = None  # of "conv" layers
    after_mixer_norm: str | None = None
    mlp_norm: str | None = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    mixture: Mixture | None = None
    after_mlp_norm: str | None = None
    layer_scale: str | None = None

    gated: bool = True
    transposed: bool = False  # matrices are stored as [inputs, outputs]
    centred_norms: bool = False
    norm_offset: float = 0  # added to every norm's weight
    scales_embedding: bool = False  # by the root of its width
    gates_attention: bool = False  # in the queries' module, each head's rows are followed by as many for its gate
    norms_span_heads: bool = False
    normalises_values: bool = False
    grows_queries: bool = False
    # For qkv, output and the MLP: whether there are biases, or the config field that says so.
    biases: tuple[bool | str, bool | str, bool | str] = (False, False, False)
    windows_everywhere: bool = False  # else `sliding_window` holds in the layers that `layer_types` marks

    # The config. A field takes effect only if it is one of Llama's, or is named here.
    fields: tuple[str, ...] = ()
    spellings: dict[str, str] = field(default_factory=dict)  # from our name for a field, to this family's
    fixed: dict[str, float | str] = field(default_factory=dict)  # values that the family's code has in place of fields
    layer_fields: tuple[str, ...] = ()  # those that `per_layer_config` may set
