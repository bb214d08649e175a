"""The moments, the block of statistics, and y."""

import triton
import triton.language as tl

from bnorm.backend.triton.kernels.sums import leave_sums, merge_sums
from bnorm.backend.triton.kernels.tiles import (
    BIAS,
    INVSTD,
    MEAN,
    VAR,
    WEIGHT,
    affine,
    before_activation,
    load,
    locate,
    put,
    this_program,
)


@triton.jit
def _per_channel(array: tl.tensor, channel: tl.tensor, mask: tl.tensor) -> tl.tensor:
    value = tl.load(array + channel, mask, 0.0)
    if array.dtype.element_ty != tl.float64:
        value = value.to(tl.float32)
    return value.to(tl.float64)


@triton.jit
def moment_sums(
    x: tl.tensor,
    partial: tl.tensor,
    outer: tl.tensor,
    channels: tl.tensor,
    inner: tl.tensor,
    stride: tl.tensor,
    pieces: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    PLANAR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The sums of d and d^2, where d is x less the channel's first value."""
    split, group, channel = this_program(channels, splits, PLANAR, COLUMNS)
    pivot = tl.load(x + channel * inner).to(tl.float32).to(tl.float64)[None, :]
    first = tl.zeros((ROWS, COLUMNS), tl.float64)
    second = tl.zeros((ROWS, COLUMNS), tl.float64)
    tile = split
    while tile < tiles:
        index, mask = locate(
            tile, group, outer, channels, inner, stride, pieces, PLANAR, ROWS, COLUMNS
        )
        d = tl.where(mask, load(x, index, mask).to(tl.float64) - pivot, 0.0)
        first += d
        second += d * d
        tile += splits
    leave_sums(partial, first, second, split, group, channels, PLANAR, COLUMNS)


@triton.jit(do_not_specialize=["eps_bits"])
def fill_stats(
    x: tl.tensor,
    partial: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    given_mean: tl.tensor,
    given_var: tl.tensor,
    stats: tl.tensor,
    channels: tl.tensor,
    inner: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    eps_bits: tl.tensor,
    SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """From the sums or from given statistics. Float arguments are float32, so eps is bits."""
    channel = tl.program_id(0).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    mask = channel < channels
    zero = tl.zeros((CHANNELS,), tl.float64)
    if given_mean is None:
        first, second = merge_sums(partial, channel, channels, splits, SPLITS)
        offset = first / (zero + count)
        mean = _per_channel(x, channel * inner, mask) + offset
        var = second / (zero + count) - offset * offset
        var = tl.where(var < 0, 0.0, var)
    else:
        mean, var = _per_channel(given_mean, channel, mask), _per_channel(given_var, channel, mask)
    eps = (channel * 0 + eps_bits).to(tl.float64, bitcast=True)
    scale, shift = zero + 1, zero
    if weight is not None:
        scale = _per_channel(weight, channel, mask)
    if bias is not None:
        shift = _per_channel(bias, channel, mask)
    pitch = channel * 0 + channels
    tl.store(stats + MEAN * pitch + channel, mean, mask)
    tl.store(stats + VAR * pitch + channel, var, mask)
    tl.store(stats + INVSTD * pitch + channel, (zero + 1) / tl.sqrt(var + eps), mask)
    tl.store(stats + WEIGHT * pitch + channel, scale, mask)
    tl.store(stats + BIAS * pitch + channel, shift, mask)


@triton.jit
def apply(
    x: tl.tensor,
    residual: tl.tensor,
    y: tl.tensor,
    kept_z: tl.tensor,
    stats: tl.tensor,
    parameter: tl.tensor,
    outer: tl.tensor,
    channels: tl.tensor,
    inner: tl.tensor,
    stride: tl.tensor,
    pieces: tl.tensor,
    tiles: tl.tensor,
    splits: tl.tensor,
    PLANAR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    tile, group, channel = this_program(channels, splits, PLANAR, COLUMNS)
    centre, scale, shift = affine(stats, channels, channel)
    while tile < tiles:
        index, mask = locate(
            tile, group, outer, channels, inner, stride, pieces, PLANAR, ROWS, COLUMNS
        )
        z = before_activation(load(x, index, mask), centre, scale, shift, residual, index, mask)
        if kept_z is not None:
            put(kept_z, index, mask, z, False)
        z, _ = ACTIVATION(z, z, parameter)
        put(y, index, mask, z, False)
        tile += splits
