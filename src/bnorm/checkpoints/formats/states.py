"""Named arrays with no settings. LayerNorm has a gamma too, so a layer is known by its mean."""

import contextlib
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bnorm.checkpoints.formats import beside
from bnorm.checkpoints.formats.stored import Budget, FileError, Stored
from bnorm.host import npz

# Gives an array by its name, once it has paid for it.
Getter = Callable[[str, Budget], np.ndarray]

_MEAN = re.compile(r"(|.*[._/])(running_mean|moving_mean)(:0)?", re.DOTALL)
_VARIANCES = {"running_var": "gluon", "moving_var": "mxnet", "moving_variance": "keras"}
_SHARDS = "If the file is one shard of several, put the others beside it"
_ASSUMED = {
    "torch": ("eps", "momentum"),
    "gluon": ("eps", "momentum", "axis"),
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
        if variance is None:
            raise FileError(f"{prefix[:-1]!r} has a running mean and no variance. {_SHARDS}")
        is_torch = variance == "running_var" and not found.keys() & {"gamma", "beta"}
        convention = "torch" if is_torch else _VARIANCES[variance]
        weight, bias = found.get("weight", found.get("gamma")), found.get("bias", found.get("beta"))
        is_impossible = is_torch and weight is None and bias is not None
        if is_impossible or (not is_whole and (weight is None or bias is None)):
            raise FileError(f"{prefix[:-1]!r} lacks its weight or its bias. {_SHARDS}")
        mean = found["running_mean" if "running_mean" in found else "moving_mean"]
        count = int(found["num_batches_tracked"].item()) if "num_batches_tracked" in found else 0
        arrays = weight, bias, mean, found[variance]
        yield Stored(prefix[:-1], convention, arrays, {}, _ASSUMED[convention], max(count, 0))


def in_shards(
    own: Mapping[str, Getter], others: list[dict[str, Getter]], is_whole: bool, budget: Budget
) -> list[Stored]:
    """Return the layers of which one file has a part, completed from the shards beside it."""
    getters, owners = dict(own), {name.rpartition(".")[0] for name in own}
    for other in others:
        getters |= {n: get for n, get in other.items() if n.rpartition(".")[0] in owners}
    return list(layers(getters, lambda name, paid: getters[name](name, paid), budget, is_whole))


def in_safetensors(path: Path) -> list[Stored]:
    import safetensors

    with contextlib.ExitStack() as stack:

        def opened(shard: Path) -> dict[str, Getter]:
            file = stack.enter_context(safetensors.safe_open(shard, "numpy"))

            def get(name: str, budget: Budget) -> np.ndarray:
                budget.spend(math.prod(file.get_slice(name).get_shape()), name)
                return np.array(file.get_tensor(name))

            return dict.fromkeys(in_natural_order(file.keys()), get)

        others, is_whole = beside.other_shards(path)
        return in_shards(opened(path), list(map(opened, others)), is_whole, Budget())


def in_npz(archive: np.lib.npyio.NpzFile) -> tuple[Collection[str], Getter]:
    def get(name: str, budget: Budget) -> np.ndarray:
        budget.spend(npz.expanded_size(archive, name) // 2, name)
        return archive[name]

    return dict.fromkeys(archive.files), get
