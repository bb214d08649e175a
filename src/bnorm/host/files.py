"""Writing a file so that a reader sees the old contents or the new, never a part."""

import os
import shutil
import tempfile
from pathlib import Path


def write_atomically(path: Path, contents: bytes) -> None:
    """Replace the file at `path`, or the one that it links to, and keep its mode."""
    if path.exists() and not path.is_file():  # A pipe or a device must not be replaced.
        path.write_bytes(contents)
        return
    path = path.resolve()
    # The folder is private, so the file inside can have the mode that any new file would get.
    with tempfile.TemporaryDirectory(prefix=".bnorm-", dir=path.parent) as folder:
        temporary = Path(folder, path.name)
        with temporary.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
