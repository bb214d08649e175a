"""The processor that kernels are compiled for."""

import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

# For systems that do not publish their cache sizes: a modest desktop processor.
_ASSUMED_CACHES = {2: (1 << 20, 1), 3: (16 << 20, 16)}
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_NOTABLE = ("sse2", "avx", "avx2", "fma", "f16c", "avx512f", "avx512bw", "neon", "sve")


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def notable_features(self) -> list[str]:
        return [feature for feature in _NOTABLE if self.has(feature)]

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def converts_float16(self) -> bool:
        return self.has("f16c") or self.is_arm


@functools.cache
def target() -> Target:
    """Return the host, unless Numba's variables name another processor."""
    import llvmlite.binding as llvm

    cpu = os.environ.get("NUMBA_CPU_NAME")
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if cpu == "generic" else None)
    if features is None:
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot list them on every system
            features = ""
    return Target(llvm.get_process_triple(), cpu or llvm.get_host_cpu_name(), features)


class Cache(NamedTuple):
    nbytes: int
    sharers: int  # the processors that share one


@functools.cache
def caches() -> dict[int, Cache]:
    """Return each level of cache beyond the first, as the first core sees it."""
    found = {}
    for index in _CACHES.glob("index*"):
        try:
            level, size = int((index / "level").read_text()), (index / "size").read_text()
            sharers = int((index / "shared_cpu_map").read_text().replace(",", ""), 16).bit_count()
        except (OSError, ValueError):
            continue
        if level > 1 and (match := re.match(r"([1-9]\d*)([KM])", size)):
            found[level] = Cache(int(match[1]) << (10 if match[2] == "K" else 20), max(sharers, 1))
    return found or {level: Cache(*cache) for level, cache in _ASSUMED_CACHES.items()}


def core_cache() -> int:
    """Return the bytes of second-level cache that one thread has."""
    nbytes, sharers = caches()[min(caches())]
    return nbytes // sharers


@functools.cache
def last_cache(threads: int = 1) -> int:
    """Return the bytes of last-level cache that a team has. A large processor has several."""
    nbytes, sharers = caches()[max(caches())]
    return nbytes * -(-min(threads, os.cpu_count() or 1) // sharers)
