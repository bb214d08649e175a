"""SciPy's sparse arrays and PyTorch's sparse tensors, read into one plain form."""

import sys
from typing import NamedTuple

import numpy as np

from bnorm.arrays.base import Array, Info, Library
from bnorm.arrays.numpy_arrays import NUMPY
from bnorm.errors import BadValueError


class Entries(NamedTuple):
    """The stored values, each position once, by their rising index in the C-ordered array."""

    positions: np.ndarray
    values: np.ndarray

    def dense(self, start: int, stop: int) -> np.ndarray:
        """Return the values from one position up to another, zeros included."""
        first, last = np.searchsorted(self.positions, (start, stop))
        result = np.zeros(stop - start, self.values.dtype)
        result[self.positions[first:last] - start] = self.values[first:last]
        return result


def is_scipy(kind: type) -> bool:
    module = sys.modules.get("scipy.sparse")
    return module is not None and issubclass(kind, (module.sparray, module.spmatrix))


def describe_scipy(array: Array) -> Info:
    strides = (0,) * len(array.shape)
    return Info(tuple(map(int, array.shape)), strides, array.dtype.name, "cpu", NUMPY, sparse=True)


def parts(array: Array) -> list[Array]:
    """Return the dense arrays that a sparse one is made of, or would be as coordinates."""
    if not is_scipy(type(array)):
        coo = array.to_sparse_coo()
        return [coo._indices(), coo._values()]
    if hasattr(array, "indptr"):
        return [array.data, array.indices, array.indptr]
    coo = array.tocoo()
    return [coo.data, *coo.coords]


def _coordinates(array: Array, library: Library) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    if library is NUMPY:
        coo = array.tocoo()
        return coo.coords, coo.data
    coo = array.detach().to_sparse_coo().coalesce()
    coordinates, values = tuple(library.to_numpy(coo.indices())), library.to_numpy(coo.values())
    # A hybrid tensor stores a dense block at each position.
    grids: tuple[np.ndarray, ...] = np.indices(values.shape, sparse=True)
    entry, *within = grids
    return (*(axis[entry] for axis in coordinates), *within), values


def entries(array: Array, library: Library) -> Entries:
    """Read the array without changing it. Values stored at one position add up."""
    shape = tuple(array.shape)
    try:
        coordinates, values = _coordinates(array, library)
        if not values.size:
            return Entries(np.empty(0, np.intp), values.reshape(-1))
        positions = np.asarray(np.ravel_multi_index(coordinates, shape)).reshape(-1)
    except ValueError as error:
        raise BadValueError(f"a sparse array of shape {shape} is malformed: {error}") from error
    values = values.reshape(-1)
    if (positions[1:] > positions[:-1]).all():
        return Entries(positions, values)
    order = np.argsort(positions, kind="stable")
    positions, values = positions[order], values[order]
    is_first = np.concatenate(([True], positions[1:] != positions[:-1]))
    # Duplicates are added one by one and in the array's own type, as `toarray` adds them.
    summed = np.zeros(np.count_nonzero(is_first), values.dtype)
    np.add.at(summed, np.cumsum(is_first) - 1, values)
    return Entries(positions[is_first], summed)
