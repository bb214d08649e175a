"""What this process may use: its processors and memory, and its state after a fork."""

import functools
import math
import os
import platform
import threading
from pathlib import Path

_PF_FORKNOEXEC = 0x40


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


@functools.cache
def default_threads() -> int:
    """The processors that this process may run on, capped by its quota and `OMP_NUM_THREADS`."""
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    quota = _read("/sys/fs/cgroup/cpu.max").split()
    if len(quota) == 2 and quota[0].isdecimal():
        limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    openmp = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if openmp.isdecimal():
        limits.append(int(openmp))
    return max(min(limits), 1)


@functools.cache
def processor() -> str:
    """Enough about the CPU to tell machines apart that share a home folder."""
    first = _read("/proc/cpuinfo").partition("\n\n")[0]
    fields = {
        k.strip(): v.strip() for k, _, v in (line.partition(":") for line in first.splitlines())
    }
    model = "/".join(fields[key] for key in ("cpu family", "model", "CPU part") if key in fields)
    name = fields.get("model name") or platform.processor()
    return f"{name} ({platform.machine()} {model}, {os.cpu_count()} CPUs)".strip()


def free_memory() -> int | None:
    """Bytes that could be used without swapping, or None where the system does not say."""
    limits = [
        int(line.split()[1]) << 10
        for line in _read("/proc/meminfo").splitlines()
        if line.startswith("MemAvailable:")
    ]
    if (container := _read("/sys/fs/cgroup/memory.max").strip()).isdecimal():
        limits.append(int(container))
    return min(limits, default=None)


def loaded_libraries() -> list[Path]:
    files = (line.split(maxsplit=5)[5:] for line in _read("/proc/self/maps").splitlines())
    return [Path(name) for name in dict.fromkeys(name for found in files for name in found)]


def _inherited_openmp() -> bool:
    """Whether a fork that came before `import bnorm` may have left a dead OpenMP team here."""
    fields = _read("/proc/self/stat").rpartition(")")[2].split()
    is_fork = len(fields) > 6 and bool(int(fields[6]) & _PF_FORKNOEXEC)
    return is_fork and any("omp" in path.name for path in loaded_libraries())


# A forked child has the parent's record of its OpenMP threads and none of the threads, so its
# next parallel region waits for ever.
openmp_is_safe = not _inherited_openmp()


class Lock:
    """A re-entrant lock that a forked child finds open, whoever held it in the parent."""

    def __init__(self) -> None:
        self._open()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._open)

    def _open(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()


def _after_fork() -> None:
    global openmp_is_safe
    openmp_is_safe = False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
