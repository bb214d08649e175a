"""The loops that write results, in the order of memory.

A formula is called as `formula(t, k, i, n, mode)`, for the `n` values at index `i` of the tensors
`t`, with the coefficients `k`. The mode is a constant at each call, so LLVM leaves no test of it.
"""

from bnorm.backend.native.job import LANES
from bnorm.backend.native.kernels.memory import (
    CACHE_LINE,
    before_alignment,
    fills_a_line,
    is_aligned,
    load,
    prefetch,
    store,
    stream,
)
from bnorm.backend.native.kernels.pipeline import inline, jit
from bnorm.backend.native.kernels.scalars import smaller
from bnorm.backend.native.kernels.table import column_in_all_lanes, columns_from
from bnorm.backend.native.kernels.tiles import Tensors, Tile, on_plane, on_row
from bnorm.backend.native.kernels.vectors import Formula, Job, Pointer, Vec

# The first two are for the usual call, which overwrites every result that the kernel has. The
# last looks at the options, and takes part of a vector.
CACHED, STREAMED, GENERAL = range(3)


@inline
def put(pointer: Pointer, i: int, n: int, value: Vec, add: bool, mode: int) -> None:
    if mode == STREAMED:
        stream(pointer, i, value)
    else:
        store(pointer, i, n, value + load(pointer, i, n) if mode == GENERAL and add else value)


@inline
def _mode(t: Tensors, job: Job) -> int:
    if not job.usual:
        return GENERAL
    # The head that aligns `out` must align the other result too.
    in_step = job.second == 0 or (job.second - job.out) % CACHE_LINE == 0
    # A result that goes over dy finds its lines in the cache already.
    is_new = job.out != job.dy and (job.second == 0 or job.second != job.dy)
    return STREAMED if job.stream != 0 and in_step and is_new and is_aligned(t.out) else CACHED


@jit
def _general(
    formula: Formula, t: Tensors, table: Pointer, channel: int, start: int, j: int, end: int
) -> None:
    """Any stretch of one row. The channel is -1 for columns."""
    while j < end:
        k = columns_from(table, j) if channel < 0 else column_in_all_lanes(table, channel)
        formula(t, k, start + j, smaller(end - j, LANES), GENERAL)
        j += LANES


@jit
def sweep_planes(
    formula: Formula, fetch: Formula, t: Tensors, table: Pointer, tile: Tile, job: Job
) -> None:
    mode, width, inner, ahead = _mode(t, job), tile.width, job.inner, job.map_ahead
    # A last vector that overlaps the one before it is far cheaper than a masked one, but it reads
    # some inputs a second time.
    in_place = job.out == job.x or job.out == job.dy or job.out == job.residual
    overlaps = width >= LANES and not in_place and (job.second == 0 or job.second != job.dy)
    for row in range(tile.rows):
        for c in range(tile.channels):
            start = i = tile.start + row * tile.stride + c * inner
            last = start + width - LANES
            k, t = column_in_all_lanes(table, c), on_plane(t, job, tile, row, c)
            if mode == STREAMED:
                head = smaller(before_alignment(t.out, start), width)
                if head:
                    _general(formula, t, table, c, start, 0, head)
                i += head
                while i + LANES <= last:
                    fetch(t, i + ahead)
                    if fills_a_line(t.x):
                        fetch(t, i + ahead + LANES)
                    formula(t, k, i, LANES, STREAMED)
                    formula(t, k, i + LANES, LANES, STREAMED)
                    i += 2 * LANES
                if i <= last:
                    fetch(t, i + ahead)
                    formula(t, k, i, LANES, STREAMED)
                    i += LANES
            elif mode == CACHED:
                while i + LANES <= last:
                    prefetch(t.out, i + ahead)
                    if fills_a_line(t.x):
                        prefetch(t.out, i + ahead + LANES)
                    formula(t, k, i, LANES, CACHED)
                    formula(t, k, i + LANES, LANES, CACHED)
                    i += 2 * LANES
                while overlaps and i < last + LANES:
                    formula(t, k, smaller(i, last), LANES, CACHED)
                    i += LANES
            if i < last + LANES:
                _general(formula, t, table, c, start, i - start, width)


@jit
def sweep_columns(
    formula: Formula, fetch: Formula, t: Tensors, table: Pointer, tile: Tile, job: Job
) -> None:
    mode, stride, ahead = _mode(t, job), tile.stride, job.map_ahead
    # One row from each half of the tile for each load of the coefficients, which outnumber the
    # loads of data. Streamed rows go one by one, so that each cache line is written in one piece.
    pairs = 0 if mode == STREAMED else tile.rows // 2
    apart = pairs * stride
    for step in range(tile.rows - pairs + (tile.rest > 0)):
        height, row = (2, step) if step < pairs else (1, step + pairs)
        start, width = tile.start + row * stride, tile.width if row < tile.rows else tile.rest
        j, t, other = 0, on_row(t, job, tile, row), on_row(t, job, tile, row + (height - 1) * pairs)
        if mode == STREAMED:
            j = smaller(before_alignment(t.out, start), width)
            if j:
                _general(formula, t, table, -1, start, 0, j)
            while j + LANES <= width:
                fetch(t, start + j + ahead)
                formula(t, columns_from(table, j), start + j, LANES, STREAMED)
                j += LANES
        elif height == 2 and mode == CACHED:
            while j + LANES <= width:
                k, i = columns_from(table, j), start + j
                prefetch(t.out, i + ahead)
                prefetch(t.out, i + apart + ahead)
                formula(t, k, i, LANES, CACHED)
                formula(other, k, i + apart, LANES, CACHED)
                j += LANES
        if j < width:
            for r in range(height):
                _general(formula, other if r else t, table, -1, start + r * apart, j, width)
