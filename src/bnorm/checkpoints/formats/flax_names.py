"""The layers among Flax's names. Linen has the parameters and the statistics in two trees."""

import collections
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from bnorm.checkpoints.formats.stored import FileError

_MEAN = re.compile(r"(?>(|.*?[./])batch_stats([./]))(|.*[./])mean", re.DOTALL)
_PARAMETER = re.compile(r"(?>(|.*?[./])params[./])(|.*[./])(scale|bias)", re.DOTALL)
_PARAMS = re.compile(r"(?<![^./])params[./]")
_OF_OPTIMIZER = re.compile(r"(^|[./])opt_state[./]")  # Its moments copy the model's tree.
_DEEPEST = 100


class Names(NamedTuple):
    layer: str
    arrays: tuple[str, str, str, str]  # Those of the scale and the bias need not be in the file.


def _ends(path: str) -> list[str]:
    """Return the path, and each shorter one that it ends with."""
    return [path, *(path[m.end() :] for m in re.finditer(r"[./](?=.)", path))][:_DEEPEST]


class _Owners:
    """It finds a layer's parameters where one tree has more levels at its top than the other."""

    def __init__(self, names: Collection[str], taken: set[str]) -> None:
        self._by_path = collections.defaultdict[tuple[str, str], set[str]](set)
        self._by_end = collections.defaultdict[tuple[str, str], set[str]](set)
        for name in names:
            if (match := _PARAMETER.fullmatch(name)) and not _OF_OPTIMIZER.search(name):
                root, path, role = match.groups()
                if (owner := name.removesuffix(role)) not in taken:
                    self._by_path[root, path].add(owner)
                    for end in _ends(path):
                        self._by_end[root, end].add(owner)

    def of(self, root: str, path: str) -> str | None:
        found = self._by_end[root, path].union(*(self._by_path[root, end] for end in _ends(path)))
        if len(found) > 1:
            first, second, *_ = sorted(found)
            raise FileError(
                f"the parameters of {(root + path)[:-1]!r} could be {first!r} or {second!r}. Save "
                "params and batch_stats as two trees of one shape"
            )
        return next(iter(found), None)


def layers(given: Collection[str]) -> Iterator[Names]:
    # JAX's own flattening gives each of NNX's variables one more level.
    names = {re.sub(r"[./]\.?value$", "", name): name for name in given}
    means = [name for name in names if name.endswith("mean") and not _OF_OPTIMIZER.search(name)]
    linen = {name: match.groups() for name in means if (match := _MEAN.fullmatch(name))}
    usual = {name: f"{root}params{sign}{path}" for name, (root, sign, path) in linen.items()}
    roots = {name[: m.start()] for name in names for m in _PARAMS.finditer(name[:4096])}
    owners = None
    for name in means:
        statistics = own = layer = name.removesuffix("mean")
        if name in linen:
            (root, _, path), own = linen[name], usual[name]
            if not (f"{own}scale" in names or f"{own}bias" in names):
                if root not in roots:
                    raise FileError(
                        "it has Flax's batch_stats without params. Save the two together"
                    )
                owners = owners or _Owners(names, set(usual.values()))
                own = owners.of(root, path) or own
            layer = root + path
        elif (
            own[-1:] not in ("/", ".")
            or sum(own + n in names for n in ("scale", "bias", "var")) < 2
        ):
            continue
        scale, bias, var = f"{own}scale", f"{own}bias", f"{statistics}var"
        yield Names(
            layer[:-1],
            (names.get(scale, scale), names.get(bias, bias), names[name], names.get(var, var)),
        )
