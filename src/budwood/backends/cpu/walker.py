"""The loop in which every thread claims items of the plan and runs their kernels.

Threads wait for work to be finished, never for each other, so a sleeping or late thread holds nothing up.
"""

from budwood.backends.cpu import records
from budwood.backends.cpu.native import (
    atomic_add,
    atomic_load,
    atomic_replace,
    call_kernel,
    helper,
    longs,
    record_reader,
    yield_core,
)

NEXT_TICKET, FINISHED, END_TICKET, CLOSING = (
    records.POOL.fields[name][1]  # type: ignore[index]
    for name in ("next_ticket", "finished", "end_ticket", "closing")
)
SPINS = 4000  # a few microseconds; after that a waiting thread offers its core to others
IDLE_YIELDS = 8000  # a few milliseconds; after that a worker goes to sleep

pool_at, step_at = record_reader(records.POOL), record_reader(records.STEP)


@helper
def wait_for(counter: int, ticket: int) -> None:
    spins = 0
    while atomic_load(counter) < ticket:
        spins += 1
        if spins > SPINS:
            yield_core()


@helper
def _work(address: int, scratch: int, end: int) -> None:
    pool, index = pool_at(address, 0), 0
    while True:
        ticket = atomic_load(address + NEXT_TICKET)
        if ticket >= end:
            return
        # If the claim below succeeds, this run is still open and the steps that were read were its own.
        while index + 1 < pool.step_count and step_at(pool.steps, index).end_ticket <= ticket:
            index += 1
        step = step_at(pool.steps, index)
        count = max(1, min(step.largest_claim, (step.end_ticket - ticket) // (pool.threads + 1)))
        if not atomic_replace(address + NEXT_TICKET, ticket, ticket + count):
            continue
        finished, first = address + FINISHED, ticket - step.first_ticket
        wait_for(finished, step_at(pool.steps, index - step.overlaps).first_ticket)
        if not atomic_load(address + CLOSING):
            call_kernel(step.kernel, step.arguments, scratch, first, first + count, finished, step.first_ticket)
        wait_for(finished, step.first_ticket)  # steps finish in order, so that one counter serves them all
        atomic_add(finished, count)


def lead(address: int, scratch: int) -> int:
    """Run the plan once."""
    pool = pool_at(address, 0)
    ticket = pool.end_ticket
    for index in range(pool.step_count):
        step = step_at(pool.steps, index)
        step.first_ticket = ticket
        ticket += longs(step.count)[0] * step.width
        step.end_ticket = ticket
    atomic_add(address + END_TICKET, ticket - pool.end_ticket)
    _work(address, scratch, ticket)
    wait_for(address + FINISHED, ticket)
    return 0


def assist(address: int, scratch: int) -> int:
    """Help with every run, and return when none has come for a while."""
    idle = 0
    while idle < IDLE_YIELDS and not atomic_load(address + CLOSING):
        end = atomic_load(address + END_TICKET)
        if atomic_load(address + NEXT_TICKET) < end:
            _work(address, scratch, end)
            idle = 0
        idle += 1
        yield_core()
    return 0


KERNELS = (lead, assist)
