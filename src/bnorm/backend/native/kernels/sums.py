"""The loops that add up one tile.

`terms(t, k, i, n, zero)` gives two vectors, a and b, for the `n` values at index `i` of the tensors
`t`. Each loop leaves, for each channel, the sums of a and of a * b. If `t.refines`, it also leaves
those of b and of b * b. LLVM drops those two from every other kernel.
"""

from bnorm.backend.native.job import LANES, STRIP
from bnorm.backend.native.kernels.memory import (
    advance,
    fills_a_line,
    load,
    stack,
    store,
    zeros,
)
from bnorm.backend.native.kernels.pipeline import inline, jit
from bnorm.backend.native.kernels.scalars import smaller
from bnorm.backend.native.kernels.table import PITCH, column_in_all_lanes, columns_from
from bnorm.backend.native.kernels.tiles import Tensors, Tile, on_plane, on_row
from bnorm.backend.native.kernels.vectors import (
    Formula,
    Job,
    Pointer,
    Vec,
    fma,
    keep,
    keep_last,
    like,
    total,
)

# Terms that one lane adds up before its sum moves to float64. A float32 sum of 32 terms is
# within about 5e-7 even when every rounding goes the same way.
DEPTH = 32
_ROOM = 4 * PITCH

Sums = tuple[Vec, Vec, Vec, Vec]


@inline
def _count(t: Tensors) -> int:
    return 2 if t.refines is None else 4


@inline
def _four(zero: Vec) -> Sums:
    return zero, zero, zero, zero


@inline
def _add(s: Sums, ab: tuple[Vec, Vec]) -> Sums:
    a, b = ab
    return s[0] + a, fma(a, b, s[1]), s[2] + b, fma(b, b, s[3])


@inline
def _plus(s: Sums, other: Sums) -> Sums:
    """The other sums may be of a narrower type."""
    a, b, c, d = other
    return s[0] + like(a, s[0]), s[1] + like(b, s[0]), s[2] + like(c, s[0]), s[3] + like(d, s[0])


@inline
def _read(room: Pointer, j: int) -> Sums:
    first, second = load(room, j, LANES), load(room, PITCH + j, LANES)
    return first, second, load(room, 2 * PITCH + j, LANES), load(room, 3 * PITCH + j, LANES)


@inline
def _write(t: Tensors, room: Pointer, j: int, s: Sums) -> None:
    store(room, j, LANES, s[0])
    store(room, PITCH + j, LANES, s[1])
    if _count(t) == 4:
        store(room, 2 * PITCH + j, LANES, s[2])
        store(room, 3 * PITCH + j, LANES, s[3])


@inline
def _leave_totals(t: Tensors, sums: Pointer, pitch: int, c: int, s: Sums) -> None:
    sums[c], sums[pitch + c] = total(s[0]), total(s[1])
    if _count(t) == 4:
        sums[2 * pitch + c], sums[3 * pitch + c] = total(s[2]), total(s[3])


@inline
def _add_into(target: Pointer, source: Pointer, count: int) -> None:
    for j in range(0, count, LANES):
        added = keep(load(source, j, LANES), count - j)
        store(target, j, LANES, load(target, j, LANES) + added)


@jit
def sum_short_planes(
    terms: Formula, t: Tensors, table: Pointer, tile: Tile, job: Job, sums: Pointer
) -> None:
    """As `sum_planes`, where `is_short` holds. It takes half the time on planes of 7x7."""
    zero, whole = zeros(t.x), (tile.width - 1) // LANES * LANES
    for c in range(tile.channels):
        k, s = column_in_all_lanes(table, c), _four(zero)
        for row in range(tile.rows):
            i, t = tile.start + c * job.inner + row * tile.stride, on_plane(t, job, tile, row, c)
            a, b = terms(t, k, i + tile.width - LANES, LANES, zero)
            s = _add(s, (keep_last(a, tile.width - whole), keep_last(b, tile.width - whole)))
            for j in range(i, i + whole, LANES):
                s = _add(s, terms(t, k, j, LANES, zero))
        _leave_totals(t, sums, job.pitch, c, s)


@inline
def is_short(tile: Tile) -> bool:
    """Whether a channel's whole sum can stay in the working type. `total` adds four more terms."""
    return tile.rows * ((tile.width + LANES - 1) // LANES) + 4 <= DEPTH


@jit
def sum_planes(
    terms: Formula, fetch: Formula, t: Tensors, table: Pointer, tile: Tile, job: Job, sums: Pointer
) -> None:
    zero, wide = zeros(t.x), zeros(sums)
    ahead, chunk = job.sum_ahead, 2 * LANES * DEPTH
    for c in range(tile.channels):
        k = column_in_all_lanes(table, c)
        long = _four(wide)
        # Two sets of sums, so that one addition need not wait for the one before it.
        even = odd = _four(zero)
        pending = 0
        for row in range(tile.rows):
            i = tile.start + c * job.inner + row * tile.stride
            row_end, t = i + tile.width, on_plane(t, job, tile, row, c)
            while i < row_end:
                end = smaller(i + chunk, row_end)
                pending += end - i
                while i + 2 * LANES <= end:
                    fetch(t, i + ahead)
                    if fills_a_line(t.x):
                        fetch(t, i + ahead + LANES)
                    even = _add(even, terms(t, k, i, LANES, zero))
                    odd = _add(odd, terms(t, k, i + LANES, LANES, zero))
                    i += 2 * LANES
                if i + LANES <= end:
                    fetch(t, i + ahead)
                    even = _add(even, terms(t, k, i, LANES, zero))
                    i += LANES
                if i < end:
                    # A plane is at least a vector long, so its last vector can be read whole.
                    a, b = terms(t, k, end - LANES, LANES, zero)
                    odd = _add(odd, (keep_last(a, end - i), keep_last(b, end - i)))
                    i = end
                if 2 * pending > chunk:
                    long = _plus(long, _plus(even, odd))
                    even = odd = _four(zero)
                    pending = 0
        _leave_totals(t, sums, job.pitch, c, _plus(long, _plus(even, odd)))


@jit
def sum_columns(
    terms: Formula, fetch: Formula, t: Tensors, table: Pointer, tile: Tile, job: Job, sums: Pointer
) -> None:
    """As `sum_planes`, with a sum for each column until the end."""
    zero, wide = zeros(t.x), zeros(sums)
    ahead, stride = job.sum_ahead, tile.stride
    short, long = stack(zero, _ROOM), stack(wide, _ROOM)
    for j in range(0, tile.width, LANES):
        _write(t, short, j, _four(zero))
        _write(t, long, j, _four(wide))

    # A strip takes one row from each quarter of the tile, so that memory is read as four orderly
    # streams. The rows that are left over go one by one.
    strips = tile.rows // STRIP
    apart, steps = strips * stride, tile.rows - (STRIP - 1) * strips + (tile.rest > 0)
    for step in range(steps):
        height, row = (STRIP, step) if step < strips else (1, step + (STRIP - 1) * strips)
        start, width = tile.start + row * stride, tile.width if row < tile.rows else tile.rest
        j, gap = 0, strips if height == STRIP else 0
        t0, t1 = on_row(t, job, tile, row), on_row(t, job, tile, row + gap)
        t2, t3 = on_row(t, job, tile, row + 2 * gap), on_row(t, job, tile, row + 3 * gap)
        while height == STRIP and j + LANES <= width:
            k = columns_from(table, j)
            i = start + j
            fetch(t, i + ahead)
            fetch(t, i + ahead + apart)
            fetch(t, i + ahead + 2 * apart)
            fetch(t, i + ahead + 3 * apart)
            a, b = terms(t0, k, i, LANES, zero)
            s = a, a * b, b, b * b
            s = _add(s, terms(t1, k, i + apart, LANES, zero))
            s = _add(s, terms(t2, k, i + 2 * apart, LANES, zero))
            s = _add(s, terms(t3, k, i + 3 * apart, LANES, zero))
            _write(t, short, j, _plus(_read(short, j), s))
            j += LANES
        while j < width:
            k, n = columns_from(table, j), smaller(width - j, LANES)
            s = _four(zero)  # The order is that above, so a column may be in either loop.
            for r in range(height):
                a, b = terms(on_row(t, job, tile, row + r * gap), k, start + r * apart + j, n, zero)
                s = _add(s, (keep(a, n), keep(b, n)))
            _write(t, short, j, _plus(_read(short, j), s))
            j += LANES
        if step % DEPTH == DEPTH - 1 or step == steps - 1:
            for j in range(0, tile.width, LANES):
                _write(t, long, j, _plus(_read(long, j), _read(short, j)))
                _write(t, short, j, _four(zero))
    _collapse(_count(t), long, tile.channels, job.inner, tile.width, sums, job.pitch)


@jit
def sum_in_float64(
    terms: Formula, t: Tensors, table: Pointer, tile: Tile, job: Job, sums: Pointer
) -> None:
    """The same sums for either kind of tile, several times slower and safe from overflow."""
    wide = zeros(sums)
    long = stack(wide, _ROOM)
    lanes = LANES if job.planar else tile.width
    for c in range(tile.channels if job.planar else 1):
        for j in range(0, lanes, LANES):
            _write(t, long, j, _four(wide))
        for row in range(tile.rows + (tile.rest > 0)):
            width = tile.width if row < tile.rows else tile.rest
            t = on_plane(t, job, tile, row, c) if job.planar else on_row(t, job, tile, row)
            for j in range(0, width, LANES):
                at, n = 0 if job.planar else j, smaller(width - j, LANES)
                k = column_in_all_lanes(table, c) if job.planar else columns_from(table, j)
                a, b = terms(t, k, tile.start + c * job.inner + row * tile.stride + j, n, wide)
                _write(t, long, at, _add(_read(long, at), (keep(a, n), keep(b, n))))
        channels, inner = (1, LANES) if job.planar else (tile.channels, job.inner)
        _collapse(_count(t), long, channels, inner, lanes, advance(sums, c), job.pitch)


@jit
def _collapse(
    count: int, long: Pointer, channels: int, inner: int, width: int, sums: Pointer, pitch: int
) -> None:
    """For each of the sums, add up the columns that belong to each channel."""
    period = channels * inner
    for which in range(count):
        columns = advance(long, which * PITCH)
        for start in range(period, width, period):
            _add_into(columns, advance(columns, start), period)
        if inner == 1:
            for c in range(0, channels, LANES):
                store(sums, which * pitch + c, LANES, keep(load(columns, c, LANES), channels - c))
            continue
        for c in range(channels):
            lanes = zeros(columns)
            for j in range(0, inner, LANES):
                lanes += keep(load(columns, c * inner + j, LANES), inner - j)
            sums[which * pitch + c] = total(lanes)
