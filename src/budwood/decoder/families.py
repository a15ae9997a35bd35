"""The model families on the fast path: what their modules are called, and how they differ from Llama."""

import re
from dataclasses import dataclass, field, replace

_WRAPPERS = re.compile(r"(?:(?:base_model|model|language_model|transformer)\.)*")
_NOT_TEXT_WEIGHTS = re.compile(r"(vision_tower|multi_modal_projector)\..*|.*\.(inv_freq|attn\.(masked_)?bias)")


def short_name(stored: str) -> str | None:
    """A tensor's name without the wrappers that differ between ways of saving. None if text never uses it."""
    name = _WRAPPERS.sub("", stored, count=1)
    return None if _NOT_TEXT_WEIGHTS.fullmatch(name) else name


@dataclass(frozen=True)
class Family:
    embedding: str = "embed_tokens"
    positions: str | None = None  # learned, in place of rotary
    layers: str = "layers"
    final_norm: str = "norm"
    # Within a layer. One name in `qkv`, or in `up` when gated, is a fused module.
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    query_norm: str | None = None
    key_norm: str | None = None
    output: str = "self_attn.o_proj"
    after_attention_norm: str | None = None
    mlp_norm: str = "post_attention_layernorm"
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"
    after_mlp_norm: str | None = None

    gated: bool = True
    transposed: bool = False  # matrices are stored as [inputs, outputs]
    centred_norms: bool = False
    norm_offset: float = 0  # added to every norm's weight
    scales_embedding: bool = False
    # For qkv, output and the MLP: whether there are biases, or the config field that says so.
    biases: tuple[bool | str, bool | str, bool | str] = (False, False, False)
    windows: str | None = None  # `sliding_window` holds in "all" layers, or in those that "layer_types" marks
    spellings: dict[str, str] = field(default_factory=dict)  # Llama's name for a config field: this family's
    fields: tuple[str, ...] = ()  # config fields beyond Llama's that take effect


_LLAMA = Family(biases=("attention_bias", "attention_bias", "mlp_bias"))
_ATTENTION_BIASES = ("attention_bias", "attention_bias", False)
_GEMMA = Family(norm_offset=1, scales_embedding=True, biases=_ATTENTION_BIASES, fields=("use_bidirectional_attention",))
_GEMMA2 = replace(
    _GEMMA,
    after_attention_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    after_mlp_norm="post_feedforward_layernorm",
    windows="layer_types",
    spellings={"hidden_act": "hidden_activation"},
    fields=(*_GEMMA.fields, "query_pre_attn_scalar", "final_logit_softcapping", "attn_logit_softcapping"),
)

FAMILIES = {
    "llama": _LLAMA,
    "mistral": Family(windows="all"),
    "qwen2": Family(biases=(True, False, False), windows="layer_types"),
    "qwen3": Family(
        query_norm="self_attn.q_norm", key_norm="self_attn.k_norm", biases=_ATTENTION_BIASES, windows="layer_types"
    ),
    "smollm3": replace(_LLAMA, windows="layer_types", fields=("no_rope_layers",)),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": replace(
        _GEMMA2, query_norm="self_attn.q_norm", key_norm="self_attn.k_norm", fields=_GEMMA2.fields[:-1]
    ),
    "phi3": Family(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",), windows="all"),
    "gpt2": Family(
        embedding="wte",
        positions="wpe",
        layers="h",
        final_norm="ln_f",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        output="attn.c_proj",
        mlp_norm="ln_2",
        up=("mlp.c_fc",),
        down="mlp.c_proj",
        gated=False,
        transposed=True,
        centred_norms=True,
        biases=(True, True, True),
        spellings={
            "hidden_size": "n_embd",
            "intermediate_size": "n_inner",
            "num_hidden_layers": "n_layer",
            "num_attention_heads": "n_head",
            "num_key_value_heads": "n_head",
            "head_dim": "",
            "max_position_embeddings": "n_positions",
            "hidden_act": "activation_function",
            "rms_norm_eps": "layer_norm_epsilon",
        },
        fields=("scale_attn_weights", "scale_attn_by_inverse_layer_idx", "add_cross_attention"),
    ),
}
