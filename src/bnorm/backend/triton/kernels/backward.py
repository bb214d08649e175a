"""The gradient sums, the parameters' gradients, and dx."""

import triton
import triton.language as tl

from bnorm.backend.triton.kernels.channels import SECTION, count_of, from_block
from bnorm.backend.triton.kernels.sums import leave_sums, merge_sums, this_block, total
from bnorm.backend.triton.kernels.tiles import (
    advance,
    before_activation,
    begin,
    half_centred,
    load,
    locate,
    put,
)


@triton.jit
def _upstream(
    x: tl.tensor,
    dy: tl.tensor,
    affine: tl.tensor,
    residual: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
    parameter: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """g, the gradient at the activation's input."""
    if GATED:
        z = load(residual, index, mask)
    else:
        z = before_activation(x, affine, residual, index, mask)
    _, g = ACTIVATION(z, load(dy, index, mask), parameter)
    return g


@triton.jit
def gradient_sums(
    x: tl.tensor,
    dy: tl.tensor,
    residual: tl.tensor,
    kept_g: tl.tensor,
    truth: tl.tensor,
    stats: tl.tensor,
    partial: tl.tensor,
    parameter: tl.tensor,
    outer: tl.tensor,
    run_rows: tl.tensor,
    channels: tl.tensor,
    inner: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    PLANAR: tl.constexpr,
    VEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """The sums of g and g * xhat."""
    run, split, channel, tiles, place, column, steps, bounds = begin(
        outer, run_rows, channels, width, splits, PLANAR, VEC, ROWS, COLUMNS
    )
    stats += run * SECTION * channels
    affine, invstd, at_centre = from_block(stats, channels, channel)
    # Scaled, x less its centre is near 1, so its product with g stays in float32's range.
    start, _, _ = affine
    unit = (2 * invstd).to(tl.float32)[None, :]
    first = tl.full((ROWS, COLUMNS), 0, tl.float32)
    second = first
    while tiles > 0:
        index, mask, counts = locate(place, bounds, truth, PLANAR, VEC)
        values = load(x, index, mask)
        g = _upstream(values, dy, affine, residual, index, mask, parameter, ACTIVATION, GATED)
        if truth is not None:
            g = tl.where(counts, g, 0.0)
        if kept_g is not None:
            put(kept_g, index, mask, g, False)
        first = tl.where(counts, first + g, first)
        second = tl.where(counts, tl.fma(g, half_centred(values, start) * unit, second), second)
        place, column = advance(place, column, steps, PLANAR)
        tiles -= 1
    of_g = total(first, PLANAR).to(tl.float64)
    of_product = total(second, PLANAR).to(tl.float64) + at_centre * of_g
    leave_sums(partial, of_g, of_product, run * splits + split, channels, channel)


@triton.jit
def parameter_gradients(
    partial: tl.tensor,
    sums: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    channels: tl.tensor,
    splits: tl.tensor,
    CHANNELS: tl.constexpr,
    ADD_WEIGHT: tl.constexpr,
    ADD_BIAS: tl.constexpr,
) -> None:
    """dbias = sum(g) and dweight = sum(g * xhat). `sums` gets both, as if from a single split."""
    run, channel = this_block(channels, CHANNELS)
    first, second = merge_sums(partial + 2 * run * splits * channels, splits, channels, channel)
    if dweight is not None:
        put(dweight + run * channels, channel, channel < channels, second, ADD_WEIGHT)
    if dbias is not None:
        put(dbias + run * channels, channel, channel < channels, first, ADD_BIAS)
    if sums is not None:
        leave_sums(sums, first, second, run, channels, channel)


@triton.jit
def input_gradient(
    x: tl.tensor,
    dy: tl.tensor,
    residual: tl.tensor,
    dx: tl.tensor,
    dresidual: tl.tensor,
    dweight: tl.tensor,
    dbias: tl.tensor,
    truth: tl.tensor,
    stats: tl.tensor,
    sums: tl.tensor,
    joined_count: tl.tensor,
    merges: tl.tensor,
    parameter: tl.tensor,
    outer: tl.tensor,
    run_rows: tl.tensor,
    channels: tl.tensor,
    inner: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    PLANAR: tl.constexpr,
    VEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    CENTRED: tl.constexpr,
    ADD_X: tl.constexpr,
    ADD_RESIDUAL: tl.constexpr,
    ADD_WEIGHT: tl.constexpr,
    ADD_BIAS: tl.constexpr,
) -> None:
    """dx = scale * (g - mean(g) - xhat * mean(g * xhat)), or scale * g unless it is `CENTRED`.

    If it `merges`, `sums` holds those of each split, and split 0 writes the parameters' gradients.
    """
    run, split, channel, tiles, place, column, steps, bounds = begin(
        outer, run_rows, channels, width, splits, PLANAR, VEC, ROWS, COLUMNS
    )
    stats += run * SECTION * channels
    affine, invstd, at_centre = from_block(stats, channels, channel)
    start, gain, _ = affine
    if sums is not None:
        sums += 2 * run * channels
        first, second = merge_sums(sums, tl.where(merges != 0, splits, 1), channels, channel)
        keeps = channel < tl.where((split == 0) & (merges != 0), channels, 0)
        if dweight is not None:
            put(dweight, channel, keeps, second, ADD_WEIGHT)
        if dbias is not None:
            put(dbias, channel, keeps, first, ADD_BIAS)
    if CENTRED:
        if joined_count is None:
            rows = tl.minimum(run_rows, outer - run * run_rows)
            count = count_of(stats, truth, rows, inner, channels)
        else:
            count = tl.load(joined_count)
        offset = ((first + at_centre * second) / count).to(tl.float32)[None, :]
        slope = 2 * (second / count * invstd).to(tl.float32)[None, :]

    while tiles > 0:
        index, mask, counts = locate(place, bounds, truth, PLANAR, VEC)
        values = load(x, index, mask)
        g = _upstream(values, dy, affine, residual, index, mask, parameter, ACTIVATION, GATED)
        if truth is not None:
            g = tl.where(counts, g, 0.0)
        if dresidual is not None:
            put(dresidual, index, mask, g, ADD_RESIDUAL)
        if dx is not None:
            if CENTRED:
                g = g - offset - half_centred(values, start) * slope
            g = g * 0.5 * gain
            put(dx, index, mask, g if truth is None else tl.where(counts, g, 0.0), ADD_X)
        place, column = advance(place, column, steps, PLANAR)
        tiles -= 1
