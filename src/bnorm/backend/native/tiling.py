"""Cut a tensor into tiles.

The cut fixes the order of every sum. It depends on the shape and the item size alone, which is
why results are bit-identical at any thread count.
"""

import math

from bnorm.backend.native.job import LANES, MAX_WIDTH, Tiling

# Figures are from two Zen 3 cores, float32, forward plus backward.

# Values in a tile, which is also the unit of work for a thread. On the standard suite, 2^15 and
# 2^17 each win some cases, by about the noise between runs.
TILE = 1 << 16
# Short planes are cheaper side by side, as columns, if there are rows enough to repay a table with
# an entry for each column. 7x7 planes break even at 8 rows and gain 40% at 32; 14x14 planes lose
# 35% at 8 rows.
PLANE_PER_ROW = 6
WIDEST_COLUMNS = 256
# Each tile of columns ends by clearing and adding up its sums, which its rows must repay.
MIN_ROWS = 128
FOLDED_WIDTH = 256
# One thread keeps the sums of a whole group on its stack; this bounds them.
MAX_PARTS = 1024


def tile(outer: int, channels: int, inner: int, itemsize: int) -> Tiling:
    if channels == 1:
        outer, inner = 1, outer * inner
    return tile_run(outer, channels, inner, itemsize, masked=False)


def tile_run(outer: int, channels: int, inner: int, itemsize: int, masked: bool) -> Tiling:
    """It keeps the rows, of which the last run has fewer. A mask suits planes and single rows."""
    shortest_plane = LANES if masked else max(LANES, PLANE_PER_ROW * outer)
    if inner > WIDEST_COLUMNS or inner >= shortest_plane:
        return _planes(outer, channels, inner)
    may_fold = not (masked and inner == 1 and channels >= 2 * LANES)
    return _columns(outer, channels, inner, itemsize, may_fold)


def _planes(outer: int, channels: int, inner: int) -> Tiling:
    count = outer * inner
    size = max(TILE, _divide_up(count, MAX_PARTS // 2))
    piece = _even_share(inner, size, LANES)
    pieces = _divide_up(inner, piece)
    rows = _even_share(outer, _divide_up(size, inner))
    group = _even_share(channels, min(max(TILE // 4 // count, 1), MAX_WIDTH))
    parts = _divide_up(outer, rows) * pieces
    groups = _divide_up(channels, group)
    return Tiling(outer, channels, inner, True, group, groups, parts, rows, 1, piece, pieces)


def tile_in_order(outer: int, channels: int, inner: int, itemsize: int) -> Tiling:
    """For a kernel that sums nothing: no channel is read twice, so follow the order of memory."""
    tiling = tile(outer, channels, inner, itemsize)
    if not tiling.planar or tiling.pieces > 1 or tiling.outer == 1:
        return tiling
    group = _even_share(channels, min(max(TILE // inner, 1), MAX_WIDTH))
    rows = _even_share(outer, max(TILE // (group * inner), 1))
    groups, parts = _divide_up(channels, group), _divide_up(outer, rows)
    return tiling._replace(group=group, groups=groups, rows=rows, parts=parts)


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
    budget = max(outer * channels * inner * itemsize // 100, 1 << 19)
    most_parts = min(max(budget // (16 * channels), 1), MAX_PARTS)
    parts = _divide_up(outer, max(_divide_up(TILE, width), MIN_ROWS))
    # Seven parts take two or four threads as long as eight do.
    parts = parts if parts < 3 else (parts + 2) // 4 * 4
    rows = _round_up(_divide_up(outer, min(parts, most_parts)), fold)
    parts = _divide_up(outer, rows)
    return Tiling(outer, channels, inner, False, group, groups, parts, rows, fold, inner, 1)


def _whole_vectors(length: int) -> int:
    """The fewest runs of this length that end on a vector's edge."""
    return LANES // math.gcd(length, LANES)


def _even_share(total: int, most: int, step: int = 1) -> int:
    """A share of at most `most` that cuts `total` evenly: a multiple of `step` if one fits."""
    if total <= most:
        return total
    step = step if step <= most else 1
    shares = _divide_up(total, most - most % step)
    return _round_up(_divide_up(total, shares), step)


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)


def _round_up(a: int, step: int) -> int:
    return _divide_up(a, step) * step
