"""The moments, the block of statistics, and y."""

import triton
import triton.language as tl

from bnorm.backend.triton.kernels.channels import MEAN, VAR, as_affine, completed, read, stat
from bnorm.backend.triton.kernels.running import follow, share_of
from bnorm.backend.triton.kernels.sums import leave_sums, merge_sums, total
from bnorm.backend.triton.kernels.tiles import advance, before_activation, begin, load, locate, put

# Below this mean square, some squares may have lost digits to underflow.
_LEAST_SQUARE = tl.constexpr(2.0**-100)


@triton.jit
def moment_sums(
    x: tl.tensor,
    partial: tl.tensor,
    counter: tl.tensor,
    counts: tl.tensor,
    eps_is_tiny: tl.tensor,
    outer: tl.tensor,
    channels: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    PLANAR: tl.constexpr,
    VEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The sums of d and d^2, where d is x less the channel's first value.

    The counter moves here, so that every program of the next kernel may read it.
    """
    split, channel, inner, tiles, start, start_column, steps, bounds = begin(
        outer, channels, width, splits, PLANAR, VEC, ROWS, COLUMNS
    )
    if (tl.program_id(0) == 0) & (counts != 0):
        tl.store(counter, tl.load(counter) + 1)

    # Welford's update in each lane, about the lane's first value.
    index, mask = locate(start, bounds, VEC)
    pivot = load(x, index, mask)
    mean = tl.full((ROWS, COLUMNS), 0, tl.float32)
    squares = mean
    place, column, tile = start, start_column, tl.full((), 1, tl.int32)
    while tile < tiles:
        place, column = advance(place, column, steps, PLANAR)
        index, mask = locate(place, bounds, VEC)
        tile += 1
        d = load(x, index, mask) - pivot
        change = tl.where(mask, d - mean, 0.0)
        mean = tl.fma(change, 1 / tile.to(tl.float32), mean)
        squares = tl.fma(change, d - mean, squares)

    # The lanes are joined about a float32 guess at their mean, so no large terms cancel.
    _, mask = locate(place, bounds, VEC)
    n = tl.where(mask, tile, tile - 1).to(tl.float32)
    origin = load(x, channel * inner, channel < channels)
    count = total(n, PLANAR)
    guess = origin + total(n * (pivot - origin[None, :] + mean), PLANAR) / tl.maximum(count, 1.0)
    off = pivot - guess[None, :] + mean
    first, second = total(n * off, PLANAR), total(squares + n * off * off, PLANAR)
    varies = (total(n * (tl.abs(off) + tl.abs(mean)), PLANAR) > 0) | (eps_is_tiny != 0)
    is_sound = (second - second == 0) & ~(varies & (second < count * _LEAST_SQUARE))

    # sum((e + gap)^2) = sum(e^2) + gap * (2 sum(e) + n gap)
    gap, first = guess.to(tl.float64) - origin.to(tl.float64), first.to(tl.float64)
    second = second.to(tl.float64) + gap * (2 * first + count.to(tl.float64) * gap)
    first += count.to(tl.float64) * gap

    if tl.min(is_sound.to(tl.int32), 0) == 0:
        # Squares left float32's range. The program's other channels keep their bits.
        first, second = tl.where(is_sound, first, 0.0), tl.where(is_sound, second, 0.0)
        place, column = start, start_column
        while tiles > 0:
            index, mask = locate(place, bounds, VEC)
            wide = load(x, index, mask).to(tl.float64) - origin.to(tl.float64)[None, :]
            wide = tl.where(mask & ~is_sound[None, :], wide, 0.0)
            first += total(wide, PLANAR)
            second += total(wide * wide, PLANAR)
            place, column = advance(place, column, steps, PLANAR)
            tiles -= 1
    leave_sums(partial, first, second, split, channels, channel)


@triton.jit
def _moments(
    x: tl.tensor,
    partial: tl.tensor,
    splits: tl.tensor,
    inner: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    channel: tl.tensor,
) -> tl.tensor:
    first, second = merge_sums(partial, splits, channels, channel)
    offset = first / count
    var = second / count - offset * offset
    return read(x, channel * inner, channel < channels, 0.0) + offset, tl.where(var < 0, 0.0, var)


@triton.jit
def fill_stats(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    given_mean: tl.tensor,
    given_var: tl.tensor,
    stats: tl.tensor,
    partial: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    counter: tl.tensor,
    kind: tl.tensor,
    counts: tl.tensor,
    share_bits: tl.tensor,
    unbiased: tl.tensor,
    eps_bits: tl.tensor,
    channels: tl.tensor,
    inner: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """Where no y is wanted yet, or the splits are too many for each program of `apply` to add."""
    channel = tl.program_id(0).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    mask, count = channel < channels, count.to(tl.float64)
    if given_mean is None:
        mean, var = _moments(x, partial, splits, inner, count, channels, channel)
        if kind != 0:
            buffers = running_mean, running_var, kind, unbiased
            share = share_of(share_bits, counter, 0)
            follow(buffers, mean, var, share, count, channels, channel, mask)
    else:
        mean, var = read(given_mean, channel, mask, 0.0), read(given_var, channel, mask, 1.0)
    completed(mean, var, weight, bias, eps_bits, stats, channels, channel, channels)


@triton.jit
def apply(
    x: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    kept_z: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    given_mean: tl.tensor,
    given_var: tl.tensor,
    stats: tl.tensor,
    partial: tl.tensor,
    running_mean: tl.tensor,
    running_var: tl.tensor,
    counter: tl.tensor,
    kind: tl.tensor,
    counts: tl.tensor,
    share_bits: tl.tensor,
    unbiased: tl.tensor,
    merges: tl.tensor,
    eps_bits: tl.tensor,
    parameter: tl.tensor,
    outer: tl.tensor,
    channels: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    PLANAR: tl.constexpr,
    VEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """If it `merges`, each program adds the splits' sums, and split 0 does all of `fill_stats`."""
    split, channel, inner, tiles, place, column, steps, bounds = begin(
        outer, channels, width, splits, PLANAR, VEC, ROWS, COLUMNS
    )
    exists, kept = channel < channels, tl.where((split == 0) & (merges != 0), channels, 0)
    if given_mean is not None:
        mean, var = read(given_mean, channel, exists, 0.0), read(given_var, channel, exists, 1.0)
    elif merges != 0:
        count = (outer * inner).to(tl.float64)
        mean, var = _moments(x, partial, splits, inner, count, channels, channel)
        if (split == 0) & (kind != 0):
            buffers = running_mean, running_var, kind, unbiased
            share = share_of(share_bits, counter, 0)
            follow(buffers, mean, var, share, count, channels, channel, exists)
    else:
        mean, var = stat(stats, MEAN, channels, channel), stat(stats, VAR, channels, channel)
    mean, invstd, scale, shift = completed(
        mean, var, weight, bias, eps_bits, stats, channels, channel, kept
    )
    affine = as_affine(mean, invstd, scale, shift)

    while tiles > 0:
        index, mask = locate(place, bounds, VEC)
        z = before_activation(load(x, index, mask), affine, residual, index, mask)
        if kept_z is not None:
            put(kept_z, index, mask, z, False)
        z, _ = ACTIVATION(z, z, parameter)
        put(y, index, mask, z, False)
        place, column = advance(place, column, steps, PLANAR)
        tiles -= 1
