"""One step of a call: one phase, for one tile or for some channels of one group.

A group's `block` has the rows that `job.TOTALS` and its neighbours name.
"""

from bnorm.backend.native.job import (
    DOUBTED,
    LANES,
    MAP,
    MERGE_AGAIN,
    PARTS,
    SUM,
    SUM_AGAIN,
    TOTALS,
)
from bnorm.backend.native.kernels import backward, forward
from bnorm.backend.native.kernels.atomics import call_address
from bnorm.backend.native.kernels.channels import set_statistic, statistic
from bnorm.backend.native.kernels.memory import address_of, advance, load, store, zeros
from bnorm.backend.native.kernels.pipeline import inline, jit
from bnorm.backend.native.kernels.scalars import smaller
from bnorm.backend.native.kernels.table import ROWS, SPARE, fold, set_row, spread
from bnorm.backend.native.kernels.vectors import Job, Lanes, Pointer, Vec, any_among, like, where
from bnorm.definition.statistics import MEAN


@inline
def _set_rows(
    job: Job, table: Pointer, at: int, phase: int, c: int, n: int, part: int, totals: Pointer
) -> int:
    """Put the coefficients of `n` channels in the columns from `at` on, and return their count."""
    if phase != MAP and not job.is_backward:
        pivots = forward.guess_mean(job, c, n) if phase == SUM else statistic(job, MEAN, c, n)
        if phase == SUM and part == 0:  # Every thread with a tile of the group guesses the same.
            set_statistic(job, MEAN, c, n, pivots)
        set_row(table, 0, at, pivots)
        return 1

    if job.frozen and not job.is_backward:
        start, gain, shift = forward.from_arguments(job, table, c, n)
    else:
        start, gain, shift = forward.from_statistics(job, table, c, n)
    set_row(table, 0, at, start)
    set_row(table, 1, at, gain)
    set_row(table, 2, at, shift)
    if not job.is_backward:
        return 3
    if phase != MAP:
        set_row(table, 3, at, backward.pivots(job, table, c, n))
        return 4
    offset, slope = backward.coefficients(job, c, n, start, totals)
    set_row(table, 3, at, offset)
    set_row(table, 4, at, slope)
    return ROWS


@jit
def _tabulate(
    job: Job, table: Pointer, block: Pointer, phase: int, first: int, channels: int, part: int
) -> None:
    repeat, rows = 1 if job.planar else job.inner, 0
    for c in range(0, channels, LANES):
        n, at = smaller(channels - c, LANES), c if repeat == 1 else SPARE
        totals = advance(block, TOTALS * job.pitch + c)
        rows = _set_rows(job, table, at, phase, first + c, n, part, totals)
        if repeat > 1:
            spread(table, rows, c * repeat, n, repeat)
    if job.fold > 1:
        fold(table, rows, channels * repeat, job.fold)


@inline
def _doubted(job: Job, block: Pointer, c: int) -> Lanes:
    return load(block, DOUBTED * job.pitch + c, LANES) == 1


@inline
def _added_in_order(job: Job, block: Pointer, c: int, row: int) -> tuple[Vec, Vec]:
    one = other = zeros(block)
    for part in range(job.parts):
        at = (PARTS + job.summed * part + row) * job.pitch + c
        one, other = one + load(block, at, LANES), other + load(block, at + job.pitch, LANES)
    return one, other


@inline
def _merge(
    job: Job, table: Pointer, block: Pointer, again: bool, first: int, c: int, n: int
) -> bool:
    """Add up the parts' sums of `n` channels, and settle them unless one needs a second pass."""
    if again and not any_among(_doubted(job, block, c), n):
        return False
    totals, channel = advance(block, TOTALS * job.pitch + c), first + c
    one, other = _added_in_order(job, block, c, 0)
    total = squares = zeros(block)
    if job.slack:
        total, squares = _added_in_order(job, block, c, 2)
    is_in_doubt = False
    if again:  # A trusted channel keeps its first result, whatever its neighbours hold.
        one = where(_doubted(job, block, c), one, load(totals, 0, LANES))
        other = where(_doubted(job, block, c), other, load(totals, job.pitch, LANES))
    else:
        if job.is_backward:
            doubted = backward.doubts(job, channel, n, one, other)
            if job.slack:
                doubted = doubted | forward.doubts(job, total, squares)
        else:
            doubted = forward.doubts(job, one, other)
        store(block, DOUBTED * job.pitch + c, LANES, where(doubted, like(1.0, one), 0.0))
        is_in_doubt = any_among(doubted, n)
        if is_in_doubt and not job.is_backward:
            forward.move_pivots(job, table, channel, n, one, doubted)

    if job.is_backward and not is_in_doubt:
        other = backward.settle(job, table, channel, n, one, other, total, squares)
    elif not is_in_doubt:
        forward.settle(job, table, channel, n, one, other)
    store(totals, 0, LANES, one)
    store(totals, job.pitch, LANES, other)
    return is_in_doubt


@inline
def tasks_in_group(job: Job, phase: int) -> int:
    if phase % 2:
        return (job.group + job.merged - 1) // job.merged
    return job.sweep_parts if phase == MAP else job.strips * job.parts


@jit
def step(
    job: Job, table: Pointer, block: Pointer, phase: int, group: int, task: int, last: int
) -> bool:
    """Do one of a group's tasks, and return whether a merge left a channel in doubt.

    `last` is the task that this thread did before, or -1 if that was not of this group and phase.
    """
    first = group * job.group
    channels, is_in_doubt = smaller(job.group, job.channels - first), False
    if phase % 2:
        for c in range(task * job.merged, smaller((task + 1) * job.merged, channels), LANES):
            n = smaller(channels - c, LANES)
            is_in_doubt |= _merge(job, table, block, phase == MERGE_AGAIN, first, c, n)
        return is_in_doubt
    if phase == MAP:
        if last < 0:
            _tabulate(job, table, block, phase, first, channels, task)
        call_address(job.sweeps, (address_of(job), address_of(table), first, channels, task))
        return False

    strip = task // job.parts
    part, skipped = task - strip * job.parts, strip * job.strip
    first, channels = first + skipped, smaller(channels - skipped, job.strip)
    block = advance(block, skipped)
    for c in range(0, channels if phase == SUM_AGAIN else 0, LANES):
        is_in_doubt |= any_among(_doubted(job, block, c), channels - c)
    if channels > 0 and (phase == SUM or is_in_doubt):
        if part == 0 or not task - part <= last < task - part + job.parts:
            _tabulate(job, table, block, phase, first, channels, part)
        sums = address_of(advance(block, (PARTS + job.summed * part) * job.pitch))
        call_address(
            job.sums, (address_of(job), address_of(table), first, channels, part, phase, sums)
        )
    return False
