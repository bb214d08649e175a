"""A hash of the Python files in some of bnorm's folders."""

import hashlib
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable

from bnorm.host.release import VERSION


def _contents(folder: Traversable) -> Iterator[tuple[str, bytes]]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir() and entry.name != "__pycache__":
            yield from _contents(entry)
        elif entry.name.endswith((".py", ".pyc")):
            yield entry.name, entry.read_bytes()


def digest(*packages: str) -> str:
    """A frozen application may have no such files at all, so the release counts too."""
    folders = [folder for folder in map(resources.files, packages) if folder.is_dir()]
    files = [file for folder in folders for file in _contents(folder)]
    return hashlib.sha256(repr((VERSION, files)).encode()).hexdigest()
