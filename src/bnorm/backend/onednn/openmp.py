"""How many threads oneDNN may count on.

It divides its work, and sizes its barriers, for the threads that it asks OpenMP for. If it gets
fewer, part of the result stays unwritten or it waits for ever.
"""

import contextlib
import ctypes
import sys
from collections.abc import Iterator

from bnorm.backend import loader
from bnorm.host import openmp, process


def runtimes(dnnl: ctypes.CDLL) -> list[ctypes.CDLL]:
    """Return the OpenMP that the library is linked to, or on Windows each one that it may be."""
    if sys.platform == "win32":
        found = openmp.loaded_on_windows()
    else:
        found = [dnnl] if hasattr(dnnl, "omp_get_max_threads") else []
    if not found:
        raise loader.LoadError("its OpenMP cannot be found")
    return found


def granted(runtimes: list[ctypes.CDLL], wanted: int) -> int:
    """Return the size of the team that a parallel region would get from this thread."""
    for omp in runtimes:
        if omp.omp_in_parallel() or not process.openmp_is_safe:
            return 1
        if hasattr(omp, "omp_get_thread_limit"):  # OpenMP 2 has neither limit
            wanted = min(wanted, omp.omp_get_thread_limit())
            wanted = wanted if omp.omp_get_max_active_levels() else 1
    return wanted


@contextlib.contextmanager
def team_of(runtimes: list[ctypes.CDLL], count: int) -> Iterator[None]:
    """These settings belong to the calling thread and are PyTorch's too, so they are put back."""
    before = [(omp.omp_get_max_threads(), omp.omp_get_dynamic()) for omp in runtimes]
    try:
        for omp in runtimes:
            omp.omp_set_num_threads(count)
            omp.omp_set_dynamic(0)
        yield
    finally:
        for omp, (threads, dynamic) in zip(runtimes, before, strict=True):
            omp.omp_set_num_threads(threads)
            omp.omp_set_dynamic(dynamic)
