"""NumPy arrays."""

import math
import operator
from ctypes import addressof, c_char
from typing import Any

import numpy as np

from bnorm.arrays import reuse
from bnorm.arrays.base import Allocator, Array, Form, Info, Library
from bnorm.errors import BadTypeError

_SHORT_NAMES = {"f32": "float32", "f64": "float64", "f16": "float16", "bf16": "bfloat16"}
_SHORT_NAMES |= {"half": "float16", "single": "float32", "double": "float64"}
_CACHE_LINE = 64
# NumPy aligns to 16 bytes. Aligning to a line takes a second array, which pays from this size on.
_ALIGN_FROM = 1 << 16

signature = operator.attrgetter("shape", "strides", "dtype", "flags.aligned")
_first_byte = c_char.from_buffer


def dtype_named(name: str) -> np.dtype:
    if name.startswith(("bfloat", "float8", "float6_", "float4")):
        import ml_dtypes  # It is imported late, since that can take more than a second.

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


def dtype_name(dtype: Any) -> str:
    """Return the full name of a NumPy or PyTorch type, or of a short one such as "bf16"."""
    if isinstance(dtype, str) or type(dtype).__module__ == "torch":
        name = str(dtype).strip().lower().removeprefix("torch.")
        return _SHORT_NAMES.get(name.replace("fp", "f"), name)
    try:
        return str(np.dtype(dtype).name)
    except TypeError as error:
        raise BadTypeError(f"dtype is {dtype!r}; use a name such as 'float32'") from error


def address(array: Array) -> int:
    try:
        # The buffer protocol takes a fifth of the time of `array.ctypes`, which builds objects.
        return addressof(_first_byte(array))
    except (TypeError, ValueError):  # It takes only writable arrays in C order, and no bfloat16.
        return int(array.ctypes.data)


def describe(array: np.ndarray) -> Info:
    size = max(array.itemsize, 1)
    quirk = None
    if not array.dtype.isnative:
        quirk = "is byte-swapped"
    elif not array.flags.aligned or any(
        length > 1 and stride % size
        for length, stride in zip(array.shape, array.strides, strict=True)
    ):
        quirk = "is unaligned"
    strides = tuple(stride // size for stride in array.strides)
    return Info(array.shape, strides, array.dtype.name, "cpu", NUMPY, quirk=quirk)


def flatten(array: np.ndarray) -> np.ndarray:
    if array.ndim == 1:
        return array
    order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
    return array.transpose(order).reshape(-1)


def over_addresses(
    start: int, shape: tuple[int, ...], strides: tuple[int, ...], size: int
) -> np.ndarray:
    """Return a footprint for memory that NumPy does not own.

    Strides count values of `size` bytes.
    """

    class Interface:
        __array_interface__ = {  # noqa: RUF012
            "version": 3,
            "data": (start or size, True),
            "shape": shape,
            "strides": tuple(stride * size for stride in strides),
            "typestr": f"|V{size}",
        }

    return np.asarray(Interface())


def _new_buffer(size: int) -> np.ndarray:
    return np.empty(size + _CACHE_LINE, np.uint8)


def _is_private(buffer: np.ndarray, size: int) -> bool:
    """Whether the buffer is as it was made. A user can change it through a view's `.base`."""
    return (
        buffer.shape == (size + _CACHE_LINE,)
        and buffer.dtype == np.uint8
        and buffer.flags.writeable
    )


class _NumPy(Library):
    raw_address = address = staticmethod(address)

    def allocator(self, form: Form, device: str, like_x: bool = False) -> Allocator:
        shape, dtype = form.shape, dtype_named(form.dtype)
        strides = tuple(stride * dtype.itemsize for stride in form.strides)
        size = math.prod(shape) * dtype.itemsize
        if size == 0:
            return lambda x: np.empty(shape, dtype)
        if size < _ALIGN_FROM:
            return lambda x: np.ndarray(shape, dtype, None, 0, strides)

        def aligned(x: Array) -> np.ndarray:
            buffer = reuse.take(size, _new_buffer, _is_private)
            return np.ndarray(shape, dtype, buffer, -address(buffer) % _CACHE_LINE, strides)

        return aligned

    def block(self, rows: int, channels: int, device: str) -> Array:
        return np.empty((rows, channels))

    def flat(self, array: Array) -> Array:
        return flatten(array)

    def view(self, row: Array, form: Form) -> Array:
        strides = tuple(stride * row.itemsize for stride in form.strides)
        return np.lib.stride_tricks.as_strided(row, form.shape, strides, writeable=False)

    def adopt(self, array: np.ndarray, device: str = "cpu") -> Array:
        return array

    def to_numpy(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def footprint(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def copy(self, target: Array, source: Array) -> None:
        with np.errstate(all="ignore"):
            np.copyto(target, source, casting="unsafe")

    def is_writable(self, array: Array) -> bool:
        return bool(array.flags.writeable)


NUMPY = _NumPy()
