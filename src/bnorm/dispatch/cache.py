"""The one table of prepared calls, which finds each by its signature.

A signature is the call's options, the settings, and the shape, strides, type and device of each
array. The options, the settings and the shape of x are hashed. A guard compares the rest, which is
quicker than describing the arrays.
"""

import ctypes
import itertools
import os
import sys
from collections import OrderedDict
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from bnorm import arrays as libraries
from bnorm import settings
from bnorm.arrays import Array, Guard
from bnorm.errors import Error
from bnorm.host import process, stacks

# A network has some hundred distinct calls. Each takes a few kilobytes.
CAPACITY = 1024
# The calls under one key differ in what only the guard sees, such as strides or autocast.
_MOST_UNDER_A_KEY = 8

# It counts the calls of `clear`, for machine code that holds prepared calls of its own.
generation = ctypes.c_int64(1)


class _Entry(NamedTuple):
    guard: Guard
    guarded: list[bool]  # It says which of the call's arrays the guard takes.
    value: Any


_table = OrderedDict[tuple[object, ...], tuple[_Entry, ...]]()
_lock = process.Lock()
_misses = 0
# Marking a use hashes the key again, so it starts only when the table is half full.
_is_crowded = False
# Counting a hit so runs no Python. Reading the count adds one too, which `_readings` takes off.
_count_hit, _readings = itertools.count().__next__, itertools.count()
_mark_used, _stack, _settings = _table.move_to_end, stacks.this, settings.current


def find(arrays: Sequence[Array], options: object) -> Any:
    """Return what was kept for a call like this one, or None. The first array is x."""
    try:
        key = options, arrays[0].shape, _settings(), _stack.is_small, *map(type, arrays)
        for guard, guarded, value in _table[key]:
            if guard(*compress(arrays, guarded)):
                if _is_crowded:
                    _mark_used(key)
                _count_hit()
                return value
    except (KeyError, AttributeError, TypeError, RuntimeError, Error):
        pass  # If an argument is at fault, the caller's checks say which.
    return None


def keep(
    arrays: Sequence[Array], options: object, value: object, guarded: list[bool] | None = None
) -> None:
    """Let `find` give this value. It depends on the `guarded` arrays, or by default on all."""
    global _misses, _is_crowded
    guarded = guarded or [array is not None for array in arrays]
    try:
        key = options, arrays[0].shape, _settings(), _stack.is_small, *map(type, arrays)
        hash(key)
        guard = libraries.guard([*compress(arrays, guarded)])
    except (AttributeError, TypeError, RuntimeError, Error):
        guard = None
    with _lock:
        _misses += 1
        if guard is not None:
            _table[key] = (_Entry(guard, guarded, value), *_table.pop(key, ()))[:_MOST_UNDER_A_KEY]
        _is_crowded = len(_table) > CAPACITY // 2
        if len(_table) > CAPACITY:
            _table.popitem(last=False)


def clear() -> None:
    """Forget every call, because something that decisions depend on has changed."""
    with _lock:
        _table.clear()
        generation.value += 1


if hasattr(os, "register_at_fork"):
    # A vendor's kernel may be bound to threads that the child does not have. The lock was made
    # first, so the child has opened it by the time that this runs.
    os.register_at_fork(after_in_child=clear)


class CacheInfo(NamedTuple):
    hits: int
    misses: int
    entries: int
    capacity: int
    bytes: int


def cache_info() -> CacheInfo:
    """Report on the cache of prepared calls.

    Returns:
        A record of its `hits`, `misses`, `entries` and `capacity`, and of the `bytes` that its keys
        and its kernels' own data take.
    """
    with _lock:
        keys, entries = [*_table], [*itertools.chain(*dict.values(_table))]
        size = sum(map(sys.getsizeof, keys)) + sum(getattr(e.value, "nbytes", 0) for e in entries)
        return CacheInfo(_count_hit() - next(_readings), _misses, len(keys), CAPACITY, size)
