"""CuPy arrays. This module is imported when the first one is seen."""

from collections.abc import Hashable
from typing import Any

import cupy
import numpy as np

from bnorm.arrays import numpy_arrays
from bnorm.arrays.base import Allocator, Array, Form, Info, Library

PLAIN = (cupy.ndarray,)


def signature(array: Array) -> Hashable:
    return array.shape, array.strides, array.dtype, array.device.id, array.data.ptr % array.itemsize


def describe(array: Array, name: str) -> Info:
    size = array.itemsize
    is_aligned = not any(bytes_ % size for bytes_ in (array.data.ptr, *array.strides))
    strides = tuple(stride // size for stride in array.strides)
    quirk = None if is_aligned else "is unaligned"
    return Info(
        array.shape, strides, array.dtype.name, f"cuda:{array.device.id}", CUPY, quirk=quirk
    )


def _index(device: str) -> int:
    return int(device.partition(":")[2] or 0)


def _shaped(flat: Array, form: Form) -> Array:
    order = sorted(range(len(form.shape)), key=lambda axis: -form.strides[axis])
    return flat.reshape([form.shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


class _CuPy(Library):
    raw_address = staticmethod(lambda array: array.data.ptr)

    def allocator(self, form: Form, device: str, like_x: bool = False) -> Allocator:
        size, dtype = int(np.prod(form.shape)), numpy_arrays.dtype_named(form.dtype)

        def allocate(x: Array) -> Array:
            with self.on_device(device):
                return _shaped(cupy.empty(size, dtype), form)

        return allocate

    def block(self, rows: int, channels: int, device: str) -> Array:
        with self.on_device(device):
            return cupy.empty((rows, channels), np.float64)

    def flat(self, array: Array) -> Array:
        return numpy_arrays.flatten(array)

    def view(self, row: Array, form: Form) -> Array:
        with row.device:
            return _shaped(row.copy(), form)

    def adopt(self, array: np.ndarray, device: str = "cuda") -> Array:
        with self.on_device(device):
            return cupy.asarray(array)

    def borrow(self, array: Array) -> Array:
        return cupy.from_dlpack(array) if hasattr(array, "__dlpack__") else cupy.asarray(array)

    def to_numpy(self, array: Array) -> np.ndarray:
        return cupy.asnumpy(array, order="A")

    def footprint(self, array: Array) -> np.ndarray:
        strides = describe(array, "an array").strides
        return numpy_arrays.over_addresses(array.data.ptr, array.shape, strides, array.itemsize)

    def copy(self, target: Array, source: Array) -> None:
        with target.device:
            target[...] = source

    def is_writable(self, array: Array) -> bool:
        return True

    def on_device(self, device: str) -> Any:
        return cupy.cuda.Device(_index(device))

    def stream(self, device: str) -> int:
        return int(cupy.cuda.get_current_stream(_index(device)).ptr)

    def is_capturing(self, device: str) -> bool:
        stream = cupy.cuda.get_current_stream(_index(device))
        return bool(stream.ptr and stream.is_capturing())  # the default stream never is

    def hardware(self, device: str) -> str:
        return str(cupy.cuda.runtime.getDeviceProperties(_index(device))["name"].decode())

    def synchronize(self, device: str) -> None:
        self.on_device(device).synchronize()


CUPY = _CuPy()
