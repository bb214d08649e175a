"""The gradients. With g the gradient at the activation's input, and xhat = (x - mean) * invstd:

    dresidual = g        dbias = sum(g)        dweight = sum(g * xhat)
    dx = weight * invstd * (g - dbias / count - xhat * dweight / count)

With frozen statistics the last two terms of dx drop out. g needs the activation's input, which is
computed again with forward's own operations, so the two agree on which side of a kink it lies.
"""

from bnorm.backend.native.job import LANES, MAP, Spec
from bnorm.backend.native.kernels.activations import formula
from bnorm.backend.native.kernels.channels import read, set_statistic, statistic, write
from bnorm.backend.native.kernels.forward import TINY, moments
from bnorm.backend.native.kernels.loops import Recipe
from bnorm.backend.native.kernels.memory import (
    as_stored,
    doubles,
    load,
    prefetch,
    present,
    rounded,
    zeros,
)
from bnorm.backend.native.kernels.pipeline import inline
from bnorm.backend.native.kernels.sweeps import GENERAL, put
from bnorm.backend.native.kernels.tiles import Tensors, selector
from bnorm.backend.native.kernels.vectors import (
    Job,
    Lanes,
    Pointer,
    Vec,
    finite,
    fma,
    if_below,
    like,
    magnitude,
    sqrt,
    where,
)
from bnorm.definition.statistics import INVSTD, MEAN, VAR

# Beside 2^48 times a value, float64 moves in steps of a sixteenth of that value.
_COARSE = 2.0**48

# As in `forward`, the functions up to `recipe` work on the `n` channels from `c` on.


@inline
def pivots(job: Job, table: Pointer, c: int, n: int) -> Vec:
    """Return the mean, rounded to a sixteenth of the deviation or so.

    A pivot with all its bits would round every x - pivot in the same direction. When dy has a
    mean, that bias grows with the count, while dweight grows only with its square root.
    """
    mean, coarse = statistic(job, MEAN, c, n), _COARSE * sqrt(statistic(job, VAR, c, n))
    return rounded(table, where(finite(coarse), (mean + coarse) - coarse, mean))


@inline
def doubts(job: Job, c: int, n: int, dbias: Vec, product: Vec) -> Lanes:
    is_exactly_zero = (dbias == 0) | (statistic(job, VAR, c, n) == 0)
    has_underflowed = (magnitude(product) < TINY) & ~is_exactly_zero
    return has_underflowed | ~finite(dbias + product)


@inline
def _refine(job: Job, c: int, n: int, pivot: Vec, total: Vec, squares: Vec) -> None:
    """As `statistics.refine`, from the sums of x - pivot and of its square."""
    offset, var = moments(job, total, squares)
    mean, invstd = pivot + offset, 1 / sqrt(if_below(0, var, var, 0) + job.eps)
    saved_mean, saved_invstd = statistic(job, MEAN, c, n), statistic(job, INVSTD, c, n)
    lost = magnitude(mean - saved_mean)
    is_rounded = lost <= job.slack * magnitude(mean)
    set_statistic(job, MEAN, c, n, where(is_rounded, mean, saved_mean))
    slack = job.slack + where(is_rounded, lost * invstd * lost * invstd, 0)
    is_rounded = magnitude(invstd - saved_invstd) <= slack * invstd
    set_statistic(job, INVSTD, c, n, where(is_rounded, invstd, saved_invstd))


@inline
def settle(
    job: Job, table: Pointer, c: int, n: int, dbias: Vec, product: Vec, total: Vec, squares: Vec
) -> Vec:
    """Write the parameters' gradients, and return the sum of g * xhat."""
    pivot = pivots(job, table, c, n)
    if job.slack:
        _refine(job, c, n, pivot, total, squares)
    centred = product - (statistic(job, MEAN, c, n) - pivot) * dbias
    dweight = found = centred * statistic(job, INVSTD, c, n)
    if job.add_weight:
        dweight += read(job.weight, job.weight_format, c, n, 0.0)
    if job.add_bias:
        dbias += read(job.bias, job.bias_format, c, n, 0.0)
    write(job.weight, job.weight_format, c, n, dweight)
    write(job.bias, job.bias_format, c, n, dbias)
    return found


@inline
def coefficients(job: Job, c: int, n: int, start: Vec, totals: Pointer) -> tuple[Vec, Vec]:
    """Return (offset, slope), so that dx = gain * (g / 2 + offset + (x / 2 + start) * slope)."""
    mean_g = mean_g_xhat = zeros(totals)
    if job.means:
        given = doubles(job.means)
        mean_g, mean_g_xhat = load(given, c, n), load(given, job.channels + c, n)
    elif job.first_phase != MAP:
        mean_g = load(totals, 0, LANES) / job.values
        mean_g_xhat = load(totals, job.pitch, LANES) / job.values
    slope = mean_g_xhat * -1 * statistic(job, INVSTD, c, n)
    return (mean_g + (statistic(job, MEAN, c, n) + 2 * start) * slope) * -0.5, slope


def recipe(spec: Spec) -> Recipe:
    activate = formula(spec.activation, spec.dtype)
    has_residual, gated, only = spec.residual, spec.gated, selector(spec.masked)
    rounds_z = spec.rounds_z

    @inline
    def fetch(t: Tensors, i: int) -> None:
        prefetch(t.x, i)
        prefetch(t.dy, i)
        if has_residual or gated:
            prefetch(t.residual, i)

    @inline
    def upstream(t: Tensors, k: Vec, i: int, n: int, x: Vec) -> Vec:
        start, gain, shift, _, _ = k
        z = fma(fma(x, 0.5, start), gain, shift)
        if gated:
            z = load(t.residual, i, n)
        elif has_residual:
            z += load(t.residual, i, n)
        if rounds_z:
            z = as_stored(t.x, z)
        return only(t, i, activate(z, load(t.dy, i, n), t.parameter)[1])

    @inline
    def terms(t: Tensors, k: Vec, i: int, n: int, zero: Vec) -> tuple[Vec, Vec]:
        x = load(t.x, i, n)
        return like(upstream(t, k, i, n, x), zero), only(t, i, like(x, zero) - like(k[3], zero))

    @inline
    def write_gradients(t: Tensors, k: Vec, i: int, n: int, mode: int) -> None:
        start, gain, _, offset, slope = k
        x = load(t.x, i, n)
        g = upstream(t, k, i, n, x)
        if present(t.second) if mode == GENERAL else has_residual:
            put(t.second, i, n, g, t.add_second, mode)
        if mode != GENERAL or present(t.out):
            # Not a slope of zero for frozen statistics: an infinite x must not reach dx.
            frozen = mode == GENERAL and t.frozen
            centred = g * 0.5 if frozen else fma(fma(x, 0.5, start), slope, fma(g, 0.5, offset))
            put(t.out, i, n, only(t, i, centred * gain), t.add_out, mode)

    return Recipe(fetch, terms, write_gradients)
