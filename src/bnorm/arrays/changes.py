"""Notice that an array has changed between a forward and its backward.

PyTorch counts the writes to an ordinary tensor. Any other array is known by a sample of its values,
or by a checksum of them all where the sample says too little.
"""

import functools
import math
import sys
import zlib
from collections.abc import Callable

import numpy as np

from bnorm import arrays
from bnorm.arrays import sparse_arrays
from bnorm.arrays.base import Array

# A sample has one value in so many, within these bounds.
_ONE_IN, _FEWEST, _MOST = 2048, 16, 1024
# Up to so many bytes, a copy of the whole array is quicker than a sample.
_MOST_WHOLE = 16 << 10
# With fewer different values than this, as in one-hot data, another batch may have the same sample.
_FEWEST_DISTINCT = 5


@functools.lru_cache(maxsize=1024)
def _lattice(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Return slices that spread a sample over every dimension, and keep away from the borders."""
    wanted = min(max(math.prod(shape) // _ONE_IN, _FEWEST), _MOST)
    counts = [1] * len(shape)
    while growing := [axis for axis, size in enumerate(shape) if counts[axis] < size]:
        if math.prod(counts) >= wanted:
            break
        axis = min(growing, key=counts.__getitem__)
        counts[axis] = min(2 * counts[axis], shape[axis])
    steps = (max(size // count, 1) for size, count in zip(shape, counts, strict=True))
    return tuple(slice(step // 2, None, step) for step in steps)


class _OnDevice:
    """A sample that stays on its GPU until it is compared, so that forward does not wait."""

    def __init__(self, values: Array, to_numpy: Callable[[Array], np.ndarray]) -> None:
        self._values, self._to_numpy = values, to_numpy

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _OnDevice):
            return NotImplemented
        return self._to_numpy(self._values).tobytes() == self._to_numpy(other._values).tobytes()


def stamp(array: Array) -> object:
    """Return a value that differs from the array's earlier stamp if the array has changed."""
    if type(array) is np.ndarray:
        if array.nbytes <= _MOST_WHOLE:
            return array.tobytes("A")
        sample = array[_lattice(array.shape)].copy()
        some = sample.ravel()[:: sample.size // _FEWEST or 1].view(f"u{array.itemsize}")
        if len({*some.tolist()}) < _FEWEST_DISTINCT:
            return zlib.crc32(array.ravel("K").view(np.uint8).data)
        return sample.tobytes()
    if array is None:
        return None
    is_tensor = isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))
    if is_tensor and not array.is_inference():
        return array._version
    info = arrays.describe(array, "x")
    if info.sparse:
        return [stamp(part) for part in sparse_arrays.parts(array)]
    if info.library.is_capturing(info.device):  # Nothing may wait, and no value exists yet.
        return None
    if info.device == "cpu":
        return stamp(info.library.to_numpy(arrays.borrow(array)))
    values = arrays.borrow(array)[_lattice(info.shape)]
    return _OnDevice(
        values.clone() if hasattr(values, "clone") else values.copy(), info.library.to_numpy
    )


def has_changed(array: Array, earlier: object) -> bool:
    return earlier is not None and stamp(array) not in (earlier, None)
