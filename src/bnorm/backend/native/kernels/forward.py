"""y = activation((x - mean) * invstd * weight + bias + residual), and the moments of x.

The moments take one pass: the sums of d = x - pivot and of d^2, where the pivot is a guess at the
mean. A channel whose guess was poor, or whose squares left float32's range, is summed again in
float64 about the mean just found.
"""

import math

from bnorm.backend.native.job import LANES, SAMPLES, Spec
from bnorm.backend.native.kernels.activations import formula
from bnorm.backend.native.kernels.channels import pick, read, set_statistic, statistic
from bnorm.backend.native.kernels.loops import Recipe
from bnorm.backend.native.kernels.memory import (
    address_of,
    advance,
    doubles,
    integers,
    load,
    prefetch,
    rounded,
    stack,
    zeros,
)
from bnorm.backend.native.kernels.pipeline import inline, jit
from bnorm.backend.native.kernels.sweeps import put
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
    sqrt,
    where,
)
from bnorm.definition.statistics import BIAS, INVSTD, MEAN, VAR, WEIGHT

# var = E[d^2] - E[d]^2 multiplies the sums' error by up to 1 + 3 E[d]^2 / var. At 4 that is 13,
# which keeps the 5e-7 of a short float32 sum inside the promised 1e-5.
_MOST_CANCELLATION = 4.0
# Below this, float32 products start to underflow.
TINY = 1e-30
_PICKED = SAMPLES * LANES

# The functions up to `_fetch` work on the `n` channels from `c` on, one in each lane, in float64.
# They take the `table` only for its type, which is the precision of the loops.


@inline
def _place(job: Job, sample: int) -> int:
    """Return where a sample of the first channel lies in x, or -1 if a mask leaves none."""
    if job.samples:
        return integers(job.samples)[sample]
    # Even steps would meet the same corner of each image, where padding makes the values unusual.
    # Multiples of the golden ratio, in 16 bits, keep in step with no shape.
    fraction = (sample + 1) * 40503 & 0xFFFF
    row = job.outer * ((sample << 16) + fraction) // (SAMPLES << 16)
    return row * job.channels * job.inner + (job.inner * fraction >> 16)


@jit
def guess_mean(job: Job, c: int, n: int) -> Vec:
    """Average some samples that are spread over each channel, leaving out the two extremes."""
    added, picked = zeros(doubles(0)), stack(doubles(0), _PICKED)
    if _place(job, 0) < 0:
        return added
    # All are copied before any is read, since a vector cannot be read from stores in flight.
    for sample in range(SAMPLES if job.inner > 1 else 0):
        pick(job, _place(job, sample) + c * job.inner, n, advance(picked, sample * LANES))
    low, high = added + math.inf, added - math.inf
    for sample in range(SAMPLES):
        source, index = address_of(advance(picked, sample * LANES)), 0
        if job.inner == 1:
            source, index = job.x, _place(job, sample) + c
        value = read(source, job.x_format, index, n, 0.0)
        low, high = if_below(low, value, low, value), if_below(value, high, high, value)
        added += value
    return (added - low - high) / (SAMPLES - 2)


@inline
def moments(job: Job, total: Vec, squares: Vec) -> tuple[Vec, Vec]:
    """Return the mean's distance from the pivot, and the variance."""
    offset = total / job.values
    return offset, squares / job.values - offset * offset


@inline
def doubts(job: Job, total: Vec, squares: Vec) -> Lanes:
    offset, var = moments(job, total, squares)
    is_constant = (offset == 0) & (var == 0) & (like(TINY, var) < job.eps)
    is_sound = (like(TINY, var) < var) & finite(var) & (offset * offset <= _MOST_CANCELLATION * var)
    return ~(is_constant | is_sound)


@inline
def move_pivots(job: Job, table: Pointer, c: int, n: int, total: Vec, doubted: Lanes) -> None:
    pivot, offset = statistic(job, MEAN, c, n), total / job.values
    better = where(doubted & finite(offset), rounded(table, pivot) + offset, pivot)
    set_statistic(job, MEAN, c, n, better)


@inline
def _clip(value: Vec, low: Vec, high: Vec) -> Vec:
    """NaN stays."""
    value = if_below(value, low, low, value)
    return if_below(high, value, high, value)


@jit
def _renormalize(job: Job, c: int, n: int) -> None:
    """As `batching.corrections`. xhat * r + d is xhat with another weight and bias."""
    given, channels = doubles(job.renorm), job.channels
    mean, sigma = load(given, c, n), sqrt(load(given, channels + c, n) + job.eps)
    rmax, dmax = load(given, 2 * channels + c, n), load(given, 3 * channels + c, n)
    r = _clip(sqrt(statistic(job, VAR, c, n) + job.eps) / sigma, 1 / rmax, rmax)
    d = _clip((statistic(job, MEAN, c, n) - mean) / sigma, dmax * -1, dmax)
    weight = statistic(job, WEIGHT, c, n)
    set_statistic(job, BIAS, c, n, statistic(job, BIAS, c, n) + weight * d)
    set_statistic(job, WEIGHT, c, n, weight * r)


@inline
def _record(job: Job, c: int, n: int, mean: Vec, var: Vec) -> None:
    set_statistic(job, MEAN, c, n, mean)
    set_statistic(job, VAR, c, n, var)
    set_statistic(job, INVSTD, c, n, 1 / sqrt(var + job.eps))
    set_statistic(job, WEIGHT, c, n, read(job.weight, job.weight_format, c, n, 1.0))
    set_statistic(job, BIAS, c, n, read(job.bias, job.bias_format, c, n, 0.0))


@inline
def settle(job: Job, table: Pointer, c: int, n: int, total: Vec, squares: Vec) -> None:
    offset, var = moments(job, total, squares)
    # A variance beyond float64 would give invstd 0, and so a plausible but wrong y.
    var = where(finite(var), if_below(0, var, var, 0), math.nan)
    _record(job, c, n, rounded(table, statistic(job, MEAN, c, n)) + offset, var)
    if job.renorm:
        _renormalize(job, c, n)


@inline
def _affine(table: Pointer, mean: Vec, scale: Vec, bias: Vec) -> tuple[Vec, Vec, Vec]:
    """Return (start, gain, shift), so that z = (x / 2 + start) * gain + shift.

    -2 * start is the mean at working precision, and what that rounding lost goes into the shift.
    Halving is exact and takes no instruction of its own, and then the difference cannot overflow.
    """
    start = rounded(table, mean * -0.5)
    lost = mean + 2 * start
    return start, 2 * scale, where(start * -2 == mean, bias, bias - lost * scale)


@inline
def from_statistics(job: Job, table: Pointer, c: int, n: int) -> tuple[Vec, Vec, Vec]:
    scale = statistic(job, INVSTD, c, n) * statistic(job, WEIGHT, c, n)
    return _affine(table, statistic(job, MEAN, c, n), scale, statistic(job, BIAS, c, n))


@inline
def from_arguments(job: Job, table: Pointer, c: int, n: int) -> tuple[Vec, Vec, Vec]:
    mean, var = read(job.mean, job.mean_format, c, n, 0.0), read(job.var, job.var_format, c, n, 1.0)
    if job.stats:
        _record(job, c, n, mean, var)
    scale = 1 / sqrt(var + job.eps) * read(job.weight, job.weight_format, c, n, 1.0)
    return _affine(table, mean, scale, read(job.bias, job.bias_format, c, n, 0.0))


@inline
def _fetch(t: Tensors, i: int) -> None:
    prefetch(t.x, i)


@inline
def _copy(t: Tensors, k: Vec, i: int, n: int, mode: int) -> None:
    put(t.out, i, n, load(t.x, i, n), False, mode)


def recipe(spec: Spec) -> Recipe:
    if spec.kernel == "copy":
        return Recipe(_fetch, None, _copy)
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

    return Recipe(_fetch, terms, write)
