"""Cut a tensor into tiles.

The cut along a channel fixes the order of its sums. That cut depends on the shape and the item size
alone, which is why results are bit-identical at any thread count. Which channels lie side by side
in a tile changes no sum, and nor does the cut for writing, so `for_team` may choose those.
"""

import math

from bnorm.backend.native.job import LANES, MAX_WIDTH, Tiling

# Figures are from two Zen 3 cores, float32, forward plus backward.

# Values in a tile, which is also the unit of work for a thread. On the standard suite, 2^15 and
# 2^17 each win some cases, by about the noise between runs.
TILE = 1 << 16
# From this size on, a tensor has tiles for eight threads. At 0.8 MB that would cost two threads 5%.
SHARED_BYTES, FEWEST_TILES = 1 << 20, 8
# Columns in the narrowest strip. In float32 each row of it is then a run of eight cache lines.
NARROWEST = 128
# Short planes are cheaper side by side, as columns, if there are rows enough to repay a table with
# an entry for each column. 7x7 planes break even at 8 rows and gain 40% at 32; 14x14 planes lose
# 35% at 8 rows.
PLANE_PER_ROW = 6
WIDEST_COLUMNS = 256
# With no sums, planes of 8x8 gain a third over columns, and planes of 7x7 lose a quarter.
SHORTEST_SWEPT_PLANE = 64
# Each tile of columns ends by clearing and adding up its sums, which its rows must repay.
MIN_ROWS = 128
FOLDED_WIDTH = 256
# This bounds the memory for the sums of a group.
MAX_PARTS = 1024


def tile(outer: int, channels: int, inner: int, itemsize: int) -> Tiling:
    if channels == 1:
        outer, inner = 1, outer * inner
    return tile_ghost(outer, channels, inner, itemsize, masked=False)


def tile_ghost(outer: int, channels: int, inner: int, itemsize: int, masked: bool) -> Tiling:
    """Cut one ghost batch. Rows stay rows, since the last has fewer and a mask is read by row."""
    shortest_plane = LANES if masked else max(LANES, PLANE_PER_ROW * outer)
    if inner > WIDEST_COLUMNS or inner >= shortest_plane:
        return _planes(outer, channels, inner, itemsize)
    may_fold = not (masked and inner == 1 and channels >= 2 * LANES)
    return _columns(outer, channels, inner, itemsize, may_fold)


def _tile_size(values: int, itemsize: int) -> int:
    return TILE if values * itemsize < SHARED_BYTES else min(values // FEWEST_TILES, TILE)


def _planes(outer: int, channels: int, inner: int, itemsize: int) -> Tiling:
    count = outer * inner
    size = max(_tile_size(count * channels, itemsize), _divide_up(count, MAX_PARTS // 2))
    piece = _even_share(inner, size, LANES)
    pieces = _divide_up(inner, piece)
    rows = _even_share(outer, _divide_up(size, inner))
    group = _even_share(channels, min(max(TILE // 2 // count, 1), MAX_WIDTH))
    parts = _divide_up(outer, rows) * pieces
    groups = _divide_up(channels, group)
    return Tiling(
        outer, channels, inner, True, group, groups, parts, rows, 1, piece, pieces, group, rows
    )


def tile_in_order(outer: int, channels: int, inner: int, itemsize: int) -> Tiling:
    """Cut in the order of memory, which suits a kernel that sums nothing and so reads x once."""
    tiling = tile(outer, channels, inner, itemsize)
    if inner >= SHORTEST_SWEPT_PLANE and not tiling.planar:
        tiling = _planes(outer, channels, inner, itemsize)
    if not tiling.planar or tiling.pieces > 1:
        return tiling
    group = _even_share(channels, min(max(TILE // inner, 1), MAX_WIDTH))
    rows = _even_share(outer, max(TILE // (group * inner), 1))
    parts = _divide_up(outer, rows)
    return _in_groups_of(group, tiling._replace(rows=rows, parts=parts, sweep_rows=rows))


def _in_groups_of(group: int, tiling: Tiling) -> Tiling:
    return tiling._replace(group=group, groups=_divide_up(tiling.channels, group), strip=group)


def _factor(tasks: int, threads: int) -> int:
    """Return into how many each task must be cut, for the threads to get even shares."""
    return min(threads // math.gcd(tasks, threads), _divide_up(4 * threads, tasks))


def shares_rows(tiling: Tiling, threads: int) -> bool:
    """Whether the columns are too few for each thread to take some groups of them for itself."""
    return not tiling.planar and threads > 1 and tiling.groups < 4 * threads


def for_team(tiling: Tiling, threads: int) -> Tiling:
    """Cut the tiles further, where the threads would otherwise have too few or uneven shares."""
    if tiling.planar:
        step = threads // math.gcd(tiling.parts, threads)
        groups = _round_up(tiling.groups, step) if tiling.groups < 4 * step else tiling.groups
        return _in_groups_of(_divide_up(tiling.channels, groups), tiling)
    if not shares_rows(tiling, threads):
        return tiling

    # Threads may read different columns of a row, but should not write them: each one's
    # prefetcher runs on into the other's. On 128x1024 that made two threads 4x as slow as one.
    strips = _factor(tiling.groups * tiling.parts, threads) if tiling.fold == 1 else 1
    strip = max(_divide_up(tiling.group, strips), _divide_up(NARROWEST, tiling.inner))
    sweeps = tiling.parts * _factor(tiling.parts, threads)
    if tiling.groups > 1:  # Each task fills the table anew, so they are few.
        sweeps = min(sweeps, 4 * threads)
    return tiling._replace(
        strip=min(_round_up(strip, LANES), tiling.group),
        sweep_rows=_round_up(_divide_up(tiling.outer, sweeps), tiling.fold),
    )


def _columns(outer: int, channels: int, inner: int, itemsize: int, may_fold: bool) -> Tiling:
    group = _even_share(channels, MAX_WIDTH // inner, _whole_vectors(inner))
    groups = _divide_up(channels, group)
    width = group * inner

    fold = 1
    if groups == 1 and may_fold:
        # Short rows are joined end to end, so that vectors are full and loops are long. Each
        # joined row lengthens the table of coefficients, which a tiny tensor would not repay.
        most = max(min(MAX_WIDTH // width, outer // 16), 1)
        step = _whole_vectors(width)
        fold = min(_round_up(_divide_up(FOLDED_WIDTH, width), step), most)
        fold -= fold % step if fold > step else 0

    # Each part stores 16 bytes a channel: together at most 1% of the tensor, or 512 kB.
    values = outer * channels * inner
    budget = max(values * itemsize // 100, 1 << 19)
    most_parts = min(max(budget // (16 * _round_up(channels, LANES)), 1), MAX_PARTS)
    parts = _divide_up(outer, max(_divide_up(_tile_size(values, itemsize), width), MIN_ROWS))
    # Seven parts take two or four threads as long as eight do.
    parts = parts if parts < 3 else (parts + 2) // 4 * 4
    rows = _round_up(_divide_up(outer, min(parts, most_parts)), fold)
    parts = _divide_up(outer, rows)
    return Tiling(
        outer, channels, inner, False, group, groups, parts, rows, fold, inner, 1, group, rows
    )


def _whole_vectors(length: int) -> int:
    """Return the fewest runs of this length that end on a vector's edge."""
    return LANES // math.gcd(length, LANES)


def _even_share(total: int, most: int, step: int = 1) -> int:
    """Return a share of up to `most` that cuts `total` evenly, in whole `step`s if one fits."""
    if total <= most:
        return total
    step = step if step <= most else 1
    shares = _divide_up(total, most - most % step)
    return _round_up(_divide_up(total, shares), step)


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)


def _round_up(a: int, step: int) -> int:
    return _divide_up(a, step) * step
