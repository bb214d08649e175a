"""Write a file so that a reader sees the old contents or the new, and never a part."""

import contextlib
import errno
import os
import secrets
import stat
import sys
from pathlib import Path

from bnorm.errors import ReadOnlyError

_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH
_ANYONE_WRITES = stat.S_IWUSR | _OTHERS_WRITE


def _replace(path: Path, contents: bytes, mode: int | None, forbidden: int = 0) -> None:
    try:
        _write_and_rename(path, contents, mode, forbidden)
    except OSError as error:  # It would name the temporary file, which means nothing to the caller.
        raise OSError(error.errno, error.strerror, str(path)) from error


def _write_and_rename(path: Path, contents: bytes, mode: int | None, forbidden: int) -> None:
    # On Windows, a file from `tempfile`'s private folder would stay closed to other users.
    temporary = path.with_name(f".bnorm-{secrets.token_hex(8)}")
    rights = stat.S_IMODE(mode or 0o666) & ~forbidden
    with contextlib.ExitStack() as stack:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, rights)) as file:
            stack.callback(temporary.unlink, missing_ok=True)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        if mode is not None:  # The umask may have taken some rights away.
            temporary.chmod(rights)
        temporary.replace(path)


def write_atomically(path: Path, contents: bytes) -> None:
    """Replace the file at `path`, or the one that it links to, and keep its mode."""
    if not path.exists():
        _replace(path.resolve(), contents, None)
    elif not path.is_file():  # A pipe or a device must not be replaced.
        path.write_bytes(contents)
    elif (mode := path.stat().st_mode) & _ANYONE_WRITES and os.access(path, os.W_OK):
        _replace(path.resolve(), contents, mode)
    else:  # A rename would ignore the mode.
        advice = "it is read-only; make it writable, or name another file"
        raise ReadOnlyError(errno.EACCES, advice, str(path))


def make_own_folder(path: Path) -> None:
    """Make the folder and any parents, so that only their owner may write, whatever the umask."""
    for folder in reversed([each for each in (path, *path.parents) if not each.exists()]):
        folder.mkdir(0o777 & ~_OTHERS_WRITE, exist_ok=True)


def write_trusted(path: Path, contents: bytes) -> None:
    """Write a file that only its owner can change."""
    make_own_folder(path.parent)
    _replace(path, contents, None, forbidden=_OTHERS_WRITE)


def read_trusted(path: Path) -> bytes:
    """Read a file, unless anyone but this user or root could have written it."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if sys.platform != "win32" and (
            status.st_uid not in (os.geteuid(), 0) or status.st_mode & _OTHERS_WRITE
        ):
            raise PermissionError(errno.EACCES, "another user could have written it", str(path))
        return file.read()
