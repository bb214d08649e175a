"""The bounded cache of prepared calls, and the tables that are cleared with it."""

import itertools
import os
import sys
from collections.abc import Hashable
from typing import Any, NamedTuple, TypeVar

from bnorm.host import process

# A network has some hundred distinct calls. A plan takes a few kilobytes.
CAPACITY = 1024

Value = TypeVar("Value")

_plans: dict[Hashable, Any] = {}
_tables: list[dict[Hashable, Any]] = [_plans]
_lock = process.Lock()
_misses = 0
# Counting a hit so runs no Python. Reading the count adds one too, which `_readings` takes off.
count_hit, _readings = itertools.count().__next__, itertools.count()


class Table(dict[Hashable, Value]):
    """Things that were derived from plans, and so must be forgotten when those are."""

    def __init__(self) -> None:
        _tables.append(self)

    def keep(self, key: Hashable, value: Value) -> Value:
        if len(self) >= CAPACITY:
            self.clear()
        self[key] = value
        return value


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    entries: int
    capacity: int
    bytes: int


def find(key: Hashable) -> Any:
    """Return the plan for this key, or None. A hit hashes the key once and takes no lock."""
    global _misses
    plan = _plans.get(key)
    if plan is None:
        _misses += 1
    else:
        count_hit()
        plan.used = True
    return plan


def keep(key: Hashable, plan: Any) -> None:
    with _lock:
        # The oldest plan goes, unless it was used since it last came up: then it goes round again.
        while len(_plans) >= CAPACITY:
            oldest = next(iter(_plans))
            candidate = _plans.pop(oldest)
            if candidate.used:
                candidate.used = False
                _plans[oldest] = candidate
        _plans[key] = plan


def clear() -> None:
    """Forget every plan, because something that decisions depend on has changed."""
    with _lock:
        for table in _tables:
            table.clear()


if hasattr(os, "register_at_fork"):
    # A vendor's kernel may be bound to threads that the child does not have. The lock was made
    # first, so the child has opened it by the time that this runs.
    os.register_at_fork(after_in_child=clear)


def _size(value: object) -> int:
    parts = value if isinstance(value, tuple) else ()
    return sys.getsizeof(value) + sum(_size(part) for part in parts if isinstance(part, tuple))


def cache_info() -> CacheInfo:
    """Report on the cache of prepared calls.

    Returns:
        A record of its `hits`, `misses`, `entries` and `capacity`, and of the `bytes` that its keys
        and its kernels' own data take.
    """
    with _lock:
        size = sum(_size(key) + plan.kernel.nbytes for key, plan in _plans.items())
        return CacheInfo(count_hit() - next(_readings), _misses, len(_plans), CAPACITY, size)
