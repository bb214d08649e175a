"""A hash of a module and of all of bnorm that it imports, directly or not."""

import ast
import hashlib
from collections.abc import Iterator
from importlib import resources
from importlib.resources.abc import Traversable


def _file(module: str) -> Traversable | None:
    package, *rest = module.split(".")
    if package != "bnorm":
        return None
    root, stem = resources.files(package), "/".join(rest)
    files = root / f"{stem}.py", root.joinpath(*rest, "__init__.py")
    return next((file for file in files if file.is_file()), None)


def _imported(source: bytes) -> Iterator[str]:
    """Imports inside functions count. Relative ones would not, so ruff is set to refuse them."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if _file(submodule) else str(node.module)


def closure(module: str) -> dict[str, bytes]:
    found: dict[str, bytes] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        if name not in found and (file := _file(name)):
            found[name] = file.read_bytes()
            waiting += _imported(found[name])
    return found


def digest(module: str) -> str:
    return hashlib.sha256(repr(sorted(closure(module).items())).encode()).hexdigest()
