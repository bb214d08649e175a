"""What this process may use: its processors and memory, and its state after a fork."""

import functools
import math
import os
import platform
import threading
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from bnorm.host import openmp

_PF_FORKNOEXEC = 0x40
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def _own_groups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control group and of those above it, in both versions."""
    for line in _read(_OWN_GROUPS).splitlines():
        _, controllers, name = line.split(":", maxsplit=2)
        if not controllers or controller in controllers.split(","):
            own = PurePosixPath(name.lstrip("/"))
            yield from (_GROUPS / controllers / group for group in (own, *own.parents))


def _quotas() -> Iterator[int]:
    """Yield each limit on the processors' time, in whole processors."""
    for group in _own_groups("cpu"):
        files = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
        words = " ".join(_read(group / name) for name in files).split()
        if len(words) == 2 and all(map(str.isdecimal, words)):
            quota, period = map(int, words)
            yield math.ceil(quota / period)


def _processors() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    count = len(affinity(0)) if affinity else os.cpu_count() or 1
    # Under OMP_PROC_BIND, OpenMP pins this thread to one of its places as it loads.
    runtime = openmp.loaded()
    if hasattr(runtime, "omp_get_proc_bind") and runtime.omp_get_proc_bind():
        return max(count, runtime.omp_get_num_procs())
    return count


@functools.cache
def default_threads() -> int:
    """Count the processors that this process may use, within its quota and `OMP_NUM_THREADS`."""
    limits = [_processors(), *_quotas()]
    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if wanted.isdecimal():
        limits.append(int(wanted))
    return max(min(limits), 1)


@functools.cache
def processor() -> str:
    """Return enough about the CPU to tell machines apart that share a home folder."""
    first = _read("/proc/cpuinfo").partition("\n\n")[0]
    fields = {
        k.strip(): v.strip() for k, _, v in (line.partition(":") for line in first.splitlines())
    }
    model = "/".join(fields[key] for key in ("cpu family", "model", "CPU part") if key in fields)
    name = fields.get("model name") or platform.processor()
    return f"{name} ({platform.machine()} {model}, {os.cpu_count()} CPUs)".strip()


def free_memory() -> int | None:
    """Return bytes that could be used without swapping, or None where the system does not say."""
    limits = [
        int(line.split()[1]) << 10
        for line in _read("/proc/meminfo").splitlines()
        if line.startswith("MemAvailable:")
    ]
    for group in _own_groups("memory"):
        words = (_read(group / name).strip() for name in ("memory.max", "memory.limit_in_bytes"))
        limits += [int(word) for word in words if word.isdecimal()]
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
