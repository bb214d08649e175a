"""The gradient sums, the parameters' gradients, and dx."""

import triton
import triton.language as tl

from bnorm.backend.triton.kernels.activations import identity
from bnorm.backend.triton.kernels.channels import SECTION, count_of, from_block, reciprocal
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

# A gradient near the top of float32's range is scaled by this, so that its sums do not overflow.
# A program adds at most 2^20 terms, and xhat is at most 2^20 too.
_DOWN, _UP = tl.constexpr(2.0**-44), tl.constexpr(2.0**44)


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
    ROUNDS_Z: tl.constexpr,
) -> tl.tensor:
    """g, the gradient at the activation's input."""
    if GATED:
        z = load(residual, index, mask)
    else:
        z = before_activation(x, affine, residual, index, mask)
    if ROUNDS_Z:
        z = z.to(dy.dtype.element_ty).to(tl.float32)
    _, g = ACTIVATION(z, load(dy, index, mask), parameter)
    return g


@triton.jit
def _sums(
    tensors: tl.tensor,
    residual: tl.tensor,
    kept_g: tl.tensor,
    truth: tl.tensor,
    per_channel: tl.tensor,
    path: tl.tensor,
    parameter: tl.tensor,
    PLANAR: tl.constexpr,
    VEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    ROUNDS_Z: tl.constexpr,
    SCALE: tl.constexpr,
) -> tl.tensor:
    """Return the sums of g and of g * xhat, times `SCALE`."""
    x, dy = tensors
    affine, unit, at_centre = per_channel
    tiles, place, column, steps, bounds = path
    start, _gain, _shift = affine
    first = tl.full((ROWS, COLUMNS), 0, tl.float32)
    second = first
    while tiles > 0:
        index, mask, counts = locate(place, bounds, truth, PLANAR, VEC)
        values = load(x, index, mask)
        g = _upstream(
            values, dy, affine, residual, index, mask, parameter, ACTIVATION, GATED, ROUNDS_Z
        )
        if truth is not None:
            g = tl.where(counts, g, 0.0)
        if kept_g is not None:
            put(kept_g, index, mask, g, False)
        if SCALE != 1:
            g *= SCALE
        # Scaled, x less its centre is near 1, so its product with g stays in float32's range.
        near_one = half_centred(values, start) * unit[None, :]
        first = tl.where(counts, first + g, first)
        second = tl.where(counts, tl.fma(g, near_one, second), second)
        place, column = advance(place, column, steps, PLANAR)
        tiles -= 1
    of_g = total(first, PLANAR)
    return of_g, tl.fma(at_centre, of_g, total(second, PLANAR))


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
    GATED: tl.constexpr,
    ROUNDS_Z: tl.constexpr,
) -> None:
    """The sums of g and g * xhat."""
    ghost, split, channel, tiles, place, column, steps, bounds = begin(
        outer, ghost_rows, channels, width, splits, PLANAR, VEC, ROWS, COLUMNS
    )
    stats += ghost * SECTION * channels
    per_channel = from_block(stats, channels, channel)
    path = tiles, place, column, steps, bounds
    # fmt: off
    first, second = _sums(
        (x, dy), residual, kept_g, truth, per_channel, path, parameter,
        PLANAR, VEC, ROWS, COLUMNS, ACTIVATION, GATED, ROUNDS_Z, 1,
    )
    of_g, of_product = first.to(tl.float64), second.to(tl.float64)
    is_sound = (first - first == 0) & (second - second == 0)
    if tl.min(is_sound.to(tl.int32), 0) == 0:  # The program's other channels keep their bits.
        if kept_g is None:
            first, second = _sums(
                (x, dy), residual, None, truth, per_channel, path, parameter,
                PLANAR, VEC, ROWS, COLUMNS, ACTIVATION, GATED, ROUNDS_Z, _DOWN,
            )
        else:  # It may have taken the place of dy.
            tl.debug_barrier()
            first, second = _sums(
                (x, kept_g), None, None, truth, per_channel, path, parameter,
                PLANAR, VEC, ROWS, COLUMNS, identity, False, False, _DOWN,
            )
        of_g = tl.where(is_sound, of_g, first.to(tl.float64) * _UP)
        of_product = tl.where(is_sound, of_product, second.to(tl.float64) * _UP)
    # fmt: on
    leave_sums(partial, of_g, of_product, ghost * splits + split, channels, channel)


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
    ghost, channel = this_block(channels, CHANNELS)
    first, second = merge_sums(partial + 2 * ghost * splits * channels, splits, channels, channel)
    if dweight is not None:
        put(dweight + ghost * channels, channel, channel < channels, second, ADD_WEIGHT)
    if dbias is not None:
        put(dbias + ghost * channels, channel, channel < channels, first, ADD_BIAS)
    if sums is not None:
        leave_sums(sums, first, second, ghost, channels, channel)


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
    GATED: tl.constexpr,
    ROUNDS_Z: tl.constexpr,
    CENTRED: tl.constexpr,
    ADD_X: tl.constexpr,
    ADD_RESIDUAL: tl.constexpr,
    ADD_WEIGHT: tl.constexpr,
    ADD_BIAS: tl.constexpr,
) -> None:
    """dx = scale * (g - mean(g) - xhat * mean(g * xhat)), or scale * g unless it is `CENTRED`.

    If it `merges`, `sums` holds those of each split, and split 0 writes the parameters' gradients.
    """
    ghost, split, channel, tiles, place, column, steps, bounds = begin(
        outer, ghost_rows, channels, width, splits, PLANAR, VEC, ROWS, COLUMNS
    )
    stats += ghost * SECTION * channels
    affine, unit, at_centre = from_block(stats, channels, channel)
    start, gain, _ = affine
    scale = 0.5 * gain
    if sums is not None:
        sums += 2 * ghost * channels
        first, second = merge_sums(sums, tl.where(merges != 0, splits, 1), channels, channel)
        keeps = channel < tl.where((split == 0) & (merges != 0), channels, 0)
        if dweight is not None:
            put(dweight, channel, keeps, second, ADD_WEIGHT)
        if dbias is not None:
            put(dbias, channel, keeps, first, ADD_BIAS)
    if CENTRED:
        if joined_count is None:
            rows = tl.minimum(ghost_rows, outer - ghost * ghost_rows)
            count = count_of(stats, truth, rows, inner, channels)
        else:
            count = tl.load(joined_count)
        share = reciprocal(count)
        offset = ((first + at_centre.to(tl.float64) * second) * share).to(tl.float32)
        slope = (second * share).to(tl.float32)
        is_huge = tl.abs(offset) + tl.abs(slope) > 2.0**64
        down, scale = tl.where(is_huge, _DOWN, 1.0), tl.where(is_huge, scale * _UP, scale)
        offset, slope = offset * down, slope * down * unit

    while tiles > 0:
        index, mask, counts = locate(place, bounds, truth, PLANAR, VEC)
        values = load(x, index, mask)
        g = _upstream(
            values, dy, affine, residual, index, mask, parameter, ACTIVATION, GATED, ROUNDS_Z
        )
        if truth is not None:
            g = tl.where(counts, g, 0.0)
        if dresidual is not None:
            put(dresidual, index, mask, g, ADD_RESIDUAL)
        if dx is not None:
            if CENTRED:
                g = g * down[None, :] - offset[None, :]
                g -= half_centred(values, start) * slope[None, :]
            g *= scale[None, :]
            put(dx, index, mask, g if truth is None else tl.where(counts, g, 0.0), ADD_X)
        place, column = advance(place, column, steps, PLANAR)
        tiles -= 1
