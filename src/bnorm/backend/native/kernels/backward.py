"""The gradients. With g the gradient at the activation's input, and xhat = (x - mean) * invstd:

    dresidual = g        dbias = sum(g)        dweight = sum(g * xhat)
    dx = weight * invstd * (g - dbias / count - xhat * dweight / count)

With frozen statistics the last two terms of dx drop out. g needs the activation's input, which is
computed again with forward's own operations, so the two agree on which side of a kink it lies.
"""

import math

from bnorm.backend.native.job import MAP, Spec
from bnorm.backend.native.kernels.activations import formula
from bnorm.backend.native.kernels.forward import TINY, from_stats
from bnorm.backend.native.kernels.memory import (
    doubles,
    load,
    prefetch,
    present,
    read,
    rounded,
    write,
)
from bnorm.backend.native.kernels.phases import Recipe
from bnorm.backend.native.kernels.pipeline import inline
from bnorm.backend.native.kernels.scalars import finite, sqrt
from bnorm.backend.native.kernels.sweeps import GENERAL, put
from bnorm.backend.native.kernels.tiles import Tensors, selector
from bnorm.backend.native.kernels.vectors import Job, Pointer, Vec, fma, like
from bnorm.definition.statistics import INVSTD, MEAN, VAR

# Beside 2^48 times a value, float64 moves in steps of a sixteenth of that value.
_COARSE = 2.0**48


@inline
def _pivot(job: Job, x: Pointer, channel: int) -> float:
    """The mean, rounded to a sixteenth of the deviation or so.

    A pivot with all its bits would round every x - pivot in the same direction. When dy has a
    mean, that bias grows with the count, while dweight grows only with its square root.
    """
    stats = doubles(job.stats)
    mean = stats[MEAN * job.channels + channel]
    coarse = _COARSE * sqrt(stats[VAR * job.channels + channel])
    return rounded(x, (mean + coarse) - coarse if coarse < math.inf else mean)


@inline
def _pivots(job: Job, x: Pointer, channel: int, totals: Pointer, again: bool) -> tuple[float, ...]:
    start, gain, shift = from_stats(job, x, channel, totals, again)
    return start, gain, shift, _pivot(job, x, channel)


@inline
def _settle(job: Job, x: Pointer, channel: int, totals: Pointer, final: bool) -> bool:
    stats, channels = doubles(job.stats), job.channels
    dbias, product = totals[0], totals[job.group]
    underflowed = abs(product) < TINY and dbias != 0 and stats[VAR * channels + channel] != 0
    if not final and (underflowed or not finite(dbias + product)):
        return False
    centred = product - (stats[MEAN * channels + channel] - _pivot(job, x, channel)) * dbias
    dweight = totals[job.group] = centred * stats[INVSTD * channels + channel]
    if job.add_weight:
        dweight += read(job.weight, job.weight_format, channel, 0.0)
    if job.add_bias:
        dbias += read(job.bias, job.bias_format, channel, 0.0)
    write(job.weight, job.weight_format, channel, dweight)
    write(job.bias, job.bias_format, channel, dbias)
    return True


@inline
def _coefficients(
    job: Job, x: Pointer, channel: int, totals: Pointer, again: bool
) -> tuple[float, ...]:
    """Forward's three, and two more: dx = gain * (g / 2 + offset + (x / 2 + start) * slope)."""
    start, gain, shift = from_stats(job, x, channel, totals, again)
    stats, channels = doubles(job.stats), job.channels
    mean_g = mean_g_xhat = 0.0
    if job.means:
        given = doubles(job.means)
        mean_g, mean_g_xhat = given[channel], given[channels + channel]
    elif job.first_phase != MAP:
        mean_g, mean_g_xhat = totals[0] / job.values, totals[job.group] / job.values
    slope = -mean_g_xhat * stats[INVSTD * channels + channel]
    offset = -(mean_g + (stats[MEAN * channels + channel] + 2 * start) * slope) / 2
    return start, gain, shift, offset, slope


def recipe(spec: Spec) -> Recipe:
    activate = formula(spec.activation, spec.dtype)
    has_residual, gated, only = spec.residual, spec.gated, selector(spec.masked)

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

    return Recipe(fetch, _coefficients, write_gradients, _pivots, terms, _settle)
