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
    ghost_rows: tl.tensor,
    channels: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    PLANAR: tl.constexpr,
    VEC: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """This program's ghost batch, split and channels, its count of tiles and its path over them.

    `width` is the vectors in a plane, or in a row. Neighbours in the grid are so in memory too.
    Without ghost batches there is one ghost batch.
    """
    program, width, splits = tl.program_id(0).to(tl.int64), width.to(tl.int64), splits.to(tl.int64)
    groups = channels if PLANAR else (channels + COLUMNS - 1) // COLUMNS
    ghost, split, group = program // groups // splits, program // groups % splits, program % groups
    rows = tl.minimum(ghost_rows, outer - ghost * ghost_rows)
    across, lane, step = tl.arange(0, COLUMNS).to(tl.int64), tl.arange(0, ROWS), splits * ROWS
    if PLANAR:
        channel, stride, lanes = group + tl.full((1,), 0, tl.int64), channels * width, rows * width
        column = (split * ROWS + lane) % width
        place = (
            (ghost * ghost_rows + (split * ROWS + lane) // width) * stride + group * width + column
        )
        steps = step // width * stride + step % width, step % width, width, stride - width
        down, exists = tl.full((ROWS,), 0, tl.int64), tl.full((COLUMNS,), 1, tl.int1)
    else:
        # A scalar moves. A vector that did would change threads on every turn of the loop.
        across += group * COLUMNS
        channel, stride, lanes = across, width, rows
        place = (ghost * ghost_rows + split * ROWS) * width
        column, steps = place, (step * width, step, width, width)
        down, exists = lane * width, across < width * VEC
    bounds = (ghost * ghost_rows + rows) * stride, down, across, exists, stride, width
    return (
        ghost,
        split,
        channel,
        (lanes - split * ROWS + step - 1) // step,
        place,
        column,
        steps,
        bounds,
    )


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
def locate(
    place: tl.tensor, bounds: tl.tensor, truth: tl.tensor, PLANAR: tl.constexpr, VEC: tl.constexpr
) -> tl.tensor:
    """The 64-bit index of each value of a tile, which of them exist, and which of them count.

    `truth` is the caller's mask, or None.
    """
    end, down, across, exists, stride, width = bounds
    place = (place + down)[:, None]
    mask = (place < end) & exists[None, :]
    counts = mask
    if truth is not None:
        position = place // stride
        if PLANAR:
            position = (position * width + place % width) * VEC + across[None, :]
        counts = mask & (
            tl.load(truth.to(tl.pointer_type(tl.int8)) + position, place < end, 0) != 0
        )
    return place * VEC + across[None, :], mask, counts


@triton.jit
def origin_of(
    x: tl.tensor,
    truth: tl.tensor,
    row: tl.tensor,
    end_row: tl.tensor,
    inner: tl.tensor,
    channels: tl.tensor,
    channel: tl.tensor,
) -> tl.tensor:
    """Each channel's first value that counts, from a row on. 0 if there is none."""
    position, end = row.to(tl.int64) * inner, end_row.to(tl.int64) * inner
    if truth is not None:
        start, position = position, end
        while (start < end) & (position == end):
            some = start + tl.arange(0, 2048)
            is_true = tl.load(truth.to(tl.pointer_type(tl.int8)) + some, some < end, 0) != 0
            position = tl.min(tl.where(is_true, some, end), 0)
            start += 2048
    index = (position // inner * channels + channel) * inner + position % inner
    return load(x, index, channel < tl.where(position < end, channels, 0))


@triton.jit
def load(tensor: tl.tensor, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(tensor + index, mask, 0.0).to(tl.float32)


@triton.jit
def put(
    tensor: tl.tensor, index: tl.tensor, mask: tl.tensor, value: tl.tensor, ADD: tl.constexpr
) -> None:
    if ADD:
        value += tl.load(tensor + index, mask, 0.0).to(value.dtype)
        if len(index.shape) == 1:  # Every warp has read these few values, and only one writes them.
            tl.debug_barrier()
    if tensor.dtype.element_ty != tl.float64:
        value = value.to(tl.float32)
    tl.store(tensor + index, value.to(tensor.dtype.element_ty), mask)


@triton.jit
def half_centred(x: tl.tensor, start: tl.tensor) -> tl.tensor:
    return tl.fma(x, tl.full(x.shape, 0.5, tl.float32), tl.broadcast_to(start[None, :], x.shape))


@triton.jit
def before_activation(
    x: tl.tensor, affine: tl.tensor, residual: tl.tensor, index: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    start, gain, shift = affine
    d, gain = tl.broadcast(half_centred(x, start), gain[None, :])
    z = tl.fma(d, gain, tl.broadcast_to(shift[None, :], d.shape))
    if residual is not None:
        z += load(residual, index, mask)
    return z
