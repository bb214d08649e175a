"""Named arrays with no settings. LayerNorm has a gamma too, so a layer is known by its mean."""

import contextlib
import functools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bnorm.arrays.numpy_arrays import dtype_named
from bnorm.checkpoints.formats import beside, flax_names
from bnorm.checkpoints.formats.stored import Budget, FileError, Stored
from bnorm.host import npz

# Gives an array by its name, once it has paid for it.
Getter = Callable[[str, Budget], np.ndarray]


class Group(NamedTuple):
    """The arrays of one model, and by each layer's name the settings that the file holds."""

    getters: dict[str, Getter]
    settings: dict[str, dict[str, Any] | None]  # None is for a layer without running statistics.


# It opens one file, and gives its groups by the way to each.
Opener = Callable[[contextlib.ExitStack, Path], dict[str, Group]]

_MEAN = re.compile(r"(|.*[._/])(running_mean|moving_mean)(:0)?", re.DOTALL)
_VARIANCES = {"running_var": "gluon", "moving_var": "mxnet", "moving_variance": "keras"}
_SHARDS = "If the file is one shard of several, put the others beside it"
_ASSUMED = {
    "torch": ("eps", "momentum"),
    "gluon": ("eps", "momentum", "axis"),
    "flax": ("eps", "momentum", "axis"),
    "keras": ("eps", "momentum", "axis"),
    "mxnet": ("eps", "momentum", "axis", "fix_gamma"),
}


def in_natural_order(names: Collection[str]) -> list[str]:
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(12), name))


def _parameter(names: Collection[str], get: Getter, budget: Budget, prefix: str, role: str) -> Any:
    """Return a weight or a bias that PyTorch computes from other arrays, or None if none does."""
    original, mask = f"{prefix}{role}_orig", f"{prefix}{role}_mask"
    if original in names and mask in names:  # It is pruned.
        values, kept = get(original, budget), get(mask, budget)
        if values.shape == kept.shape:
            return values * kept.astype(values.dtype)
    parametrized = (f"{prefix}parametrizations.{role}.original{n}" for n in ("", "0"))
    for name in (original, mask, f"{prefix}{role}_g", f"{prefix}{role}_v", *parametrized):
        if name in names:
            raise FileError(
                f"the {role} of {prefix[:-1]!r} is computed from {name!r} in a way that the file "
                "does not hold. Remove the parametrization in PyTorch, and save the model again"
            )
    return None


def _of_flax(
    names: Collection[str], get: Getter, budget: Budget, is_whole: bool
) -> Iterator[Stored]:
    for layer, wanted in flax_names.layers(names):
        if not is_whole and not all(each in names for each in wanted):
            raise FileError(f"{layer!r} lacks some of its arrays. {_SHARDS}")
        if wanted[-1] in names:
            arrays = tuple(get(each, budget) if each in names else None for each in wanted)
            yield Stored(layer, "flax", arrays, {}, _ASSUMED["flax"])


def layers(
    names: Collection[str], get: Getter, budget: Budget, is_whole: bool = True
) -> Iterator[Stored]:
    """`names` must be quick to search. Unless they are the whole model, a layer may be cut."""
    for name in names:
        if name.endswith("parametrizations.running_mean.original"):
            raise FileError(f"{name!r} is parametrized. Remove that, and save the model again")
    for prefix, _, suffix in (m.groups("") for m in map(_MEAN.fullmatch, names) if m):
        roles = "weight", "gamma", "bias", "beta", "running_mean", "moving_mean", *_VARIANCES
        found = {
            role: get(prefix + role + suffix, budget)
            for role in (*roles, "num_batches_tracked")
            if prefix + role + suffix in names
        }
        for role in {"weight", "bias"} - found.keys():
            if (computed := _parameter(names, get, budget, prefix, role)) is not None:
                found[role] = computed
        variance = next((role for role in _VARIANCES if role in found), None)
        mean = found["running_mean" if "running_mean" in found else "moving_mean"]
        # Models keep other running means too, as of a loss or of their inputs.
        is_alone = is_whole and len(found) == 1
        if mean.ndim == 0 or (variance is None and (is_alone or f"{prefix}running_std" in names)):
            continue
        if variance is None:
            raise FileError(f"{prefix[:-1]!r} has a running mean and no variance. {_SHARDS}")
        is_torch = variance == "running_var" and not found.keys() & {"gamma", "beta"}
        convention = "torch" if is_torch else _VARIANCES[variance]
        weight, bias = found.get("weight", found.get("gamma")), found.get("bias", found.get("beta"))
        is_impossible = is_torch and weight is None and bias is not None
        if is_impossible or (not is_whole and (weight is None or bias is None)):
            raise FileError(f"{prefix[:-1]!r} lacks its weight or its bias. {_SHARDS}")
        count = int(found["num_batches_tracked"].item()) if "num_batches_tracked" in found else 0
        arrays = weight, bias, mean, found[variance]
        yield Stored(prefix[:-1], convention, arrays, {}, _ASSUMED[convention], max(count, 0))
    for prefix in (name.removesuffix("_variance") for name in names if name.endswith("._variance")):
        if f"{prefix}_mean" in names:  # Paddle's rules are Gluon's.
            wanted = [prefix + role for role in ("weight", "bias", "_mean", "_variance")]
            found_there = tuple(get(each, budget) if each in names else None for each in wanted)
            yield Stored(prefix[:-1], "gluon", found_there, {}, _ASSUMED["gluon"])
    yield from _of_flax(names, get, budget, is_whole)


def _with_own_settings(layer: Stored, settings: dict[str, Any]) -> Stored:
    settings = dict(settings)
    convention = settings.pop("convention", layer.convention)
    remark = settings.pop("remark", None)
    assumed = tuple(name for name in layer.assumed if name not in settings)
    return layer._replace(convention=convention, settings=settings, assumed=assumed, remark=remark)


def _owner(name: str) -> str:
    """Return what the names of one layer's arrays have in common."""
    return re.sub(r"(^|[./])(params|batch_stats)(?=[./])|[./][^./]*$", "", name)


def read(opener: Opener, paths: Sequence[Path]) -> list[Stored]:
    """Return the layers of all a model's shards, or those of which one file has a part.

    A name begins with the way to its model only if several in the file have BatchNorms.
    """
    others, is_whole = beside.other_shards(paths[0]) if len(paths) == 1 else ([], True)
    groups, budget, found = dict[str, Group](), Budget(), dict[str, list[Stored]]()
    with contextlib.ExitStack() as stack:
        for path in paths:
            for way, group in opener(stack, path).items():
                if groups.setdefault(way, group) is not group:
                    groups[way].getters.update(group.getters)
        owners = {
            (way, _owner(n)) for way, group in groups.items() if others for n in group.getters
        }
        for path in others:
            for way, (getters, _) in opener(stack, path).items():
                for name in (name for name in getters if (way, _owner(name)) in owners):
                    groups[way].getters.setdefault(name, getters[name])
        for way, (getters, settings) in groups.items():
            get = functools.partial(_by_its_getter, getters)
            for layer in layers(getters, get, budget, is_whole):
                layer = _with_own_settings(layer, settings.get(layer.name) or {})
                found.setdefault(way, []).append(layer)
            for name in (name for name, own in settings.items() if own is None):
                nothing = Stored(name, "torch", (), {}, remark="it keeps no running statistics")
                found.setdefault(way, []).append(nothing)
    named = [
        layer._replace(name=(way + layer.name).rstrip(".")) if len(found) > 1 else layer
        for way, each in found.items()
        for layer in each
    ]
    return beside.with_eps(paths[0], named)


def _by_its_getter(getters: dict[str, Getter], name: str, budget: Budget) -> np.ndarray:
    return getters[name](name, budget)


def in_npz(archive: np.lib.npyio.NpzFile) -> tuple[Collection[str], Getter]:
    def get(name: str, budget: Budget) -> np.ndarray:
        budget.spend(npz.expanded_size(archive, name) // 2, name)
        # Some releases of NumPy search a list for `archive[name]`, which makes reading quadratic.
        with archive.zip.open(f"{name}.npy") as file:  # type: ignore[union-attr]
            values = np.lib.format.read_array(file, allow_pickle=False)
        return values.view(dtype_named("bfloat16")) if values.dtype == "V2" else values

    return dict.fromkeys(archive.files), get
