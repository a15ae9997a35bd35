"""Records the operations that keep a state for each sequence, and lays that state out in pages."""

from typing import NamedTuple

import numpy as np

from budwood.backends.cpu import constants, records
from budwood.backends.cpu.batch import Record, Rows
from budwood.backends.cpu.constants import FLOAT_BYTES
from budwood.backends.cpu.layout import round_up
from budwood.backends.cpu.plan import UNLIMITED, Buffer, Plan, Step, zeros
from budwood.backends.cpu.sequences import AttentionShape, Sequences
from budwood.backends.interface import PAGE_TOKENS, RECURRENT_GUESSES, PageKind
from budwood.backends.operations import Attention, Convolution, DeltaNet, Rotary, Vector
from budwood.checkpoints.quantize import GROUP

# A mixer's items differ widely in cost, so a thread takes few at once.
ATTENTION_CLAIM = 8
DELTA_NET_CLAIM = 2


class _KvPlace(NamedTuple):
    """These fields of `AttentionArguments`."""

    key_code_bytes: int
    layer_offset_bytes: int
    head_bytes: int
    values_offset_bytes: int


class MixerSteps:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._angles: dict[tuple[Rotary, Rows], np.ndarray] = {}
        self._queries: dict[tuple[AttentionShape, int], np.ndarray] = {}  # with the head size
        self._kv_places: dict[Attention, _KvPlace] = {}

    def _angles_for(self, rotary: Rotary, rows: Rows, sequences: Sequences) -> np.ndarray:
        """They are worked out once in a run, for all layers that share them."""
        if (rotary, rows) not in self._angles:
            pairs = len(rotary.frequencies)
            self._angles[rotary, rows] = zeros(self._plan.max_rows, 2, pairs)
            arguments = Record(
                records.AngleArguments,
                sequences=sequences,
                frequencies=rotary.frequencies,
                pairs=pairs,
                out=self._angles[rotary, rows],
                magnitude=rotary.magnitude,
            )
            self._plan.add_row_step("angles", arguments, rows)
        return self._angles[rotary, rows]

    def _key_code_bytes(self, qkv: Buffer, attention: Attention) -> int:
        """A bias or a norm's weights can make a few dimensions of every key huge, and one byte would lose the rest."""
        if self._plan.is_exact or not self._plan.isa.pair_intrinsic:
            return 0
        return 1 if qkv.is_coarse and not attention.key_norm else constants.HALF_BYTES

    def _kv_place(self, qkv: Buffer, attention: Attention, shape: AttentionShape) -> _KvPlace:
        if attention.shares_kv_of:
            return self._kv_places[attention.shares_kv_of]
        plan = self._plan
        count = PAGE_TOKENS * shape.padded_size
        key_bytes = value_bytes = count * constants.value_bytes(plan.float_kind)
        if code_bytes := self._key_code_bytes(qkv, attention):
            key_bytes = constants.PAGE_SCALE_BYTES + count * code_bytes
            value_bytes = constants.PAGE_SCALE_BYTES + count
        self._kv_places[attention] = _KvPlace(
            key_code_bytes=code_bytes,
            layer_offset_bytes=plan.claim_page_bytes(shape.kind, shape.kv_heads * (key_bytes + value_bytes)),
            head_bytes=key_bytes + value_bytes,
            values_offset_bytes=key_bytes,
        )
        plan.window_tokens = max(plan.window_tokens, attention.window or 0)
        return self._kv_places[attention]

    def attention(self, qkv: Buffer, attention: Attention) -> Buffer:
        plan = self._plan
        shape = AttentionShape(
            kind=PageKind.WINDOW if attention.window else PageKind.FULL,
            only_scored_rows=qkv.rows is plan.scored_rows,
            kv_heads=attention.kv_heads,
            group_heads=attention.heads // attention.kv_heads,
            padded_size=round_up(attention.head_size, plan.isa.panel_width),
        )
        if shape not in plan.sequences:
            plan.sequences[shape] = Sequences(plan.max_rows, shape)
        sequences = plan.sequences[shape]
        if (shape, attention.head_size) not in self._queries:
            queries = zeros(shape.kv_heads, plan.max_rows, shape.group_heads, shape.padded_size)
            self._queries[shape, attention.head_size] = queries
        out = plan.buffer("attention", qkv.rows, attention.heads * attention.head_size)
        arguments = Record(
            records.AttentionArguments,
            rows=qkv.rows,
            sequences=sequences,
            qkv=qkv.values,
            qkv_row_bytes=qkv.row_bytes,
            queries=self._queries[shape, attention.head_size],
            max_rows=plan.max_rows,
            out=out.values,
            out_row_bytes=out.row_bytes,
            kv_kind=plan.float_kind,
            **self._kv_place(qkv, attention, shape)._asdict(),
            kv_heads=shape.kv_heads,
            group_heads=shape.group_heads,
            head_size=attention.head_size,
            padded_size=shape.padded_size,
            window_tokens=min(attention.window or UNLIMITED, UNLIMITED),
            query_norm_slot=plan.sites.add(attention.query_norm),
            key_norm_slot=plan.sites.add(attention.key_norm),
            norms_span_heads=attention.norms_span_heads,
            normalises_values=attention.normalises_values,
            sinks_slot=plan.sites.add(attention.sinks),
            epsilon=attention.query_norm.epsilon if attention.query_norm else 0,
            scale=attention.scale,
            soft_cap=attention.soft_cap or 0,
        )
        if not attention.shares_kv_of:
            _query_column, key_column, value_column, *_ = qkv.part_columns
            value_column = key_column if attention.values_are_keys else value_column
            arguments.set(stores_kv=True, key_column=key_column, value_column=value_column)
        if rotary := attention.rotary:
            arguments.set(angles=self._angles_for(rotary, qkv.rows, sequences), rotary_pairs=len(rotary.frequencies))
        if growth := attention.query_growth:
            arguments.set(growth_rate=growth.rate, growth_period_tokens=growth.period_tokens)

        if shape.group_heads * attention.head_size % GROUP == 0:
            out.packer = arguments

        plan.steps.append(Step("store", arguments, sequences.address_of("rows_stored_apart"), shape.kv_heads))
        for kernel, count_field in (("attend_apart", "split_count"), ("attend", "block_count")):
            counter = sequences.address_of(count_field)
            plan.steps.append(Step(kernel, arguments, counter, shape.kv_heads, largest_claim=ATTENTION_CLAIM))

        plan.need_scratch((1 + attention.heads) * shape.padded_size * FLOAT_BYTES)  # `store`: one head, and all
        # `attend` holds the scores and two partials, of which the second starts on a cache line.
        partial_bytes = constants.partial_bytes(max(constants.BLOCK_QUERIES, shape.group_heads), shape.padded_size)
        plan.need_scratch(constants.SCORE_BYTES + 2 * partial_bytes + constants.CACHE_LINE_BYTES)
        return out

    def _recurrent(self, x: Buffer, out: Buffer, taps: int, weights: Vector, matrices_bytes: int = 0) -> Record:
        ring_rows = taps - 1 + RECURRENT_GUESSES
        ring_width = int(x.part_columns[-2])
        layer_bytes = ring_rows * ring_width * FLOAT_BYTES + matrices_bytes
        return Record(
            records.RecurrentArguments,
            rows=x.rows,
            recurrences=self._plan.recurrences,
            x=x.values,
            x_row_bytes=x.row_bytes,
            part_columns=x.part_columns,
            out=out.values,
            out_row_bytes=out.row_bytes,
            layer_offset_bytes=self._plan.claim_page_bytes(PageKind.RECURRENT, layer_bytes),
            ring_rows=ring_rows,
            ring_row_bytes=ring_width * FLOAT_BYTES,
            zeros=zeros(ring_width),
            taps=taps,
            weights_slot=self._plan.sites.add(weights),
        )

    def convolution(self, x: Buffer, convolution: Convolution) -> Buffer:
        plan = self._plan
        out = plan.buffer("convolution", x.rows, convolution.width)
        arguments = self._recurrent(x, out, convolution.taps, convolution.weights)
        arguments.set(channels=convolution.width)
        plan.steps.append(Step("convolve", arguments, plan.recurrences.address_of("count"), items_per_count=out.groups))
        plan.need_scratch(constants.ACTIVATION_ROW_BYTES)
        return out

    def delta_net(self, x: Buffer, net: DeltaNet) -> Buffer:
        plan = self._plan
        out = plan.buffer("delta net", x.rows, net.value_heads * net.value_size)
        matrix_bytes = net.key_size * round_up(net.value_size) * FLOAT_BYTES
        arguments = self._recurrent(x, out, net.taps, net.convolution, matrices_bytes=net.value_heads * matrix_bytes)
        arguments.set(
            channels=2 * net.key_heads * net.key_size + net.value_heads * net.value_size,
            key_heads=net.key_heads,
            value_heads=net.value_heads,
            key_size=net.key_size,
            value_size=net.value_size,
            matrix_bytes=matrix_bytes,
            log_rate_slot=plan.sites.add(net.log_decay_rates),
            decay_bias_slot=plan.sites.add(net.decay_biases),
            norm_slot=plan.sites.add(net.norm),
            epsilon=net.norm.epsilon,
        )
        counter = plan.recurrences.address_of("count")
        plan.steps.append(Step("delta_net", arguments, counter, net.key_heads, largest_claim=DELTA_NET_CLAIM))
        # A query, a key, a value, an answer, and a matrix for guesses
        plan.need_scratch(2 * (round_up(net.key_size) + round_up(net.value_size)) * FLOAT_BYTES + matrix_bytes)
        return out
