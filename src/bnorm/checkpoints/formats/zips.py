"""A member of a zip: its checksum, and a file in which to seek."""

import contextlib
import io
import shutil
import struct
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from bnorm.checkpoints.formats.stored import FileError, member, require_modest

MAGIC = b"PK\x03\x04"
_MOST_EXPANDED = 256 << 20  # or twenty times its compressed size
_MOST_COPIED = 64 << 20


class _Window(io.RawIOBase):
    """`zipfile` goes back to a member's start for each seek, even if it is not compressed."""

    def __init__(self, file: IO[bytes], info: zipfile.ZipInfo) -> None:
        file.seek(info.header_offset + 26)  # to the lengths of the name and the extra field
        file.seek(sum(struct.unpack("<HH", file.read(4))), 1)
        self._file, self._start, self._size = file, file.tell(), info.file_size

    def seek(self, offset: int, whence: int = 0) -> int:
        return (
            self._file.seek(self._start + offset + (0, self.tell(), self._size)[whence])
            - self._start
        )

    def tell(self) -> int:
        return self._file.tell() - self._start

    def readinto(self, buffer: Any) -> int:
        contents = self._file.read(max(min(len(buffer), self._size - self.tell()), 0))
        buffer[: len(contents)] = contents
        return len(contents)


def verify(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> None:
    """Read a member to its end, which is where `zipfile` compares its checksum."""
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise FileError(f"{info.filename} is compressed by another method than deflate")
    require_modest(info, _MOST_EXPANDED)
    with archive.open(info) as file:
        while file.read(1 << 20):
            pass


def is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


class Members:
    """Parts of a zip's members. Each member is checked when it is first read."""

    def __init__(self, file: IO[bytes], archive: zipfile.ZipFile) -> None:
        self._file, self._archive, self._verified = file, archive, set[str]()
        self.names = dict.fromkeys(archive.namelist())

    def to_parse(self, name: str) -> bytes:
        require_modest(member(self._archive, name), 1 << 20)
        return self.read(name)

    def read(self, name: str, offset: int = 0, size: int = -1) -> bytes:
        info = member(self._archive, name)
        is_stored = info.compress_type == zipfile.ZIP_STORED
        if name not in self._verified and (info.CRC or not is_stored):  # PyTorch can write none.
            verify(self._archive, info)
            self._verified.add(name)
        with _Window(self._file, info) if is_stored else self._archive.open(info) as part:
            part.seek(offset)
            return part.read(size)


@contextlib.contextmanager
def seekable(path: Path, archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> Iterator[Any]:
    verify(archive, info)
    if info.compress_type == zipfile.ZIP_STORED and info.file_size > _MOST_COPIED:
        with path.open("rb") as file:
            yield _Window(file, info)
        return
    with tempfile.TemporaryFile() as copy, archive.open(info) as source:
        shutil.copyfileobj(source, copy)
        yield copy
