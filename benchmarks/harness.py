"""What the benchmarks share: the allocator, the order of turns, and the record of the machine."""

import os
import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata

from bnorm.backend.native import processor
from bnorm.host import process

WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
ALLOCATORS = {"default": {}, "warm": WARM_ALLOCATOR}
# OpenMP's idle threads spin for a few milliseconds after a parallel region.
_QUIET_SECONDS = 0.01
_SAMPLE_SECONDS = 0.02


def restart_with(variables: Mapping[str, str]) -> None:
    """glibc reads its settings when a process starts, so start again with them."""
    if any(os.environ.get(name) != value for name, value in variables.items()):
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **variables})


def rounds_of(
    sides: Mapping[str, Callable[[], object]], rounds: int, warm: bool = True
) -> dict[str, list[float]]:
    """Seconds a call, for each round. Each round takes the sides in a new order.

    Before a side is timed, the last one's threads are left to fall asleep, and one untimed call
    wakes its own and brings its data into the cache. A long side can do without that (`warm`).
    """
    samples: dict[str, list[float]] = {name: [] for name in sides}
    order = random.Random(0)
    for _ in range(rounds):
        for name in order.sample(list(sides), len(sides)):
            time.sleep(_QUIET_SECONDS)
            if warm:
                sides[name]()
            times, end = [], time.perf_counter() + _SAMPLE_SECONDS
            while (start := time.perf_counter()) < end or not times:
                sides[name]()
                times.append(time.perf_counter() - start)
            samples[name].append(statistics.median(times))
    return samples


def medians(sides: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in rounds_of(sides, rounds).items()}


def speedup(theirs: Sequence[float], ours: Sequence[float]) -> float:
    """A shared machine's speed drifts, so the sides are compared within each round."""
    return statistics.median(a / b for a, b in zip(theirs, ours, strict=True))


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def machine(*packages: str) -> dict[str, object]:
    return {
        "cpu": process.processor(),
        "features": processor.target().notable_features,
        "caches": {level: cache.nbytes for level, cache in processor.caches().items()},
        "threads": process.default_threads(),
        "versions": {name: metadata.version(name) for name in ("bnorm", "numba", *packages)},
    }
