"""Turns the decoder's operations into the steps of a plan."""

from dataclasses import replace

import numpy as np

from budwood.backends.cpu import constants, records
from budwood.backends.cpu.batch import BatchRows, Record
from budwood.backends.cpu.mixer_steps import MixerSteps
from budwood.backends.cpu.plan import Buffer, Plan, Step, part_columns, zeros
from budwood.backends.interface import Patch
from budwood.backends.operations import (
    Attention,
    ClampedGate,
    Convolution,
    DeltaNet,
    Experts,
    Linear,
    Norm,
    Operations,
    Vector,
)
from budwood.checkpoints.quantize import GROUP


class Recorder(Operations):
    def __init__(self, plan: Plan, base: Patch) -> None:
        self._plan = plan
        self._base = base
        self._mixers = MixerSteps(plan)

    def inputs(self, width: int) -> Buffer:
        return self.input_parts(width, count=1)

    def input_parts(self, width: int, count: int) -> Buffer:
        buffer = self._plan.buffer("inputs", self._plan.all_rows, *[width] * count)
        self._plan.inputs.append(buffer)
        return buffer

    def part(self, x: Buffer, index: int) -> Buffer:
        values = x.values[:, x.part_columns[index] :]
        return Buffer(values, x.packed[:0], part_widths=(x.part_widths[index],), rows=x.rows, whole=x)

    def scored(self, x: Buffer) -> Buffer:
        out = self._plan.buffer("scored", self._plan.scored_rows, *x.part_widths)
        arguments = Record(records.SelectArguments, rows=out.rows, x=x.values, out=out.values, row_bytes=x.row_bytes)
        self._plan.add_row_step("select", arguments, out.rows)
        return out

    def predicting(self, x: Buffer) -> Buffer:
        return replace(x, rows=self._plan.predicting_rows)

    def norm(self, x: Buffer, norm: Norm, add: Buffer | None = None) -> Buffer:
        out = self._plan.buffer("norm", x.rows, x.width)
        out.packer = Record(
            records.NormArguments,
            rows=x.rows,
            slot=self._plan.sites.add(norm),
            x=x.values,
            x_row_bytes=x.row_bytes,
            add=add.values if add else 0,
            out=out.values,
            row_bytes=out.row_bytes,
            width=x.width,
            centred=norm.centred,
            epsilon=norm.epsilon,
        )
        self._plan.add_row_step("norm", out.packer, x.rows)
        if add:
            x.packer = None  # what that kernel wrote has changed
        return out

    def add(self, x: Buffer, y: Buffer, y_factor: float = 1, scale: Vector | None = None) -> Buffer:
        out = self._plan.buffer("add", x.rows, x.width)
        out.packer = Record(
            records.AddArguments,
            rows=x.rows,
            scale_slot=self._plan.sites.add(scale),
            x=x.values,
            x_row_bytes=x.row_bytes,
            y=y.values,
            y_row_bytes=y.row_bytes,
            out=out.values,
            out_row_bytes=out.row_bytes,
            width=x.width,
            y_factor=y_factor,
        )
        self._plan.add_row_step("add", out.packer, x.rows)
        return out

    def gate(self, gates: Buffer, x: Buffer, activation: str) -> Buffer:
        out = self._plan.buffer("gate", x.rows, x.width)
        out.packer = Record(
            records.GateArguments,
            gates=gates.values,
            gates_row_bytes=gates.row_bytes,
            has_one_gate=gates.width == 1,
            x=x.values,
            x_row_bytes=x.row_bytes,
            out=out.values,
            out_row_bytes=out.row_bytes,
            width=x.width,
            activation=constants.ACTIVATIONS.index(activation),
        )
        self._plan.need_scratch(self._plan.isa.lanes * constants.FLOAT_BYTES)  # for a single gate
        self._plan.add_row_step("apply_gate", out.packer, x.rows)
        return out

    def _pack_for(self, x: Buffer, linear: Linear) -> bool:
        """Has `x` packed to int8, if the linear needs that, and says whether it does."""
        formats = [part.matrix.format for part in self._base[linear.name] if part.matrix]
        if not any(stored.is_quantized for stored in formats):
            return False
        assert not x.whole, "a part has no packed form"
        if not x.packer:
            x.packer = Record(records.PackArguments, x=x.values, row_bytes=x.row_bytes, groups=x.groups)
            self._plan.add_row_step("pack", x.packer, x.rows)
        x.packer.set(out_packed=x.packed)
        if any(constants.kind_of(stored) == constants.NIBBLES for stored in formats):
            x.packer.set(packs_for_nibbles=True)
        return True

    def _reordered(self, x: Buffer, order: np.ndarray) -> Buffer:
        out = self._plan.buffer("reordered", x.rows, x.width)
        arguments = Record(
            records.ReorderArguments,
            x=x.values,
            x_row_bytes=x.row_bytes,
            order=order,
            out=out.values,
            out_row_bytes=out.row_bytes,
            width=x.width,
        )
        self._plan.add_row_step("reorder", arguments, x.rows)
        return out

    def linear(self, x: Buffer, linear: Linear, activation: str | None = None) -> Buffer:
        parts = self._base[linear.name]
        order = parts[0].matrix.input_order if parts[0].matrix else None
        in_order = x if order is None else self._reordered(x, order)  # only for W: adapters read `x` as it is
        self._pack_for(in_order, linear)
        out = self._multiply(x, in_order.packed, linear, activation)
        out.is_coarse = all(part.matrix and part.matrix.format.levels and part.bias is None for part in parts)
        return out

    def _multiply(
        self, x: Buffer, packed: np.ndarray, linear: Linear, activation: str | ClampedGate | None = None
    ) -> Buffer:
        plan = self._plan
        columns = part_columns(linear.outputs)
        if activation:
            kernel = "activated_linear"
            out = plan.buffer(kernel, x.rows, linear.outputs[0])
            strips = out.groups
        else:
            kernel = "linear"
            out = plan.buffer(kernel, x.rows, *linear.outputs)
            strips = -(-(int(columns[-2]) + linear.outputs[-1]) // plan.isa.panel_width)
        activation_bytes = plan.max_rows * constants.ACTIVATION_ROW_BYTES
        plan.need_scratch(activation_bytes + x.groups * plan.isa.panel_width * (GROUP + constants.HALF_BYTES))
        shrink_slices = max(1, min(constants.MOST_SHRINK_SLICES, x.groups // constants.SHRINK_SLICE_GROUPS))
        cut = x.rows.cut_for(strips)
        arguments = Record(
            records.LinearArguments,
            rows=x.rows,
            first_slot=plan.sites.add(linear),
            adapter_kind=plan.float_kind,
            x=x.values,
            x_row_bytes=x.row_bytes,
            x_packed=packed,
            inputs=linear.inputs,
            groups=x.groups,
            part_columns=columns,
            shrink_slices=shrink_slices,
            strips=strips,
            cut=cut,
            room_offset_bytes=activation_bytes,
            out=out.values,
            out_row_bytes=out.row_bytes,
            out_groups=out.groups,
            gated=len(linear.outputs) == 2,
        )
        if isinstance(activation, ClampedGate):
            arguments.set(gate_limit=activation.limit, gate_slope=activation.slope)
        else:
            arguments.set(activation=constants.ACTIVATIONS.index(activation))
        if activation:
            out.packer = arguments
        plan.steps.append(Step("shrink", arguments, x.rows.address_of("most_shrink_items"), shrink_slices))
        plan.steps.append(Step(kernel, arguments, cut.address_of("most_pieces"), items_per_count=strips, overlaps=True))
        return out

    def experts(self, x: Buffer, router_logits: Buffer, experts: Experts) -> Buffer:
        plan = self._plan
        rows = x.rows
        assert isinstance(rows, BatchRows)
        routed_rows = rows.routed(experts.count, experts.chosen)
        copies = plan.buffer("copies", routed_rows, x.width)
        out = plan.buffer("experts", rows, x.width)
        routing = Record(
            records.RoutingArguments,
            rows=rows,
            routed_rows=routed_rows,
            logits=router_logits.values,
            logits_row_bytes=router_logits.row_bytes,
            experts=experts.count,
            chosen=experts.chosen,
            choices=zeros(plan.max_rows, experts.chosen, dtype=np.int64),
            weights=zeros(plan.max_rows, experts.chosen),
            places=zeros(plan.max_rows, experts.chosen, dtype=np.int64),
            uses_sigmoid=experts.scoring == "sigmoid",
            renormalises=experts.renormalises,
            bias_slot=plan.sites.add(experts.choice_biases),
            scale_slot=plan.sites.add(experts.scales),
            up_slot=plan.sites.add(experts.up),
            down_slot=plan.sites.add(experts.down),
            x=x.values,
            copies=copies.values,
            out=out.values,
            row_bytes=x.row_bytes,
            width=x.width,
            factor=experts.factor,
        )
        if self._pack_for(x, experts.up):
            routing.set(x_packed=x.packed, copies_packed=copies.packed)
        plan.need_scratch(experts.count * constants.INT64_BYTES)
        plan.add_row_step("route", routing, rows)
        plan.steps.append(Step("sort_by_expert", routing, counter=rows.address_of("most_bands")))
        plan.add_row_step("copy_to_experts", routing, rows)
        results = self.linear(self._multiply(copies, copies.packed, experts.up, experts.activation), experts.down)
        routing.set(results=results.values)
        plan.add_row_step("sum_experts", routing, rows)
        return out

    def attention(self, qkv: Buffer, attention: Attention) -> Buffer:
        return self._mixers.attention(qkv, attention)

    def convolution(self, x: Buffer, convolution: Convolution) -> Buffer:
        return self._mixers.convolution(x, convolution)

    def delta_net(self, x: Buffer, delta_net: DeltaNet) -> Buffer:
        return self._mixers.delta_net(x, delta_net)
