"""Works out each layer's mixer from the config."""

from budwood.backends.operations import Attention, Convolution, DeltaNet, Norm, QueryGrowth, Rotary
from budwood.decoder.fields import Fields
from budwood.decoder.layers import Mixer
from budwood.decoder.modules import Modules, Part, Projection, VectorSource
from budwood.decoder.rotary import make_rotary
from budwood.errors import UnsupportedError

FULL = "full_attention"
SLIDING = "sliding_attention"
# Far beyond any real model, so that a damaged config cannot use up the memory
MAX_HEAD_SIZE = 4096
MAX_TAPS = 64


class Mixers:
    """Asked for one layer after another."""

    def __init__(self, modules: Modules, context: int) -> None:
        self._modules = modules
        self.context = context  # in tokens; rotary scaling may shorten it
        self._rotaries: dict[tuple[str, int], Rotary] = {}  # by type of layer and head size
        self._last_with_kv: dict[str, Attention] = {}  # by type of layer

    def of_layer(self, layer: str, index: int, fields: Fields) -> Mixer:
        family = fields.family
        layer_type = fields.get("layer_types")[index] if fields.has("layer_types") else FULL
        if layer_type in (FULL, SLIDING):
            return self._attention(layer, index, layer_type, fields)
        if layer_type == "linear_attention" and family.delta_net:
            return self._delta_net(f"{layer}.{family.delta_net}", fields)
        if layer_type == "conv" and family.convolution:
            return self._convolution(f"{layer}.{family.convolution}", fields)
        raise UnsupportedError(f"the layer type {layer_type!r}")

    def _attention(self, layer: str, index: int, layer_type: str, fields: Fields) -> Mixer:
        family = fields.family
        modules = self._modules
        heads = fields.size("num_attention_heads")
        kv_heads = fields.size("num_key_value_heads", default=heads)
        head_size = fields.size("head_dim", default=fields.hidden // heads, most=MAX_HEAD_SIZE)
        if heads % kv_heads:
            raise ValueError("the KV heads do not divide the heads")
        query_width = heads * head_size
        kv_width = kv_heads * head_size
        shares_kv = shares_earlier_kv(index, fields)

        def head_norm(module: str | None, width: int) -> Norm | None:
            return modules.optional_norm(layer, module, fields, width if family.norms_span_heads else head_size)

        attention = Attention(
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            scale=_attention_scale(index, head_size, fields),
            rotary=self._rotary(index, layer_type, head_size, fields),
            window=_window(layer_type, fields),
            soft_cap=fields.number("attn_logit_softcapping", default=0) or None,
            query_norm=head_norm(family.query_norm, query_width),
            key_norm=None if shares_kv else head_norm(family.key_norm, kv_width),
            norms_span_heads=family.norms_span_heads,
            normalises_values=family.normalises_values,
            values_are_keys=layer_type == FULL and fields.is_on("attention_k_eq_v"),
            shares_kv_of=self._last_with_kv[layer_type] if shares_kv else None,
            sinks=modules.tensor(f"{layer}.{family.sinks}", heads) if family.sinks else None,
            query_growth=_query_growth(fields) if family.grows_queries else None,
        )
        if source := attention.shares_kv_of:
            if (source.kv_heads, source.head_size) != (kv_heads, head_size):
                raise ValueError("a layer shares the KV of one with other heads")
            modules.idle += [f"{layer}.{module}" for module in (*family.qkv[1:], family.key_norm)]
        else:
            self._last_with_kv[layer_type] = attention

        parts = self._attention_inputs(layer, attention, fields)
        _, output_bias, _ = family.biases
        output = Projection(fields.hidden, query_width, fields.is_on(output_bias), family.transposed)
        return Mixer(
            inputs=modules.linear(f"{layer}.qkv", parts),
            operation=attention,
            output=modules.whole(f"{layer}.{family.output}", output),
            gate_part=len(parts) - 1 if family.gates_attention else None,
        )

    def _attention_inputs(self, layer: str, attention: Attention, fields: Fields) -> list[Part]:
        family = fields.family
        query_width = attention.heads * attention.head_size
        kv_parts = 0 if attention.shares_kv_of else 1 if attention.values_are_keys else 2
        widths = [query_width, *[attention.kv_heads * attention.head_size] * kv_parts]
        names = [f"{layer}.{module}" for module in family.qkv[: len(widths)]]
        qkv_bias, _, _ = family.biases
        projection = Projection(0, fields.hidden, fields.is_on(qkv_bias), family.transposed)
        parts = self._modules.side_by_side(names, widths, projection)
        if not family.gates_attention:
            return parts
        self._modules.projections[names[0]] = projection._replace(outputs=2 * query_width)
        queries = parts[0]._replace(run=attention.head_size)
        return [queries, *parts[1:], queries._replace(first_row=attention.head_size)]

    def _rotary(self, index: int, layer_type: str, head_size: int, fields: Fields) -> Rotary | None:
        """Layers of one type share it, so that its angles are worked out once in a step."""
        if fields.family.positions:
            return None
        if fields.has("position_embedding_type") and fields.get("position_embedding_type") != "rope":
            return None
        if (layer_type, head_size) not in self._rotaries:
            parameters = fields.get("rope_parameters")  # for all layers, or by their type
            rope = parameters.get(layer_type, parameters)
            rotary, context = make_rotary(rope, head_size, fields.size("max_position_embeddings"))
            self._rotaries[layer_type, head_size] = rotary
            self.context = min(self.context, context)
        if fields.has("no_rope_layers") and not fields.get("no_rope_layers")[index]:  # despite the name, 1 is rope
            return None
        return self._rotaries[layer_type, head_size]

    def _convolution(self, module: str, fields: Fields) -> Mixer:
        modules = self._modules
        width = fields.hidden
        taps = fields.size("conv_L_cache", most=MAX_TAPS)
        projection = Projection(width, width, biased=fields.is_on("conv_bias"))
        before, after, x = modules.parts(f"{module}.in_proj", [width] * 3, projection)
        bias = f"{module}.conv.bias" if projection.biased else None
        weights = modules.vector(f"{module}.conv", VectorSource(f"{module}.conv.weight", (width, 1, taps), bias))
        return Mixer(
            inputs=modules.linear(f"{module}.in_proj", [before, x, after]),
            operation=Convolution(width, taps, weights),
            output=modules.whole(f"{module}.out_proj", projection),
        )

    def _delta_net(self, module: str, fields: Fields) -> Mixer:
        modules = self._modules
        key_heads = fields.size("linear_num_key_heads")
        value_heads = fields.size("linear_num_value_heads")
        key_size = fields.size("linear_key_head_dim", most=MAX_HEAD_SIZE)
        value_size = fields.size("linear_value_head_dim", most=MAX_HEAD_SIZE)
        taps = fields.size("linear_conv_kernel_dim", most=MAX_TAPS)
        if value_heads % key_heads:
            raise ValueError("linear_num_key_heads does not divide linear_num_value_heads")
        if fields.activation != "silu":
            raise UnsupportedError(f"recurrent layers with the activation {fields.activation!r}")

        value_width = value_heads * value_size
        qkv_widths = [key_heads * key_size, key_heads * key_size, value_width]
        projection = Projection(0, fields.hidden)
        parts = modules.parts(f"{module}.in_proj_qkv", qkv_widths, projection)
        others = [f"{module}.in_proj_{letter}" for letter in "baz"]
        parts += modules.side_by_side(others, [value_heads, value_heads, value_width], projection)
        convolution = VectorSource(f"{module}.conv1d.weight", (sum(qkv_widths), 1, taps))
        modules.vector(f"{module}.norm", VectorSource(f"{module}.norm.weight", (value_size,)))  # it has no offset
        net = DeltaNet(
            key_heads=key_heads,
            value_heads=value_heads,
            key_size=key_size,
            value_size=value_size,
            taps=taps,
            convolution=modules.vector(f"{module}.conv1d", convolution),
            log_decay_rates=modules.tensor(f"{module}.A_log", value_heads),
            decay_biases=modules.tensor(f"{module}.dt_bias", value_heads),
            norm=Norm(f"{module}.norm", fields.epsilon),
        )
        return Mixer(
            inputs=modules.linear(f"{module}.in_proj", parts),
            operation=net,
            output=modules.whole(f"{module}.out_proj", Projection(fields.hidden, value_width)),
        )


def shares_earlier_kv(index: int, fields: Fields) -> bool:
    return bool(index >= fields.size("num_hidden_layers") - fields.get("num_kv_shared_layers", 0))


def _attention_scale(index: int, head_size: int, fields: Fields) -> float:
    if fields.has("attention_multiplier"):
        return fields.number("attention_multiplier")
    scale: float = 1
    if fields.get("scale_attn_weights", True):
        scale = fields.number("query_pre_attn_scalar", default=head_size) ** -0.5
    return scale / (index + 1) if fields.is_on("scale_attn_by_inverse_layer_idx") else scale


def _window(layer_type: str, fields: Fields) -> int | None:
    is_windowed = fields.family.windows_everywhere or layer_type == SLIDING
    if not is_windowed or fields.get("sliding_window") is None:
        return None
    window = fields.size("sliding_window")
    return window if window < fields.size("max_position_embeddings") else None


def _query_growth(fields: Fields) -> QueryGrowth:
    rope = fields.get("rope_parameters")
    growth = QueryGrowth(float(rope["llama_4_scaling_beta"]), int(rope["original_max_position_embeddings"]))
    if growth.period_tokens < 1:
        raise ValueError("original_max_position_embeddings is under 1")
    return growth
