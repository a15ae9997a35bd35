"""The loop in which every thread claims items of the plan and runs their kernels.

Threads wait for work to be finished, never for each other, so a sleeping or late thread holds nothing up.

Every kernel is called as `kernel(arguments, scratch, first, end, finished, gate)`, and does items `first` to `end` of
its step. `scratch` is the thread's own memory. A step that overlaps the one before it may read that step's output only
after `wait_for(finished, gate)`.
"""

from budwood.backends.cpu.native import (
    atomic_add,
    atomic_load,
    atomic_replace,
    call_kernel,
    helper,
    int64s,
    record_reader,
    yield_core,
)
from budwood.backends.cpu.records import Address, PoolFields, StepFields, offset_of

NEXT_TICKET_OFFSET = offset_of(PoolFields, "next_ticket")
FINISHED_OFFSET = offset_of(PoolFields, "finished")
END_TICKET_OFFSET = offset_of(PoolFields, "end_ticket")
CLOSING_OFFSET = offset_of(PoolFields, "closing")
SPINS = 4000  # a few microseconds; after that a waiting thread offers its core to others
IDLE_YIELDS = 8000  # a few milliseconds; after that a worker goes to sleep

pool_at = record_reader(PoolFields)
step_at = record_reader(StepFields)


@helper
def wait_for(counter: Address, ticket: int) -> None:
    spins = 0
    while atomic_load(counter) < ticket:
        spins += 1
        if spins > SPINS:
            yield_core()


@helper
def _work(pool_address: Address, scratch: Address, end_ticket: int) -> None:
    """Claim and do items until none is left before `end_ticket`."""
    pool = pool_at(pool_address)
    finished = pool_address + FINISHED_OFFSET
    step_index = 0
    while True:
        ticket = atomic_load(pool_address + NEXT_TICKET_OFFSET)
        if ticket >= end_ticket:
            return
        # If the claim below succeeds, this run is still open and the steps that were read were its own.
        while step_index + 1 < pool.step_count and step_at(pool.steps, step_index).end_ticket <= ticket:
            step_index += 1
        step = step_at(pool.steps, step_index)
        share = (step.end_ticket - ticket) // (pool.threads + 1)  # claims shrink, so that threads end together
        claimed = max(1, min(step.largest_claim, share))
        if not atomic_replace(pool_address + NEXT_TICKET_OFFSET, old=ticket, new=ticket + claimed):
            continue
        first_item = ticket - step.first_ticket
        earliest_running = step_at(pool.steps, step_index - step.overlaps)
        wait_for(finished, earliest_running.first_ticket)
        if not atomic_load(pool_address + CLOSING_OFFSET):
            call_kernel(
                kernel=step.kernel,
                arguments=step.arguments,
                scratch=scratch,
                first=first_item,
                end=first_item + claimed,
                finished=finished,
                gate=step.first_ticket,
            )
        wait_for(finished, step.first_ticket)  # steps finish in order, so that one counter serves them all
        atomic_add(finished, claimed)


def lead(pool_address: Address, scratch: Address) -> int:
    """Run the plan once."""
    pool = pool_at(pool_address)
    ticket = pool.end_ticket
    for index in range(pool.step_count):
        step = step_at(pool.steps, index)
        step.first_ticket = ticket
        ticket += int64s(step.counter)[0] * step.items_per_count
        step.end_ticket = ticket
    atomic_add(pool_address + END_TICKET_OFFSET, ticket - pool.end_ticket)  # opens the run to the other threads
    _work(pool_address, scratch, end_ticket=ticket)
    wait_for(pool_address + FINISHED_OFFSET, ticket)
    return 0


def assist(pool_address: Address, scratch: Address) -> int:
    """Help with every run, and return when none has come for a while."""
    idle_yields = 0
    while idle_yields < IDLE_YIELDS and not atomic_load(pool_address + CLOSING_OFFSET):
        end_ticket = atomic_load(pool_address + END_TICKET_OFFSET)
        if atomic_load(pool_address + NEXT_TICKET_OFFSET) < end_ticket:
            _work(pool_address, scratch, end_ticket)
            idle_yields = 0
        idle_yields += 1
        yield_core()
    return 0


KERNELS = (lead, assist)
