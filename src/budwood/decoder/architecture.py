"""A config and its family, worked out into the modules and sizes of one model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from budwood.backends.interface import Attention, Rotary
from budwood.decoder.families import FAMILIES
from budwood.decoder.rotary import make_rotary
from budwood.errors import LoadError, UnsupportedError, first_line

HEAD = "lm_head"
ACTIVATIONS = {
    "silu": "silu", "swish": "silu", "gelu": "gelu", "relu": "relu",
    "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh",
}  # fmt: skip
COMMON_FIELDS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "head_dim",
    "num_key_value_heads", "max_position_embeddings", "hidden_act", "rms_norm_eps", "rope_parameters",
)  # fmt: skip


@dataclass(frozen=True)
class Projection:
    """A linear module of the checkpoint."""

    outputs: int
    inputs: int
    biased: bool
    transposed: bool


class Part(NamedTuple):
    """Rows of a projection."""

    module: str
    start: int
    end: int


class Architecture:
    """The dictionaries are keyed by module name. A `linear` is the parts that the decoder multiplies at once."""

    def __init__(self, config: dict[str, Any], name: str) -> None:
        text = config["text_config"] if config.get("model_type") == "gemma3" else config
        if text.get("model_type") not in FAMILIES:
            raise UnsupportedError(f"the architecture {config.get('model_type')!r}")
        if (method := (config.get("quantization_config") or {}).get("quant_method")) not in (None, "bitsandbytes"):
            raise UnsupportedError(f"{method} quantisation")
        self.family = FAMILIES[text["model_type"]]
        self.tied = bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings")))
        self.embeddings: dict[str, int] = {}  # rows
        self.norms: dict[str, int] = {}  # width
        self.projections: dict[str, Projection] = {}
        self.linears: dict[str, tuple[Part, ...]] = {}
        self.attention: dict[str, Attention] = {}  # by layer, without their norms
        try:
            self._work_out(text)
        except (KeyError, IndexError, TypeError, ValueError, ArithmeticError) as error:
            raise LoadError(f"The config.json of {name} has a missing or bad value: {first_line(error)}.") from error

    def _work_out(self, text: dict[str, Any]) -> None:
        family = self.family
        config: dict[str, Any] = {key: text.get(family.spellings.get(key, key)) for key in COMMON_FIELDS}
        config |= {key: text[key] for key in family.fields if key in text}
        for key in ("use_bidirectional_attention", "add_cross_attention"):
            if config.get(key):
                raise UnsupportedError(key)
        if config["hidden_act"] not in ACTIVATIONS:
            raise UnsupportedError(f"the activation {config['hidden_act']!r}")
        self.hidden, self.vocabulary, heads = config["hidden_size"], config["vocab_size"], config["num_attention_heads"]
        self.context, self.epsilon = config["max_position_embeddings"], float(config["rms_norm_eps"])
        self.activation, self.logit_cap = ACTIVATIONS[config["hidden_act"]], config.get("final_logit_softcapping")
        self.embedding_scale = self.hidden**0.5 if family.scales_embedding else 1.0
        kv_heads, size = config["num_key_value_heads"] or heads, config["head_dim"] or self.hidden // heads
        inner, layers = config["intermediate_size"] or 4 * self.hidden, config["num_hidden_layers"]
        if min(self.hidden, self.vocabulary, self.context, kv_heads, size, inner, layers) < 1 or heads % kv_heads:
            raise ValueError("a size is under 1, or the KV heads do not divide the heads")
        if layers > 1024 or size > 4096:
            raise ValueError("there are over 1024 layers, or a head's size is over 4096")
        for key in ("rms_norm_eps", "query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping"):
            if not (config.get(key) or 0) >= 0:
                raise ValueError(f"{key} is negative")

        self.embeddings[family.embedding] = self.vocabulary
        if family.positions:
            self.embeddings[family.positions] = self.context
        qkv_bias, output_bias, mlp_bias = (bool(text.get(on)) if isinstance(on, str) else on for on in family.biases)
        rotaries: dict[str, Rotary] = {}
        for index in range(layers):
            layer = f"{family.layers}.{index}"
            self._add(layer, "qkv", family.qkv, self.hidden, [heads * size, *[kv_heads * size] * 2], qkv_bias)
            self._add(layer, "output", (family.output,), heads * size, [self.hidden], output_bias)
            self._add(layer, "up", family.up, self.hidden, [inner] * (1 + family.gated), mlp_bias)
            self._add(layer, "down", (family.down,), inner, [self.hidden], mlp_bias)
            wide = family.attention_norm, family.after_attention_norm, family.mlp_norm, family.after_mlp_norm
            self.norms |= {f"{layer}.{norm}": self.hidden for norm in wide if norm}
            self.norms |= {f"{layer}.{norm}": size for norm in (family.query_norm, family.key_norm) if norm}

            kind = text["layer_types"][index] if family.windows == "layer_types" else "full_attention"
            if kind not in ("full_attention", "sliding_attention"):
                raise UnsupportedError(f"the layer type {kind!r}")
            if not family.positions and kind not in rotaries:
                rope = config["rope_parameters"].get(kind, config["rope_parameters"])
                rotaries[kind], context = make_rotary(rope, size, config["max_position_embeddings"])
                self.context = min(self.context, context)
            scale = config.get("query_pre_attn_scalar", size) ** -0.5 if config.get("scale_attn_weights", 1) else 1
            window = text.get("sliding_window") if family.windows == "all" or kind == "sliding_attention" else None
            if window is not None and window < 1:
                raise ValueError("sliding_window is under 1")
            self.attention[layer] = Attention(
                heads,
                kv_heads,
                size,
                scale / (index + 1) if config.get("scale_attn_by_inverse_layer_idx") else scale,
                rotaries.get(kind) if "no_rope_layers" not in config or config["no_rope_layers"][index] else None,
                window,
                config.get("attn_logit_softcapping"),
            )
        self.norms[family.final_norm] = self.hidden
        self.projections[HEAD] = Projection(self.vocabulary, self.hidden, biased=False, transposed=False)
        self.linears[HEAD] = (Part(HEAD, 0, self.vocabulary),)

    def _add(
        self, layer: str, role: str, modules: tuple[str, ...], inputs: int, sizes: list[int], biased: bool
    ) -> None:
        fused, parts = len(modules) < len(sizes), []
        for index, size in enumerate(sizes):
            module, start = (f"{layer}.{modules[0]}", sum(sizes[:index])) if fused else (f"{layer}.{modules[index]}", 0)
            self.projections[module] = Projection(start + size, inputs, biased, self.family.transposed)
            parts.append(Part(module, start, start + size))
        self.linears[f"{layer}.{role}"] = tuple(parts)
