"""Tiny wrappers, hybrids and mixtures of experts, and the classes that people train them through."""

import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from support.tiny import SHAPE, make_tokenizer, randomise

SMALL = SHAPE | {"hidden_size": 64, "intermediate_size": 96}
HEADS = {"head_dim": 16}
WINDOW = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
DELTA_NET = HEADS | {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "rope_parameters": MROPE,
}  # fmt: skip
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
PER_LAYER = {"vocab_size_per_layer_input": SHAPE["vocab_size"], "hidden_size_per_layer_input": 8}
SHARED_KV = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": WINDOW["layer_types"] * 2}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16}
TEXT = {
    "jamba": {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128},
    "nemotron_h": HEADS | {
        "layers_block_type": ["linear_attention", "moe", "full_attention"], "num_hidden_layers": 3, "n_groups": 1,
        "mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 8, "chunk_size": 16, "n_routed_experts": 4,
        "moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 24, "use_mamba_kernels": False,
    },
    "granitemoehybrid": MAMBA | EXPERTS | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 24},
    "mamba": {"state_size": 8},
    "qwen3_moe": QWEN_EXPERTS,
    "gpt_oss": HEADS | WINDOW | EXPERTS,
    "ministral3": HEADS,
    "mixtral": EXPERTS,
    "granite": {"logits_scaling": 2.0},
    "granitemoe": EXPERTS,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "olmo2": {},
    "olmo3": WINDOW,
    "gemma3n_text": HEADS | WINDOW | PER_LAYER | SHARED_KV | {
        "laurel_rank": 4, "activation_sparsity_pattern": [0.0] * 4,
    },
}  # fmt: skip
WRAPPERS = {  # the text's config, and the tower's
    "llama4": (
        HEADS | EXPERTS | {"intermediate_size_mlp": 96, "attention_chunk_size": 12, "no_rope_layers": [1, 0]},
        TOWER | {"image_size": 28, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
    ),
    "qwen3_5": (DELTA_NET, QWEN_TOWER),
    "qwen3_5_moe": (DELTA_NET | QWEN_EXPERTS | {"shared_expert_intermediate_size": 24}, QWEN_TOWER),
    "qwen4": (  # once the indexer must choose, transformers' logits for a prefix change with what follows it
        DELTA_NET | {"hc_lowrank": 8, "indexer_n_heads": 2, "indexer_head_dim": 16, "indexer_budget": 64},
        QWEN_TOWER,
    ),
    "qwen3_vl": (HEADS | {"rope_parameters": MROPE}, QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "mistral3": (HEADS | {"model_type": "mistral"}, TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "gemma4": (HEADS | WINDOW | PER_LAYER | SHARED_KV | {"global_head_dim": 32}, GEMMA4_TOWER),
    "gemma4/experts": (  # its last layer has fewer and wider KV heads
        HEADS | WINDOW | {
            "global_head_dim": 48, "num_global_key_value_heads": 1, "attention_k_eq_v": True, "enable_moe_block": True,
            "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 24, "hidden_size_per_layer_input": 0,
        },
        GEMMA4_TOWER,
    ),
}  # fmt: skip


def save_base(family, folder):
    torch.manual_seed(0)
    if family in WRAPPERS:
        text, tower = WRAPPERS[family]
        config = AutoConfig.for_model(family.partition("/")[0], text_config=SMALL | text, vision_config=dict(tower))
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SMALL | TEXT[family]))
    with torch.no_grad():
        for weight in model.parameters():
            weight.nan_to_num_(0, 0, 0)
    randomise(model).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def open_for_training(base, through="named"):
    """The model that gives logits, and the part of it that PEFT is given."""
    if through == "causal":
        model = AutoModelForCausalLM.from_pretrained(base)
    else:
        model = getattr(transformers, AutoConfig.from_pretrained(base).architectures[0]).from_pretrained(base)
    return model.eval(), model.get_decoder() if through == "text" else model


def save_adapter(base, folder, through="named", **options):
    """Trains on every linear layer that PEFT allows, and on the experts. Returns the model as PEFT loads it again."""
    torch.manual_seed(1)
    _, part = open_for_training(base, through)
    linears = [name for name, module in part.named_modules() if type(module) is torch.nn.Linear]
    experts = [name for name, weight in part.named_parameters() if weight.ndim == 3 and "conv" not in name]
    defaults = {
        "target_modules": "|".join(name for name in linears if not name.endswith(("lm_head", "out_proj", "router"))),
        "target_parameters": sorted({".".join(name.split(".")[-2:]) for name in experts if "expert" in name}) or None,
    }
    trained = get_peft_model(part, LoraConfig(**{"r": 2, "lora_alpha": 4} | defaults | options))
    with torch.no_grad():
        for weight in trained.parameters():
            if weight.requires_grad:
                weight += torch.randn_like(weight) * 0.08
    trained.save_pretrained(folder)
    model, part = open_for_training(base, through)
    PeftModel.from_pretrained(part, folder)
    return model.eval()
