"""How much stack a thread has."""

import ctypes
import os
import re
import sys
import threading

from bnorm.errors import UnsupportedError

# A kernel keeps up to 110 kB of tables on its stack.
FOR_KERNELS = 128 << 10
_UNKNOWN = sys.maxsize


def _of_this_thread() -> int:
    if sys.platform != "linux":
        return _UNKNOWN
    libc, size = ctypes.CDLL(None), ctypes.c_size_t()
    attributes = ctypes.create_string_buffer(256)
    if libc.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes):
        return _UNKNOWN
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    libc.pthread_attr_destroy(attributes)
    return size.value


class _Stack(threading.local):
    def __init__(self) -> None:
        self.size = _of_this_thread()
        self.is_small = self.size < FOR_KERNELS


this = _Stack()


def refuse() -> None:
    raise UnsupportedError(
        f"this thread has a stack of {this.size >> 10} kB, and bnorm needs {FOR_KERNELS >> 10}; "
        "raise threading.stack_size()"
    )


def of_openmp_threads() -> int:
    text = os.environ.get("OMP_STACKSIZE") or os.environ.get("GOMP_STACKSIZE", "")
    match = re.fullmatch(r"\s*(\d{1,18})\s*([bkmg]?)\s*", text.lower())
    return int(match[1]) << 10 * "bkmg".index(match[2] or "k") if match else _UNKNOWN
