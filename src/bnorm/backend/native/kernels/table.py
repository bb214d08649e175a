"""A thread's table of coefficients for the group of channels that it is working on.

It has one row per coefficient. For planes it has one column per channel; otherwise one for each
column of the tile, so that a vector of x lines up with a vector of coefficients.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from bnorm.backend.native.job import LANES, MAX_WIDTH
from bnorm.backend.native.kernels.memory import advance, load, narrowed, store, zeros
from bnorm.backend.native.kernels.pipeline import inline, jit
from bnorm.backend.native.kernels.vectors import (
    I64,
    Intrinsic,
    Pointer,
    Vec,
    Vector,
    broadcast,
    like,
)

ROWS = 5
# A vector may start in the last column. One spare vector follows, for `spread`. The padding also
# keeps rows out of each other's cache sets.
SPARE = MAX_WIDTH + LANES
PITCH = SPARE + LANES
SIZE = ROWS * PITCH


def _cell(builder: ir.IRBuilder, table: ir.Value, row: int, column: ir.Value) -> ir.Value:
    return builder.gep(table, [builder.add(column, I64(row * PITCH))])


def _as_vector(builder: ir.IRBuilder, cell: ir.Value) -> ir.Value:
    return builder.bitcast(cell, ir.VectorType(cell.type.pointee, LANES).as_pointer())


def _define_reader(read: Any) -> Any:
    """LLVM drops the loads of the rows that a formula does not use."""

    def reader(typing: Any, table: Pointer, column: Any) -> Intrinsic:
        result = types.UniTuple(Vector(table.dtype), ROWS)

        def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            cells = (_cell(builder, args[0], row, args[1]) for row in range(ROWS))
            return context.make_tuple(builder, result, [read(builder, cell) for cell in cells])

        return result(table, types.int64), lower

    return intrinsic(reader)


# Every row as a vector: of the columns from this one on, or of this one column in all lanes.
columns_from = _define_reader(lambda b, cell: b.load(_as_vector(b, cell), align=1))
column_in_all_lanes = _define_reader(lambda b, cell: broadcast(b, b.load(cell)))


@inline
def set_row(table: Pointer, row: int, column: int, values: Vec) -> None:
    store(table, row * PITCH + column, LANES, narrowed(table, values))


@jit
def spread(table: Pointer, rows: int, column: int, channels: int, repeat: int) -> None:
    """Give each channel in the spare columns `repeat` columns of its own, from `column` on."""
    for row in range(rows):
        cells = advance(table, row * PITCH)
        for c in range(channels):
            value = like(cells[SPARE + c], zeros(table))
            # The last store runs over into the next channel's columns, which are written later.
            for j in range(0, repeat, LANES):
                store(cells, column + c * repeat + j, LANES, value)


@jit
def fold(table: Pointer, rows: int, period: int, times: int) -> None:
    """Repeat the first `period` columns. As in `spread`, what runs over is written again."""
    for row in range(rows):
        cells = advance(table, row * PITCH)
        for copy in range(1, times):
            for j in range(0, period, LANES):
                store(cells, copy * period + j, LANES, load(cells, j, LANES))
