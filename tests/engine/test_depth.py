"""How deep the draft model guesses, on made-up machines."""

import pytest

from budwood.engine.depth import Depth
from budwood.engine.step_times import FRESH_STEPS, Curve, StepTimes

MACHINES = {  # a step's milliseconds, by its rows
    "waits for memory": lambda rows: 17 + rows,
    "pays for each row": lambda rows: 6 + 12 * rows,
    "changes kernel": lambda rows: 18 if rows == 1 else 28,
}


def depth_on(machine, hit_rate=0.66, pass_ms=2, sequences=1):
    steps = Curve({rows: machine(rows) / 1000 for rows in range(sequences, 10 * sequences)})
    passes = Curve({sequences: pass_ms / 1000})
    return Depth(steps=steps, passes=passes, sequences=sequences, guessing=sequences, hit_rate=hit_rate)


def passes(depth, chance_of_each):
    count = 0
    while count < 8 and depth.worth_a_pass([chance_of_each**count], rows=1 + count):
        count += 1
    return count


def test_it_goes_on_while_it_is_sure():
    depth = depth_on(MACHINES["waits for memory"])
    assert [passes(depth, chance) for chance in (0.2, 0.66, 0.95)] == [1, 3, 8]
    assert depth.seconds_saved == pytest.approx(0.018 - 0.027 / (1 + 0.66 + 0.66**2 + 0.66**3))


def test_it_steps_aside_where_guesses_do_not_pay():
    assert not depth_on(MACHINES["pays for each row"]).seconds_saved
    assert depth_on(MACHINES["pays for each row"], hit_rate=0.95).seconds_saved
    assert not depth_on(MACHINES["waits for memory"], hit_rate=0.1).seconds_saved
    assert not depth_on(MACHINES["waits for memory"], pass_ms=15).seconds_saved
    assert not depth_on(lambda rows: max(18, 2.6 * rows), sequences=16).seconds_saved


def test_it_looks_past_a_dear_second_row():
    depth = depth_on(MACHINES["changes kernel"], hit_rate=0.75, pass_ms=1)
    assert passes(depth, 0.75) >= 4
    assert depth.least_chance([0.5], rows=1) > 1  # alone it does not pay for the change
    assert depth.least_chance([0.7, 0.5, 0.1], rows=1) == 0.1


def test_unlikely_guesses_get_no_row():
    assert depth_on(MACHINES["waits for memory"]).least_chance([0.9, 0.03, 0.5, 0.2], rows=1) == 0.2


def test_times_ignore_one_disturbance_and_are_forgotten():
    times = StepTimes()
    for step, (rows, seconds) in enumerate([(1, 10), (1, 90), (1, 10), (5, 18), (5, 18), (9, 500)]):
        times.record("short", rows, seconds, step)
    times.record_prompt(100, 300)
    curve = times.curve("short", step=6)
    assert [curve.seconds(rows) for rows in (1, 3, 5, 6, 9, 1000)] == [10, 14, 18, 18, 27, 300]
    assert not times.curve("long", step=6) and not times.curve("short", step=6 + FRESH_STEPS)
