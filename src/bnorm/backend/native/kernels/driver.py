"""Take a team of threads through the phases of a kernel.

Every thread runs the same function. The tasks of a phase are dealt into one share per seat; a
thread works through its own share, then takes from the others. It waits only for tasks that
another thread has already begun, so any number of threads, one included, finishes the job.
"""

from bnorm.backend.native.job import LINE, LOCAL_BLOCK, MAP, MERGE, PHASES, SCRATCH_OFFSET
from bnorm.backend.native.kernels.atomics import call_address, fence, fetch_add, peek
from bnorm.backend.native.kernels.memory import (
    address_of,
    advance,
    doubles,
    integers,
    pointer_to,
    stack,
)
from bnorm.backend.native.kernels.pipeline import inline, jit
from bnorm.backend.native.kernels.table import SIZE
from bnorm.backend.native.kernels.vectors import Formula, Job, Pointer

# The team's line of counters starts with the tasks finished in each phase. Then come these.
_SEATS_TAKEN, _DOUBTED = PHASES, PHASES + 1
# Looks at a counter before a waiting thread starts to give up its processor between looks.
_SPINS = 4000


@inline
def _after(phase: int, doubted: bool) -> int:
    return MAP if phase == MERGE and not doubted else phase + 1


@inline
def _wait(job: Job, counters: Pointer, phase: int, finished: int, tasks: int) -> None:
    fetch_add(counters, phase, finished)
    spins = 0
    while peek(counters, phase) < tasks:
        spins += 1
        if spins > _SPINS:
            call_address(job.relax, 0)


def assemble(step: Formula, dtype: str) -> Formula:
    """The function that each thread of the team runs."""
    data = pointer_to(dtype)

    @inline
    def through_all_phases(job: Job, table: Pointer, block: Pointer, group: int) -> None:
        phase, part = job.first_phase, 0
        while phase <= job.last_phase:
            doubted = step(job, table, block, phase, group, part, part == 0)
            part += 1
            if phase % 2 or part == job.parts:
                phase, part = _after(phase, doubted), 0

    @jit
    def run(job: Job) -> None:
        table, own_block = stack(data(0), SIZE), stack(doubles(0), LOCAL_BLOCK)
        scratch = address_of(job) + SCRATCH_OFFSET
        counters, blocks = integers(scratch), advance(doubles(scratch), LINE * (job.seats + 1))
        seat = fetch_add(counters, _SEATS_TAKEN, 1)
        if seat >= job.seats:
            return

        phase = job.first_phase
        while phase <= job.last_phase:
            parts = 1 if job.by_group or phase % 2 else job.parts
            tasks = job.groups * parts
            finished, turn, tabulated = 0, 0, -1
            while turn < job.seats:
                owner = (seat + turn) % job.seats
                low, high = tasks * owner // job.seats, tasks * (owner + 1) // job.seats
                taken = fetch_add(counters, LINE * (owner + 1) + phase, 1)
                if taken >= high - low:
                    turn += 1
                    continue
                # After the sums, start from the far end: those tiles are still in the cache.
                task = high - 1 - taken if phase == MAP != job.first_phase else low + taken
                group = task // parts
                if job.by_group:
                    through_all_phases(job, table, own_block, group)
                else:
                    block = advance(blocks, group * job.block)
                    part = task - group * parts
                    if step(job, table, block, phase, group, part, group != tabulated):
                        fetch_add(counters, _DOUBTED, 1)
                finished, tabulated = finished + 1, group
            if job.by_group or phase == job.last_phase:
                # An update can depend on every channel, so the thread that ends last runs it.
                if (
                    job.update
                    and finished
                    and fetch_add(counters, phase, finished) + finished == tasks
                ):
                    call_address(job.update, address_of(job))
                break
            _wait(job, counters, phase, finished, tasks)
            phase = _after(phase, peek(counters, _DOUBTED) != 0)
        fence()

    return run
