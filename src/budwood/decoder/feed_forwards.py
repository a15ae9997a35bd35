"""Works out each layer's feed-forward from the config: dense, experts, or both."""

from budwood.backends.operations import ClampedGate, Experts, Linear, Norm
from budwood.checkpoints.experts import ExpertSet
from budwood.decoder.family import Mixture
from budwood.decoder.fields import Fields
from budwood.decoder.layers import Dense, Routed
from budwood.decoder.mixers import shares_earlier_kv
from budwood.decoder.modules import Modules, Part, Projection, VectorSource

MLP_WIDENING = 4  # GPT-2's, whose config may give no intermediate size
MAX_EXPERTS_IN_ALL = 2**17  # far beyond any real model, so that a damaged config cannot use up the memory


def feed_forward(modules: Modules, layer: str, index: int, fields: Fields) -> tuple[Dense | None, Routed | None]:
    mixture = fields.family.mixture
    if not mixture or not _has_experts(index, fields):
        return _dense(modules, layer, index, fields, beside=None), None
    dense = _dense(modules, layer, index, fields, beside=mixture) if mixture.keeps_dense else None
    return dense, _routed(modules, layer, mixture, fields)


def _has_experts(index: int, fields: Fields) -> bool:
    if not fields.get("num_local_experts") or not fields.get("enable_moe_block", True):
        return False
    if index < fields.get("num_dense_layers", 0) or index in fields.get("mlp_only_layers", ()):
        return False
    return (index + 1) % fields.size("decoder_sparse_step", default=1) == 0


def _dense_width(index: int, fields: Fields) -> int:
    width = fields.size("intermediate_size", default=MLP_WIDENING * fields.hidden)
    if fields.is_on("use_double_wide_mlp") and shares_earlier_kv(index, fields):
        return 2 * width
    if not fields.is_on("block_auto_adjust_ff_dim"):
        return width
    width = int(2 * width / 3)  # LFM2's config gives that of an ungated feed-forward with as many weights
    if fields.get("block_ffn_dim_multiplier") is None:
        return width
    multiple = fields.size("block_multiple_of")
    return -(-int(fields.number("block_ffn_dim_multiplier") * width) // multiple) * multiple


def _dense(modules: Modules, layer: str, index: int, fields: Fields, beside: Mixture | None) -> Dense:
    family = fields.family
    width = _dense_width(index, fields)
    _, _, mlp_bias = family.biases
    up = Projection(width, fields.hidden, fields.is_on(mlp_bias), family.transposed)
    down = up._replace(outputs=fields.hidden, inputs=width)
    up_modules = [f"{layer}.{module}" for module in family.up]
    up_parts = modules.side_by_side(up_modules, [width, width] if family.gated else [width], up)
    gate = None
    if beside and beside.dense_gate:
        gate = modules.whole(f"{layer}.{beside.dense_gate}", Projection(1, fields.hidden, role="router"))
    return Dense(
        up=modules.linear(f"{layer}.up", up_parts),
        activation=fields.activation,
        down=modules.whole(f"{layer}.{family.down}", down),
        gate=gate,
        after_norm=modules.optional_norm(layer, beside.after_dense_norm if beside else None, fields),
    )


def _routed(modules: Modules, layer: str, mixture: Mixture, fields: Fields) -> Routed:
    count = fields.size("num_local_experts", most=MAX_EXPERTS_IN_ALL // fields.size("num_hidden_layers"))
    expert_set = ExpertSet(
        module=f"{layer}.{mixture.module}",
        each=mixture.each,
        count=count,
        hidden=fields.hidden,
        width=fields.size("moe_intermediate_size"),
        transposed=mixture.transposed,
        interleaved=mixture.interleaved,
    )
    up, down = _expert_linears(modules, expert_set, mixture.biased)
    activation: str | ClampedGate = fields.activation
    if fields.has("swiglu_limit"):
        activation = ClampedGate(limit=fields.number("swiglu_limit"), slope=fields.number("swiglu_alpha"))
        if not activation.limit:
            raise ValueError("swiglu_limit is 0")
    has_choice_biases = mixture.choice_biases and fields.is_on("use_expert_bias")
    experts = Experts(
        count=count,
        chosen=fields.size("num_experts_per_tok", most=count),
        up=up,
        down=down,
        activation=activation,
        scoring=mixture.scoring,
        renormalises=bool(fields.get("norm_topk_prob", True)),
        factor=fields.number("routed_scaling_factor", default=1),
        choice_biases=modules.tensor(f"{layer}.{mixture.choice_biases}", count) if has_choice_biases else None,
        scales=modules.tensor(f"{layer}.{mixture.scales}", count) if mixture.scales else None,
    )
    router = Projection(count, fields.hidden, biased=mixture.biased, role="router")
    return Routed(
        router=modules.whole(f"{layer}.{mixture.router}", router),
        experts=experts,
        router_norm=_router_norm(modules, f"{layer}.{mixture.router_scale}", fields) if mixture.router_scale else None,
        norm=modules.optional_norm(layer, mixture.norm, fields),
        after_norm=modules.optional_norm(layer, mixture.after_norm, fields),
    )


def _expert_linears(modules: Modules, experts: ExpertSet, biased: bool) -> tuple[Linear, Linear]:
    """The gate with what it multiplies, and the way back down."""
    modules.expert_sets.append(experts)
    linears = []
    for stack in experts.stacks():
        projection = Projection(stack.part_outputs, stack.inputs, biased, role="expert")
        parts = [Part(names, row_count=stack.part_outputs) for names in stack.modules]
        modules.projections |= {name: projection for part in parts for name in part.modules}
        linears.append(modules.linear(stack.name, parts))
    up, down = linears
    return up, down


def _router_norm(modules: Modules, tensor: str, fields: Fields) -> Norm:
    modules.vector(tensor, VectorSource(tensor, (fields.hidden,), factor=fields.hidden**-0.5))
    return Norm(tensor, fields.epsilon)
