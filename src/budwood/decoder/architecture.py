"""A config and its family, worked out into the modules and sizes of one model."""

from dataclasses import dataclass
from functools import partial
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
UNSUPPORTED_SWITCHES = ("use_bidirectional_attention", "add_cross_attention")
NEVER_NEGATIVE = ("rms_norm_eps", "query_pre_attn_scalar", "attn_logit_softcapping", "final_logit_softcapping")
MLP_WIDENING = 4  # GPT-2's, whose config may give no intermediate size
# Far beyond any real model, so that a damaged config cannot use up the memory
MAX_LAYERS = 1024
MAX_HEAD_SIZE = 4096


@dataclass(frozen=True)
class Projection:
    """A linear module of the checkpoint."""

    outputs: int
    inputs: int
    biased: bool
    transposed: bool  # stored as [inputs, outputs]


class Part(NamedTuple):
    """Rows of a projection."""

    module: str
    start: int
    end: int


class _LayerSizes(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    mlp_width: int


class Architecture:
    """The dictionaries are keyed by module name. A `linear` is the parts that the decoder multiplies at once."""

    def __init__(self, config: dict[str, Any], name: str) -> None:
        text = config["text_config"] if config.get("model_type") == "gemma3" else config
        if text.get("model_type") not in FAMILIES:
            raise UnsupportedError(f"the architecture {config.get('model_type')!r}")
        method = (config.get("quantization_config") or {}).get("quant_method")
        if method not in (None, "bitsandbytes"):
            raise UnsupportedError(f"{method} quantisation")
        self.family = FAMILIES[text["model_type"]]
        self.tied = bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings")))
        self.embeddings: dict[str, int] = {}  # rows
        self.norms: dict[str, int] = {}  # width
        self.projections: dict[str, Projection] = {}
        self.linears: dict[str, tuple[Part, ...]] = {}
        self.attention: dict[str, Attention] = {}  # by layer, without their norms
        self._rotaries: dict[str, Rotary] = {}  # by type of layer
        try:
            self._work_out(text)
        except (KeyError, IndexError, TypeError, ValueError, ArithmeticError) as error:
            raise LoadError(f"The config.json of {name} has a missing or bad value: {first_line(error)}.") from error

    def _work_out(self, text: dict[str, Any]) -> None:
        family = self.family
        fields = self._fields_in_effect(text)
        self.hidden: int = fields["hidden_size"]
        self.vocabulary: int = fields["vocab_size"]
        self.context: int = fields["max_position_embeddings"]  # in tokens; rotary scaling may shorten it
        self.epsilon = float(fields["rms_norm_eps"])
        self.activation = ACTIVATIONS[fields["hidden_act"]]
        self.logit_cap: float | None = fields.get("final_logit_softcapping")
        self.embedding_scale: float = self.hidden**0.5 if family.scales_embedding else 1.0
        heads = fields["num_attention_heads"]
        sizes = _LayerSizes(
            heads=heads,
            kv_heads=fields["num_key_value_heads"] or heads,
            head_size=fields["head_dim"] or self.hidden // heads,
            mlp_width=fields["intermediate_size"] or MLP_WIDENING * self.hidden,
        )
        layer_count = fields["num_hidden_layers"]
        self._check_values(fields, sizes, layer_count)

        self.embeddings[family.embedding] = self.vocabulary
        if family.positions:
            self.embeddings[family.positions] = self.context
        for index in range(layer_count):
            layer = f"{family.layers}.{index}"
            self._add_linears(layer, text, sizes)
            self._add_norms(layer, sizes)
            self.attention[layer] = self._attention(index, text, fields, sizes)
        self.norms[family.final_norm] = self.hidden
        self.projections[HEAD] = Projection(outputs=self.vocabulary, inputs=self.hidden, biased=False, transposed=False)
        self.linears[HEAD] = (Part(HEAD, start=0, end=self.vocabulary),)

    def _fields_in_effect(self, text: dict[str, Any]) -> dict[str, Any]:
        """The common fields under Llama's names, and those of the family's own that the config has."""
        fields = {key: text.get(self.family.spellings.get(key, key)) for key in COMMON_FIELDS}
        fields |= {key: text[key] for key in self.family.fields if key in text}
        for key in UNSUPPORTED_SWITCHES:
            if fields.get(key):
                raise UnsupportedError(key)
        if fields["hidden_act"] not in ACTIVATIONS:
            raise UnsupportedError(f"the activation {fields['hidden_act']!r}")
        return fields

    def _check_values(self, fields: dict[str, Any], sizes: _LayerSizes, layer_count: int) -> None:
        smallest = min(
            self.hidden, self.vocabulary, self.context, sizes.kv_heads, sizes.head_size, sizes.mlp_width, layer_count
        )
        if smallest < 1 or sizes.heads % sizes.kv_heads:
            raise ValueError("a size is under 1, or the KV heads do not divide the heads")
        if layer_count > MAX_LAYERS or sizes.head_size > MAX_HEAD_SIZE:
            raise ValueError(f"there are over {MAX_LAYERS} layers, or a head's size is over {MAX_HEAD_SIZE}")
        for key in NEVER_NEGATIVE:
            value = fields.get(key) or 0
            if not value >= 0:  # so that NaN fails
                raise ValueError(f"{key} is negative")

    def _add_linears(self, layer: str, text: dict[str, Any], sizes: _LayerSizes) -> None:
        family = self.family
        qkv_biased, output_biased, mlp_biased = (
            bool(text.get(switch)) if isinstance(switch, str) else switch for switch in family.biases
        )
        query_width = sizes.heads * sizes.head_size
        kv_width = sizes.kv_heads * sizes.head_size
        up_widths = [sizes.mlp_width, sizes.mlp_width] if family.gated else [sizes.mlp_width]
        add = partial(self._add_linear, layer)
        add("qkv", family.qkv, inputs=self.hidden, widths=[query_width, kv_width, kv_width], biased=qkv_biased)
        add("output", (family.output,), inputs=query_width, widths=[self.hidden], biased=output_biased)
        add("up", family.up, inputs=self.hidden, widths=up_widths, biased=mlp_biased)
        add("down", (family.down,), inputs=sizes.mlp_width, widths=[self.hidden], biased=mlp_biased)

    def _add_linear(
        self, layer: str, role: str, modules: tuple[str, ...], inputs: int, widths: list[int], biased: bool
    ) -> None:
        """Each of `widths` is a part. One module for several parts is fused: it holds them one under another."""
        is_fused = len(modules) < len(widths)
        parts = []
        start = 0
        for index, width in enumerate(widths):
            module = f"{layer}.{modules[0 if is_fused else index]}"
            end = start + width
            parts.append(Part(module, start, end))
            self.projections[module] = Projection(
                outputs=end, inputs=inputs, biased=biased, transposed=self.family.transposed
            )
            if is_fused:
                start = end
        self.linears[f"{layer}.{role}"] = tuple(parts)

    def _add_norms(self, layer: str, sizes: _LayerSizes) -> None:
        family = self.family
        row_norms = (family.attention_norm, family.after_attention_norm, family.mlp_norm, family.after_mlp_norm)
        head_norms = (family.query_norm, family.key_norm)
        self.norms |= {f"{layer}.{norm}": self.hidden for norm in row_norms if norm}
        self.norms |= {f"{layer}.{norm}": sizes.head_size for norm in head_norms if norm}

    def _attention(self, index: int, text: dict[str, Any], fields: dict[str, Any], sizes: _LayerSizes) -> Attention:
        layer_type = text["layer_types"][index] if self.family.windows == "layer_types" else "full_attention"
        if layer_type not in ("full_attention", "sliding_attention"):
            raise UnsupportedError(f"the layer type {layer_type!r}")
        rotary = None if self.family.positions else self._rotary(layer_type, fields, sizes.head_size)

        scale: float = 1
        if fields.get("scale_attn_weights", True):
            scale = fields.get("query_pre_attn_scalar", sizes.head_size) ** -0.5
        if fields.get("scale_attn_by_inverse_layer_idx"):
            scale /= index + 1

        is_windowed = self.family.windows == "all" or layer_type == "sliding_attention"
        window = text.get("sliding_window") if is_windowed else None
        if window is not None and window < 1:
            raise ValueError("sliding_window is under 1")

        is_rotated = "no_rope_layers" not in fields or fields["no_rope_layers"][index]  # despite the name, 1 is rope
        return Attention(
            heads=sizes.heads,
            kv_heads=sizes.kv_heads,
            head_size=sizes.head_size,
            scale=scale,
            rotary=rotary if is_rotated else None,
            window=window,
            soft_cap=fields.get("attn_logit_softcapping"),
        )

    def _rotary(self, layer_type: str, fields: dict[str, Any], head_size: int) -> Rotary:
        """Layers of one type share it, so that its angles are worked out once in a step."""
        if layer_type not in self._rotaries:
            parameters = fields["rope_parameters"]  # for all layers, or by their type
            rope = parameters.get(layer_type, parameters)
            self._rotaries[layer_type], context = make_rotary(rope, head_size, fields["max_position_embeddings"])
            self.context = min(self.context, context)
        return self._rotaries[layer_type]
