"""The processor that kernels are compiled for."""

import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

# For systems that do not publish their cache sizes: a modest desktop processor.
_ASSUMED_CACHES = {2: 1 << 20, 3: 16 << 20}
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
    def converts_float16(self) -> bool:
        return self.has("f16c") or self.triple.startswith(("aarch64", "arm64"))


@functools.cache
def target() -> Target:
    """The host, unless Numba's variables name another processor."""
    import llvmlite.binding as llvm

    cpu = os.environ.get("NUMBA_CPU_NAME")
    features = os.environ.get("NUMBA_CPU_FEATURES", "" if cpu == "generic" else None)
    if features is None:
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot list them on every system
            features = ""
    return Target(llvm.get_process_triple(), cpu or llvm.get_host_cpu_name(), features)


@functools.cache
def cache_sizes() -> dict[int, int]:
    """Bytes of cache at each level, as the first core sees them."""
    sizes = {}
    for index in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            level, size = int((index / "level").read_text()), (index / "size").read_text()
        except (OSError, ValueError):
            continue
        if level > 1 and (match := re.match(r"([1-9]\d*)([KM])", size)):
            sizes[level] = int(match[1]) << (10 if match[2] == "K" else 20)
    return sizes or _ASSUMED_CACHES


def last_cache() -> int:
    sizes = cache_sizes()
    return sizes[max(sizes)]
