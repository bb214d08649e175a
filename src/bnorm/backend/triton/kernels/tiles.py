"""Where a program's values lie, and how it loads, normalizes and stores them."""

import triton
import triton.language as tl

from bnorm.definition import statistics

MEAN, VAR, INVSTD = (
    tl.constexpr(statistics.MEAN),
    tl.constexpr(statistics.VAR),
    tl.constexpr(statistics.INVSTD),
)
WEIGHT, BIAS = tl.constexpr(statistics.WEIGHT), tl.constexpr(statistics.BIAS)


@triton.jit
def this_program(
    channels: tl.tensor, splits: tl.tensor, PLANAR: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """This program's split, its group, and the channel of each column (clamped at the edge)."""
    program = tl.program_id(0).to(tl.int64)
    group = program // splits
    if PLANAR:
        channel = group + tl.zeros((1,), tl.int64)
    else:
        channel = tl.minimum(group * COLUMNS + tl.arange(0, COLUMNS), channels - 1)
    return program % splits, group, channel


@triton.jit
def locate(
    tile: tl.tensor,
    group: tl.tensor,
    outer: tl.tensor,
    channels: tl.tensor,
    inner: tl.tensor,
    stride: tl.tensor,
    pieces: tl.tensor,
    PLANAR: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The 64-bit index of each value of a tile, and which of them exist."""
    row = (tile // pieces) * ROWS + tl.arange(0, ROWS)
    if PLANAR:
        column = (tile % pieces) * COLUMNS + tl.arange(0, COLUMNS)
        exists = column < inner
        column += group * inner
    else:
        column = group * COLUMNS + tl.arange(0, COLUMNS)
        exists = column < channels
    return row[:, None] * stride + column[None, :], (row < outer)[:, None] & exists[None, :]


@triton.jit
def stat(stats: tl.tensor, row: tl.constexpr, channels: tl.tensor, channel: tl.tensor) -> tl.tensor:
    return tl.load(stats + (channel * 0 + row) * channels + channel)


@triton.jit
def affine(stats: tl.tensor, channels: tl.tensor, channel: tl.tensor) -> tl.tensor:
    """z = (x - centre) * scale + shift. What the centre lost to float32 goes into the shift."""
    mean = stat(stats, MEAN, channels, channel)
    scale = stat(stats, INVSTD, channels, channel) * stat(stats, WEIGHT, channels, channel)
    centre = mean.to(tl.float32)
    shift = stat(stats, BIAS, channels, channel) - (mean - centre.to(tl.float64)) * scale
    return centre[None, :], scale.to(tl.float32)[None, :], shift.to(tl.float32)[None, :]


@triton.jit
def load(tensor: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(tensor + index, mask, 0.0).to(tl.float32)


@triton.jit
def put(
    tensor: tl.tensor, index: tl.tensor, mask: tl.tensor, value: tl.tensor, ADD: tl.constexpr
) -> None:
    if ADD:
        value += tl.load(tensor + index, mask, 0.0).to(value.dtype)
    if tensor.dtype.element_ty != tl.float64:
        value = value.to(tl.float32)
    tl.store(tensor + index, value.to(tensor.dtype.element_ty), mask)


@triton.jit
def before_activation(
    x: tl.tensor,
    centre: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    residual: tl.tensor,
    index: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    d, scale = tl.broadcast(x - centre, scale)
    z = tl.fma(d, scale, tl.broadcast_to(shift, d.shape))
    if residual is not None:
        z += load(residual, index, mask)
    return z
