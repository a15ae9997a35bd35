"""The loop in which every thread claims items of the plan and runs their kernels.

A step's items are dealt into a share for each thread, and each share has a cursor of its own. A thread claims from its
own share, which needs no other core, and then takes what is left in the others. So threads wait for work to be
finished, never for each other, and a sleeping or late thread holds nothing up.

Every kernel is called as `kernel(arguments, scratch, first, end, finished, gate)`, and does items `first` to `end` of
its step. `scratch` is the thread's own memory. A step that overlaps the one before it may read that step's output only
after `wait_for(finished, gate)`.
"""

from budwood.backends.cpu import constants
from budwood.backends.cpu.constants import CURSOR_BYTES
from budwood.backends.cpu.native import (
    atomic_add,
    atomic_load,
    atomic_replace,
    call_kernel,
    helper,
    int64s,
    record_reader,
    sleep_microseconds,
    tiles,
    yield_core,
)
from budwood.backends.cpu.records import Address, PlanFields, PoolFields, RunningStep, StepFields, offset_of

DONE_ITEMS_OFFSET = offset_of(PoolFields, "done_items")
FINISHED_OFFSET = offset_of(PoolFields, "finished")
END_TICKET_OFFSET = offset_of(PoolFields, "end_ticket")
POOL_CLOSING_OFFSET = offset_of(PoolFields, "closing")
PLAN_CLOSING_OFFSET = offset_of(PlanFields, "closing")
SPINS = 128  # a few microseconds; after that a waiting thread offers its core to others
YIELDS = 4000  # a millisecond or two. The awaited thread has then probably lost its core, and could use this one.
NAP_MICROSECONDS = 50
IDLE_SPINS = 16  # between two yields of a worker that has no run
IDLE_YIELDS = 5000  # about 5 ms. A worker goes to sleep after two such waits, which outlast the Python between runs.

pool_at = record_reader(PoolFields)
plan_at = record_reader(PlanFields)
step_at = record_reader(StepFields)
running_step_at = record_reader(RunningStep)
share_start = helper(constants.share_start)
claim_size = helper(constants.claim_size)


@helper
def wait_for(counter: Address, ticket: int) -> None:
    looks = 0
    while atomic_load(counter) < ticket:
        looks += 1
        if looks <= SPINS:
            tiles.pause()
        elif looks <= SPINS + YIELDS:
            yield_core()
        else:
            sleep_microseconds(NAP_MICROSECONDS)


@helper
def _empty_share(pool_address: Address, step: RunningStep, thread: int, cursor: Address, start: int, end: int) -> int:
    """Claim and do what is left of the tickets from `start` to `end`. Gives how many this thread did."""
    done_items = 0
    while True:
        seen = atomic_load(cursor)
        ticket = max(seen, start)  # the cursor may still be in an earlier step
        if ticket >= end:
            return done_items
        claimed = claim_size(end - ticket, step.largest_claim)
        if not atomic_replace(cursor, old=seen, new=ticket + claimed):
            continue
        # The run cannot end before these items do. So from here on, the step and its plan are safe to use.
        plan_address = pool_at(pool_address).plan
        plan = plan_at(plan_address)
        if not atomic_load(plan_address + PLAN_CLOSING_OFFSET):
            call_kernel(
                kernel=step.kernel,
                arguments=step.arguments,
                scratch=plan.scratches + thread * plan.scratch_bytes,
                first=ticket - step.first_ticket,
                end=ticket - step.first_ticket + claimed,
                finished=pool_address + FINISHED_OFFSET,
                gate=step.first_ticket,
            )
        done_items += claimed


@helper
def _report(pool_address: Address, done_items: int, first_ticket: int, end_ticket: int) -> None:
    """Only the last report of a step writes to the cache line that waiting threads read."""
    finished = pool_address + FINISHED_OFFSET
    wait_for(finished, first_ticket)  # steps finish in order, so that one count serves them all
    if atomic_add(pool_address + DONE_ITEMS_OFFSET, done_items) + done_items == end_ticket:
        atomic_add(finished, end_ticket - first_ticket)


@helper
def _work(pool_address: Address, thread: int, run_end: int) -> None:
    """Go through the run that ends at the ticket `run_end`, until all its items are claimed."""
    pool = pool_at(pool_address)
    finished = pool_address + FINISHED_OFFSET
    index = 0
    while atomic_load(finished) < run_end:
        step = running_step_at(pool.steps, index)
        index += 1
        # A late thread may read these while the next run is written over them. That run's tickets are all higher.
        ready_ticket = step.ready_ticket
        first_ticket = step.first_ticket
        end_ticket = step.end_ticket
        if max(ready_ticket, first_ticket) >= run_end or end_ticket > run_end:
            return
        wait_for(finished, ready_ticket)  # before any claim, so that a thread that gives way holds no items
        items = end_ticket - first_ticket
        shares = min(items, pool.threads)
        for turn in range(shares):
            if atomic_load(finished) >= end_ticket:
                break
            share = (thread + turn) % shares
            done_items = _empty_share(
                pool_address,
                step,
                thread,
                cursor=pool.cursors + share * CURSOR_BYTES,
                start=first_ticket + share_start(share, shares, items),
                end=first_ticket + share_start(share + 1, shares, items),
            )
            if done_items:
                _report(pool_address, done_items, first_ticket, end_ticket)
        if end_ticket == run_end:
            return


def lead(pool_address: Address, plan_address: Address) -> int:
    """Run the plan once, as the thread 0. Steps that have no items in this batch are left out."""
    pool = pool_at(pool_address)
    plan = plan_at(plan_address)
    ticket = pool.end_ticket
    previous_first_ticket = ticket
    running_count = 0
    for index in range(plan.step_count):
        step = step_at(plan.steps, index)
        items = int64s(step.counter)[0] * step.items_per_count
        if items:
            running = running_step_at(pool.steps, running_count)
            running.kernel = step.kernel
            running.arguments = step.arguments
            running.largest_claim = step.largest_claim
            running.ready_ticket = previous_first_ticket if step.overlaps else ticket
            running.first_ticket = ticket
            running.end_ticket = ticket + items
            running_count += 1
        previous_first_ticket = ticket
        ticket += items
    pool.plan = plan_address
    atomic_add(pool_address + END_TICKET_OFFSET, ticket - pool.end_ticket)  # opens the run to the other threads
    _work(pool_address, thread=0, run_end=ticket)
    wait_for(pool_address + FINISHED_OFFSET, ticket)
    return 0


def assist(pool_address: Address, thread: int) -> int:
    """Help with every run, and return when none has come for a while."""
    helped_until = 0  # a ticket
    idle_yields = 0
    while idle_yields < IDLE_YIELDS and not atomic_load(pool_address + POOL_CLOSING_OFFSET):
        run_end = atomic_load(pool_address + END_TICKET_OFFSET)
        if run_end > helped_until:
            _work(pool_address, thread, run_end)
            helped_until = run_end
            idle_yields = 0
        for _ in range(IDLE_SPINS):
            tiles.pause()
        yield_core()
        idle_yields += 1
    return 0


KERNELS = (lead, assist)
