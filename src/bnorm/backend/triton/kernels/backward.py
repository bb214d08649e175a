"""The gradient sums, the parameters' gradients, and dx."""

import triton
import triton.language as tl

from bnorm.backend.triton.kernels.sums import leave_sums, merge_sums
from bnorm.backend.triton.kernels.tiles import (
    INVSTD,
    MEAN,
    affine,
    before_activation,
    load,
    locate,
    put,
    stat,
    this_program,
)


@triton.jit
def _upstream(
    x: tl.tensor,
    dy: tl.tensor,
    centre: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    parameter: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """g, the gradient at the activation's input. It is 0 outside the mask."""
    if GATED:
        z = load(residual, index, mask)
    else:
        z = before_activation(x, centre, scale, shift, residual, index, mask)
    _, g = ACTIVATION(z, load(dy, index, mask), parameter)
    return tl.where(mask, g, 0.0)


@triton.jit
def gradient_sums(
    x: tl.tensor,
    dy: tl.tensor,
    residual: tl.tensor,
    stats: tl.tensor,
    partial: tl.tensor,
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
    GATED: tl.constexpr,
) -> None:
    """The sums of g and g * (x - mean)."""
    split, group, channel = this_program(channels, splits, PLANAR, COLUMNS)
    centre, scale, shift = affine(stats, channels, channel)
    mean = stat(stats, MEAN, channels, channel)[None, :]
    first = tl.zeros((ROWS, COLUMNS), tl.float64)
    second = tl.zeros((ROWS, COLUMNS), tl.float64)
    tile = split
    while tile < tiles:
        index, mask = locate(
            tile, group, outer, channels, inner, stride, pieces, PLANAR, ROWS, COLUMNS
        )
        values = load(x, index, mask)
        g = _upstream(
            values, dy, centre, scale, shift, residual, index, mask, parameter, ACTIVATION, GATED
        ).to(tl.float64)
        first += g
        second += g * (values.to(tl.float64) - mean)
        tile += splits
    leave_sums(partial, first, second, split, group, channels, PLANAR, COLUMNS)


@triton.jit
def parameter_gradients(
    partial: tl.tensor,
    stats: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    means: tl.tensor,
    channels: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    SPLITS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ADD_WEIGHT: tl.constexpr,
    ADD_BIAS: tl.constexpr,
) -> None:
    """dbias = sum(g) and dweight = sum(g * xhat), and their means for the input gradient."""
    channel = tl.program_id(0).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    mask = channel < channels
    first, second = merge_sums(partial, channel, channels, splits, SPLITS)
    second *= stat(stats, INVSTD, channels, tl.minimum(channel, channels - 1))
    if dweight is not None:
        put(dweight, channel, mask, second, ADD_WEIGHT)
    if dbias is not None:
        put(dbias, channel, mask, first, ADD_BIAS)
    values = tl.zeros((CHANNELS,), tl.float64) + count
    tl.store(means + channel, first / values, mask)
    tl.store(means + channels + channel, second / values, mask)


@triton.jit
def input_gradient(
    x: tl.tensor,
    dy: tl.tensor,
    residual: tl.tensor,
    stats: tl.tensor,
    means: tl.tensor,
    dx: tl.tensor,
    dresidual: tl.tensor,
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
    GATED: tl.constexpr,
    ADD_X: tl.constexpr,
    ADD_RESIDUAL: tl.constexpr,
) -> None:
    """dx = scale * (g - mean(g) - xhat * mean(g * xhat)). Frozen statistics come with no means."""
    tile, group, channel = this_program(channels, splits, PLANAR, COLUMNS)
    centre, scale, shift = affine(stats, channels, channel)
    if means is not None:
        slope = stat(means, 1, channels, channel) * stat(stats, INVSTD, channels, channel)
        lost = stat(stats, MEAN, channels, channel)[None, :] - centre.to(tl.float64)
        offset = (stat(means, 0, channels, channel)[None, :] - lost * slope[None, :]).to(tl.float32)
        slope = slope.to(tl.float32)[None, :]
    while tile < tiles:
        index, mask = locate(
            tile, group, outer, channels, inner, stride, pieces, PLANAR, ROWS, COLUMNS
        )
        values = load(x, index, mask)
        g = _upstream(
            values, dy, centre, scale, shift, residual, index, mask, parameter, ACTIVATION, GATED
        )
        if dresidual is not None:
            put(dresidual, index, mask, g, ADD_RESIDUAL)
        if dx is not None:
            if means is not None:
                g = g - offset - (values - centre) * slope
            put(dx, index, mask, g * scale, ADD_X)
        tile += splits
