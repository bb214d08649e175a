"""What the benchmarks share: the allocator, the order of turns, and the record of the machine."""

import argparse
import contextlib
import functools
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib import metadata
from subprocess import PIPE
from typing import Any, TypeVar

from bnorm.backend.native import processor
from bnorm.host import process

Value = TypeVar("Value")

# The tests run each script so, with small data and one round. Its figures then mean nothing.
TINY = "--tiny" in sys.argv
WARM_ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
ALLOCATORS = {"warm": WARM_ALLOCATOR} if TINY else {"default": {}, "warm": WARM_ALLOCATOR}
# OpenMP's idle threads spin for a few milliseconds after a parallel region.
_QUIET_SECONDS, _SAMPLE_SECONDS = (0, 0) if TINY else (0.01, 0.02)


def restart_with(variables: Mapping[str, str]) -> None:
    """glibc reads its settings when a process starts, so start again with them."""
    if not TINY and any(os.environ.get(name) != value for name, value in variables.items()):
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **variables})


def parser(description: str | None, rounds: int) -> argparse.ArgumentParser:
    """Return a parser with the arguments that every benchmark takes."""
    found = argparse.ArgumentParser(description=description)
    found.add_argument("--rounds", type=int, default=1 if TINY else rounds)
    found.add_argument("--tiny", action="store_true", help="only show that the script still runs")
    return found


def compiled(function: Any, **options: Any) -> Any:
    """Compile with Inductor. A tiny run only traces, which needs no C++ compiler."""
    import torch

    return torch.compile(function, backend="eager" if TINY else "inductor", **options)


def sized(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape, or a small one of its rank in a tiny run."""
    return tuple(min(size, 8) if TINY else size for size in shape)


def _sample(work: Callable[[], object], warm: bool) -> float:
    if warm:
        work()
    times, end = [], time.perf_counter() + _SAMPLE_SECONDS
    while (start := time.perf_counter()) < end or not times:
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def in_turns(sides: Mapping[str, Callable[[], Value]], rounds: int) -> dict[str, list[Value]]:
    """Call each side in each round, in a new order, once the last one's threads are asleep."""
    samples: dict[str, list[Value]] = {name: [] for name in sides}
    order = random.Random(0)
    for _ in range(1 if TINY else rounds):
        for name in order.sample(list(sides), len(sides)):
            time.sleep(_QUIET_SECONDS)
            samples[name].append(sides[name]())
    return samples


def rounds_of(sides: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, list[float]]:
    """Return the seconds of a call, for each round.

    One untimed call first wakes a side's threads, and brings its data into the cache.
    """
    timers = {name: functools.partial(_sample, work, True) for name, work in sides.items()}
    return in_turns(timers, rounds)


def timer(work: Callable[[], object]) -> Callable[[], float]:
    """Return a function that takes one sample of the work. Long work needs no untimed call."""
    work()
    is_short = _sample(work, warm=False) < 5 * _SAMPLE_SECONDS
    return functools.partial(_sample, work, is_short)


def serve(prepare: Callable[..., Callable[[], object]]) -> None:
    """Be one of `processes`: prepare for a side and its arguments, and answer each empty line."""
    for line in sys.stdin:
        if line.strip():
            answer = prepare(*json.loads(line))
        print(json.dumps(answer()), flush=True)


@contextlib.contextmanager
def processes(sides: Sequence[str], allocator: str) -> Iterator[dict[str, Callable[..., Any]]]:
    """Start this script for each side, with `--serve`. Yield functions that each ask one of them.

    In one heap each side would change the page faults of the others, and `enable` cannot be undone.
    A tiny run has one process for all.
    """

    def ask(child: subprocess.Popen[str], side: str, *arguments: object) -> Any:
        print(json.dumps([side, *arguments]) if arguments else "", file=child.stdin, flush=True)
        return json.loads(child.stdout.readline())

    with contextlib.ExitStack() as stack:
        variables, found = os.environ | ALLOCATORS[allocator], {}
        for side in sides:
            if not (TINY and found):
                command = [sys.executable, sys.argv[0], "--serve", *["--tiny"] * TINY]
                child = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=variables)
                stack.enter_context(child)
            found[side] = functools.partial(ask, child, side)
        yield found


def medians(sides: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    return {name: statistics.median(times) for name, times in rounds_of(sides, rounds).items()}


def speedup(theirs: Sequence[float], ours: Sequence[float]) -> float:
    """A shared machine's speed drifts, so the sides are compared within each round."""
    return statistics.median(a / b for a, b in zip(theirs, ours, strict=True))


def milliseconds(seconds: float) -> str:
    """Write three significant digits, with no exponent."""
    return f"{float(f'{seconds * 1e3:.3g}'):g}"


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
