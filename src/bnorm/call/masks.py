"""Check a mask, and copy it into x's order of memory. A later change to it then spoils nothing."""

import functools

from bnorm import arrays
from bnorm.arrays import Array
from bnorm.arrays.base import Allocator, Form
from bnorm.definition.description import Call
from bnorm.definition.layout import dense_strides
from bnorm.errors import BadShapeError, BadTypeError, BadValueError


def require(
    shape: tuple[int, ...],
    dtype: str,
    device: str,
    x_shape: tuple[int, ...],
    axes: tuple[int, ...],
    x_device: str,
) -> None:
    """Raise unless a mask of this shape, type and device fits x."""
    wanted = tuple(size for axis, size in enumerate(x_shape) if axis not in axes)
    if dtype != "bool":
        raise BadTypeError(f"mask has dtype {dtype}; use booleans, True where a position counts")
    if shape != wanted:
        raise BadShapeError(
            f"mask has shape {shape}; it must be {wanted}, which is x's without the channel axis"
        )
    if device != x_device:
        raise BadValueError(f"mask is on {device}; it must be on {x_device}, like x")


@functools.lru_cache(maxsize=256)
def _allocator(call: Call) -> Allocator:
    layout = call.layout
    others = [axis for axis in range(len(layout.shape)) if axis not in layout.axes]
    shape = tuple(layout.shape[axis] for axis in others)
    order = sorted(range(len(others)), key=lambda place: -layout.strides[others[place]])
    form = Form(shape, dense_strides(shape, order), "bool")
    return call.library.allocator(form, call.problem.device)


def own_copy(call: Call, mask: Array) -> Array:
    if mask is None:
        return None
    info, layout = arrays.describe(mask, "mask"), call.layout
    require(info.shape, info.dtype, info.device, layout.shape, layout.axes, call.problem.device)
    copy = _allocator(call)(None)
    call.library.copy(copy, arrays.convert(mask, info, call.library))
    return copy
