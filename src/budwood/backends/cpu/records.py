"""The records that Python fills and kernels read. Each class is a layout in memory, which `dtype_of` gives to NumPy.

An `int` is an int64 and a `float` a float32. The address 0 stands for none. Arrays are float32 unless they say.
"""

from functools import cache
from typing import NamedTuple, NewType, get_type_hints

import numpy as np

from budwood.backends.cpu.constants import CURSOR_BYTES, FLOAT_BYTES, INT64_BYTES

Address = int
Spaced = NewType("Spaced", int)  # followed by a gap, so that threads do not fight over its cache line

_STORAGE = {  # the NumPy type, and the bytes up to the next field
    int: (np.int64, INT64_BYTES),
    float: (np.float32, FLOAT_BYTES),
    Spaced: (np.int64, CURSOR_BYTES),
}


@cache
def dtype_of(layout: type) -> np.dtype:
    """A layout's floats must come last, to keep its integers aligned."""
    annotations = get_type_hints(layout)
    formats, offsets = [], []
    size = 0
    for annotation in annotations.values():
        stored_as, field_bytes = _STORAGE[annotation]
        formats.append(stored_as)
        offsets.append(size)
        size += field_bytes
    size += -size % INT64_BYTES
    return np.dtype({"names": list(annotations), "formats": formats, "offsets": offsets, "itemsize": size}, align=True)


def offset_of(layout: type, field: str) -> int:
    """In bytes."""
    fields = dtype_of(layout).fields
    assert fields is not None
    return fields[field][1]


# The batch


class RowFields:
    """All of a batch's rows, only the scored ones, or their copies as they are sorted by expert.

    A step's items are counted before the routers have run. So they are counted for the most that there can be.
    """

    count: int
    tables: Address  # int64 [rows]: the address of the table of each row's adapter
    bands: Address  # Band [band_count]
    band_count: int
    most_bands: int
    stretches: Address  # Stretch []: those of all bands
    shrink_blocks: Address  # Stretch [shrink_block_count]: those that have a LoRA, cut into short pieces
    shrink_block_count: int
    most_shrink_items: int
    rank_vectors: int  # the most that any of the rows' adapters needs
    shrunk: Address  # [slices, rows, rank_vectors * lanes]: products with `Slot.down`. The first slice gets their sum.
    shrunk_row_bytes: int
    shrunk_slice_bytes: int
    slices_done: Address  # int64 [shrink_block_count, rank_vectors]: all 0 between steps
    sources: Address  # int64 [rows]: for a scored row, its number among all rows


class Band:
    """Consecutive rows that go through one expert. A plain linear has one band, and counts as the expert 0."""

    first_row: int
    end_row: int
    first_stretch: int
    end_stretch: int
    expert: int


class Cut:
    """How each band's rows are cut into pieces, where a linear has too few outputs to keep all threads busy."""

    pieces: int  # of each band
    most_pieces: int  # of all bands


class Stretch:
    """Consecutive rows of one adapter, within a band."""

    first_row: int
    row_count: int
    table: Address  # Slot [slots]
    expert: int


class SequenceFields:
    positions: Address  # int64 [rows]
    row_pages: Address  # int64 [rows]: the page that takes each row's key and value
    rows_stored_apart: int  # all of them, by `store`; or 0, and `attend` stores each block's own
    blocks: Address  # QueryBlock [block_count]
    block_count: int
    splits: Address  # Split [split_count]
    split_count: int
    pages: Address  # int64 []: the page lists of all sequences, end to end
    kv: Address  # uint8 [pages, page_bytes]
    page_bytes: int


class QueryBlock(NamedTuple):
    """Consecutive rows of one sequence, which attend together."""

    first_row: int
    row_count: int
    position: int  # of the first row
    page_list: int  # where the sequence's list starts in `SequenceFields.pages`
    partials: Address = 0  # a partial for each [span][KV head], if the block is split


class Split(NamedTuple):
    """One span of a block, as work of its own."""

    block: int
    span_start: int  # a position


class Summary:
    """What is needed to merge one query's attention over some positions with that over others."""

    peak: float  # the highest score
    weight: float  # the sum of exp(score - peak)


class RecurrenceFields:
    chunks: Address  # RecurrentChunk [count]
    count: int


class RecurrentChunk(NamedTuple):
    first_row: int
    first_position: int
    end_position: int
    state_position: int  # the page's matrices cover the positions before this
    certain_end: int  # and after the step, those before this
    page: Address
    snapshots: Address  # Snapshot [snapshot_count]
    snapshot_count: int


class Snapshot(NamedTuple):
    position: int  # it covers those before
    page: Address


# An adapter's table


class Slot:
    """What a norm, a vector or one part of a linear uses for one adapter. Experts' arrays follow one another."""

    matrix: Address  # panels, as `layout.py` packs them
    kind: int
    panel_bytes: int
    levels: Address  # uint8 [16]: what each 4-bit code stands for
    scale: Address  # [outputs]: a norm's weight, a vector's values, or DoRA's scale
    bias: Address  # [outputs]
    down: Address  # [rank_vectors, inputs, lanes]. A linear's first slot holds the ranks of all its parts.
    rank_vectors: int
    up: Address  # [panels, rank, panel width]
    rank: int
    first_rank: int  # where this part's ranks start in `down`
    unit: float  # the value of a weight's integer 1, before its group's scale


# The arguments of each kernel


class NormArguments:
    rows: Address  # RowFields
    slot: int
    x: Address  # [rows, width], like `add` and `out`
    x_row_bytes: int
    add: Address
    out: Address
    out_packed: Address
    packs_for_nibbles: int
    row_bytes: int
    width: int
    centred: int
    epsilon: float


class AddArguments:
    rows: Address  # RowFields
    scale_slot: int
    x: Address  # [rows, width], like `y` and `out`
    x_row_bytes: int
    y: Address
    y_row_bytes: int
    out: Address
    out_row_bytes: int
    out_packed: Address
    packs_for_nibbles: int
    width: int
    y_factor: float


class GateArguments:
    gates: Address  # [rows, width or 1]
    gates_row_bytes: int
    has_one_gate: int
    x: Address  # [rows, width], like `out`
    x_row_bytes: int
    out: Address
    out_row_bytes: int
    out_packed: Address
    packs_for_nibbles: int
    width: int
    activation: int


class PackArguments:
    x: Address  # [rows, groups * GROUP]
    out_packed: Address
    packs_for_nibbles: int
    row_bytes: int
    groups: int


class ReorderArguments:
    x: Address  # [rows, width], like `out`
    x_row_bytes: int
    order: Address  # int64 [width]: the column of `x` that each of `out` takes
    out: Address
    out_row_bytes: int
    width: int


class SelectArguments:
    rows: Address  # RowFields of the scored rows
    x: Address  # [all rows, width]
    out: Address  # [scored rows, width]
    row_bytes: int


class LinearArguments:
    rows: Address  # RowFields
    first_slot: int
    adapter_kind: int
    x: Address  # [rows, inputs]
    x_row_bytes: int
    x_packed: Address
    inputs: int
    groups: int  # of inputs
    part_columns: Address  # int64 [parts + 1]: where each part starts, and where the last ends
    shrink_slices: int
    strips: int  # of outputs: panels, or groups if activated
    cut: Address  # Cut
    room_offset_bytes: int  # in the scratch, of room for one panel
    out: Address  # [rows, the parts side by side, each padded to whole groups], or one part wide if activated
    out_row_bytes: int
    out_packed: Address
    packs_for_nibbles: int
    out_groups: int
    activation: int
    gated: int
    gate_limit: float  # 0, unless a clamped gate takes the place of the activation
    gate_slope: float


class RoutingArguments:
    rows: Address  # RowFields
    routed_rows: Address  # RowFields of the copies
    logits: Address  # [rows, experts]
    logits_row_bytes: int
    experts: int
    chosen: int  # experts for each row
    choices: Address  # int64 [rows, chosen]
    weights: Address  # [rows, chosen]
    places: Address  # int64 [rows, chosen]: the number of each copy among the routed rows
    uses_sigmoid: int
    renormalises: int
    bias_slot: int
    scale_slot: int
    up_slot: int
    down_slot: int
    x: Address  # [rows, width], like `out`
    x_packed: Address
    copies: Address  # [routed rows, width], like `results`
    copies_packed: Address
    results: Address
    out: Address
    row_bytes: int  # of all four
    width: int
    factor: float


class RecurrentArguments:
    """In a page, a layer keeps the inputs of its last positions in a ring. A delta net's matrices follow."""

    rows: Address  # RowFields
    recurrences: Address  # RecurrenceFields
    x: Address  # [rows, parts]
    x_row_bytes: int
    part_columns: Address  # int64 [parts]
    out: Address
    out_row_bytes: int
    layer_offset_bytes: int  # within a page
    ring_rows: int
    ring_row_bytes: int  # all parts but the last, which only gates the output
    zeros: Address  # a row of the ring's width, which stands for the positions before the first
    taps: int
    channels: int
    weights_slot: int  # of the convolution
    # Only for a delta net
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    matrix_bytes: int  # of one value head
    log_rate_slot: int
    decay_bias_slot: int
    norm_slot: int
    epsilon: float


class AngleArguments:
    sequences: Address  # SequenceFields
    frequencies: Address  # [pairs]
    pairs: int  # of dimensions that are rotated
    out: Address  # [rows, cosine and sine, pairs]
    magnitude: float


class AttentionArguments:
    rows: Address  # RowFields
    sequences: Address  # SequenceFields
    qkv: Address  # [rows, queries then keys then values]
    qkv_row_bytes: int
    key_column: int
    value_column: int
    queries: Address  # [KV heads, max_rows, group_heads, padded_size]: normalised, rotated and scaled
    # Beside integer keys, a query's first half holds its int16 codes, and its scale follows.
    max_rows: int
    out: Address  # [rows, heads * head_size]
    out_row_bytes: int
    out_packed: Address  # only if each KV head's outputs are whole groups
    packs_for_nibbles: int
    kv_kind: int  # of floats
    key_code_bytes: int  # 0, unless keys and values are integer codes instead
    layer_offset_bytes: int  # within a page
    head_bytes: int  # of one KV head in a page: its keys, and then its values
    values_offset_bytes: int
    kv_heads: int
    group_heads: int  # query heads that share one KV head
    head_size: int
    padded_size: int  # to whole panels
    window_tokens: int
    angles: Address  # `AngleArguments.out`
    rotary_pairs: int
    query_norm_slot: int
    key_norm_slot: int
    norms_span_heads: int
    normalises_values: int
    stores_kv: int  # 0 if it reads another layer's
    sinks_slot: int
    growth_period_tokens: int
    growth_rate: float  # 0 for none
    scale: float
    soft_cap: float  # 0 for none
    epsilon: float


class SquaresArguments:
    rows: Address  # RowFields
    x: Address  # [rows, groups * GROUP]
    x_row_bytes: int
    groups: int
    sums: Address  # [experts, groups * GROUP]
    counts: Address  # [experts]
    runs: int  # 1, for the step to count its items by


class SearchArguments:
    weights: Address  # [rows, groups * GROUP]
    energies: Address  # [groups * GROUP]
    groups: int
    codes: Address  # uint8, like `weights`
    scales: Address  # [rows, groups]


# The plan


class StepFields:
    """One kernel with its arguments. In each run it has `*counter * items_per_count` items, each with a ticket."""

    kernel: Address
    arguments: Address
    counter: Address  # int64
    items_per_count: int
    largest_claim: int  # the most items that a thread takes at once
    overlaps: int  # 1 if it may start before the step before it has finished


class PlanFields:
    steps: Address  # StepFields [step_count]
    step_count: int
    scratches: Address  # uint8 [threads, scratch_bytes]
    scratch_bytes: int
    closing: int


class RunningStep:
    """A step that has items in the latest run."""

    kernel: Address
    arguments: Address
    largest_claim: int
    ready_ticket: int  # it may start once those before this are finished
    first_ticket: int
    end_ticket: int


class PoolFields:
    """Tickets number all items of all runs, and never go back."""

    done_items: Spaced  # that threads have reported
    finished: Spaced  # the end ticket of the last step that is done
    end_ticket: int  # of the latest run
    plan: Address  # PlanFields, of the latest run
    steps: Address  # RunningStep []
    cursors: Address  # for each share, CURSOR_BYTES apart: the ticket after the last that was claimed from it
    threads: int
    closing: int
