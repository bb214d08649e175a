"""`running.updated` for each channel, and the count of updates."""

from bnorm.backend.native.kernels.atomics import call_address, fetch_add, peek
from bnorm.backend.native.kernels.memory import doubles, integers, read, write
from bnorm.backend.native.kernels.pipeline import inline, jit
from bnorm.backend.native.kernels.vectors import Job
from bnorm.definition import running
from bnorm.definition.statistics import MEAN, VAR

_updated = inline(running.updated)


@inline
def _new_values(job: Job, channel: int, factor: float) -> tuple[float, float]:
    stats, channels = doubles(job.stats), job.channels
    old_mean = read(job.mean, job.running_format, channel, 0.0)
    old_var = read(job.var, job.running_format, channel, 0.0)
    mean, var = stats[MEAN * channels + channel], stats[VAR * channels + channel]
    return _updated(old_mean, old_var, mean, var, factor, job.correction)


@inline
def _update(job: Job) -> None:
    counter = integers(job.counter)
    factor = 1 / (counter[0] + 1) if job.averages else job.factor
    for channel in range(job.channels if job.largest else 0):
        mean, var = _new_values(job, channel, factor)
        if not (abs(mean) <= job.largest and abs(var) <= job.largest):
            return
    for channel in range(job.channels):
        mean, var = _new_values(job, channel, factor)
        write(job.mean, job.running_format, channel, mean)
        write(job.var, job.running_format, channel, var)
    if job.counter:
        counter[0] += 1


@jit
def run(job: Job) -> None:
    """Threads that call one layer at once take turns, so that no update is lost."""
    turns = integers(job.lock)
    mine = fetch_add(turns, 0, 1)
    while peek(turns, 1) != mine:
        call_address(job.relax, 0)
    _update(job)
    fetch_add(turns, 1, 1)
