"""With batch options, each step gets its own job, in which its ghost batch is all of x."""

from bnorm.backend.native.job import SAMPLES
from bnorm.backend.native.kernels import phases
from bnorm.backend.native.kernels.memory import copied, doubles
from bnorm.backend.native.kernels.pipeline import inline, jit
from bnorm.backend.native.kernels.scalars import smaller
from bnorm.backend.native.kernels.vectors import Job, Pointer
from bnorm.definition.statistics import COUNT, SECTION


@inline
def _moved(address: int, by: int) -> int:
    return address + by if address else 0


@jit
def step(
    whole: Job, table: Pointer, block: Pointer, phase: int, group: int, task: int, last: int
) -> bool:
    """As `phases.step`, for any job."""
    if not whole.has_batch_options:
        return phases.step(whole, table, block, phase, group, task, last)
    job, ghost = copied(whole), group // whole.ghost_groups
    row, pitch = ghost * job.ghost_rows, 8 * job.channels
    by = row * job.channels * job.inner * job.itemsize
    job.outer = smaller(job.ghost_rows, job.outer - row)
    job.x, job.residual, job.dy = job.x + by, _moved(job.residual, by), _moved(job.dy, by)
    job.out, job.second = _moved(job.out, by), _moved(job.second, by)
    job.mask = _moved(job.mask, row * job.mask_pitch)
    job.samples = _moved(job.samples, ghost * 8 * SAMPLES)
    if job.is_backward:
        job.weight, job.bias = _moved(job.weight, ghost * pitch), _moved(job.bias, ghost * pitch)
    if job.stats:
        job.stats += ghost * SECTION * pitch
        count = doubles(job.stats)[COUNT * job.channels]
        job.values = count if count > 0 else 1.0
    return phases.step(job, table, block, phase, group - ghost * job.ghost_groups, task, last)
