"""What the loops are given: the tensors, and the place of one tile in them."""

from typing import NamedTuple

from bnorm.backend.native.job import LANES
from bnorm.backend.native.kernels.memory import byte_at, where_set
from bnorm.backend.native.kernels.pipeline import inline
from bnorm.backend.native.kernels.scalars import larger, smaller
from bnorm.backend.native.kernels.vectors import Formula, Job, Pointer, Vec


class Tensors(NamedTuple):
    x: Pointer
    residual: Pointer
    dy: Pointer
    out: Pointer
    second: Pointer
    add_out: bool
    add_second: bool
    frozen: bool
    refines: bool | None  # With None for False it is part of the type, and so a constant.
    parameter: float
    # The sixteen bytes that say which lanes at index i count are at mask + (i & mask_step).
    mask: int
    mask_step: int


class Tile(NamedTuple):
    start: int
    channels: int
    rows: int
    stride: int
    width: int  # of one plane, or of all the columns
    rest: int  # width of a last, short row
    row: int
    first: int  # channel


@inline
def locate(job: Job, first: int, channels: int, part: int, height: int) -> Tile:
    band = part // job.pieces
    begin = (part - band * job.pieces) * job.piece
    row = band * height
    rows = larger(smaller(height, job.outer - row), 0)  # a short ghost batch has empty tiles
    stride = job.channels * job.inner
    start = row * stride + first * job.inner + begin
    if job.planar:
        return Tile(
            start, channels, rows, stride, smaller(job.piece, job.inner - begin), 0, row, first
        )
    width, folded = channels * job.inner, rows // job.fold
    rest = (rows - folded * job.fold) * width
    return Tile(start, channels, folded, stride * job.fold, width * job.fold, rest, row, first)


@inline
def _with_mask(t: Tensors, mask: int, step: int) -> Tensors:
    x, residual, dy, out, second, add_out, add_second, frozen, refines, parameter, _, _ = t
    return Tensors(
        x, residual, dy, out, second, add_out, add_second, frozen, refines, parameter, mask, step
    )


# Without a mask nothing reads what these two set, and LLVM drops them.
@inline
def on_plane(t: Tensors, job: Job, tile: Tile, row: int, channel: int) -> Tensors:
    start = (tile.row + row) * tile.stride + (tile.first + channel) * job.inner
    return _with_mask(t, job.mask + (tile.row + row) * job.inner - start, -1)


@inline
def on_row(t: Tensors, job: Job, tile: Tile, row: int) -> Tensors:
    if job.flags:
        return _with_mask(t, job.flags + LANES * (byte_at(job.mask + tile.row + row) != 0), 0)
    return _with_mask(t, job.mask, -1)


@inline
def _where_true(t: Tensors, i: int, value: Vec) -> Vec:
    return where_set(t.mask + (i & t.mask_step), value)


@inline
def _everywhere(t: Tensors, i: int, value: Vec) -> Vec:
    return value


def selector(masked: bool) -> Formula:
    """(t, i, value) -> the value, with 0 in the lanes that do not count, whatever they held."""
    return _where_true if masked else _everywhere
