"""The two kernels that the core calls for a tile: one adds it up, and one writes its results."""

from typing import NamedTuple

from bnorm.backend.native.job import SUM_AGAIN, Spec
from bnorm.backend.native.kernels import sums, sweeps
from bnorm.backend.native.kernels.memory import doubles, pointer_to
from bnorm.backend.native.kernels.pipeline import inline, jit
from bnorm.backend.native.kernels.tiles import Tensors, locate
from bnorm.backend.native.kernels.vectors import Formula, Job


class Recipe(NamedTuple):
    """The formulas for the values of a tile."""

    fetch: Formula  # (t, i) prefetches the inputs.
    terms: Formula  # (t, k, i, n, zero) gives the a and b of `sums`, in zero's type.
    write: Formula  # (t, k, i, n, mode) writes the results, as `sweeps` describes.


def assemble(recipe: Recipe, spec: Spec) -> Formula:
    (fetch, terms, write), refines = recipe, spec.refines or None
    data, coefficients = pointer_to(spec.dtype), pointer_to(spec.precision)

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
            refines,
            job.parameter,
            job.mask,
            job.mask_pitch,
        )

    @jit
    def add_up(
        job: Job, table_at: int, first: int, channels: int, part: int, phase: int, sums_at: int
    ) -> None:
        t, table = tensors(job), coefficients(table_at)
        tile = locate(job, first, channels, part, job.rows)
        if phase == SUM_AGAIN:
            sums.sum_in_float64(terms, t, table, tile, job, doubles(sums_at))
        elif job.planar and sums.is_short(tile):
            sums.sum_short_planes(terms, t, table, tile, job, doubles(sums_at))
        elif job.planar:
            sums.sum_planes(terms, fetch, t, table, tile, job, doubles(sums_at))
        else:
            sums.sum_columns(terms, fetch, t, table, tile, job, doubles(sums_at))

    @jit
    def sweep(job: Job, table_at: int, first: int, channels: int, part: int) -> None:
        t, table = tensors(job), coefficients(table_at)
        tile = locate(job, first, channels, part, job.sweep_rows)
        if job.planar:
            sweeps.sweep_planes(write, fetch, t, table, tile, job)
        else:
            sweeps.sweep_columns(write, fetch, t, table, tile, job)

    return add_up if spec.kernel == "sums" else sweep
