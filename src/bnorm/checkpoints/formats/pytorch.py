"""What `torch.save` wrote: state dicts and whole models, wherever they lie among other objects."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bnorm.checkpoints.formats import storages, zips
from bnorm.checkpoints.formats.pickles import Name, Object, Reference
from bnorm.checkpoints.formats.states import Group
from bnorm.checkpoints.formats.stored import MOST_ARRAYS, FileError

DEEPEST = 100
_MOST_CHARACTERS = 1 << 27  # in all the names together
# bnorm's own modules have these, under the names on the left.
_OPTIONS = {name: name for name in ("activation", "axis", "convention", "fix_gamma", "ghost")}
_OPTIONS |= {"frozen": "use_global_stats", "renorm": "renorm", "_limits": "renorm"}


def _entries(value: Any) -> dict[str | int, Any]:
    if not isinstance(value, Object):
        return value if isinstance(value, dict) else {}
    if value.name == "collections.OrderedDict" and value.arguments:  # as Python 2 wrote it
        return {key: each for key, each in value.arguments[0] if isinstance(key, str)}
    return value.entries


def _attributes(value: Any) -> dict[str | int, Any]:
    state = value.state if isinstance(value, Object) else None
    return _entries(state[0] if isinstance(state, tuple) and state else state)


def _is_module(value: Any) -> bool:
    return _attributes(value).keys() >= {"_modules", "_buffers"}


def _class_of(module: Object) -> Name:
    maker = module.maker
    if isinstance(maker, Reference):  # The older container keeps a class's source beside its name.
        _, maker, *_ = maker.key
    elif module.name.endswith(("._reconstructor", ".new_adopted", ".new_patched")):
        maker, *_ = module.arguments
    return maker if isinstance(maker, Name) else Name("", "")


def _plain(value: Any) -> Any:
    """A setting is a number, a word, or a pair of them."""
    value = value.arguments if isinstance(value, Object) else value
    parts = value if isinstance(value, tuple | list) else [value]
    is_plain = len(parts) <= 2 and all(isinstance(p, int | float | str | None) for p in parts)
    return value if is_plain else None


def _settings(module: Object) -> dict[str, Any]:
    """A setting that is itself an object, such as a NumPy number, is left to be assumed."""
    attributes = _attributes(module)
    settings = {"eps": attributes.get("eps"), "momentum": attributes.get("momentum", "absent")}
    found = {name: value for name, value in settings.items() if type(value) in (int, float)}
    found |= {"momentum": None} if settings["momentum"] is None else {}
    if _class_of(module).module.startswith("bnorm."):
        options = _entries(attributes.get("_bnorm_options")) or attributes  # as up to 0.2.0
        found |= {new: _plain(options[old]) for old, new in _OPTIONS.items() if old in options}
        found.setdefault("axis", 1)
    return found


class _Walk:
    """It visits each container once, since a pickle can name one many times, or in a circle."""

    def __init__(self, container: storages.Container) -> None:
        self._get = functools.partial(storages.values, container)
        self._seen: set[int] = set()
        self._characters = 0

    def _enters(self, value: object, way: str, depth: int) -> bool:
        self._characters += len(way)
        if id(value) in self._seen:
            return False
        if depth > DEEPEST:
            raise FileError(f"it nests more than {DEEPEST} deep")
        if len(self._seen) > MOST_ARRAYS or self._characters > _MOST_CHARACTERS:
            raise FileError(
                f"it has more than {MOST_ARRAYS:,} containers, or names that are too long"
            )
        self._seen.add(id(value))
        return True

    def _getters(self, prefix: str, entries: dict[str | int, Any]) -> Iterator[tuple[str, Any]]:
        for key, value in entries.items():
            if isinstance(key, str) and isinstance(value, Object):
                if key.endswith("flat_param"):
                    raise FileError(f"it holds FSDP's flattened shards. {storages.JOIN_THE_SHARDS}")
                self._characters += len(prefix) + len(key)
                yield prefix + key, functools.partial(self._get, value)

    def _add_module(self, group: Group, module: Object, prefix: str, depth: int) -> None:
        attributes = _attributes(module)
        if "InstanceNorm" not in _class_of(module).name:
            for table in "_parameters", "_buffers":
                group.getters.update(self._getters(prefix, _entries(attributes.get(table))))
            group.settings[prefix[:-1]] = _settings(module)
        for name, child in _entries(attributes["_modules"]).items():
            if _is_module(child) and self._enters(child, way := f"{prefix}{name}.", depth + 1):
                self._add_module(group, child, way, depth + 1)

    def groups(self, root: Any) -> Iterator[tuple[str, Group]]:
        """Yield the tensors of each dict and each model, with the way to it."""
        waiting = collections.deque([("", root, 0)])
        self._enters(root, "", 0)
        while waiting:
            way, value, depth = waiting.popleft()
            group = Group(dict(self._getters("", _entries(value))), {})
            if _is_module(value):
                self._add_module(group, value, "", depth)
                yield way, group
                continue
            yield way, group
            items = (
                value.items if isinstance(value, Object) else () if type(value) is dict else value
            )
            for key, each in (
                *_entries(value).items(),
                *_attributes(value).items(),
                *enumerate(items),
            ):
                has_parts = type(each) in (dict, list, tuple) or (
                    isinstance(each, Object) and (each.state or each.items or _entries(each))
                )
                if has_parts and self._enters(each, inner := f"{way}{key}.", depth + 1):
                    waiting.append((inner, each, depth + 1))


def opened(stack: contextlib.ExitStack, path: Path) -> dict[str, Group]:
    container = (storages.in_zip if zips.is_zip(path) else storages.in_stream)(stack, path)
    if not isinstance(container.root, Object | dict | list | tuple):
        return {}
    return {way: group for way, group in _Walk(container).groups(container.root) if group.getters}
