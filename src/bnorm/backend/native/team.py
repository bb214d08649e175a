"""Run one C function on several threads.

OpenMP comes first because PyTorch's threads are OpenMP's: between its operators they spin, and
would take the processors from any other pool. A pool of Python threads serves where there is no
OpenMP, and after a fork.
"""

import contextlib
import ctypes
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from bnorm.backend.base import Launch
from bnorm.host import openmp, process, stacks

Function = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
# It is called as fork(function, job, threads, 0), and returns when every thread has.
Fork = Callable[[Any, bytes, int, int], None]

# It is given the job's `thread_number`, and returns a function from addresses to a job.
Packer = Callable[[int], Callable[..., bytes]]


class _Runtime(NamedTuple):
    fork: Fork
    thread_number: int  # The address of `omp_get_thread_num`.
    fork_at: int = 0  # The address of `fork`, if that is a C function.


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache
def rest_address() -> int:
    """Return the address of a C function that gives up the processor for some microseconds."""
    if sys.platform == "win32":  # Its shortest sleep is a millisecond or more.
        return address_of(ctypes.windll.kernel32.SwitchToThread)
    return address_of(ctypes.CDLL(None).usleep)


def _microsoft_fork(runtime: Any) -> Fork:
    """PyTorch for Windows has Intel's runtime, with the entry points of Microsoft's compiler."""
    set_threads, fork = runtime["_vcomp_set_num_threads"], runtime["_vcomp_fork"]
    fork.argtypes, fork.restype = (ctypes.c_int, ctypes.c_int, Function, ctypes.c_char_p), None

    def run(function: Any, job: bytes, threads: int, flags: int) -> None:
        set_threads(threads)  # This holds for the next fork alone.
        fork(1, 1, function, job)  # The team does run, and `function` takes one argument.

    return run


@functools.cache
def _runtime(has_torch: bool) -> _Runtime | None:
    """PyTorch may bring the only OpenMP, so the search is made again once it has been imported."""
    if stacks.of_openmp_threads() < stacks.FOR_KERNELS:
        return None
    runtime = openmp.loaded()
    if runtime is None:
        with contextlib.suppress(OSError):
            runtime = ctypes.CDLL(openmp.SYSTEM)
    fork_at = 0
    if hasattr(runtime, "GOMP_parallel"):
        fork = runtime.GOMP_parallel
        fork_at = address_of(fork)
        fork.argtypes = (Function, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint)
        fork.restype = None
    elif hasattr(runtime, "_vcomp_fork"):
        fork = _microsoft_fork(runtime)
    else:
        return None
    return _Runtime(fork, address_of(runtime.omp_get_thread_num), fork_at)


def _openmp() -> _Runtime | None:
    return _runtime("torch._C" in sys.modules)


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


def launch_of(function: Any, packer: Packer, threads: int, scratch: int) -> Launch | None:
    """Describe a job for machine code to run, unless that would take Python's threads."""
    runtime = _openmp() if threads > 1 and process.openmp_is_safe else None
    if threads > 1 and not (runtime and runtime.fork_at):
        return None
    fork, thread_number = (runtime.fork_at, runtime.thread_number) if runtime else (0, 0)
    return Launch(address_of(function), fork, threads, scratch, packer(thread_number)())


def runner(function: Any, packer: Packer, threads: int) -> Callable[..., None]:
    """Return a function that makes a job of its arguments, and runs it on so many threads."""
    pack = packer(0)
    if threads == 1:
        return lambda *addresses: function(pack(*addresses))
    runtime = _openmp()
    numbered = packer(runtime.thread_number) if runtime else pack

    def run(*addresses: int) -> None:
        # The process may fork, or import PyTorch, at any time.
        if process.openmp_is_safe and (found := runtime or _openmp()):
            found.fork(function, numbered(*addresses), threads, 0)
        else:
            _pool.run(function, pack(*addresses), threads)

    return run
