"""Recognise an argument as an array, describe it, and borrow a view of it."""

import importlib
import importlib.util
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from operator import call
from typing import Any

import numpy as np

from bnorm.arrays import numpy_arrays, sparse_arrays
from bnorm.arrays.base import Array, Guard, Info, Library
from bnorm.arrays.numpy_arrays import NUMPY
from bnorm.errors import BadTypeError

_DLPACK_HOST = (1, 3)  # ordinary memory, and pinned memory


def _module_for(kind: type) -> Any:
    """Return the module for PyTorch's or CuPy's arrays. Neither library is imported just to ask."""
    for library, base, module in (
        ("torch", "Tensor", "torch_tensors"),
        ("cupy", "ndarray", "cupy_arrays"),
    ):
        if issubclass(kind, getattr(sys.modules.get(library), base, ())):
            return importlib.import_module(f"bnorm.arrays.{module}")
    return None


def _borrow_from_gpu(array: Array, name: str) -> Array:
    if sys.modules.get("cupy") or ("torch" not in sys.modules and importlib.util.find_spec("cupy")):
        return importlib.import_module("bnorm.arrays.cupy_arrays").CUPY.borrow(array)
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch")  # Under BNORM_ENABLE, that imports the module below.
        return importlib.import_module("bnorm.arrays.torch_tensors").TORCH.borrow(array)
    raise BadTypeError(f"{name} is on a GPU; install PyTorch or CuPy, to allocate the results")


def borrow(array: Array, name: str = "an argument") -> Array:
    """Return the array itself if it is of a library that bnorm knows, otherwise a view that is."""
    kind = type(array)
    if kind is np.ndarray or _module_for(kind) or sparse_arrays.is_scipy(kind):
        return array
    if isinstance(array, np.ndarray):
        if hasattr(array, "mask"):
            raise BadTypeError(f"{name} is a masked array, whose mask would be ignored; fill it")
        return np.asarray(array)
    if not hasattr(array, "__dlpack__"):
        if hasattr(array, "__cuda_array_interface__"):
            return _borrow_from_gpu(array, name)
        raise BadTypeError(
            f"{name} is of type {kind.__name__}; pass a NumPy array (see numpy.asarray), "
            "a PyTorch tensor, a SciPy sparse array or a DLPack array"
        )
    try:
        device_type, _ = array.__dlpack_device__()
    except Exception as error:  # JAX's tracers raise several kinds.
        raise BadTypeError(
            f"{name} is a {kind.__name__}, which has no values to read. bnorm cannot be traced, "
            "as by jax.jit or jax.grad; call it on concrete arrays, or through jax.pure_callback"
        ) from error
    if device_type not in _DLPACK_HOST:
        return _borrow_from_gpu(array, name)
    try:
        return np.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError) as error:
        # NumPy's DLPack has no bfloat16, but the libraries that do hand it over this way.
        if hasattr(array, "__array__"):
            return np.asarray(array)
        raise BadTypeError(f"{name} cannot be read through DLPack: {error}") from error


def describe(array: Array, name: str) -> Info:
    if isinstance(array, Info):
        return array
    view = borrow(array, name)
    if type(view) is np.ndarray:
        info = numpy_arrays.describe(view)
    elif module := _module_for(type(view)):
        info = module.describe(view, name)
    else:
        info = sparse_arrays.describe_scipy(view)
    return info._replace(borrowed=view is not array)


def convert(array: Array, source: Info, library: Library) -> Array:
    """Return the array as a dense one of `library`'s, and as a view if possible."""
    array = borrow(array) if source.borrowed else array
    if source.sparse:
        entries = sparse_arrays.entries(array, source.library)
        dense = entries.dense(0, math.prod(source.shape)).reshape(source.shape)
        return library.adopt(dense, source.device)
    if source.library is library:
        return array
    if source.device != "cpu":
        return library.borrow(array.detach() if hasattr(array, "detach") else array)
    return library.adopt(source.library.to_numpy(array))


def nbytes(value: Array) -> int:
    """Return the memory of an array, dense or sparse, or of all those in a list or tuple."""
    if value is None or isinstance(value, list | tuple):
        return sum(map(nbytes, value or ()))
    info = describe(value, "an array")
    if not info.sparse:
        return int(borrow(value).nbytes)
    return sum(map(nbytes, sparse_arrays.parts(value)))


class _Signers(dict[type, Callable[[Array], Hashable]]):
    def __missing__(self, kind: type) -> Callable[[Array], Hashable]:
        if (module := _module_for(kind)) and kind in module.PLAIN:
            return self.setdefault(kind, module.signature)
        return lambda array: describe(array, "an argument")


# For each type of array, a quick function that gives its signature. Arrays with equal signatures
# have equal descriptions.
_SIGNERS = _Signers({np.ndarray: numpy_arrays.signature})


def guard(arrays: Sequence[Array]) -> Guard | None:
    """Return a test that other arrays of the same classes are like these, the first of which is x.

    It also covers the settings of x's library. It is None while a CUDA graph is captured, since
    the checks and the tuning that a call needs are put off until afterwards.
    """
    x = describe(arrays[0], "x")
    if x.library.is_capturing(x.device):
        return None
    ask = x.library.conditions(x.device)
    signers = [_SIGNERS[type(array)] for array in arrays]
    answer, signatures = ask(), [*map(call, signers, arrays)]
    return x.library.guard(arrays, ask) or (
        lambda *others: [*map(call, signers, others)] == signatures and ask() == answer
    )


__all__ = [
    "NUMPY",
    "Array",
    "Guard",
    "Info",
    "Library",
    "borrow",
    "convert",
    "describe",
    "guard",
    "nbytes",
]
