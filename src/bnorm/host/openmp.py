"""Find the OpenMP runtime that this process has loaded, which is PyTorch's if it has one."""

import contextlib
import ctypes
import os
import sys
from typing import Any

_ON_WINDOWS = ("libiomp5md.dll", "libomp140.x86_64.dll", "libomp.dll", "vcomp140.dll")
SYSTEM = "libgomp.so.1"


def loaded_on_windows() -> list[ctypes.CDLL]:
    """There a look-up does not reach a library's dependencies, so each name is tried."""
    windows: Any = ctypes
    handle_of = windows.windll.kernel32["GetModuleHandleW"]
    handle_of.restype, handle_of.argtypes = ctypes.c_void_p, (ctypes.c_wchar_p,)
    return [ctypes.CDLL(name, handle=at) for name in _ON_WINDOWS if (at := handle_of(name))]


def loaded() -> Any:
    """Return a library through which the runtime's functions can be looked up, or None."""
    if sys.platform == "win32":
        return next(iter(loaded_on_windows()), None)
    # A look-up through PyTorch's library finds the OpenMP that it uses, whatever its file name.
    torch = getattr(sys.modules.get("torch._C"), "__file__", None)
    for name in filter(None, (torch, SYSTEM)):
        with contextlib.suppress(OSError):
            if hasattr(library := ctypes.CDLL(name, os.RTLD_NOLOAD), "omp_get_num_procs"):
                return library
    return None
