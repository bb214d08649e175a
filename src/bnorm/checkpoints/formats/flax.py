"""Flax's msgpack: nested maps, whose arrays are extensions that hold a shape, a type and bytes."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import msgpack
import numpy as np

from bnorm.arrays.numpy_arrays import dtype_named
from bnorm.checkpoints.formats.states import Getter, Group
from bnorm.checkpoints.formats.stored import MOST_ARRAYS, Budget, FileError

DEEPEST, _LONGEST_NAME = 100, 4096
_MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}
# By an extension's first byte: the bytes of its length, or else the length itself.
_LENGTH_BYTES, _FIXED_LENGTHS = {0xC7: 1, 0xC8: 2, 0xC9: 4}, {0xD7: 8, 0xD8: 16}
_ARRAY = b"\x01"


def _next(file: BinaryIO, action: Callable[[msgpack.Unpacker], Any]) -> Any:
    start, unpacker = file.tell(), msgpack.Unpacker(file, read_size=256)
    value = action(unpacker)
    file.seek(start + unpacker.tell())
    return value


def _array(file: BinaryIO, start: int, size: int, name: str, budget: Budget) -> np.ndarray:
    budget.spend(size // 2, name)
    file.seek(start)
    shape, dtype, contents = msgpack.unpackb(file.read(size))
    return np.frombuffer(contents, dtype_named(dtype)).reshape(shape)


def _values(file: BinaryIO, name: str, depth: int) -> Iterator[tuple[str, Getter | None]]:
    """msgpack reads what it skips, so this steps over the arrays itself."""
    if depth > DEEPEST or len(name) > _LONGEST_NAME:
        raise FileError(f"it nests more than {DEEPEST} deep, or has a name that is too long")
    if not (head := file.read(1)):
        raise FileError("it is truncated")
    (first,), get = head, None
    if first in _LENGTH_BYTES or first in _FIXED_LENGTHS:
        size = _FIXED_LENGTHS.get(first) or int.from_bytes(file.read(_LENGTH_BYTES[first]))
        if file.read(1) == _ARRAY:
            get = functools.partial(_array, file, file.tell(), size)
        file.seek(size, os.SEEK_CUR)
    else:
        file.seek(-1, os.SEEK_CUR)
        count = _next(
            file, msgpack.Unpacker.read_map_header if first in _MAPS else msgpack.Unpacker.skip
        )
        for _ in range(count or 0):
            key = _next(file, msgpack.Unpacker.unpack)
            yield from _values(file, f"{name}/{key}" if depth else str(key), depth + 1)
    yield name, get


def opened(stack: contextlib.ExitStack, path: Path) -> dict[str, Group]:
    file, getters = stack.enter_context(path.open("rb")), {}
    for count, (name, get) in enumerate(_values(file, "", 0)):
        if count > MOST_ARRAYS:
            raise FileError(f"it has more than {MOST_ARRAYS:,} entries")
        if get is not None:
            getters[name] = get
    if file.tell() != path.stat().st_size:
        raise FileError("it is truncated, or is not Flax's msgpack")
    return {"": Group(getters, {})}
