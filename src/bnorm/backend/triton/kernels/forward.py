"""The moments, the block of statistics, and y."""

import triton
import triton.language as tl

from bnorm.backend.triton.kernels.channels import (
    BIAS,
    INVSTD,
    MEAN,
    SECTION,
    WEIGHT,
    as_affine,
    completed,
    count_of,
    read,
    reciprocal,
    stat,
)
from bnorm.backend.triton.kernels.running import update_if_last
from bnorm.backend.triton.kernels.sums import leave_sums, merge_sums, this_block, total
from bnorm.backend.triton.kernels.tiles import (
    advance,
    before_activation,
    begin,
    load,
    locate,
    origin_of,
    put,
)

# Below this mean square, some squares may have lost digits to underflow.
_LEAST_SQUARE = tl.constexpr(2.0**-100)


@triton.jit
def moment_sums(
    x: tl.tensor,
    truth: tl.tensor,
    partial: tl.tensor,
    kind: tl.tensor,
    eps_is_tiny: tl.tensor,
    outer: tl.tensor,
    ghost_rows: tl.tensor,
    channels: tl.tensor,
    inner: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    PLANAR: tl.constexpr,
    VEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The sums of d and d^2, where d is x less the channel's first value.

    If there is an update, the row after those sums counts the next kernel's programs, from 0.
    """
    ghost, split, channel, tiles, start, start_column, steps, bounds = begin(
        outer, ghost_rows, channels, width, splits, PLANAR, VEC, ROWS, COLUMNS
    )
    if (tl.program_id(0) == 0) & (kind != 0):
        tl.store(partial + 2 * splits * channels, 0.0)

    # Welford's update in each lane, whose mean is `pivot + mean`. The pivot takes all that it can
    # hold: alone, a float32 mean that drifts rounds the same way each time, and ended 1e-6 off.
    index, mask, counts = locate(start, bounds, truth, PLANAR, VEC)
    pivot = tl.where(counts, load(x, index, mask), 0.0)
    n = counts.to(tl.float32) + 0 * pivot  # which keeps each n in the thread that has its value
    mean = tl.full((ROWS, COLUMNS), 0, tl.float32)
    squares = mean
    # Each tile is asked for a turn before it is used. An H100 needs about 16 kB in flight for each
    # multiprocessor, and had 4 to 8 without that. Past the last tile the mask is empty.
    ahead, column = advance(start, start_column, steps, PLANAR)
    index, mask, _ = locate(ahead, bounds, None, PLANAR, VEC)
    coming = tl.load(x + index, mask, 0.0)
    place, tile = start, tl.full((), 1, tl.int32)
    while tile < tiles:
        place, values = ahead, coming.to(tl.float32)
        ahead, column = advance(ahead, column, steps, PLANAR)
        index, mask, _ = locate(ahead, bounds, None, PLANAR, VEC)
        coming = tl.load(x + index, mask, 0.0)
        _index, _mask, counts = locate(place, bounds, truth, PLANAR, VEC)
        tile += 1
        if truth is None:
            share = 1 / tile.to(tl.float32)
        else:
            pivot = tl.where(counts & (n == 0), values, pivot)
            values, n = tl.where(counts, values, pivot), n + counts.to(tl.float32)
            share = 1 / tl.maximum(n, 1.0)
        d = values - pivot
        change = tl.where(counts, d - mean, 0.0)
        mean = tl.fma(change, share, mean)
        squares = tl.fma(change, d - mean, squares)
        moved = pivot + mean
        pivot, mean = moved, mean - (moved - pivot)
    if truth is None:
        index, mask, counts = locate(place, bounds, truth, PLANAR, VEC)
        n = tl.where(mask, tile, tile - 1).to(tl.float32)

    # The lanes are joined about a float32 guess at their mean, so no large terms cancel.
    end_row = tl.minimum((ghost + 1) * ghost_rows, outer)
    origin = origin_of(x, truth, ghost * ghost_rows, end_row, inner, channels, channel)
    count = total(n, PLANAR)
    guess = origin + total(n * (pivot - origin[None, :] + mean), PLANAR) / tl.maximum(count, 1.0)
    off = pivot - guess[None, :] + mean
    first, second = total(n * off, PLANAR), total(squares + n * off * off, PLANAR)
    varies = (total(n * tl.abs(off), PLANAR) > 0) | (guess != origin) | (eps_is_tiny != 0)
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
            index, mask, counts = locate(place, bounds, truth, PLANAR, VEC)
            wide = load(x, index, mask).to(tl.float64) - origin.to(tl.float64)[None, :]
            wide = tl.where(counts & ~is_sound[None, :], wide, 0.0)
            first += total(wide, PLANAR)
            second += total(wide * wide, PLANAR)
            place, column = advance(place, column, steps, PLANAR)
            tiles -= 1
    leave_sums(partial, first, second, ghost * splits + split, channels, channel)


@triton.jit
def _moments(
    origin: tl.tensor,
    partial: tl.tensor,
    splits: tl.tensor,
    count: tl.tensor,
    channels: tl.tensor,
    channel: tl.tensor,
) -> tl.tensor:
    first, second = merge_sums(partial, splits, channels, channel)
    share = reciprocal(count)
    offset = first * share
    var = second * share - offset * offset
    return origin.to(tl.float64) + offset, tl.where(var < 0, 0.0, var)


@triton.jit
def fill_stats(
    x: tl.tensor,
    renorm: tl.tensor,
    truth: tl.tensor,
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
    has_counter: tl.tensor,
    factor_bits: tl.tensor,
    unbiased: tl.tensor,
    skips: tl.tensor,
    eps_bits: tl.tensor,
    outer: tl.tensor,
    ghost_rows: tl.tensor,
    channels: tl.tensor,
    inner: tl.tensor,
    splits: tl.tensor,
    CHANNELS: tl.constexpr,
) -> None:
    """Where no y is wanted yet, or the splits are too many for each program of `apply` to add."""
    ghost, channel = this_block(channels, CHANNELS)
    mask, end_row = channel < channels, tl.minimum((ghost + 1) * ghost_rows, outer)
    stats += ghost * SECTION * channels
    if given_mean is None:
        count = count_of(stats, truth, end_row - ghost * ghost_rows, inner, channels)
        origin = origin_of(x, truth, ghost * ghost_rows, end_row, inner, channels, channel)
        partial += 2 * ghost * splits * channels
        mean, var = _moments(origin, partial, splits, count, channels, channel)
    else:
        mean, var = read(given_mean, channel, mask, 0.0), read(given_var, channel, mask, 1.0)
    completed(mean, var, weight, bias, renorm, eps_bits, stats, channels, channel, channels)
    if given_mean is None:  # noqa: SIM102 - The first is known when it is compiled.
        if kind != 0:
            buffers = (
                running_mean,
                running_var,
                counter,
                kind,
                has_counter,
                factor_bits,
                unbiased,
                skips,
            )
            arrivals = partial + 2 * splits * channels
            update_if_last(arrivals, tl.num_programs(0), stats, buffers, count, channels)


@triton.jit
def apply(
    x: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    truth: tl.tensor,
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
    has_counter: tl.tensor,
    factor_bits: tl.tensor,
    unbiased: tl.tensor,
    skips: tl.tensor,
    merges: tl.tensor,
    eps_bits: tl.tensor,
    parameter: tl.tensor,
    outer: tl.tensor,
    ghost_rows: tl.tensor,
    channels: tl.tensor,
    inner: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    PLANAR: tl.constexpr,
    VEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """If it `merges`, each program adds the splits' sums, and split 0 does all of `fill_stats`."""
    ghost, split, channel, tiles, place, column, steps, bounds = begin(
        outer, ghost_rows, channels, width, splits, PLANAR, VEC, ROWS, COLUMNS
    )
    exists, kept = channel < channels, tl.where(split == 0, channels, 0)
    if given_mean is not None:
        mean, var = read(given_mean, channel, exists, 0.0), read(given_var, channel, exists, 1.0)
        mean, invstd, scale, shift = completed(
            mean, var, weight, bias, None, eps_bits, stats, channels, channel, kept
        )
    elif merges != 0:
        count, origin = (
            count_of(stats, None, outer, inner, channels),
            load(x, channel * inner, exists),
        )
        mean, var = _moments(origin, partial, splits, count, channels, channel)
        mean, invstd, scale, shift = completed(
            mean, var, weight, bias, None, eps_bits, stats, channels, channel, kept
        )
    else:
        own = stats + ghost * SECTION * channels
        mean, invstd = stat(own, MEAN, channels, channel), stat(own, INVSTD, channels, channel)
        scale, shift = stat(own, WEIGHT, channels, channel), stat(own, BIAS, channels, channel)
    affine = as_affine(mean, invstd, scale, shift)

    while tiles > 0:
        index, mask, counts = locate(place, bounds, truth, PLANAR, VEC)
        z = before_activation(load(x, index, mask), affine, residual, index, mask)
        if truth is not None:
            z = tl.where(counts, z, 0.0)  # where every activation is 0 too
        z, _ = ACTIVATION(z, z, parameter)
        put(y, index, mask, z, False)
        place, column = advance(place, column, steps, PLANAR)
        tiles -= 1

    if given_mean is None:  # noqa: SIM102 - The first is known when it is compiled.
        if (merges != 0) & (split == 0) & (kind != 0):
            buffers = (
                running_mean,
                running_var,
                counter,
                kind,
                has_counter,
                factor_bits,
                unbiased,
                skips,
            )
            arrivals, groups = partial + 2 * splits * channels, tl.num_programs(0) // splits
            values = count_of(stats, None, outer, inner, channels)
            update_if_last(arrivals, groups, stats, buffers, values, channels)
