"""Large outputs that their users have let go of, kept to be written again.

The allocator would hand them back to the system, which must then clear every page anew.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from bnorm import settings
from bnorm.host import process

# From here on glibc maps and unmaps each block. It mostly recycles smaller ones itself, and
# holding those from 4 or 8 MB slowed channels-first MobileNetV2 and EfficientNet by 6 to 13%.
FROM_BYTES = 32 << 20


class _Buffer(NamedTuple):
    memory: Any
    size: int
    is_private: Callable[[Any, int], bool]  # It looks for users that Python does not count.


_buffers: list[_Buffer] = []
_lock = process.Lock()
_is_suspended = ContextVar("bnorm.reuse.suspended", default=False)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Keep no output of this block, for callers to whom a waiting buffer is wasted memory."""
    token = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(token)


def _references(buffer: _Buffer) -> int:
    return sys.getrefcount(buffer.memory)


_UNUSED = _references(_Buffer(object(), 0, lambda memory, size: True))


def _idle(size: int, is_private: Callable[[Any, int], bool]) -> Any:
    for buffer in _buffers:
        fits = (buffer.size, buffer.is_private) == (size, is_private)
        if fits and _references(buffer) == _UNUSED and is_private(buffer.memory, size):
            return buffer.memory
    return None


def take(size: int, new: Callable[[int], Any], is_private: Callable[[Any, int], bool]) -> Any:
    """Return memory that nothing else refers to. It is taken until the caller's references end."""
    if size < FROM_BYTES:
        return new(size)
    limit = 0 if _is_suspended.get() else settings.current().reuse_mb << 20
    with _lock:
        if size <= limit and (memory := _idle(size, is_private)) is not None:
            return memory
        # What lies idle goes first, so reuse never raises the peak of bnorm's own outputs.
        _buffers[:] = [buffer for buffer in _buffers if _references(buffer) > _UNUSED]
        memory = new(size)
        if size + sum(buffer.size for buffer in _buffers) <= limit:
            _buffers.append(_Buffer(memory, size, is_private))
        return memory
