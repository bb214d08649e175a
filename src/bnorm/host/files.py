"""Writing a file so that a reader sees the old contents or the new, never a part."""

import os
from pathlib import Path


def write_atomically(path: Path, contents: bytes) -> None:
    temporary = path.with_name(f".{path.name}.{os.urandom(6).hex()}")
    try:
        with temporary.open("xb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
