"""A state dict that `torch.save` wrote, alone or inside a training checkpoint."""

import collections
import pickle
import re
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bnorm.arrays.torch_tensors import TORCH
from bnorm.checkpoints.formats import states
from bnorm.checkpoints.formats.stored import MOST_ARRAYS, Budget, FileError, Stored

_DEEPEST = 20


def _loaded(path: Path, is_zip: bool) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            # Given a name, it would choose the format by the suffix.
            if not is_zip or path.suffix == ".safetensors":
                with path.open("rb") as file:
                    return torch.load(file, "cpu", weights_only=True)
            return torch.load(path, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise FileError(
                f"it holds an object, {named[1]}, and to load that would run code from the file. "
                "Save model.state_dict() alone"
            ) from error
        raise FileError("its pickle is damaged, or holds more than tensors") from error


def _dicts(root: Any) -> dict[str, dict[str, torch.Tensor]]:
    """The tensors of each dict, by the way to it."""
    found, seen, waiting = {}, set[int](), collections.deque([("", root, 0)])
    while waiting:
        way, value, depth = waiting.popleft()
        if id(value) in seen:
            continue
        if depth > _DEEPEST or len(seen) > MOST_ARRAYS:
            raise FileError(f"it nests more than {_DEEPEST} deep, or holds too many containers")
        seen.add(id(value))
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        found[way] = {k: v for k, v in items if isinstance(k, str) and isinstance(v, torch.Tensor)}
        waiting += (
            (f"{way}{key}.", each, depth + 1)
            for key, each in items
            if isinstance(each, dict | list | tuple) and isinstance(key, str | int)
        )
    return found


def read(path: Path, is_zip: bool) -> list[Stored]:
    """Names begin with the way to their dict only if several dicts hold BatchNorms."""
    root, budget, found = _loaded(path, is_zip), Budget(), {}
    for way, tensors in _dicts(root if isinstance(root, dict | list | tuple) else ()).items():

        def get(name: str, budget: Budget, tensors: Any = tensors) -> np.ndarray:
            budget.spend(tensors[name].numel(), name)
            return np.array(TORCH.to_numpy(tensors[name]))

        if layers := list(states.layers(tensors, get, budget)):
            found[way] = layers
    return [
        layer._replace(name=(way + layer.name).rstrip(".")) if len(found) > 1 else layer
        for way, layers in found.items()
        for layer in layers
    ]
