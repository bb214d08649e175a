"""Time several things fairly against each other."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)

_SAMPLE_SECONDS = 0.004
# A side this much slower than the best cannot win, and is not worth more of the user's time.
_HOPELESS = 5


def interleaved_medians(
    sides: Mapping[Key, Callable[[], object]],
    rounds: int,
    finish: Callable[[], None] = lambda: None,
    after_round: Callable[[], None] = lambda: None,
) -> dict[Key, float]:
    """Return each side's seconds for a call.

    The sides take turns, so that a drift in the machine's speed touches all alike.

    `finish` waits for a device.
    """

    def seconds(side: Callable[[], object], calls: int) -> float:
        finish()
        start = time.perf_counter()
        for _ in range(calls):
            side()
        finish()
        return (time.perf_counter() - start) / calls

    first = {key: max(min(seconds(side, 1), seconds(side, 1)), 1e-7) for key, side in sides.items()}
    samples: dict[Key, list[float]] = {key: [] for key in sides}
    for turn in range(rounds):
        best = min((min(taken) for taken in samples.values() if taken), default=0.0)
        for key, side in sides.items():
            if turn < 2 or min(samples[key]) < max(_HOPELESS * best, 0.05):
                samples[key].append(seconds(side, int(_SAMPLE_SECONDS / first[key]) + 1))
        after_round()
    return {key: statistics.median(taken) for key, taken in samples.items()}
