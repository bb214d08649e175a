"""One step of a kernel: one phase, for one tile or one group of channels.

A group's `block` holds the two totals of each channel, a flag for those whose totals are in doubt,
and then the two sums from each tile.
"""

from typing import NamedTuple

from bnorm.backend.native.job import LANES, MAP, MERGE_AGAIN, SUM, SUM_AGAIN
from bnorm.backend.native.kernels import sums, sweeps
from bnorm.backend.native.kernels.memory import advance, pointer_to
from bnorm.backend.native.kernels.pipeline import inline, jit
from bnorm.backend.native.kernels.scalars import smaller
from bnorm.backend.native.kernels.table import PITCH, set_column, set_columns
from bnorm.backend.native.kernels.tiles import Tensors, locate
from bnorm.backend.native.kernels.vectors import Formula, Job, Pointer


class Recipe(NamedTuple):
    """The formulas of one kernel. The last three are None for a kernel that sums nothing."""

    fetch: Formula  # (t, i): prefetch the inputs
    coefficients: Formula  # (job, x, channel, totals, again) -> the tuple for `write`
    write: Formula  # (t, k, i, n, mode)
    pivots: Formula  # (job, x, channel, totals, again) -> the tuple for `terms`
    terms: Formula  # (t, k, i, n, zero) -> a, b, of zero's type
    settle: Formula  # (job, x, channel, totals, final) -> whether the totals could be trusted


@jit
def _tabulate(
    values_of: Formula,
    job: Job,
    x: Pointer,
    first: int,
    channels: int,
    block: Pointer,
    again: bool,
    table: Pointer,
) -> None:
    repeat = 1 if job.planar else job.inner
    rows = 0
    for c in range(channels):
        values = values_of(job, x, first + c, advance(block, c), again)
        rows = len(values)
        if repeat == 1:
            set_column(table, c, values)
        else:
            # The last store runs over into the next channel's columns, which are written later.
            for j in range(0, repeat, LANES):
                set_columns(table, c * repeat + j, values)
    period = channels * repeat
    for row in range(rows):
        for j in range(row * PITCH + period, row * PITCH + period * job.fold):
            table[j] = table[j - period]


@jit
def _merge(
    settle: Formula, job: Job, x: Pointer, first: int, channels: int, block: Pointer, again: bool
) -> bool:
    """Add the parts' sums in order and settle each channel. True if one needs a second pass."""
    size = job.group
    doubted, added = advance(block, 2 * size), advance(block, 3 * size)
    for part in range(1, job.parts):
        sums.add_into(added, advance(added, 2 * size * part), 2 * size)
    any_doubted = False
    for c in range(channels):
        # A trusted channel keeps its first result, whatever its neighbours hold.
        if not again or doubted[c]:
            block[c], block[size + c] = added[c], added[size + c]
            doubt = not settle(job, x, first + c, advance(block, c), again)
            doubted[c] = doubt
            any_doubted |= doubt
    return any_doubted


def stepper(recipe: Recipe, dtype: str) -> Formula:
    """The function that takes one step. `fresh` says that the table must be filled first."""
    fetch, coefficients, write, pivots, terms, settle = recipe
    data = pointer_to(dtype)

    @inline
    def tensors(job: Job) -> Tensors:
        return Tensors(
            data(job.x),
            data(job.residual),
            data(job.dy),
            data(job.out),
            data(job.second),
            job.add_x != 0,
            job.add_residual != 0,
            job.frozen != 0,
            job.parameter,
            job.mask,
            job.mask_pitch,
        )

    @jit
    def map_only(
        job: Job, table: Pointer, block: Pointer, phase: int, group: int, part: int, fresh: bool
    ) -> bool:
        t, first = tensors(job), group * job.group
        channels = smaller(job.group, job.channels - first)
        if fresh:
            _tabulate(coefficients, job, t.x, first, channels, block, phase != MAP, table)
        tile = locate(job, first, channels, part)
        if job.planar:
            sweeps.sweep_planes(write, fetch, t, table, tile, job)
        else:
            sweeps.sweep_columns(write, fetch, t, table, tile, job)
        return False

    @jit
    def step(
        job: Job, table: Pointer, block: Pointer, phase: int, group: int, part: int, fresh: bool
    ) -> bool:
        """True if a merge left a channel in doubt."""
        if phase == MAP:
            return map_only(job, table, block, phase, group, part, fresh)
        t, first = tensors(job), group * job.group
        channels = smaller(job.group, job.channels - first)
        if phase % 2:
            return _merge(settle, job, t.x, first, channels, block, phase == MERGE_AGAIN)
        if fresh:
            _tabulate(pivots, job, t.x, first, channels, block, phase == SUM_AGAIN, table)
        tile = locate(job, first, channels, part)
        results = advance(block, job.group * (3 + 2 * part))
        if phase != SUM:
            sums.sum_in_float64(terms, t, table, tile, job, results)
        elif job.planar:
            sums.sum_planes(terms, fetch, t, table, tile, job, results)
        else:
            sums.sum_columns(terms, fetch, t, table, tile, job, results)
        return False

    return map_only if terms is None else step
