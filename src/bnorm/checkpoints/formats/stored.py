"""What every reader of a checkpoint gives, and the limits that they share."""

import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bnorm.host import placeholders

MOST_VALUES = 1 << 25  # This is for all of a file's BatchNorms. ResNet-152's have 300,000.
MOST_JSON = 64 << 20
MOST_ARRAYS = 1 << 20


class FileError(Exception):
    """What is wrong with a checkpoint, in words that follow its name."""


class Stored(NamedTuple):
    """One BatchNorm of a file."""

    name: str
    convention: str
    arrays: tuple[Any, ...]  # the weight, the bias, the mean and the variance, or nothing at all
    settings: Mapping[str, Any]  # the layer's arguments, and `var_includes_eps`
    assumed: tuple[str, ...] = ()  # the settings that the file does not hold
    count: int = 0  # type: ignore[assignment]
    remark: str | None = None  # It is what the user must be told of this layer.


class Budget:
    """The number of values that may still be read from one file.

    A small file can name one array many times, or hold a vast one that compresses to nothing.
    """

    def __init__(self) -> None:
        self._left = MOST_VALUES

    def spend(self, count: int, name: str) -> None:
        self._left -= max(count, 64)
        if self._left < 0:
            raise FileError(f"at {name!r}, its BatchNorms pass the limit of {MOST_VALUES:,} values")


def member(archive: zipfile.ZipFile, name: str) -> zipfile.ZipInfo:
    try:
        info = archive.getinfo(name)
    except KeyError:
        raise FileError(f"the zip has no {name}") from None
    # The other methods expand without a bound on each step.
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise FileError(f"{name} is compressed by another method than deflate")
    return info


def require_modest(info: zipfile.ZipInfo, most: int) -> None:
    """What is parsed takes many times its size, so a small file must not expand to a vast one."""
    if info.file_size > max(most, 20 * info.compress_size):
        raise FileError(f"{info.filename} expands to {info.file_size:,} bytes, which is too many")


def parsed(contents: bytes | str, name: str) -> Any:
    if len(contents) > MOST_JSON:
        raise FileError(f"{name} is larger than {MOST_JSON >> 20} MB")
    try:
        return json.loads(contents)
    except RecursionError:
        raise FileError(f"{name} is nested too deeply") from None
    except ValueError as error:
        raise FileError(f"{name} is not valid JSON: {error}") from error


def json_file(path: Path, name: str) -> Any:
    if cause := placeholders.named(path):
        raise FileError(f"{name} cannot be read: {cause}")
    with path.open("rb") as file:
        return parsed(file.read(MOST_JSON + 1), name)


def json_member(archive: zipfile.ZipFile, name: str) -> Any:
    require_modest(info := member(archive, name), 8 << 20)
    with archive.open(info) as file:
        return parsed(file.read(MOST_JSON + 1), name)
