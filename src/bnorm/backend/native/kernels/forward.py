"""y = activation((x - mean) * invstd * weight + bias + residual), and the moments of x.

The moments take one pass: the sums of d = x - pivot and of d^2, where the pivot is a guess at the
mean. A channel whose guess was poor, or whose squares left float32's range, is summed again in
float64 about the mean just found.
"""

import math

from bnorm.backend.native.job import SAMPLES, Spec
from bnorm.backend.native.kernels.activations import formula
from bnorm.backend.native.kernels.memory import (
    advance,
    doubles,
    integers,
    item,
    load,
    prefetch,
    read,
    rounded,
)
from bnorm.backend.native.kernels.phases import Recipe
from bnorm.backend.native.kernels.pipeline import inline
from bnorm.backend.native.kernels.scalars import finite, larger, smaller, sqrt
from bnorm.backend.native.kernels.sweeps import put
from bnorm.backend.native.kernels.tiles import Tensors, selector
from bnorm.backend.native.kernels.vectors import Job, Pointer, Vec, fma, like
from bnorm.definition.statistics import BIAS, INVSTD, MEAN, VAR, WEIGHT

# var = E[d^2] - E[d]^2 multiplies the sums' error by up to 1 + 3 E[d]^2 / var. At 4 that is 13,
# which keeps the 5e-7 of a short float32 sum inside the promised 1e-5.
_MOST_CANCELLATION = 4.0
# Below this, float32 products start to underflow.
TINY = 1e-30


@inline
def _pivots(job: Job, x: Pointer, channel: int, totals: Pointer, again: bool) -> tuple[float]:
    """Guess the mean from samples spread over the channel, leaving out the two extremes."""
    # Each thread with a tile of this channel makes the same guess, and stores the same value.
    mean = doubles(job.stats)
    if not again:
        low, high, added = math.inf, -math.inf, 0.0
        for sample in range(SAMPLES):
            row = job.outer * sample // SAMPLES
            # A different row and a different column of the plane each time.
            column = job.inner * ((sample * 5 % SAMPLES) * SAMPLES + sample) // (SAMPLES * SAMPLES)
            place = row * job.channels * job.inner + column
            if job.samples:
                place = integers(job.samples)[sample]
            value = item(x, place + channel * job.inner) if place >= 0 else 0.0
            low, high, added = smaller(low, value), larger(high, value), added + value
        mean[MEAN * job.channels + channel] = (added - low - high) / (SAMPLES - 2)
    return (mean[MEAN * job.channels + channel],)


@inline
def _clip(value: float, low: float, high: float) -> float:
    """NaN stays."""
    return smaller(high, larger(low, value))


@inline
def _renormalize(job: Job, channel: int) -> None:
    """As `variations.corrections`. xhat * r + d is xhat with another weight and bias."""
    stats, given, channels = (
        advance(doubles(job.stats), channel),
        advance(doubles(job.renorm), channel),
        job.channels,
    )
    sigma, rmax, dmax = sqrt(given[channels] + job.eps), given[2 * channels], given[3 * channels]
    r = _clip(sqrt(stats[VAR * channels] + job.eps) / sigma, 1 / rmax, rmax)
    d = _clip((stats[MEAN * channels] - given[0]) / sigma, -dmax, dmax)
    stats[BIAS * channels] += stats[WEIGHT * channels] * d
    stats[WEIGHT * channels] *= r


@inline
def _record(job: Job, channel: int, var: float) -> None:
    stats, channels = doubles(job.stats), job.channels
    stats[VAR * channels + channel] = var
    stats[INVSTD * channels + channel] = 1 / sqrt(var + job.eps)
    stats[WEIGHT * channels + channel] = read(job.weight, job.weight_format, channel, 1.0)
    stats[BIAS * channels + channel] = read(job.bias, job.bias_format, channel, 0.0)


@inline
def _settle(job: Job, x: Pointer, channel: int, totals: Pointer, final: bool) -> bool:
    stats, channels, count = doubles(job.stats), job.channels, job.values
    offset = totals[0] / count
    var = totals[job.group] / count - offset * offset
    if final or finite(offset):
        stats[MEAN * channels + channel] = rounded(x, stats[MEAN * channels + channel]) + offset
    constant = offset == 0 and var == 0 and job.eps > TINY
    sound = TINY < var < math.inf and offset * offset <= _MOST_CANCELLATION * var
    if not (final or constant or sound):
        return False
    # A variance beyond float64 would give invstd 0, and so a plausible but wrong y.
    var = larger(var, 0.0) if finite(var) else math.nan
    _record(job, channel, var)
    if job.renorm:
        _renormalize(job, channel)
    return True


@inline
def _affine(x: Pointer, mean: float, scale: float, bias: float) -> tuple[float, float, float]:
    """Return (start, gain, shift), so that z = (x / 2 + start) * gain + shift.

    -2 * start is the mean at working precision, and what that rounding lost goes into the shift.
    Halving is exact and takes no instruction of its own, and then the difference cannot overflow.
    """
    start = -rounded(x, mean / 2)
    lost = mean + 2 * start
    return start, 2 * scale, bias - lost * scale if -2 * start != mean else bias


@inline
def from_stats(
    job: Job, x: Pointer, channel: int, totals: Pointer, again: bool
) -> tuple[float, float, float]:
    stats, channels = doubles(job.stats), job.channels
    scale = stats[INVSTD * channels + channel] * stats[WEIGHT * channels + channel]
    return _affine(x, stats[MEAN * channels + channel], scale, stats[BIAS * channels + channel])


@inline
def _from_arguments(
    job: Job, x: Pointer, channel: int, totals: Pointer, again: bool
) -> tuple[float, float, float]:
    mean = read(job.mean, job.mean_format, channel, 0.0)
    var = read(job.var, job.var_format, channel, 1.0)
    if job.stats:
        doubles(job.stats)[MEAN * job.channels + channel] = mean
        _record(job, channel, var)
    scale = 1 / sqrt(var + job.eps) * read(job.weight, job.weight_format, channel, 1.0)
    return _affine(x, mean, scale, read(job.bias, job.bias_format, channel, 0.0))


@inline
def _fetch(t: Tensors, i: int) -> None:
    prefetch(t.x, i)


@inline
def _copy(t: Tensors, k: Vec, i: int, n: int, mode: int) -> None:
    put(t.out, i, n, load(t.x, i, n), False, mode)


def recipe(spec: Spec) -> Recipe:
    if spec.kernel == "copy":
        return Recipe(_fetch, _from_arguments, _copy, None, None, None)
    activate = formula(spec.activation, spec.dtype)
    has_residual, only = spec.residual, selector(spec.masked)

    @inline
    def terms(t: Tensors, k: Vec, i: int, n: int, zero: Vec) -> tuple[Vec, Vec]:
        d = only(t, i, like(load(t.x, i, n), zero) - like(k[0], zero))
        return d, d

    @inline
    def write(t: Tensors, k: Vec, i: int, n: int, mode: int) -> None:
        start, gain, shift, _, _ = k
        z = fma(fma(load(t.x, i, n), 0.5, start), gain, shift)
        if has_residual:
            z += load(t.residual, i, n)
        put(t.out, i, n, only(t, i, activate(z, z, t.parameter)[0]), False, mode)

    if spec.kernel == "apply":
        return Recipe(_fetch, _from_arguments, write, None, None, None)
    return Recipe(_fetch, from_stats, write, _pivots, terms, _settle)
