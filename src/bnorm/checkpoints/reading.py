"""`read`: make layers of what a checkpoint holds, with the settings that the caller adds."""

import collections
import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from bnorm.arrays.base import ITEMSIZES
from bnorm.call.check import check_eps
from bnorm.checkpoints.formats.stored import Stored
from bnorm.definition import conventions
from bnorm.definition.layout import Axis, channel_axes
from bnorm.errors import BadTypeError, BadValueError, Error
from bnorm.layer import BatchNorm
from bnorm.layer.state import ARRAYS, HIGHEST_RANK

Value = TypeVar("Value")
Setting: TypeAlias = Mapping[str, Value] | Value | None
Source = str | os.PathLike[str]


class Checkpoint(NamedTuple):
    layers: dict[str, BatchNorm]
    assumed: dict[str, dict[str, Any]]  # by layer: the settings that nobody gave
    unresolved: Mapping[str, str] = {}  # by name: why it has no layer
    remarks: Mapping[str, str] = {}  # by layer: what the user must be told of it


def _checked(setting: str, value: Any) -> Any:
    if setting == "eps":
        return check_eps(value, frozen=True)
    if setting == "momentum":
        return conventions.check_momentum(value)
    if setting == "axis":
        channel_axes(value, HIGHEST_RANK)
        return value
    return bool(conventions.flag(value, setting))


def _by_layer(given: Mapping[str, Any], names: Iterable[str]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {name: {} for name in names}
    for setting, value in given.items():
        is_one_value = isinstance(value, str | Mapping) or getattr(value, "ndim", None) == 0
        if setting == "fix_gamma" and isinstance(value, Iterable) and not is_one_value:
            value = dict.fromkeys(value, True)
        if value is None:
            continue
        pairs = value.items() if isinstance(value, Mapping) else dict.fromkeys(found, value).items()
        for name, each in pairs:
            if name not in found:
                raise BadValueError(f"{setting} names {name!r}; the layers are {', '.join(found)}")
            found[name][setting] = _checked(setting, each)
    return found


def _unique(layers: Iterable[Stored]) -> dict[str, Stored]:
    found, seen = dict[str, Stored](), collections.Counter[str]()
    for layer in layers:
        name = base = str(layer.name)
        while name in found:
            seen[base] += 1
            name = f"{base}#{seen[base] + 1}"
        found[name] = layer
    return found


def _widened(array: Any) -> Any:
    is_float8 = array is not None and array.dtype.name.startswith("float8")
    return array.astype(np.float32) if is_float8 else array


def _built(stored: Stored, given: Mapping[str, Any]) -> tuple[BatchNorm, dict[str, Any]]:
    settings = {**stored.settings, **given}
    weight, bias, mean, var = arrays = [*map(_widened, stored.arrays)]
    held = {name: a for name, a in zip(ARRAYS, arrays, strict=True) if a is not None}
    if len({a.shape for a in held.values()}) > 1 or not mean.ndim:
        raise BadValueError(f"its arrays differ: { {name: a.shape for name, a in held.items()} }")
    if not all(a.dtype.name in ITEMSIZES for a in held.values()):
        raise BadValueError(f"its arrays are not floats: {[a.dtype.name for a in held.values()]}")
    own = {name: settings.pop(name, False) for name in ("scale", "var_includes_eps")}
    if "scale" in stored.assumed and not own["scale"]:
        weight, bias = None, weight
    layer = BatchNorm(mean.shape, stored.convention, **settings)
    channel_axes(layer.axis, HIGHEST_RANK)
    layer.weight, layer.bias = (
        a if a is None else a.astype(a.dtype.newbyteorder("=")) for a in (weight, bias)
    )
    layer.running_mean[...], layer.running_var[...] = mean, var
    if own["var_includes_eps"]:
        layer.running_var -= layer.eps
        # A variance of 0 was stored as eps, rounded.
        layer.running_var[np.abs(layer.running_var) < 1e-5 * layer.eps] = 0
    layer.num_batches_tracked = stored.count
    assumed = [name for name in stored.assumed if name not in given]
    return layer, {name: own[name] if name in own else getattr(layer, name) for name in assumed}


def opened(path: Source, symbol: Source | None = None, **given: Any) -> Checkpoint:
    from bnorm.checkpoints import files

    for name, value in ("path", path), ("symbol", symbol or ""):
        if not isinstance(value, str | os.PathLike):
            raise BadTypeError(f"{name} is of type {type(value).__name__}; pass a file's path")
    with np.errstate(all="ignore"):
        found = files.found_in(Path(path), None if symbol is None else Path(symbol))
        if isinstance(found, dict):
            for name, settings in _by_layer(given, found).items():
                vars(found[name]).update(
                    (k, v) for k, v in settings.items() if k in vars(found[name])
                )
            return Checkpoint(found, {}, getattr(found, "unresolved", {}))
        everything = _unique(found)
        named = {name: each for name, each in everything.items() if each.arrays}
        said = {name: each.remark for name, each in everything.items() if each.remark}
        unresolved = {name: said.pop(name) for name in everything if name not in named}
        checkpoint = Checkpoint({}, {}, unresolved, said)
        for name, settings in _by_layer(given, named).items():
            try:
                checkpoint.layers[name], checkpoint.assumed[name] = _built(named[name], settings)
            except Error as error:
                raise BadValueError(f"cannot read {path}: in {name!r}, {error}") from error
    return checkpoint


def some_of(names: list[str]) -> str:
    return ", ".join(map(repr, names[:3])) + (f" and {len(names) - 3} more" if names[3:] else "")


def remarks(checkpoint: Checkpoint) -> list[str]:
    layers = collections.defaultdict(list)
    for name, remark in checkpoint.remarks.items():
        layers[remark].append(name)
    return [f"for {some_of(names)}, {remark}" for remark, names in layers.items()]


def assumptions(checkpoint: Checkpoint) -> str | None:
    """Say which settings were assumed, or return None if no output depends on them."""
    layers = collections.defaultdict(list)
    for name, settings in checkpoint.assumed.items():
        for setting, value in settings.items():
            layers[setting, value].append(name)
    if all(setting == "momentum" for setting, _ in layers):
        return None
    said = []
    for (setting, value), names in layers.items():
        is_general, which = len(names) == len(checkpoint.layers), some_of(names)
        said.append(f"{setting}={value}" if is_general else f"{setting}={value} for {which}")
    return "; ".join(said)


def read(
    path: Source,
    *,
    eps: Setting[float] = None,
    momentum: Setting[float] = None,
    axis: Setting[Axis] = None,
    fix_gamma: Setting[bool] | Iterable[str] = None,
    scale: Setting[bool] = None,
    var_includes_eps: Setting[bool] = None,
    symbol: Source | None = None,
) -> dict[str, BatchNorm]:
    """Return each BatchNorm of a checkpoint as a layer that gives the same output in inference.

    Nothing from the file is run or imported, and no framework is needed. One warning says what was
    assumed where the file holds no settings.

    Args:
        path: A file of PyTorch, safetensors, ONNX, Keras, Flax, Paddle, MXNet or Deeplearning4j, an
            index of shards, or a folder such as `save_pretrained` writes.
        eps, momentum, axis, fix_gamma: Settings that win over the file's. Each is one value for all
            layers, or a dict by name. `fix_gamma` may also be any iterable of names.
        scale: Whether a Keras layer's only parameter is its gamma.
        var_includes_eps: Whether the stored variance has eps in it, as in Deeplearning4j up to
            1.0.0-beta on a CPU.
        symbol: MXNet's JSON, if it does not lie beside the parameters.

    Returns:
        A dict from each layer's name in the file to a `BatchNorm`.

    Raises:
        bnorm.Error: If the file cannot be read or is past a limit, or a setting is bad.
    """
    given = {"eps": eps, "momentum": momentum, "axis": axis, "fix_gamma": fix_gamma}
    checkpoint = opened(path, symbol, **given, scale=scale, var_includes_eps=var_includes_eps)
    messages = [f"In {path}, {remark}" for remark in remarks(checkpoint)]
    if said := assumptions(checkpoint):
        messages += [
            f"{path} does not hold every setting, so bnorm assumed {said}. Pass them to read"
        ]
    if messages:
        warnings.warn(". ".join(messages), RuntimeWarning, stacklevel=2)
    if checkpoint.unresolved:
        reasons = "; ".join(f"{name!r}: {why}" for name, why in checkpoint.unresolved.items())
        warnings.warn(f"no layer could be made for {reasons}", RuntimeWarning, stacklevel=2)
    return dict(checkpoint.layers)
