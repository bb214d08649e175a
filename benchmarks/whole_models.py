"""Time whole models against stock PyTorch, with a process for each side."""

import itertools
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import harness


def serve(work: Callable[..., Callable[[], Any]]) -> None:
    """Answer first with the work's result, by which the sides are compared, and then with times."""
    import networks

    def prepare(side: str, *case: object) -> Callable[[], float]:
        networks.switch(side)
        step = work(side, *case)
        first, timer = float(step()), harness.timer(step)
        return itertools.chain([first], iter(timer, None)).__next__

    harness.serve(prepare)


def table(
    title: str,
    cases: Mapping[str, Sequence[object]],
    sides: Sequence[str],
    rounds: int,
    repeats: int,
) -> dict[str, dict[str, Any]]:
    """Print each side's speed against the first, with the default allocator and with the warm one.

    A model's speed differs between processes, so `repeats` sets of them share the rounds.
    """
    times = {key: [] for key in itertools.product(cases, harness.ALLOCATORS, sides)}
    for _, allocator in itertools.product(
        range(1 if harness.TINY else repeats), harness.ALLOCATORS
    ):
        with harness.processes(sides, allocator) as ask:
            for name, case in cases.items():
                results = [each(*case) for each in ask.values()]
                if not all(abs(each / results[0] - 1) < 3e-2 for each in results):
                    raise SystemExit(f"on {name}, the first results of {sides} disagree: {results}")
                for side, taken in harness.in_turns(ask, -(-rounds // repeats)).items():
                    times[name, allocator, side] += taken

    def found(name: str, allocator: str) -> dict[str, Any]:
        stock = times[name, allocator, sides[0]]
        speedup = {side: harness.speedup(stock, times[name, allocator, side]) for side in sides}
        return {"seconds": statistics.median(stock), "speedup": speedup}

    results = {name: {each: found(name, each) for each in harness.ALLOCATORS} for name in cases}
    print(f"\n| {title}: default / warm | Stock, ms | {' | '.join(sides[1:])} |")
    print("|---|" + "--:|" * len(sides))
    for name, both in results.items():
        taken = " / ".join(harness.milliseconds(each["seconds"]) for each in both.values())
        ratios = (" / ".join(f"{f['speedup'][s]:.2f}x" for f in both.values()) for s in sides[1:])
        harness.row(name, taken, *ratios)

    def mean(side: str, allocator: str) -> float:
        return statistics.geometric_mean(r[allocator]["speedup"][side] for r in results.values())

    if len(cases) > 1:
        means = (" / ".join(f"{mean(s, a):.2f}x" for a in harness.ALLOCATORS) for s in sides[1:])
        harness.row("Geometric mean", "", *means)
    return results
