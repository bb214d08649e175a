"""`running.updated` for each channel, and the count of updates."""

from bnorm.backend.native.kernels.memory import doubles, integers, read, write
from bnorm.backend.native.kernels.pipeline import inline, jit
from bnorm.backend.native.kernels.vectors import Job
from bnorm.definition import running
from bnorm.definition.statistics import MEAN, VAR

_updated = inline(running.updated)


@jit
def run(job: Job) -> None:
    stats, channels, counter = doubles(job.stats), job.channels, integers(job.counter)
    factor = 1 / (counter[0] + 1) if job.averages else job.factor
    for c in range(channels):
        old_mean, old_var = read(job.mean, job.format, c, 0.0), read(job.var, job.format, c, 0.0)
        mean, var = stats[MEAN * channels + c], stats[VAR * channels + c]
        mean, var = _updated(old_mean, old_var, mean, var, factor, job.correction)
        write(job.mean, job.format, c, mean)
        write(job.var, job.format, c, var)
    if job.counter:
        counter[0] += 1
