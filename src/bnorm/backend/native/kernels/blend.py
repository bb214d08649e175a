"""`running.moved` for each channel, and the count of updates."""

from bnorm.backend.native.kernels.memory import doubles, integers, read, write
from bnorm.backend.native.kernels.pipeline import inline, jit
from bnorm.backend.native.kernels.vectors import Job
from bnorm.definition import running
from bnorm.definition.statistics import MEAN, VAR

_moved = inline(running.moved)


@jit
def run(job: Job) -> None:
    stats, channels = doubles(job.stats), job.channels
    for c in range(channels):
        old_mean, old_var = read(job.mean, job.format, c, 0.0), read(job.var, job.format, c, 0.0)
        mean, var = stats[MEAN * channels + c], stats[VAR * channels + c]
        mean, var = _moved(old_mean, old_var, mean, var, job.share, job.correction)
        write(job.mean, job.format, c, mean)
        write(job.var, job.format, c, var)
    if job.counter:
        integers(job.counter)[0] += 1
