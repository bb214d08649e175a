"""A hash of the Python files in some of bnorm's folders."""

import hashlib
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable


def _contents(folder: Traversable) -> Iterator[tuple[str, bytes]]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _contents(entry)
        elif entry.name.endswith(".py"):
            yield entry.name, entry.read_bytes()


def digest(*packages: str) -> str:
    files = [file for package in packages for file in _contents(resources.files(package))]
    return hashlib.sha256(repr(files).encode()).hexdigest()
