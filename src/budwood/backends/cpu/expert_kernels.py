"""Kernels that take rows to their experts and back. In between, the experts run as linears.

A row's experts and weights come from its own logits alone, and its results are summed in the order of their choice.
So nothing depends on the other rows of the batch.
"""

import math

import numpy as np

from budwood.backends.cpu.constants import INT8, LOWEST_SCORE, PACKED_ROWS, SHRINK_ROWS
from budwood.backends.cpu.linear_kernels import band_at, stretch_at
from budwood.backends.cpu.native import floats, helper, int64s, record_reader, rows_at, slot_at, tiles
from budwood.backends.cpu.records import Address, Band, RoutingArguments
from budwood.backends.cpu.row_kernels import copy_floats, slot_of_row
from budwood.checkpoints.quantize import GROUP

SIGMOID_SUM_EPSILON = 1e-6  # LFM2 adds it to the sum of the chosen weights

routing_at = record_reader(RoutingArguments)


@helper
def _choose(op: RoutingArguments, row: int, room: Address) -> None:
    """The best first, and of equals the first. Even scores that are NaN give different experts that exist."""
    logits = floats(op.logits + row * op.logits_row_bytes)
    scores = floats(room)
    for expert in range(op.experts):
        score = logits[expert]
        if op.bias_slot >= 0:
            score = 1 / (1 + math.exp(-score)) + floats(slot_of_row(op.rows, row, op.bias_slot).scale)[expert]
        scores[expert] = score if score > LOWEST_SCORE else LOWEST_SCORE
    for choice in range(row * op.chosen, (row + 1) * op.chosen):
        best = 0
        best_score = scores[0]
        for expert in range(1, op.experts):
            if scores[expert] > best_score:
                best = expert
                best_score = scores[expert]
        int64s(op.choices)[choice] = best
        scores[best] = -np.inf


@helper
def _weigh(op: RoutingArguments, row: int) -> None:
    logits = floats(op.logits + row * op.logits_row_bytes)
    weights = floats(op.weights)
    experts = int64s(op.choices)
    choices = range(row * op.chosen, (row + 1) * op.chosen)
    peak = logits[experts[row * op.chosen]]
    total = SIGMOID_SUM_EPSILON if op.uses_sigmoid else 0.0
    for choice in choices:
        logit = logits[experts[choice]]
        weights[choice] = 1 / (1 + math.exp(-logit)) if op.uses_sigmoid else math.exp(logit - peak)
        total += weights[choice]
    if not op.renormalises:
        total = 1.0 if op.uses_sigmoid else 0.0
        for expert in range(0 if op.uses_sigmoid else op.experts):
            total += math.exp(logits[expert] - peak)
    for choice in choices:
        weights[choice] *= op.factor / total
        if op.scale_slot >= 0:
            weights[choice] *= floats(slot_of_row(op.rows, row, op.scale_slot).scale)[experts[choice]]


def route(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """An item is a row."""
    op = routing_at(arguments)
    for row in range(first, end):
        _choose(op, row, room=scratch)
        _weigh(op, row)
    return 0


@helper
def _add_shrink_blocks(op: RoutingArguments, stretch_index: int) -> None:
    routed = rows_at(op.routed_rows)
    stretch = stretch_at(routed.stretches, stretch_index)
    if slot_at(stretch.table, op.up_slot).rank_vectors or slot_at(stretch.table, op.down_slot).rank_vectors:
        for offset in range(0, stretch.row_count, SHRINK_ROWS):
            block = stretch_at(routed.shrink_blocks, routed.shrink_block_count)
            block.first_row = stretch.first_row + offset
            block.row_count = min(SHRINK_ROWS, stretch.row_count - offset)
            block.table = stretch.table
            block.expert = stretch.expert
            routed.shrink_block_count += 1


@helper
def _cut_into_stretches(op: RoutingArguments, band: Band, first_stretch: int) -> None:
    routed = rows_at(op.routed_rows)
    tables = int64s(routed.tables)
    band.first_stretch = first_stretch
    band.end_stretch = first_stretch
    first_row = band.first_row
    for end_row in range(band.first_row + 1, band.end_row + 1):
        if end_row == band.end_row or tables[end_row] != tables[first_row]:
            stretch = stretch_at(routed.stretches, band.end_stretch)
            stretch.first_row = first_row
            stretch.row_count = end_row - first_row
            stretch.table = tables[first_row]
            stretch.expert = band.expert
            _add_shrink_blocks(op, band.end_stretch)
            band.end_stretch += 1
            first_row = end_row


def sort_by_expert(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """One item. A band starts on a packed block, and keeps its rows in their order, so an adapter's still adjoin."""
    op = routing_at(arguments)
    rows = rows_at(op.rows)
    routed = rows_at(op.routed_rows)
    choice_count = rows.count * op.chosen
    tally = int64s(scratch)  # for each expert: first how many rows chose it, then the place of its next
    for expert in range(op.experts):
        tally[expert] = 0
    for choice in range(choice_count):
        tally[int64s(op.choices)[choice]] += 1

    routed.band_count = 0
    free_place = 0
    for expert in range(op.experts):
        if tally[expert]:
            band = band_at(routed.bands, routed.band_count)
            band.expert = expert
            band.first_row = free_place
            band.end_row = free_place + tally[expert]
            tally[expert] = free_place
            free_place = -(-band.end_row // PACKED_ROWS) * PACKED_ROWS
            routed.band_count += 1
    for choice in range(choice_count):
        expert = int64s(op.choices)[choice]
        int64s(op.places)[choice] = tally[expert]
        int64s(routed.tables)[tally[expert]] = int64s(rows.tables)[choice // op.chosen]
        tally[expert] += 1

    routed.shrink_block_count = 0
    stretch_count = 0
    for index in range(routed.band_count):
        band = band_at(routed.bands, index)
        _cut_into_stretches(op, band, first_stretch=stretch_count)
        stretch_count = band.end_stretch
    return 0


def copy_to_experts(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """An item is a row."""
    op = routing_at(arguments)
    groups = -(-op.width // GROUP)
    for row in range(first, end):
        gate_slot = slot_of_row(op.rows, row, op.up_slot)
        up_slot = slot_of_row(op.rows, row, op.up_slot + 1)
        needs_floats = gate_slot.rank_vectors > 0 or min(gate_slot.kind, up_slot.kind) < INT8
        for choice in range(row * op.chosen, (row + 1) * op.chosen):
            place = int64s(op.places)[choice]
            if op.x_packed:
                tiles.copy_packed(op.x_packed, source_row=row, target=op.copies_packed, target_row=place, groups=groups)
            if needs_floats:
                copy_floats(op.x + row * op.row_bytes, target=op.copies + place * op.row_bytes, count=op.width)
    return 0


def sum_experts(arguments: Address, scratch: Address, first: int, end: int, finished: Address, gate: int) -> int:
    """An item is a row."""
    op = routing_at(arguments)
    for row in range(first, end):
        out = op.out + row * op.row_bytes
        total = 0  # an address, and none at first
        for choice in range(row * op.chosen, (row + 1) * op.chosen):
            result = op.results + int64s(op.places)[choice] * op.row_bytes
            tiles.add_scaled(result, factor=floats(op.weights)[choice], addend=total, count=op.width, out=out)
            total = out
    return 0


KERNELS = (route, sort_by_expert, copy_to_experts, sum_experts)
