"""Keras 2 and 3: `.keras`, `.weights.h5` with its shards, and `.h5`."""

import collections
import contextlib
import glob
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from bnorm.arrays.numpy_arrays import dtype_named
from bnorm.checkpoints.formats import beside, keras_configs, states, zips
from bnorm.checkpoints.formats.keras_configs import Configured
from bnorm.checkpoints.formats.stored import (
    Budget,
    FileError,
    Stored,
    json_file,
    json_member,
    member,
    parsed,
)

_UNKNOWN = ("eps", "momentum", "axis")
_CLASS = re.compile(r"(sync_)?batch_normalization(_v\d)?(_\d+)?")
_LIKELY_NAME = re.compile(r"batch_?norm|(^|[\W_])bn($|[\W_\d])", re.IGNORECASE)
_NOT_LAYERS = re.compile(r"(^|[/_])(optimizers?|metrics?|auc)[/_\d]")
_OTHER_NORM = re.compile(r"(group|layer|instance|rms|unit)_?norm", re.IGNORECASE)
_SHARD = re.compile(r"(.*)_\d{5}\.weights\.h5", re.DOTALL)


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


class _Weights:
    """Only what hard links reach, so nothing outside the file."""

    def __init__(self, files: Sequence[h5py.File]) -> None:
        self.budget, self.paths = Budget(), dict[str, tuple[h5py.File, str]]()
        for file in files:
            found = list[str]()
            file.visit(found.append)
            for path in found:
                # Keras 2 on Windows writes backslashes.
                self.paths.setdefault(path.replace("\\", "/"), (file, path))

    def __getitem__(self, path: str) -> Any:
        if path not in self.paths:
            raise FileError(f"it has no {path}")
        file, name = self.paths[path]
        return file[name]

    def array(self, path: str) -> np.ndarray:
        dataset = self[path]
        if dataset.is_virtual or dataset.external or dataset.dtype.itemsize > 8:
            raise FileError(f"{path} is not an array of numbers that lies in this file")
        self.budget.spend(dataset.size, path)
        values = np.asarray(dataset[()])
        return values.view(dtype_named("bfloat16")) if values.dtype == "V2" else values

    def variables(self, group: str) -> list[str]:
        found = list[str]()
        while (path := f"{group}vars/{len(found)}") in self.paths:
            found.append(path)
        return found

    def name(self, group: str) -> str | None:
        has_vars = f"{group}vars" in self.paths
        name = self[f"{group}vars"].attrs.get("name") if has_vars else None
        return None if name is None else _text(name)


def _with_config(layer: Configured, arrays: list[Any]) -> Stored:
    """`arrays` has None for the weight or the bias that is switched off."""
    config, axis = layer.config, layer.config.get("axis", -1)
    axes, (_, _, mean, _) = sorted(axis) if isinstance(axis, list) else [axis], arrays
    ghost = config.get("virtual_batch_size")
    if (
        ghost and min(axes) > 1
    ):  # tf.keras puts in an axis for the runs, and stores axes after that.
        shape, axes = [mean.shape[each] for each in axes], [each - 1 for each in axes]
    else:  # With several axes, or with runs, the arrays have x's rank.
        shape = [mean.shape[each] for each in axes] if len(axes) > 1 else [mean.size]
    arrays = [array if array is None else array.reshape(shape) for array in arrays]
    settings = {"eps": config.get("epsilon", 1e-3), "momentum": config.get("momentum", 0.99)}
    settings |= {"axis": axes[0] if len(axes) == 1 else tuple(axes), "ghost": ghost}
    settings |= {"use_global_stats": not config.get("trainable", True)}
    return Stored("/".join(layer.names), "keras", tuple(arrays), settings)


def _is_norm(weights: _Weights, group: str) -> bool:
    """In a list of layers a group has its class's name. Elsewhere it has an attribute's."""
    *_, parent, own = "", "", *group.split("/")[:-1]
    variables = weights.variables(group)
    shapes = {weights[path].shape for path in variables}
    if not 2 <= len(variables) <= 7 or len(shapes) > 1:
        return False
    if _CLASS.fullmatch(own) or _CLASS.fullmatch(weights.name(group) or ""):
        return True
    names = f"{own} {weights.name(group)}"
    if len(shapes.pop()) != 1 or _OTHER_NORM.search(names):
        return False
    is_likely = parent not in keras_configs.LISTS and _LIKELY_NAME.search(names)
    if len(variables) == 2:  # Another norm's gamma and beta differ in that a variance is positive.
        return bool(is_likely and (weights.array(variables[-1]) > 0).all())
    if len(variables) == 4:  # A metric or an optimizer can have four vectors too.
        return bool(is_likely or not _NOT_LAYERS.search(group))
    return bool(is_likely and len(variables) == 3)


def _as_vectors(layer: Stored) -> Stored:
    """With `virtual_batch_size`, tf.keras stores C values in a shape such as (1, 1, C)."""
    weight, bias, mean, var = layer.arrays
    if mean.ndim == 1 or max(mean.shape, default=0) != mean.size:
        return layer
    weight, bias = (each if each is None else each.ravel() for each in (weight, bias))
    return layer._replace(arrays=(weight, bias, mean.ravel(), var.ravel()))


def _without_config(weights: _Weights, group: str) -> Stored:
    parts = group.split("/")[:-1]
    names = [
        weights.name("/".join(parts[: n + 1]) + "/") or part
        for n, part in enumerate(parts)
        if part not in keras_configs.LISTS
    ]
    paths = weights.variables(group)
    # Renormalization adds three more after the usual two to four.
    *parameters, mean, var = map(weights.array, paths[:-3] if len(paths) > 4 else paths)
    if len(parameters) == 1:
        # Nothing says which of the two it is. A gamma starts at 1, and a beta at 0.
        settings = {"scale": bool(np.median(parameters[0].astype(np.float64)) > 0.5)}
        arrays = parameters[0], None, mean, var
        return Stored("/".join(names), "keras", arrays, settings, (*_UNKNOWN, "scale"))
    weight, bias = parameters or (None, None)
    return Stored("/".join(names), "keras", (weight, bias, mean, var), {}, _UNKNOWN)


def _by_class_and_order(weights: _Weights, model: Any) -> Iterator[Stored]:
    configured = {each.group: each for each in keras_configs.norms(model, weights.paths)}
    # A layer that several models share has its arrays only where it was first visited.
    stored = {each.names[-1:] for group, each in configured.items() if weights.variables(group)}
    for group, layer in configured.items():
        if not weights.variables(group) and layer.names[-1:] in stored:
            continue
        has = layer.config.get("scale", True), layer.config.get("center", True), True, True
        paths, count = weights.variables(group), sum(map(bool, has))
        if len(paths) == count + (3 if layer.config.get("renorm") else 0):
            found = iter(paths)
            yield _with_config(layer, [weights.array(next(found)) if h else None for h in has])
        else:
            raise FileError(
                f"{'/'.join(layer.names)!r} needs {count} arrays, and {group} has {len(paths)}"
            )
    # A subclassed model's config does not list its layers.
    for path in states.in_natural_order(weights.paths):
        if path.endswith("/vars") and path[:-4] not in configured and _is_norm(weights, path[:-4]):
            yield _as_vectors(_without_config(weights, path[:-4]))


def _listed(attributes: Any, key: str) -> list[str]:
    """A long list is cut into attributes with numbers."""
    keys = [each for each in attributes if re.fullmatch(rf"{key}\d*", each)]
    return [_text(name) for each in states.in_natural_order(keys) for name in attributes[each]]


def _matched(
    top: str, found: list[Stored], layers: list[Configured]
) -> Iterator[tuple[Stored, Configured | None]]:
    """Give each layer its settings. A custom layer may hold BatchNorms that no config lists."""
    if len(layers) == len(found):  # The statistics are listed in the order of their layers.
        yield from zip(found, layers, strict=True)
        return
    by_name = collections.defaultdict[str, collections.deque[Configured]](collections.deque)
    for layer in layers:
        by_name[layer.names[-1]].append(layer)
    for each in found:
        own = each.name.rpartition("/")[2]
        waiting = by_name.get(own)
        yield each, waiting.popleft() if waiting else None
    # A layer that is shared within the model is listed twice, and stored once.
    if missing := by_name.keys() - {each.name.rpartition("/")[2] for each in found}:
        raise FileError(f"{top!r} has no weights for its BatchNorm {min(missing)!r}")


def _by_name(weights: _Weights, root: str, tops: list[str], model: Any) -> Iterator[Stored]:
    configured = collections.defaultdict(list)
    for listed in keras_configs.norms(model, ()):
        configured[listed.names[0]].append(listed)
    for top in dict.fromkeys([*tops, *configured]):
        names = dict.fromkeys(_listed(weights[root + top].attrs, "weight_names"))

        def get(name: str, budget: Budget, top: str = top) -> np.ndarray:
            return weights.array(f"{root}{top}/{name}")

        if any(re.search(r"_running_std(:0)?$", name) for name in names):
            raise FileError(
                "it is from Keras 1, whose running_std holds a variance in some releases and a "
                "deviation in others. Load it with Keras 2.2, and save it again"
            )
        found = list(states.layers(names, get, weights.budget))
        for each, layer in _matched(top, found, configured[top]):
            if layer is None:
                is_own = len(found) == 1 and re.fullmatch(
                    rf"(.*/)?{re.escape(top)}(_\d+)?", each.name
                )
                name = top if is_own else f"{top}/{each.name.rpartition('/')[2]}"
                yield _as_vectors(each._replace(name=name))
                continue
            has = [bool(layer.config.get(key, True)) for key in ("scale", "center")]
            if has != [array is not None for array in each.arrays[:2]]:
                raise FileError(f"the gamma and beta of {each.name!r} do not fit its settings")
            yield _with_config(layer, list(each.arrays))


def _from_hdf5(source: Any, model: Any) -> list[Stored]:
    with h5py.File(source, "r", locking=False) as file:
        weights = _Weights([file])
        if "model_config" in file.attrs:
            model = parsed(file.attrs["model_config"], "its model_config")
        root = "model_weights/" if "model_weights" in weights.paths else ""
        tops = _listed((weights["model_weights"] if root else file).attrs, "layer_names")
        if root or tops:
            return list(_by_name(weights, root, tops, model))
        if not any(path.endswith("vars") for path in weights.paths):
            raise FileError("it is HDF5, and holds no weights as Keras writes them")
        return list(_by_class_and_order(weights, model))


def _from_shard(path: Path, stem: str) -> list[Stored]:
    """Return the layers of which this shard has a part. A cut may fall within a layer."""
    shards = sorted(path.parent.glob(f"{glob.escape(stem)}_{'[0-9]' * 5}.weights.h5"))
    listed = beside.listed_shards(beside.json_if_any(path.with_name(f"{stem}.weights.json")))
    is_whole = bool(listed) and listed <= {each.name for each in shards}
    with contextlib.ExitStack() as stack:
        files = {each: stack.enter_context(h5py.File(each, "r", locking=False)) for each in shards}
        own, weights = _Weights([files[path]]), _Weights(list(files.values()))
        groups = {name.rpartition("vars/")[0] for name in own.paths if re.search(r"vars/\d", name)}
        found = []
        for group in states.in_natural_order(groups):
            count, is_norm = len(weights.variables(group)), _is_norm(weights, group)
            if not is_whole and count < 4 and (is_norm or _CLASS.search(group)):
                raise FileError(
                    f"it is one shard of several, and {group[:-1]!r} may be cut. Put the others "
                    f"and {stem}.weights.json beside it"
                )
            if is_norm:
                found.append(_without_config(weights, group))
        return found


def read(paths: Sequence[Path], config: Path | None) -> list[Stored]:
    """Read one file or all of a model's shards. A model that is not zipped has a `config`."""
    if len(paths) > 1 or config is not None:
        model = {} if config is None else json_file(config, config.name)
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(h5py.File(each, "r", locking=False)) for each in paths]
            return list(_by_class_and_order(_Weights(files), model))
    if not zips.is_zip(path := paths[0]):
        shard = _SHARD.fullmatch(path.name)
        return _from_hdf5(path, {}) if shard is None else _from_shard(path, shard[1])
    with zipfile.ZipFile(path) as archive:
        model = json_member(archive, "config.json")
        with zips.seekable(path, archive, member(archive, "model.weights.h5")) as source:
            return _from_hdf5(source, model)
