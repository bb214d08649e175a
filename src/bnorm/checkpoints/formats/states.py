"""Named arrays with no settings. LayerNorm has a gamma too, so a layer is known by its mean."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np

from bnorm.checkpoints.formats.stored import Budget, FileError, Stored
from bnorm.host import npz

# Gives an array by its name, once it has paid for it.
Getter = Callable[[str, Budget], np.ndarray]

_MEAN = re.compile(r"(|.*[._/])(running_mean|moving_mean)(:0)?", re.DOTALL)
_VARIANCES = {"running_var": "gluon", "moving_var": "mxnet", "moving_variance": "keras"}
_ASSUMED = {
    "torch": ("eps", "momentum"),
    "gluon": ("eps", "momentum", "axis"),
    "keras": ("eps", "momentum", "axis"),
    "mxnet": ("eps", "momentum", "axis", "fix_gamma"),
}


def in_natural_order(names: Collection[str]) -> list[str]:
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(12), name))


def layers(names: Collection[str], get: Getter, budget: Budget) -> Iterator[Stored]:
    """`names` must be quick to search."""
    for prefix, _, suffix in (m.groups("") for m in map(_MEAN.fullmatch, names) if m):
        roles = "weight", "gamma", "bias", "beta", "running_mean", "moving_mean", *_VARIANCES
        found = {
            role: get(prefix + role + suffix, budget)
            for role in (*roles, "num_batches_tracked")
            if prefix + role + suffix in names
        }
        variance = next((role for role in _VARIANCES if role in found), None)
        if variance is None:
            raise FileError(f"{prefix[:-1]!r} has a running mean and no variance")
        is_torch = variance == "running_var" and not found.keys() & {"gamma", "beta"}
        convention = "torch" if is_torch else _VARIANCES[variance]
        weight, bias = found.get("weight", found.get("gamma")), found.get("bias", found.get("beta"))
        mean = found["running_mean" if "running_mean" in found else "moving_mean"]
        count = int(found["num_batches_tracked"].item()) if "num_batches_tracked" in found else 0
        arrays = weight, bias, mean, found[variance]
        yield Stored(prefix[:-1], convention, arrays, {}, _ASSUMED[convention], max(count, 0))


def in_safetensors(path: Path) -> list[Stored]:
    import safetensors

    with safetensors.safe_open(path, "numpy") as file:

        def get(name: str, budget: Budget) -> np.ndarray:
            budget.spend(math.prod(file.get_slice(name).get_shape()), name)
            return np.array(file.get_tensor(name))

        return list(layers(dict.fromkeys(in_natural_order(file.keys())), get, Budget()))


def in_npz(archive: np.lib.npyio.NpzFile) -> tuple[Collection[str], Getter]:
    def get(name: str, budget: Budget) -> np.ndarray:
        budget.spend(npz.expanded_size(archive, name) // 2, name)
        return archive[name]

    return dict.fromkeys(archive.files), get
