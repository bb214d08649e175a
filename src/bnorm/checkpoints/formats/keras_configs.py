"""The BatchNorms in a Keras model's config, and the HDF5 group that holds the arrays of each."""

import collections
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from bnorm.checkpoints.formats import states

# A model's layers lie in a group of one of these names. The second is TensorFlow 2.13's.
LISTS = _USUAL, _OLD = "layers", "_layer_checkpoint_dependencies"
_IN_AN_OLD_LIST = re.compile(rf"(.*{_OLD}/[^/]*?)(_\d+)?", re.DOTALL)


class Configured(NamedTuple):
    names: tuple[str, ...]  # These are the names of its models, and its own.
    group: str  # The older `.h5` has no use for this.
    config: dict[str, Any]


class _Walk:
    def __init__(self, paths: Collection[str]) -> None:
        # TensorFlow 2.13 counts a layer with weights twice, so its groups are taken as they come.
        self._old_groups = collections.defaultdict[str, collections.deque[str]](collections.deque)
        for path in states.in_natural_order(paths):
            if match := _IN_AN_OLD_LIST.fullmatch(path):
                self._old_groups[match[1]].append(path)
        self._shared = set[str]()

    def _group(self, layer: Any, parent: str, seen: collections.Counter[str]) -> str | None:
        """A group is named by its layer's class, and by how many of that class came before it."""
        words = r"(?<=[a-z])(?=[A-Z])|(?<=.)(?=[A-Z][a-z])"
        kind = re.sub(words, "_", layer["class_name"]).lower()
        if not self._old_groups:
            seen[kind] += 1
            number = f"_{seen[kind] - 1}" if seen[kind] > 1 else ""
            return f"{parent}{_USUAL}/{kind}{number}/"
        if (identity := layer.get("shared_object_id")) is not None:
            if str(identity) in self._shared:
                return None
            self._shared.add(str(identity))
        groups = self._old_groups.get(first := f"{parent}{_OLD}/{kind}")
        return f"{groups.popleft()}/" if groups else f"{first}, once more/"

    def norms(self, entry: Any, names: tuple[str, ...], group: str) -> Iterator[Configured]:
        config = entry.get("config")
        config = {"layers": config} if isinstance(config, list) else config or {}
        is_named_so = str(entry.get("class_name")).endswith("BatchNormalization")
        if is_named_so or "moving_mean_initializer" in config:
            yield Configured(names, group, config)
        if isinstance(config.get("layer"), dict):  # TimeDistributed
            yield from self.norms(config["layer"], names, f"{group}layer/")
        seen = collections.Counter[str]()
        for layer in config["layers"] if isinstance(config.get("layers"), list) else ():
            is_layer = isinstance(layer, dict) and isinstance(layer.get("config"), dict)
            if is_layer and (place := self._group(layer, group, seen)):
                name = layer["config"].get("name", layer["class_name"])
                yield from self.norms(layer, (*names, name), place)


def norms(model: Any, paths: Collection[str]) -> Iterator[Configured]:
    return _Walk(paths).norms(model, (), "")
