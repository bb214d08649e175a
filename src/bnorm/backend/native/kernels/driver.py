"""The core, which takes a team of threads through the phases of a call.

Every thread runs the same function. The tasks of a phase are dealt into one share per seat; a
thread works through its own share, then takes from the others. It waits only for the tasks of
threads that have already come, so any number of threads, one included, finishes the job.
"""

from bnorm.backend.native.job import LINE, MAP, MERGE, PHASES, SCRATCH_OFFSET
from bnorm.backend.native.kernels import update
from bnorm.backend.native.kernels.atomics import (
    as_int,
    call_address,
    fence,
    fetch_add,
    peek,
    wait_for,
)
from bnorm.backend.native.kernels.ghosts import step
from bnorm.backend.native.kernels.memory import (
    CACHE_LINE,
    address_of,
    advance,
    doubles,
    integers,
    pointer_to,
    stack,
)
from bnorm.backend.native.kernels.phases import tasks_in_group
from bnorm.backend.native.kernels.pipeline import inline, jit
from bnorm.backend.native.kernels.table import SIZE
from bnorm.backend.native.kernels.vectors import Formula, Job, Pointer

# The team's line of counters starts with the tasks finished in each phase. Then come these.
_SEATS_TAKEN, _DOUBTED = PHASES, PHASES + 1
# A seat's line starts with the tasks taken from its share in each phase. Then comes this.
_HAS_COME = PHASES


@inline
def _after(phase: int, doubted: bool) -> int:
    return MAP if phase == MERGE and not doubted else phase + 1


@inline
def _through_all_phases(job: Job, table: Pointer, block: Pointer, group: int) -> None:
    phase = job.first_phase
    while phase <= job.last_phase:
        doubted = False
        for task in range(tasks_in_group(job, phase)):
            doubted |= step(job, table, block, phase, group, task, task - 1)
        phase = _after(phase, doubted)


@inline
def _take(counters: Pointer, phase: int, owner: int, is_own: bool, share: int) -> int:
    """Return the place of the next task in a seat's share, or `share` if none may be taken."""
    # An owner who has come keeps its last task, whose data is likely in that thread's cache.
    kept = 0 if is_own else peek(counters, LINE * (owner + 1) + _HAS_COME)
    index = LINE * (owner + 1) + phase
    # Adding to every seat's counter would pass each of their cache lines from thread to thread.
    if share <= kept or peek(counters, index) >= share - kept:
        return share
    return fetch_add(counters, index, 1)


@inline
def _work(job: Job, table: Pointer, counters: Pointer, seat: int) -> None:
    blocks = advance(doubles(address_of(counters)), LINE * (job.seats + 1))
    phase = job.first_phase
    while phase <= job.last_phase:
        in_group = 1 if job.by_group else tasks_in_group(job, phase)
        tasks = job.groups * in_group
        finished, turn, last_group, last = 0, 0, -1, -1
        while turn < job.seats:
            owner = (seat + turn) % job.seats
            low, high = tasks * owner // job.seats, tasks * (owner + 1) // job.seats
            taken = _take(counters, phase, owner, turn == 0, high - low)
            if taken >= high - low:
                turn += 1
                continue
            # After the sums, start from the far end: those tiles are still in the cache.
            number = high - 1 - taken if phase == MAP != job.first_phase else low + taken
            group, task = number // in_group, number % in_group
            if phase == MAP and job.across:
                group, task = number % job.groups, number // job.groups
            if job.by_group:
                _through_all_phases(job, table, advance(blocks, seat * job.block), group)
            else:
                block, last = (
                    advance(blocks, group * job.block),
                    last if group == last_group else -1,
                )
                if step(job, table, block, phase, group, task, last):
                    fetch_add(counters, _DOUBTED, 1)
            finished, last_group, last = finished + 1, group, task

        if job.by_group or phase == job.last_phase:
            # An update can depend on every channel, so the thread that ends last runs it.
            if job.lock and finished and fetch_add(counters, phase, finished) + finished == tasks:
                update.run(job)
            return
        if finished:
            fetch_add(counters, phase, finished)
        wait_for(counters, phase, tasks, job.rest)
        phase = _after(phase, peek(counters, _DOUBTED) != 0)


def assemble(precision: str) -> Formula:
    """Return the function that each thread of the team runs. With no seats, it only updates."""
    coefficients = pointer_to(precision)

    @jit
    def run(job: Job) -> None:
        if job.seats == 0:
            update.run(job)
            return
        counters = integers((address_of(job) + SCRATCH_OFFSET) // CACHE_LINE * CACHE_LINE)
        # PyTorch's operators cut a tensor by the same numbers, so a thread finds its share in its
        # own cache, and leaves the result there for the next operator.
        if job.thread_number:
            seat = as_int(call_address(job.thread_number, (0,)))
        else:
            seat = fetch_add(counters, _SEATS_TAKEN, 1)
        if seat < job.seats:
            fetch_add(counters, LINE * (seat + 1) + _HAS_COME, 1)
            _work(job, stack(coefficients(0), SIZE), counters, seat)
            fence()

    return run
