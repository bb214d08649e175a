"""With a variation, each step gets a job of its own, in which its run is the whole tensor."""

from bnorm.arrays.base import ITEMSIZES
from bnorm.backend.native.job import SAMPLES, Spec
from bnorm.backend.native.kernels.memory import copied, doubles
from bnorm.backend.native.kernels.pipeline import inline, jit
from bnorm.backend.native.kernels.scalars import larger, smaller
from bnorm.backend.native.kernels.vectors import Formula, Job, Pointer
from bnorm.definition.statistics import COUNT, SECTION


@inline
def _moved(address: int, by: int) -> int:
    return address + by if address else 0


def in_runs(step: Formula, spec: Spec) -> Formula:
    itemsize, is_backward = ITEMSIZES[spec.dtype], spec.kernel == "backward"

    @jit
    def step_in_run(
        whole: Job, table: Pointer, block: Pointer, phase: int, group: int, part: int, fresh: bool
    ) -> bool:
        job, run = copied(whole), group // whole.run_groups
        row, pitch = run * job.run_rows, 8 * job.channels
        by = row * job.channels * job.inner * itemsize
        job.outer = smaller(job.run_rows, job.outer - row)
        job.x, job.residual, job.dy = job.x + by, _moved(job.residual, by), _moved(job.dy, by)
        job.out, job.second = _moved(job.out, by), _moved(job.second, by)
        job.mask = _moved(job.mask, row * job.mask_pitch)
        job.samples = _moved(job.samples, run * 8 * SAMPLES)
        if is_backward:
            job.weight, job.bias = _moved(job.weight, run * pitch), _moved(job.bias, run * pitch)
        if job.stats:
            job.stats += run * SECTION * pitch
            job.values = larger(doubles(job.stats)[COUNT * job.channels], 1.0)
        return step(job, table, block, phase, group - run * job.run_groups, part, fresh)

    return step_in_run
