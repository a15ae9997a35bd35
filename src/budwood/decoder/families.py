"""The model families on the fast path, by `model_type`: what their modules are called, and how they differ."""

from dataclasses import replace

from budwood.decoder.family import Family, Mixture

_ATTENTION_BIASES = ("attention_bias", "attention_bias", False)
_WINDOWS = ("layer_types", "sliding_window")
_EXPERTS = ("num_local_experts", "num_experts_per_tok", "moe_intermediate_size")
_EXPERTS_ARE_THE_MLP = {"moe_intermediate_size": "intermediate_size"}

_LLAMA = Family(biases=("attention_bias", "attention_bias", "mlp_bias"))
_MISTRAL = Family(windows_everywhere=True, fields=("sliding_window",))
_MIXTRAL = replace(
    _MISTRAL,
    renames={".block_sparse_moe.": ".mlp."},
    mixture=Mixture(each=("w1", "w3", "w2")),
    fields=("sliding_window", *_EXPERTS),
    spellings=_EXPERTS_ARE_THE_MLP,
)

_QWEN2 = Family(biases=(True, False, False), fields=_WINDOWS)
_QWEN3 = Family(query_norm="self_attn.q_norm", key_norm="self_attn.k_norm", biases=_ATTENTION_BIASES, fields=_WINDOWS)
_QWEN3_EXPERTS = (*_EXPERTS, "decoder_sparse_step", "mlp_only_layers")
_QWEN3_5 = replace(_QWEN3, norm_offset=1, gates_attention=True, delta_net="linear_attn", fields=(
    "layer_types", "linear_conv_kernel_dim", "linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim",
    "linear_value_head_dim",
))  # fmt: skip
_QWEN3_5_MOE = replace(
    _QWEN3_5,
    up=("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
    down="mlp.shared_expert.down_proj",
    mixture=Mixture(keeps_dense=True, dense_gate="mlp.shared_expert_gate"),
    fields=(*_QWEN3_5.fields, *_EXPERTS),
    spellings={"num_local_experts": "num_experts", "intermediate_size": "shared_expert_intermediate_size"},
)

_GEMMA = Family(norm_offset=1, scales_embedding=True, biases=_ATTENTION_BIASES, fields=("use_bidirectional_attention",))
_GEMMA2_FIELDS = (*_GEMMA.fields, *_WINDOWS, "final_logit_softcapping")
_GEMMA2 = replace(
    _GEMMA,
    after_mixer_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    after_mlp_norm="post_feedforward_layernorm",
    fields=(*_GEMMA2_FIELDS, "query_pre_attn_scalar", "attn_logit_softcapping"),
    spellings={"hidden_act": "hidden_activation"},
)
_GEMMA3 = replace(
    _GEMMA2,
    query_norm="self_attn.q_norm",
    key_norm="self_attn.k_norm",
    fields=(*_GEMMA2_FIELDS, "query_pre_attn_scalar"),
)
_GEMMA4_DENSE = replace(
    _GEMMA3,
    layer_scale="layer_scalar",
    norm_offset=0,
    normalises_values=True,
    fields=(*_GEMMA2_FIELDS, "attention_k_eq_v", "num_kv_shared_layers", "use_double_wide_mlp"),
    fixed={"attention_multiplier": 1},
    layer_fields=("head_dim", "num_key_value_heads"),
)
_GEMMA4 = replace(
    _GEMMA4_DENSE,
    mixture=Mixture(
        module="experts",
        router="router.proj",
        scales="router.per_expert_scale",
        keeps_dense=True,
        after_dense_norm="post_feedforward_layernorm_1",
        router_scale="router.scale",
        norm="pre_feedforward_layernorm_2",
        after_norm="post_feedforward_layernorm_2",
    ),
    fields=(
        *_GEMMA4_DENSE.fields,
        *_EXPERTS,
        "enable_moe_block",
        "hidden_size_per_layer_input",
        "vocab_size_per_layer_input",
    ),
    spellings=_GEMMA2.spellings | {"num_local_experts": "num_experts", "num_experts_per_tok": "top_k_experts"},
)

_GPT_OSS = Family(
    renames={".router.linear.": ".router."},  # Unsloth's
    sinks="self_attn.sinks",
    mixture=Mixture(router="mlp.router", biased=True, transposed=True, interleaved=True),
    biases=_ATTENTION_BIASES,
    fields=(*_WINDOWS, *_EXPERTS, "swiglu_limit", "swiglu_alpha"),
    spellings=_EXPERTS_ARE_THE_MLP,
)

_GRANITE = replace(
    _LLAMA, fields=("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
)
_GRANITE_MOE = Family(
    renames={
        "moe.input_linear.weight": "moe.experts.gate_up_proj",
        "moe.output_linear.weight": "moe.experts.down_proj",
        "moe.input_linear.lora_": "moe.experts.gate_up_proj.lora_",
        "moe.output_linear.lora_": "moe.experts.down_proj.lora_",
        "moe.router.layer.": "moe.router.",
    },
    mixture=Mixture(module="block_sparse_moe.experts", router="block_sparse_moe.router"),
    biases=_ATTENTION_BIASES,
    fields=(*_GRANITE.fields, *_EXPERTS),
    spellings=_EXPERTS_ARE_THE_MLP,
)
_GRANITE4 = replace(  # as far as it has no Mamba layers
    _GRANITE_MOE,
    up=("shared_mlp.input_linear",),
    down="shared_mlp.output_linear",
    mixture=Mixture(module="block_sparse_moe.experts", router="block_sparse_moe.router", keeps_dense=True),
    fields=(*_GRANITE_MOE.fields, "layer_types", "position_embedding_type"),
    spellings=_EXPERTS_ARE_THE_MLP | {"intermediate_size": "shared_intermediate_size"},
)

_LFM2_FIELDS = ("layer_types", "conv_L_cache", "conv_bias")
_LFM2 = Family(
    final_norm="embedding_norm",
    mixer_norm="operator_norm",
    query_norm="self_attn.q_layernorm",
    key_norm="self_attn.k_layernorm",
    output="self_attn.out_proj",
    convolution="conv",
    mlp_norm="ffn_norm",
    up=("feed_forward.w1", "feed_forward.w3"),
    down="feed_forward.w2",
    fields=(*_LFM2_FIELDS, "block_auto_adjust_ff_dim", "block_ffn_dim_multiplier", "block_multiple_of"),
    spellings={"rms_norm_eps": "norm_eps"},
    fixed={"hidden_act": "silu"},
)
_LFM2_MOE = replace(
    _LFM2,
    mixture=Mixture(
        module="feed_forward.experts",
        each=("w1", "w3", "w2"),
        router="feed_forward.gate",
        scoring="sigmoid",
        choice_biases="feed_forward.expert_bias",
    ),
    fields=(*_LFM2_FIELDS, *_EXPERTS, "num_dense_layers", "use_expert_bias", "norm_topk_prob", "routed_scaling_factor"),
    spellings=_LFM2.spellings | {"num_local_experts": "num_experts"},
)

_OLMO2 = Family(
    mixer_norm=None,
    query_norm="self_attn.q_norm",
    key_norm="self_attn.k_norm",
    after_mixer_norm="post_attention_layernorm",
    mlp_norm=None,
    after_mlp_norm="post_feedforward_layernorm",
    norms_span_heads=True,
    biases=_ATTENTION_BIASES,
)

_GPT2 = Family(
    embedding="wte",
    positions="wpe",
    layers="h",
    final_norm="ln_f",
    mixer_norm="ln_1",
    qkv=("attn.c_attn",),
    output="attn.c_proj",
    mlp_norm="ln_2",
    up=("mlp.c_fc",),
    down="mlp.c_proj",
    gated=False,
    transposed=True,
    centred_norms=True,
    biases=(True, True, True),
    fields=("scale_attn_weights", "scale_attn_by_inverse_layer_idx", "add_cross_attention"),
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
)

FAMILIES = {
    "llama": _LLAMA,
    "smollm3": replace(_LLAMA, fields=(*_WINDOWS, "no_rope_layers")),
    "mistral": _MISTRAL,
    "ministral": Family(fields=_WINDOWS),
    "ministral3": replace(_MISTRAL, grows_queries=True),
    "mixtral": _MIXTRAL,
    "qwen2": _QWEN2,
    "qwen2_5_vl_text": _QWEN2,
    "qwen3": _QWEN3,
    "qwen3_vl_text": replace(_QWEN3, fields=()),
    "qwen3_moe": replace(
        _QWEN3, mixture=Mixture(), windows_everywhere=True, fields=(*_QWEN3_EXPERTS, "norm_topk_prob", "sliding_window")
    ),
    "qwen3_vl_moe_text": replace(_QWEN3, mixture=Mixture(), fields=_QWEN3_EXPERTS),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "gemma4_text": _GEMMA4,
    "gemma4_unified_text": _GEMMA4_DENSE,
    "gpt_oss": _GPT_OSS,
    "granite": _GRANITE,
    "granitemoe": _GRANITE_MOE,
    "granitemoehybrid": _GRANITE4,
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2_MOE,
    "olmo2": _OLMO2,
    "olmo3": replace(_OLMO2, fields=_WINDOWS),
    "phi3": replace(_MISTRAL, qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",)),
    "gpt2": _GPT2,
}
# Models with a tower for images or sound, which on text alone are just the model in their `text_config`
WRAPPERS = (
    "gemma3", "gemma4", "gemma4_unified", "lfm2_vl", "mistral3", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5",
    "qwen3_5_moe",
)  # fmt: skip
