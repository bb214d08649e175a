"""Where a program's values lie, and how it loads and stores them.

Sizes come in vectors of `VEC` values. Multiplying by that constant is what lets Triton prove that
a load is aligned, for a plane of 196 values or for 24 channels. A tile has `ROWS` lanes. With
planes each holds one vector, and they run on from one plane to the next, so none is idle. With
channels last each holds `COLUMNS` channels of one row. Only a group's last tile can be partial.
"""

import triton
import triton.language as tl


@triton.jit
def begin(
    outer: tl.tensor,
    channels: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    PLANAR: tl.constexpr,
    VEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """This program's split, channels and number of tiles, its first lanes, and its path.

    `width` is the vectors in a plane, or in a row. Neighbours in the grid are so in memory too.
    """
    program = tl.program_id(0).to(tl.int64)
    outer, width, splits = outer.to(tl.int64), width.to(tl.int64), splits.to(tl.int64)
    across, step = tl.arange(0, COLUMNS).to(tl.int64), splits * ROWS
    if PLANAR:
        split, stride = program // channels, channels * width
        channel = program % channels + tl.full((1,), 0, tl.int64)
        vector = split * ROWS + tl.arange(0, ROWS)
        column, lanes, inner = vector % width, outer * width, width * VEC
        place = vector // width * stride + program % channels * width + column
        steps = step // width * stride + step % width, step % width, width, stride - width
        exists = tl.full((COLUMNS,), 1, tl.int1)
    else:
        groups = (channels + COLUMNS - 1) // COLUMNS
        split, stride = program // groups, width
        across += program % groups * COLUMNS
        channel, exists = across, across < width * VEC
        place = (split * ROWS + tl.arange(0, ROWS)) * width
        column, lanes, inner = place, outer, tl.full((), 1, tl.int64)
        steps = step * width, step, width, width
    tiles = (lanes - split * ROWS + step - 1) // step
    return split, channel, inner, tiles, place, column, steps, (outer * stride, across, exists)


@triton.jit
def advance(
    place: tl.tensor, column: tl.tensor, steps: tl.tensor, PLANAR: tl.constexpr
) -> tl.tensor:
    """To the program's next tile, without a division."""
    by_place, by_column, width, to_next_plane = steps
    place += by_place
    if PLANAR:
        column += by_column
        place = tl.where(column >= width, place + to_next_plane, place)
        column = tl.where(column >= width, column - width, column)
    return place, column


@triton.jit
def locate(place: tl.tensor, bounds: tl.tensor, VEC: tl.constexpr) -> tl.tensor:
    """The 64-bit index of each value of a tile, and which of them exist."""
    end, across, exists = bounds
    return (place * VEC)[:, None] + across[None, :], (place < end)[:, None] & exists[None, :]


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
    x: tl.tensor, affine: tl.tensor, residual: tl.tensor, index: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    centre, scale, shift = affine
    d, scale = tl.broadcast(x - centre, scale)
    z = tl.fma(d, scale, tl.broadcast_to(shift, d.shape))
    if residual is not None:
        z += load(residual, index, mask)
    return z
