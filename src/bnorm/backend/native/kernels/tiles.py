"""What the loops are given: the tensors, and the place of one tile in them."""

from typing import NamedTuple

from bnorm.backend.native.kernels.pipeline import inline
from bnorm.backend.native.kernels.scalars import smaller
from bnorm.backend.native.kernels.vectors import Job, Pointer


class Tensors(NamedTuple):
    x: Pointer
    residual: Pointer
    dy: Pointer
    out: Pointer
    second: Pointer
    add_out: bool
    add_second: bool
    frozen: bool
    parameter: float


class Tile(NamedTuple):
    start: int
    channels: int
    rows: int
    stride: int
    width: int  # of one plane, or of all the columns
    rest: int  # width of a last, short row


@inline
def locate(job: Job, first: int, channels: int, part: int) -> Tile:
    band = part // job.pieces
    begin = (part - band * job.pieces) * job.piece
    row = band * job.rows
    rows = smaller(job.rows, job.outer - row)
    stride = job.channels * job.inner
    start = row * stride + first * job.inner + begin
    if job.planar:
        return Tile(start, channels, rows, stride, smaller(job.piece, job.inner - begin), 0)
    width, folded = channels * job.inner, rows // job.fold
    rest = (rows - folded * job.fold) * width
    return Tile(start, channels, folded, stride * job.fold, width * job.fold, rest)
