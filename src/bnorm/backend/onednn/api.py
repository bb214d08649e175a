"""oneDNN 3's C interface, as far as batch normalization needs it."""

import contextlib
import ctypes
import os
import platform
import site
import sys
import weakref
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint, c_void_p
from pathlib import Path
from typing import Any

from bnorm import settings
from bnorm.backend import loader
from bnorm.backend.onednn import openmp
from bnorm.errors import Error

FORWARD_TRAINING, FORWARD_INFERENCE, BACKWARD = 64, 96, 128
USE_GLOBAL_STATS, USE_SCALE, USE_SHIFT, FUSE_RELU = 0x1, 0x2, 0x4, 0x8
DTYPES = {"float16": 1, "bfloat16": 2, "float32": 3, "float64": 7}
SRC, DST, MEAN, VARIANCE, SCALE, SHIFT, WORKSPACE, SCRATCHPAD = 1, 17, 49, 50, 51, 52, 64, 80
DIFF_SRC, DIFF_DST, DIFF_SCALE, DIFF_SHIFT = 129, 145, 255, 256
QUERY_KERNEL, QUERY_WORKSPACE, QUERY_SCRATCHPAD = 8, 135, 136
_CPU, _IN_ORDER, _USER_SCRATCHPAD, _MAX_RANK = 1, 1, 1, 12
_OUT_OF_MEMORY, _UNIMPLEMENTED = 1, 3
_RUNTIMES = {1: "sequential", 2: "OpenMP", 4: "TBB"}


class Argument(ctypes.Structure):
    _fields_ = (("id", c_int), ("memory", c_void_p))


class _Version(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("major", "minor", "patch")),
        ("hash", c_char_p),
        ("cpu_runtime", c_uint),
    )


_P, _DIMS = c_void_p, c_int64 * _MAX_RANK
_CALLS: dict[str, tuple[Any, ...]] = {
    "engine_create": (_P, c_int, c_size_t),
    "stream_create": (_P, _P, c_uint),
    "stream_wait": (_P,),
    "memory_desc_create_with_strides": (_P, c_int, _DIMS, c_int, _DIMS),
    "memory_create": (_P, _P, _P, _P),
    "memory_set_data_handle": (_P, _P),
    "primitive_attr_create": (_P,),
    "primitive_attr_set_scratchpad_mode": (_P, c_int),
    "batch_normalization_forward_primitive_desc_create": (
        _P,
        _P,
        c_int,
        _P,
        _P,
        c_float,
        c_uint,
        _P,
    ),
    "batch_normalization_backward_primitive_desc_create": (
        _P,
        _P,
        c_int,
        _P,
        _P,
        _P,
        c_float,
        c_uint,
        _P,
        _P,
    ),
    "primitive_desc_query": (_P, c_int, c_int, _P),
    "primitive_create": (_P, _P),
    "primitive_execute": (_P, _P, c_int, POINTER(Argument)),
}
_KINDS = (
    "engine",
    "stream",
    "memory_desc",
    "memory",
    "primitive_attr",
    "primitive_desc",
    "primitive",
)


class UnimplementedError(Error):
    """oneDNN has no kernel for the problem on this processor."""


class Handle(c_void_p):
    """One of oneDNN's objects. It is destroyed when Python lets go of it."""


class Binding:
    def __init__(self, path: Path | str) -> None:
        dll = ctypes.CDLL(str(path))
        version = loader.declare(dll, "dnnl_version", POINTER(_Version), ())().contents
        number = f"{version.major}.{version.minor}.{version.patch}"
        if version.major != 3:
            raise loader.LoadError(f"it is version {number}; bnorm needs the 3.x interface")
        if version.cpu_runtime not in _RUNTIMES:
            runtimes = ", ".join(_RUNTIMES.values())
            raise loader.LoadError(f"its CPU runtime is {version.cpu_runtime}, not {runtimes}")
        self.runtime = _RUNTIMES[version.cpu_runtime]
        self.version = f"oneDNN {number} ({self.runtime})"

        signatures = _CALLS | {f"{kind}_destroy": (_P,) for kind in _KINDS}
        self._functions = {
            name: loader.declare(dll, f"dnnl_{name}", c_int, arguments)
            for name, arguments in signatures.items()
        }
        self._query_desc = loader.declare(
            dll, "dnnl_primitive_desc_query_md", _P, (_P, c_int, c_int)
        )
        self._size = loader.declare(dll, "dnnl_memory_desc_get_size", c_size_t, (_P,))
        self.openmp = openmp.runtimes(dll) if self.runtime == "OpenMP" else []

        self.engine = self.create("engine", "engine_create", _CPU, 0)
        # With the library's own scratchpad, a primitive may run only on the thread that made it.
        self.attributes = self.create("primitive_attr", "primitive_attr_create")
        self.call("primitive_attr_set_scratchpad_mode", self.attributes, _USER_SCRATCHPAD)

    def call(self, name: str, *arguments: object) -> None:
        if status := self._functions[name](*arguments):
            kinds = {_OUT_OF_MEMORY: MemoryError, _UNIMPLEMENTED: UnimplementedError}
            raise kinds.get(status, Error)(f"dnnl_{name} returned status {status}")

    def create(self, kind: str, function: str, *arguments: object) -> Handle:
        handle = Handle()
        self.call(function, byref(handle), *arguments)
        weakref.finalize(handle, self._functions[f"{kind}_destroy"], handle.value).atexit = False
        return handle

    def stream(self) -> Handle:
        return self.create("stream", "stream_create", self.engine, _IN_ORDER)

    def describe(self, dims: Sequence[int], strides: Sequence[int], dtype: str) -> Handle:
        function = "memory_desc_create_with_strides"
        return self.create(
            "memory_desc", function, len(dims), _DIMS(*dims), DTYPES[dtype], _DIMS(*strides)
        )

    def kernel_name(self, descriptor: Handle) -> str:
        name = c_char_p()
        self.call("primitive_desc_query", descriptor, QUERY_KERNEL, 0, byref(name))
        return (name.value or b"").decode()

    def extra_memory(self, descriptor: Handle, query: int) -> tuple[int, int]:
        """Return the description of the workspace or the scratchpad, and its size in bytes."""
        description = self._query_desc(descriptor, query, 0)
        return description, self._size(description) if description else 0

    def threads(self, count: int) -> contextlib.AbstractContextManager[None]:
        return openmp.team_of(self.openmp, openmp.granted(self.openmp, count))


def _candidates() -> Iterator[Path | str]:
    names = {"darwin": ["libdnnl.3.dylib"], "win32": ["dnnl.dll"]}.get(sys.platform)
    names = names or ["libdnnl.so.3", "libdnnl.so"]
    if (named := settings.ONEDNN_LIBRARY) is not None:
        paths = [named / name for name in names] if named.is_dir() else [named]
        if not any(path.exists() for path in paths):
            raise loader.LoadError(f"BNORM_ONEDNN_LIBRARY is {named}, where there is no library")
        yield next(path for path in paths if path.exists())
        return
    # The makers' wheels and conda both install under the environment's prefix.
    prefixes = (sys.prefix, site.getuserbase(), os.environ.get("CONDA_PREFIX"), sys.base_prefix)
    folder = "Library/bin" if sys.platform == "win32" else "lib"
    yield from (Path(prefix, folder, names[0]) for prefix in prefixes if prefix)
    yield from names


def load() -> Binding:
    has_wheel = (sys.platform, platform.machine()) == ("linux", "x86_64")
    source = "bnorm's onednn extra" if has_wheel else "conda-forge's onednn"
    absent = f"oneDNN is not installed; install {source}, or set BNORM_ONEDNN_LIBRARY"
    return loader.first_usable(_candidates(), Binding, absent)
