"""`running.updated` for each channel, and the count of updates."""

from bnorm.backend.native.job import LANES
from bnorm.backend.native.kernels.atomics import fetch_add, wait_for
from bnorm.backend.native.kernels.channels import read, statistic, write
from bnorm.backend.native.kernels.memory import integers
from bnorm.backend.native.kernels.pipeline import inline, jit
from bnorm.backend.native.kernels.scalars import smaller
from bnorm.backend.native.kernels.vectors import Job, Vec, any_among, magnitude
from bnorm.definition import running
from bnorm.definition.statistics import MEAN, VAR

_updated = inline(running.updated)


@inline
def _new_values(job: Job, c: int, n: int, factor: float) -> tuple[Vec, Vec]:
    old_mean = read(job.mean, job.running_format, c, n, 0.0)
    old_var = read(job.var, job.running_format, c, n, 0.0)
    mean, var = statistic(job, MEAN, c, n), statistic(job, VAR, c, n)
    return _updated(old_mean, old_var, mean, var, factor, job.correction)


@inline
def _update(job: Job) -> None:
    counter = integers(job.counter)
    factor = 1 / (counter[0] + 1) if job.averages else job.factor
    for c in range(0, job.channels if job.largest else 0, LANES):
        n = smaller(job.channels - c, LANES)
        mean, var = _new_values(job, c, n, factor)
        if any_among(~((magnitude(mean) <= job.largest) & (magnitude(var) <= job.largest)), n):
            return
    for c in range(0, job.channels, LANES):
        n = smaller(job.channels - c, LANES)
        mean, var = _new_values(job, c, n, factor)
        write(job.mean, job.running_format, c, n, mean)
        write(job.var, job.running_format, c, n, var)
    if job.counter:
        counter[0] += 1


@jit
def run(job: Job) -> None:
    """Threads that call one layer at once take turns, so that no update is lost."""
    turns = integers(job.lock)
    wait_for(turns, 1, fetch_add(turns, 0, 1), job.rest)
    _update(job)
    fetch_add(turns, 1, 1)
