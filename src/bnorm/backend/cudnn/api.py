"""cuDNN's batch-normalization calls, by ctypes."""

import contextlib
import ctypes
import sys
import weakref
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_double, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from bnorm.backend import loader
from bnorm.backend.base import NotInstalledError
from bnorm.errors import Error

# The header's own names, so that a test can compare their values with it.
CONSTANTS = {
    "CUDNN_BATCHNORM_PER_ACTIVATION": 0,
    "CUDNN_BATCHNORM_SPATIAL": 1,
    "CUDNN_DATA_FLOAT": 0,
    "CUDNN_DATA_DOUBLE": 1,
    "CUDNN_DATA_HALF": 2,
    "CUDNN_TENSOR_NCHW": 0,
    "CUDNN_TENSOR_NHWC": 1,
    "CUDNN_STATUS_NOT_INITIALIZED": 1001,
    "CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED": 4003,
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED": 4004,
}
PER_ACTIVATION, SPATIAL, _FLOAT, _DOUBLE, _HALF, NCHW, NHWC, _NOT_INITIALIZED, *_NO_MEMORY = (
    CONSTANTS.values()
)
DTYPES = {"float32": _FLOAT, "float64": _DOUBLE, "float16": _HALF}

_P = c_void_p
SIGNATURES: dict[str, tuple[Any, tuple[Any, ...]]] = {
    "cudnnGetVersion": (c_size_t, ()),
    "cudnnGetErrorString": (c_char_p, (c_int,)),
    "cudnnCreate": (c_int, (_P,)),
    "cudnnSetStream": (c_int, (_P, _P)),
    "cudnnCreateTensorDescriptor": (c_int, (_P,)),
    "cudnnDestroyTensorDescriptor": (c_int, (_P,)),
    "cudnnSetTensor4dDescriptor": (c_int, (_P, *[c_int] * 6)),
    "cudnnDeriveBNTensorDescriptor": (c_int, (_P, _P, c_int)),
    "cudnnBatchNormalizationForwardInference": (c_int, (_P, c_int, *[_P] * 11, c_double)),
    "cudnnBatchNormalizationForwardTraining": (
        c_int,
        (_P, c_int, *[_P] * 9, c_double, _P, _P, c_double, _P, _P),
    ),
    "cudnnBatchNormalizationBackward": (c_int, (_P, c_int, *[_P] * 14, c_double, _P, _P)),
}

Version = tuple[int, int, int]


class Handle(c_void_p):
    """One of cuDNN's objects."""


def _version(number: int) -> Version:
    major, rest = divmod(number, 10_000 if number >= 90_000 else 1000)
    return major, *divmod(rest, 100)


class Binding:
    def __init__(self, dll: Any) -> None:
        self.dll = dll
        self._functions = {
            name: loader.declare(dll, name, *kinds) for name, kinds in SIGNATURES.items()
        }
        self.version = _version(self._functions["cudnnGetVersion"]())
        # A handle belongs to one device, and must not be used by two threads at once. None is ever
        # destroyed, since that waits for the device.
        self._idle: dict[str, list[Handle]] = {}

    def call(self, name: str, *arguments: object) -> None:
        if status := self._functions[name](*arguments):
            text: Any = self._functions["cudnnGetErrorString"](status)
            message = f"{name} returned {text.decode()}"
            if status in _NO_MEMORY:
                raise MemoryError(message)
            if status == _NOT_INITIALIZED:
                message += ": there is no NVIDIA driver, or it is too old for this cuDNN"
            raise Error(message)

    def _descriptor(self) -> Handle:
        self.call("cudnnCreateTensorDescriptor", byref(handle := Handle()))
        destroy = self._functions["cudnnDestroyTensorDescriptor"]
        weakref.finalize(handle, destroy, handle.value).atexit = False
        return handle

    @contextlib.contextmanager
    def handle(self, device: str, stream: int) -> Iterator[Handle]:
        """Lend a handle that no other thread has, on this stream. The device must be current."""
        idle = self._idle.setdefault(device, [])
        try:
            handle = idle.pop()
        except IndexError:
            self.call("cudnnCreate", byref(handle := Handle()))
        try:
            self.call("cudnnSetStream", handle, stream)
            yield handle
        finally:
            idle.append(handle)

    def descriptors(
        self, order: int, dtype: str, dims: tuple[int, ...], mode: int
    ) -> tuple[Handle, Handle]:
        """Return the descriptors of the tensors and of the per-channel arrays."""
        tensor, per_channel = self._descriptor(), self._descriptor()
        self.call("cudnnSetTensor4dDescriptor", tensor, order, DTYPES[dtype], *dims)
        self.call("cudnnDeriveBNTensorDescriptor", per_channel, tensor, mode)
        return tensor, per_channel


def load() -> Binding:
    """Bind the cuDNN that is in the process already, PyTorch's perhaps, or else the first found."""
    if sys.platform == "darwin":
        raise NotInstalledError("cuDNN is not installed; macOS has no CUDA")
    try:
        from cuda import pathfinder
    except ImportError:
        raise NotInstalledError(
            "cuda-pathfinder, which finds cuDNN, is not installed; install bnorm's cuda extra"
        ) from None
    try:
        path = Path(pathfinder.load_nvidia_dynamic_lib("cudnn").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        raise NotInstalledError(
            "cuDNN is not installed, or lacks cuBLAS; both come with a CUDA build of PyTorch"
        ) from None
    # cuDNN opens these parts itself on first use, and aborts the process if it cannot.
    for part in ("graph", "ops"):
        ctypes.CDLL(str(path.with_name(path.name.replace("cudnn", f"cudnn_{part}"))))
    return Binding(ctypes.CDLL(str(path)))
