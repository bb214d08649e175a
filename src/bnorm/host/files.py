"""Writing a file so that a reader sees the old contents or the new, never a part."""

import contextlib
import functools
import os
import stat
from pathlib import Path


def write_atomically(path: Path, contents: bytes) -> None:
    """An old file keeps its mode, its owner where that is allowed, and the links to it."""
    old = path.stat() if path.exists() else None
    if old is not None and not stat.S_ISREG(old.st_mode):  # a pipe or a device
        path.write_bytes(contents)
        return
    path = Path(os.path.realpath(path))
    temporary = path.with_name(f".bnorm-{os.urandom(6).hex()}")
    opener = functools.partial(os.open, mode=0o666 if old is None else 0o600)
    try:
        with open(temporary, "xb", opener=opener) as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        if old is not None and old.st_nlink > 1:
            # A rename would part it from its other names. If this write fails, `spare` remains.
            spare = temporary.rename(path.with_name(f"{path.name}{temporary.name}"))
            with path.open("r+b") as file:
                file.write(contents)
                file.truncate()
                os.fsync(file.fileno())
            spare.unlink()
            return
        if old is not None:
            with contextlib.suppress(PermissionError, AttributeError):
                os.chown(temporary, old.st_uid, old.st_gid)
            temporary.chmod(stat.S_IMODE(old.st_mode))
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
