"""Tiny random models and adapters, saved by transformers and PEFT. Every weight is large enough to matter."""

import shutil
import warnings
from copy import deepcopy
from functools import cache

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from support.real import PROSE, SMOL

VOCABULARY = 700
CONTROLS = ["<pad>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
BOS, EOS, END_OF_TURN = 1, 2, 4
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think>' if think }}{% endif %}"
)
SHAPE = {
    "vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024,
    "pad_token_id": 0, "bos_token_id": BOS, "eos_token_id": EOS,
}  # fmt: skip
ODD = {"hidden_size": 72, "intermediate_size": 100, "num_attention_heads": 3, "num_key_value_heads": 1}
MIXED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA3 = MIXED | {"head_dim": 48, "query_pre_attn_scalar": 20}
BASES = {
    "llama": {"tie_word_embeddings": False},
    "llama/tied": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "llama/odd": ODD | {"hidden_act": "gelu"},
    "mistral": {"sliding_window": 20, "head_dim": 40},
    "ministral": MIXED | {"head_dim": 32},
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": {"head_dim": 48},
    "smollm3": {"no_rope_layers": [1, 0]},
    "gemma": {"head_dim": 32},
    "gemma2": MIXED | {"head_dim": 32, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0},
    "gemma3_text": GEMMA3,
    "phi3": {"partial_rotary_factor": 0.75},
    "gpt2": {"n_inner": 200, "scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
}
EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
ROPE = {"rope_theta": 500.0, "rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 128}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.6, "logits_scaling": 1.5}
QWEN3_5 = {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"], "head_dim": 48,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 20, "linear_value_head_dim": 36,
}  # fmt: skip
GEMMA4 = {
    "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 20,
    "head_dim": 32, "global_head_dim": 48, "final_logit_softcapping": 5.0,
}  # fmt: skip
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
# These need operations that only the CPU back end has.
BASES_ONLY_ON_CPU = {
    "ministral3": {"head_dim": 32, "rope_parameters": ROPE | {"llama_4_scaling_beta": 0.3}},
    "mixtral": EXPERTS | {"sliding_window": 20},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 100, "head_dim": 48, "mlp_only_layers": [0]},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5
    | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 72},
    "gemma4_text": GEMMA4
    | {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 24}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text/experts": GEMMA4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 40},
    "gemma4_unified_text": GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gpt_oss": EXPERTS
    | MIXED
    | {"head_dim": 32, "intermediate_size": 96, "swiglu_limit": 2.0, "rope_parameters": ROPE | {"truncate": False}},
    "granite": GRANITE,
    "granitemoe": GRANITE | EXPERTS | {"intermediate_size": 64, "tie_word_embeddings": True},
    "granitemoehybrid": GRANITE
    | {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope", "mamba_n_heads": 4}
    | {"num_local_experts": 0, "shared_intermediate_size": 100},
    "lfm2": LFM2 | {"conv_bias": True, "block_multiple_of": 48},
    "lfm2_moe": LFM2
    | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_dense_layers": 1}
    | {"routed_scaling_factor": 1.5},
    "olmo2": {},
    "olmo3": MIXED,
}
BASES |= BASES_ONLY_ON_CPU
WITH_EXPERTS = [name for name, sizes in BASES.items() if sizes.get("num_local_experts") or sizes.get("num_experts")]
EVERYWHERE = {"target_modules": "all-linear", "r": 4, "lora_alpha": 6}
ADAPTERS = {  # `grow` resizes the vocabulary first. EMBEDDING and NORM stand for the family's own names.
    "plain": {},
    "rslora": {"use_rslora": True, "r": 20},
    "dora": {"use_dora": True},
    "patterns": {"rank_pattern": {r"1\.mlp\..*": 17, "o_proj": 1}, "alpha_pattern": {r"0\..*proj": 20}},
    "subset": {"target_modules": ["down_proj", "v_proj", "qkv_proj", "c_fc", "w2"], "layers_to_transform": [1]},
    "regex": {"target_modules": r".*\.mlp\..*(proj|fc)", "exclude_modules": r".*\.0\..*"},
    "biases": {"bias": "all", "lora_bias": True},
    "embedding": {"target_modules": ["EMBEDDING", "lm_head"]},
    "embedding-dora": {"target_modules": ["EMBEDDING", "lm_head"], "use_dora": True},
    "embedding-tied": {"target_modules": ["EMBEDDING"], "ensure_weight_tying": True},
    "saved": {"modules_to_save": ["EMBEDDING", "lm_head", "NORM"]},
    "saved-embedding": {"modules_to_save": ["EMBEDDING"]},
    "saved-tied": {"modules_to_save": ["EMBEDDING"], "ensure_weight_tying": True},
    "saved-linear": {"target_modules": ["q_proj"], "modules_to_save": ["v_proj", "up_proj"]},
    "tokens": {"trainable_token_indices": [7, 300, 5]},
    "grown": {"grow": 3},
    "grown-tokens": {"grow": 3, "trainable_token_indices": [VOCABULARY + 1, 9]},
    "grown-saved": {"grow": 3, "modules_to_save": ["lm_head", "EMBEDDING"]},
    "grown-head": {"grow": 70, "target_modules": ["lm_head", "EMBEDDING"], "use_dora": True},
}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ROUTERS = ["gate.weight", "router.weight", "router.proj.weight"]
EXPERT_ADAPTERS = {
    "experts": {"target_modules": ["q_proj"], "target_parameters": STACKS},
    "experts-routers": {
        "target_modules": [], "target_parameters": STACKS + ROUTERS, "use_rslora": True,
        "rank_pattern": {"experts.down_proj": 11},
        "alpha_pattern": {r".*\.gate_up_proj": 2, r"(gate|router)\.weight": 1},
    },
    "experts-down": {"target_modules": [], "target_parameters": STACKS[1:]},
    "experts-saved": {"target_modules": ["q_proj"], "modules_to_save": ["experts", "gate", "router"]},
}  # fmt: skip


@cache
def _trained(style):
    if style == "bytes":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": CONTROLS}
    else:  # like SentencePiece, as in Llama 2
        tokenizer = Tokenizer(models.BPE(byte_fallback=True))
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        tokenizer.decoder = decoders.Sequence(steps)
        options = {"special_tokens": CONTROLS + [f"<0x{byte:02X}>" for byte in range(256)]}
    tokenizer.train_from_iterator([PROSE], trainers.BpeTrainer(vocab_size=VOCABULARY, show_progress=False, **options))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer.to_str()


def make_tokenizer(style="bytes"):
    import json

    stored = json.loads(_trained(style))
    stored["added_tokens"] = stored["added_tokens"][: len(CONTROLS)]  # byte tokens are ordinary ones
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE}
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(stored)), **names)


def randomise(model):
    with torch.no_grad():
        for name, weight in model.named_parameters():
            spread = 1.5 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else 0.2
            weight.copy_(torch.randn_like(weight) * spread + (weight if weight.ndim == 1 and "bias" not in name else 0))
            if name.endswith("experts.gate_up_proj_bias") or name.endswith("A_log"):
                weight.normal_(0, 0.5)
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "expert_bias")):
                buffer += torch.randn_like(buffer) * 0.2
    return model


class Workshop:
    def __init__(self, folder):
        self.folder = folder

    def base(self, name="llama", style="bytes", **changes):
        folder = self.folder / "-".join([name.replace("/", "-"), style, f"{abs(hash(repr(changes)))}"])
        if not folder.exists():
            torch.manual_seed(0)
            config = AutoConfig.for_model(name.partition("/")[0], **deepcopy(SHAPE | BASES[name] | changes))
            randomise(AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
            make_tokenizer(style).save_pretrained(folder)
        return folder

    def real_sized(self):
        """A tiny Llama with a real tokenizer and context, on which costs grow as they really do."""
        folder = self.base(vocab_size=49152, max_position_embeddings=8192)
        AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
        return folder

    def adapter(self, kind, base="llama"):
        source = self.base(base) if isinstance(base, str) else base
        folder = source.with_name(f"{source.name}+{kind}")
        options = (ADAPTERS | EXPERT_ADAPTERS)[kind]
        if not folder.exists():
            with warnings.catch_warnings(action="ignore"):
                train(AutoModelForCausalLM.from_pretrained(source), options).save_pretrained(folder)
            if grow := options.get("grow"):
                tokenizer = make_tokenizer()
                tokenizer.add_special_tokens(
                    {"additional_special_tokens": ["<SQL>", *(f"<x{i}>" for i in range(1, grow))]}
                )
                tokenizer.save_pretrained(folder)
        return folder

    @staticmethod
    def copy(folder, target):
        return shutil.copytree(folder, target)


def train(model, options):
    """Moves whatever PEFT would train."""
    torch.manual_seed(len(repr(options)))
    is_gpt2 = model.config.model_type == "gpt2"
    names = {"EMBEDDING": "wte" if is_gpt2 else "embed_tokens", "NORM": "ln_f" if is_gpt2 else "norm"}
    options = {
        key: [names.get(v, v) for v in value] if isinstance(value, list) else value for key, value in options.items()
    }
    if model.config.model_type in ("mixtral", "qwen3_moe") and options.keys() & {"use_dora", "lora_bias"}:
        options["target_modules"] = ["q_proj", "k_proj", "v_proj", "o_proj"]  # PEFT has neither for stacked experts
    if "grow" in options and getattr(model.config, "hidden_size_per_layer_input", 0):
        options["modules_to_save"] = ["embed_tokens_per_layer"]
    if grow := options.pop("grow", 0):
        model.resize_token_embeddings(VOCABULARY + grow, mean_resizing=False)
        for table in (model.get_input_embeddings(), model.get_output_embeddings()):
            table.weight.data[VOCABULARY:].normal_(0, 0.15)
    trained = get_peft_model(model, LoraConfig(**EVERYWHERE | options, task_type="CAUSAL_LM"))
    with torch.no_grad():
        for weight in trained.parameters():
            if weight.requires_grad:
                weight += torch.randn_like(weight) * 0.08
    return trained.eval()
