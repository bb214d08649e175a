"""Run one C function on several threads.

OpenMP comes first because PyTorch's threads are OpenMP's: between its operators they spin, and
would take the processors from any other pool. A pool of Python threads serves where there is no
OpenMP, and after a fork.
"""

import ctypes
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from bnorm.host import process, stacks

Function = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


def yield_address() -> int:
    """A C function that lets another thread have this processor."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def _openmp() -> Callable[[Any, bytes, int, int], None] | None:
    if stacks.of_openmp_threads() < stacks.FOR_KERNELS:
        return None
    # A look-up through PyTorch's library finds the OpenMP that it uses, whatever its file name.
    torch = getattr(sys.modules.get("torch._C"), "__file__", None)
    for name in filter(None, (torch, "libgomp.so.1")):
        try:
            parallel = ctypes.CDLL(name).GOMP_parallel
        except (OSError, AttributeError):
            continue
        parallel.argtypes = (Function, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint)
        parallel.restype = None
        return parallel
    return None


class _Pool:
    """Daemon threads. Unlike an executor's, they still work while Python is shutting down."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._work: queue.SimpleQueue[tuple[Future[None], Any, bytes]] = queue.SimpleQueue()
        self._size = 0

    def _serve(self) -> None:
        while True:
            future, function, job = self._work.get()
            if future.set_running_or_notify_cancel():
                if not stacks.this.is_small:  # the others take its share
                    function(job)
                future.set_result(None)

    def run(self, function: Any, job: bytes, threads: int) -> None:
        while self._size < threads - 1:
            try:
                threading.Thread(target=self._serve, name="bnorm", daemon=True).start()
            except RuntimeError:  # no more threads to be had; fewer will do
                break
            self._size += 1
        helpers: list[Future[None]] = [Future() for _ in range(min(threads - 1, self._size))]
        try:
            for future in helpers:
                self._work.put((future, function, job))
            function(job)
        finally:
            # The job points into the caller's arrays, so no helper may outlast this call.
            interrupt = None
            for future in helpers:
                while not (future.cancel() or future.done()):
                    try:
                        future.result()
                    except BaseException as error:
                        interrupt = error
            if interrupt:
                raise interrupt


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)


def kind() -> str:
    return "OpenMP" if process.openmp_is_safe and _openmp() else "Python threads"


def runner(function: Any, threads: int) -> Callable[[bytes], None]:
    """Return a function that runs one job on a team of so many threads."""
    parallel = _openmp()

    def run(job: bytes) -> None:
        if parallel and process.openmp_is_safe:  # A fork may come at any time.
            parallel(function, job, threads, 0)
        else:
            _pool.run(function, job, threads)

    return run
