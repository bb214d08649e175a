"""Cut a problem into programs. What a kernel is compiled for does not depend on the batch.

The figures follow from the cards' published limits, and have not been tuned on one.
"""

import math
from typing import NamedTuple

from bnorm.arrays.base import ITEMSIZES
from bnorm.definition.activations import parse
from bnorm.definition.problem import Problem

ALIGNMENT = 16  # The bytes of the widest load.
# This gives each multiprocessor of the largest cards four programs, however few the channels are.
_PROGRAMS = 512
# Each of 256 threads holds 16 values, or four vectors if that is less.
_TILE, _MOST_VECTORS = 4096, 1024
# With channels last it also holds its channels' constants, and with 16 values ptxas spills.
_TILE_OF_COLUMNS = 2048
# These are 64 bytes of a half type, which is what the memory moves at once.
_WIDEST_COLUMNS = 32
_LEAST_TILES = 2  # A program takes at least so many, to repay the cost of its sums.
# A float32 sum of so many terms is within 2^-17 even if every rounding agrees.
_MOST_TILES = 256
# Up to so many sums, each program of the second pass adds them itself, which saves a launch.
_MOST_MERGED = 4096


class Grid(NamedTuple):
    """The arguments that every tiled kernel takes. See `kernels.tiles`."""

    outer: int
    ghost_rows: int
    channels: int
    inner: int
    width: int
    splits: int
    PLANAR: bool
    VEC: int
    ROWS: int
    COLUMNS: int

    @property
    def groups(self) -> int:
        return self.channels if self.PLANAR else divide_up(self.channels, self.COLUMNS)

    @property
    def ghosts(self) -> int:
        return divide_up(self.outer, self.ghost_rows)

    @property
    def programs(self) -> int:
        return self.ghosts * self.groups * self.splits

    @property
    def most_merged(self) -> int:
        return _MOST_MERGED if self.PLANAR else _MOST_MERGED // self.COLUMNS

    @property
    def merges(self) -> bool:
        return self.splits <= self.most_merged


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def grid(outer: int, channels: int, inner: int, widest_vector: int, ghost_rows: int = 0) -> Grid:
    planar, ghost_rows = inner > 1, ghost_rows or outer
    length = inner if planar else channels
    vector = math.gcd(length, widest_vector)
    columns = vector if planar else min(1 << (channels - 1).bit_length(), _WIDEST_COLUMNS)
    rows = min(_TILE if planar else _TILE_OF_COLUMNS, _MOST_VECTORS * vector) // columns
    cut = Grid(
        outer, ghost_rows, channels, inner, length // vector, 1, planar, vector, rows, columns
    )

    tiles = divide_up(ghost_rows * cut.width if planar else ghost_rows, rows)
    splits = min(divide_up(tiles, _LEAST_TILES), divide_up(_PROGRAMS, cut.ghosts * cut.groups))
    if cut.most_merged * cut.groups >= _PROGRAMS // 2:
        splits = min(splits, cut.most_merged)
    return cut._replace(splits=max(splits, divide_up(tiles, _MOST_TILES)))


def widest_vector(problem: Problem) -> int:
    return ALIGNMENT // ITEMSIZES[problem.dtype]


def self_test(problem: Problem) -> tuple[Problem, bool]:
    """Return the smallest problem with two splits that runs the same machine code.

    The flag says whether the second pass is to add the splits' sums itself, as it does here.
    """
    widest = widest_vector(problem)
    cut = grid(*problem.shape, widest, problem.ghost_rows)
    if cut.PLANAR:
        shape = 2 * cut.ROWS // 3 + 1, 2, 3 * cut.VEC
    else:
        like = (grid(1, count, 1, widest) for count in range(1, 2 * _WIDEST_COLUMNS))
        narrowest = next(g for g in like if (g.VEC, g.COLUMNS) == (cut.VEC, cut.COLUMNS))
        shape = 2 * cut.ROWS + 1, narrowest.channels, 1
    outer, channels, inner = shape
    small = problem._replace(outer=outer, channels=channels, inner=inner, batch=outer, eps=1e-3)
    small = small._replace(ghost=None, activation=parse(problem.activation_name), threads=1)
    return small._replace(forward_backend=None), cut.merges and not problem.has_batch_options
