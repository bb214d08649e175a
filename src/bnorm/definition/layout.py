"""How an array of any rank and axis order collapses to (outer, channels, inner)."""

import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

from bnorm.errors import BadTypeError, BadValueError

Axis = int | Sequence[int]


class Layout(NamedTuple):
    shape: tuple[int, ...]
    axes: tuple[int, ...]
    strides: tuple[int, ...]  # of the tensors that a kernel works on
    result_strides: tuple[int, ...]  # of those that the caller gets: x's order, without gaps
    channel_strides: tuple[int, ...]
    outer: int
    channels: int
    inner: int
    batch: int

    @property
    def channel_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.axes)


def channel_axes(axis: object, rank: int) -> tuple[int, ...]:
    given = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not all(isinstance(a, numbers.Integral) and not isinstance(a, bool) for a in given):
        raise BadTypeError(f"axis is {axis!r}; use an integer, or a tuple of adjacent ones")
    if not all(-rank <= a < rank for a in given):
        advice = f"use {-rank} to {rank - 1}" if rank else "x needs at least one"
        raise BadValueError(f"axis is {axis!r}, but x has {rank} dimensions; {advice}")
    axes = tuple(int(a) % rank for a in given)
    if not axes or axes != tuple(range(axes[0], axes[0] + len(axes))):
        raise BadValueError(f"axis is {axis!r}; use adjacent axes in rising order, like (1, 2, 3)")
    return axes


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    """Return the strides of an array without gaps whose axes lie in this order, outermost first."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def _memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    # A broadcast axis has no place in memory, so it keeps its own. Of two axes with one stride,
    # the one of size 1 is inside the other, as it is in a dense array.
    placed = [axis for axis, stride in enumerate(strides) if stride]
    ranked = iter(sorted(placed, key=lambda axis: (-abs(strides[axis]), shape[axis] == 1)))
    return [next(ranked) if stride else axis for axis, stride in enumerate(strides)]


def collapse(
    shape: tuple[int, ...], strides: tuple[int, ...], axes: tuple[int, ...], by_sample: bool = False
) -> Layout:
    """Return the layout that a kernel works on. `by_sample` keeps each sample's values together."""
    result_order = order = _memory_order(shape, strides)
    if by_sample:
        order = [0, *(axis for axis in order if axis)]
    not_of_size_one = [axis for axis in order if shape[axis] != 1]
    places = [place for place, axis in enumerate(not_of_size_one) if axis in axes]
    if places and places[-1] - places[0] >= len(places):
        # Another axis lies between the channel axes in memory. Only a copy can join them.
        order = list(range(len(shape)))
    first = order.index(next((a for a in order if a in axes and shape[a] != 1), axes[0]))
    outer = math.prod(shape[axis] for axis in order[:first] if axis not in axes)
    inner = math.prod(shape[axis] for axis in order[first:] if axis not in axes)
    channel_shape = [shape[axis] for axis in axes]
    channel_order = [axis - axes[0] for axis in order if axis in axes]
    return Layout(
        shape,
        axes,
        dense_strides(shape, order),
        dense_strides(shape, result_order),
        dense_strides(channel_shape, channel_order),
        outer,
        math.prod(channel_shape),
        inner,
        shape[order[0]] if first and order[0] not in axes else 1,
    )
