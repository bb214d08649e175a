"""What `enable` has served and what it has left, for `report`."""

import collections
import ctypes
import textwrap
from typing import NamedTuple


class Outcome(NamedTuple):
    operation: str  # It is "forward", "backward" or "infer".
    backend: str | None  # It is None if the call was left to PyTorch.
    reason: str | None = None  # It says why. There are only a few, so the tally stays small.


class Entry(NamedTuple):
    operation: str
    backend: str | None
    reason: str | None
    calls: int
    in_python: int  # So many of the calls ran Python of bnorm's, and the others none.


in_python = collections.Counter[Outcome]()
_in_front: dict[Outcome, ctypes.c_int64] = {}


def counter_of(outcome: Outcome) -> ctypes.c_int64:
    return _in_front.setdefault(outcome, ctypes.c_int64())


def clear() -> None:
    in_python.clear()
    for counter in _in_front.values():
        counter.value = 0


class Report(list[Entry]):
    def __init__(self, is_enabled: bool, without_front: str | None) -> None:
        counts = ((each, n + counter_of(each).value, n) for each, n in in_python.copy().items())
        super().__init__(Entry(*outcome, calls, n) for outcome, calls, n in counts)
        self.is_enabled, self.without_front = is_enabled, without_front

    def __str__(self) -> str:
        served, left = [e for e in self if e.backend], [e for e in self if not e.backend]
        lines = [f"bnorm is {'enabled' if self.is_enabled else 'not enabled'}."]
        if self.without_front:
            lines += textwrap.wrap(
                "Every call goes through Python, which slows small ones. The front in machine "
                f"code is not available: {self.without_front}.",
                80,
            )
        for operation, backend, _, calls, slow in served:
            lines.append(
                f"  {operation:<9}{calls:>11,} calls on {backend}, {slow:,} through Python"
            )
        for operation, _, reason, calls, _ in left:
            start = f"  {operation:<9}{calls:>11,} "
            text = f"calls left to PyTorch: {reason}"
            lines += textwrap.wrap(
                text, 80, initial_indent=start, subsequent_indent=" " * len(start)
            )
        if not self:
            lines.append("No BatchNorm has reached it. It serves the CPU, outside compiled code.")
        return "\n".join(lines)
