"""Values of which each channel has one, in float64.

Every thread of a program repeats this work, and a GeForce card runs float64 at 1/64 of float32's
rate. So quotients and roots start in float32, and one step of Newton's method takes them to 1e-13.
"""

import triton
import triton.language as tl

from bnorm.definition import statistics

MEAN, VAR, INVSTD = map(tl.constexpr, (statistics.MEAN, statistics.VAR, statistics.INVSTD))
WEIGHT, BIAS = map(tl.constexpr, (statistics.WEIGHT, statistics.BIAS))
COUNT, SECTION = map(tl.constexpr, (statistics.COUNT, statistics.SECTION))


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    """A float argument would be float32."""
    return bits.to(tl.int64).to(tl.float64, bitcast=True)


@triton.jit
def reciprocal(count: tl.tensor) -> tl.tensor:
    rough = (1 / count.to(tl.float32)).to(tl.float64)
    return rough * (2 - count * rough)


@triton.jit
def _inverse_root(value: tl.tensor) -> tl.tensor:
    """With value = m * 4^k and m in [1, 4), this is 2^-k / sqrt(m), at any size of value."""
    bits = value.to(tl.int64, bitcast=True)
    k = ((bits >> 52) - 1023) >> 1
    m = from_bits(bits - (k << 53))
    rough = tl.rsqrt(m.to(tl.float32)).to(tl.float64)
    root = rough * (1.5 - 0.5 * m * rough * rough)
    is_usual = (bits > 0) & (bits < 0x7FF << 52)  # It is not 0, negative, infinite or NaN.
    special = tl.rsqrt(value.to(tl.float32)).to(tl.float64)
    return tl.where(is_usual, from_bits(root.to(tl.int64, bitcast=True) - (k << 52)), special)


@triton.jit
def read(array: tl.tensor, index: tl.tensor, mask: tl.tensor, absent: tl.constexpr) -> tl.tensor:
    if array is None:
        value = tl.full(index.shape, absent, tl.float64)
    else:
        value = tl.load(array + index, mask, absent)
        if array.dtype.element_ty != tl.float64:
            value = value.to(tl.float32)
    return value.to(tl.float64)


@triton.jit
def stat(block: tl.tensor, row: tl.constexpr, channels: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return tl.load(block + channels.to(tl.int64) * row + channel, channel < channels, 0.0)


@triton.jit
def count_of(
    stats: tl.tensor, truth: tl.tensor, rows: tl.tensor, inner: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    """What a ghost batch's sums are divided by."""
    count = (rows.to(tl.int64) * inner).to(tl.float64)
    if truth is not None:
        count = tl.maximum(tl.load(stats + channels.to(tl.int64) * COUNT), 1.0)
    return count


@triton.jit
def _clip(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """NaN stays."""
    return tl.where(value < low, low, tl.where(value > high, high, value))


@triton.jit
def completed(
    mean: tl.tensor,
    var: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    renorm: tl.tensor,
    eps_bits: tl.tensor,
    stats: tl.tensor,
    channels: tl.tensor,
    channel: tl.tensor,
    kept: tl.tensor,
) -> tl.tensor:
    """The mean, invstd, weight and bias. Those of the channels below `kept` go into `stats`."""
    mask = channel < channels
    invstd = _inverse_root(var + from_bits(eps_bits))
    scale, shift = read(weight, channel, mask, 1.0), read(bias, channel, mask, 0.0)
    if renorm is not None:
        # As `batching.corrections`. xhat * r + d is xhat with another weight and bias.
        sigma = tl.sqrt(stat(renorm, 1, channels, channel) + from_bits(eps_bits))
        rmax, dmax = stat(renorm, 2, channels, channel), stat(renorm, 3, channels, channel)
        shift += scale * _clip((mean - stat(renorm, 0, channels, channel)) / sigma, -dmax, dmax)
        scale *= _clip(1 / (invstd * sigma), 1 / rmax, rmax)
    if stats is not None:
        place, pitch, mask = stats + channel, channels.to(tl.int64), channel < kept
        tl.store(place + pitch * MEAN, mean, mask)
        tl.store(place + pitch * VAR, var, mask)
        tl.store(place + pitch * INVSTD, invstd, mask)
        tl.store(place + pitch * WEIGHT, scale, mask)
        tl.store(place + pitch * BIAS, shift, mask)
    return mean, invstd, scale, shift


@triton.jit
def as_affine(mean: tl.tensor, invstd: tl.tensor, weight: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """z = (x / 2 + start) * gain + shift, so that the difference cannot overflow.

    The centre, -2 * start, is the mean in float32. What that rounding lost goes into the shift.
    """
    start, scale = (mean * -0.5).to(tl.float32), invstd * weight
    shift = bias - (mean + 2 * start.to(tl.float64)) * scale
    return start, 2 * scale.to(tl.float32), shift.to(tl.float32)


@triton.jit
def from_block(stats: tl.tensor, channels: tl.tensor, channel: tl.tensor) -> tl.tensor:
    """Return the affine map, 2 * invstd, and xhat at the map's centre, all in float32."""
    # This tile has a value for each thread, and zeros below its first row. The compiler would move
    # the work on a mere vector into the layout of x, where a thread has eight channels to do.
    row = tl.arange(0, 256 // channel.shape[0])[:, None]
    place = tl.where(row == 0, channel[None, :], channels)
    mean, invstd = stat(stats, MEAN, channels, place), stat(stats, INVSTD, channels, place)
    weight, bias = stat(stats, WEIGHT, channels, place), stat(stats, BIAS, channels, place)
    start, gain, shift = as_affine(mean, invstd, weight, bias)
    unit, at_centre = 2 * invstd.to(tl.float32), -(mean + 2 * start.to(tl.float64)) * invstd
    affine = tl.sum(start, 0), tl.sum(gain, 0), tl.sum(shift, 0)
    return affine, tl.sum(unit, 0), tl.sum(at_centre.to(tl.float32), 0)
