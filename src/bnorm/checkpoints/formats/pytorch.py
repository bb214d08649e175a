"""A state dict that `torch.save` wrote, alone or inside a training checkpoint."""

import collections
import contextlib
import functools
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bnorm.arrays.torch_tensors import TORCH
from bnorm.checkpoints.formats import beside, states, zips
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


def _verifier(archive: zipfile.ZipFile) -> Callable[[torch.Tensor], None]:
    """PyTorch checks no checksum. Check the pickle's now, and return a check of a tensor's."""
    by_size = collections.defaultdict(list)
    for info in archive.infolist():
        if not info.CRC:  # PyTorch can be told to write none.
            continue
        if info.filename.endswith(("/data.pkl", "/byteorder")):
            zips.verify(archive, info)
        else:
            by_size[info.file_size].append(info)

    def verify(tensor: torch.Tensor) -> None:
        # Nothing says which member a tensor came from, but its storage has that member's size.
        for info in by_size.pop(tensor.untyped_storage().nbytes(), ()):
            zips.verify(archive, info)

    return verify


def _opened(
    stack: contextlib.ExitStack, path: Path, is_zip: bool
) -> dict[str, dict[str, states.Getter]]:
    """Return a getter for each tensor of each dict, by the way to that dict."""
    verify = _verifier(stack.enter_context(zipfile.ZipFile(path))) if is_zip else None

    def get(tensors: dict[str, torch.Tensor], name: str, budget: Budget) -> np.ndarray:
        budget.spend(tensors[name].numel(), name)
        if verify is not None:
            verify(tensors[name])
        return np.array(TORCH.to_numpy(tensors[name]))

    root = _loaded(path, is_zip)
    dicts = _dicts(root if isinstance(root, dict | list | tuple) else ())
    return {way: dict.fromkeys(each, functools.partial(get, each)) for way, each in dicts.items()}


def read(path: Path, is_zip: bool) -> list[Stored]:
    """Names begin with the way to their dict only if several dicts hold BatchNorms."""
    budget, found = Budget(), {}
    with contextlib.ExitStack() as stack:
        opened = functools.cache(lambda shard: _opened(stack, shard, is_zip))
        others, is_whole = beside.other_shards(path)
        for way, own in opened(path).items():
            rest = [opened(other).get(way, {}) for other in others]
            if layers := states.in_shards(own, rest, is_whole, budget):
                found[way] = layers
    return [
        layer._replace(name=(way + layer.name).rstrip(".")) if len(found) > 1 else layer
        for way, layers in found.items()
        for layer in layers
    ]
