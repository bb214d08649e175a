"""What `torch.save`, TorchScript or `pickle` wrote: state dicts and models among other objects."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from bnorm.checkpoints.formats import modules, storages
from bnorm.checkpoints.formats.modules import Module, Table, attributes, entries, module_in
from bnorm.checkpoints.formats.pickles import Object
from bnorm.checkpoints.formats.states import Getter, Group
from bnorm.checkpoints.formats.stored import MOST_ARRAYS, FileError

DEEPEST = 100
_MOST_CHARACTERS = 1 << 27  # in all the names together


def _parts(value: object) -> Iterator[tuple[object, object]]:
    yield from entries(value).items()
    yield from attributes(value).items()
    if isinstance(value, Object):
        yield from enumerate(value.items)
        # These are the arguments of a call that would have built it.
        value = () if entries(value) else value.arguments
    yield from enumerate(value) if isinstance(value, list | tuple) else ()


class _Walk:
    """It visits each container once, since a pickle can name one many times, or in a circle."""

    def __init__(self, container: storages.Container) -> None:
        self._get = functools.partial(storages.values, container)
        self._settings = modules.Settings(container.source_of)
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

    def _getters(self, prefix: str, table: Table) -> Iterator[tuple[str, Getter]]:
        for key, value in table.items():
            if isinstance(key, str) and isinstance(value, Object):
                if key.endswith("flat_param"):
                    raise FileError(f"it holds FSDP's flattened shards. {storages.JOIN_THE_SHARDS}")
                self._characters += len(prefix) + len(key)
                yield prefix + key, functools.partial(self._get, value)

    def _add_module(self, group: Group, module: Module, prefix: str, depth: int) -> None:
        if "InstanceNorm" not in module.kind.name:
            group.getters.update(self._getters(prefix, module.tensors))
            if "running_mean" in module.tensors:
                has_none = module.tensors["running_mean"] is None
                group.settings[prefix[:-1]] = None if has_none else self._settings.of(module)
        for name, value in module.children.items():
            if self._enters(value, way := f"{prefix}{name}.", depth + 1) and (
                child := module_in(value)
            ):
                self._add_module(group, child, way, depth + 1)

    def groups(self, root: object) -> Iterator[tuple[str, Group]]:
        """Yield the tensors of each dict and each model, with the way to it."""
        waiting = collections.deque([("", root, 0)])
        self._enters(root, "", 0)
        while waiting:
            way, value, depth = waiting.popleft()
            group = Group(dict(self._getters("", entries(value))), {})
            if module := module_in(value):
                self._add_module(group, module, "", depth)
            yield way, group
            for key, each in () if module else _parts(value):
                is_object = isinstance(each, Object) and not storages.is_array(each)
                has_parts = is_object or (type(each) in (dict, list, tuple) and each)
                if has_parts and self._enters(each, inner := f"{way}{key}.", depth + 1):
                    waiting.append((inner, each, depth + 1))


def opened(stack: contextlib.ExitStack, path: Path) -> dict[str, Group]:
    container = storages.opened(stack, path)
    if modules.is_scripted(container.root) and "training" not in attributes(container.root):
        raise FileError(
            "it is TorchScript that has been frozen, whose arrays have lost their names. Pass the "
            "model as it was before torch.jit.freeze"
        )
    walk = _Walk(container).groups(container.root)
    groups = {way: group for way, group in walk if group.getters or group.settings}
    if not groups and container.is_plain_pickle:
        raise FileError(storages.PLAIN_PICKLE)
    return groups
