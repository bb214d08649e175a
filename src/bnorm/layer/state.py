"""A layer's state: as a mapping under a framework's names, and as the contents of a file."""

import io
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from bnorm import arrays
from bnorm.arrays import NUMPY, Array
from bnorm.arrays.numpy_arrays import dtype_named
from bnorm.definition import conventions
from bnorm.definition.layout import channel_axes
from bnorm.errors import BadTypeError, BadValueError, Error
from bnorm.host import files
from bnorm.layer import file as layer_file
from bnorm.layer.fields import Layer

ARRAYS = ("weight", "bias", "running_mean", "running_var")
_COUNTER, _LOG_STD = "num_batches_tracked", "log10stdev"
_PENDING = ("pending_mean", "pending_var")
FLAGS = (
    *("fix_gamma", "use_global_stats", "lock_gamma_beta", "use_log_std", "deferred"),
    "skip_nonfinite",
)
_OPTIONS = (
    *("convention", "eps", "momentum", "axis", "activation", "backend"),
    *(*FLAGS, "ghost", "renorm"),
)
_SINCE_VERSION_1 = {"ghost", "renorm", "skip_nonfinite"}
HIGHEST_RANK = 64

AnyLayer = TypeVar("AnyLayer", bound=Layer)


def _host(array: Array, name: str) -> np.ndarray:
    if not hasattr(array, "__dlpack__") and not hasattr(array, "toarray"):
        try:
            return np.asarray(array)
        except ValueError as error:
            raise BadValueError(f"{name} is not an array: {error}") from error
    return np.asarray(arrays.convert(array, arrays.describe(array, name), NUMPY))


def _float64(array: Array, name: str) -> np.ndarray:
    values = _host(array, name)
    if not values.dtype.name.startswith(("float", "bfloat", "int", "uint")):
        raise BadTypeError(f"{name} has dtype {values.dtype}; use real numbers")
    return values.astype(np.float64)


def statistics(layer: Layer, mean: Array, var: Array) -> dict[str, np.ndarray]:
    """Return running statistics in the form in which the layer's framework stores them."""
    *_, mean_name, var_name = conventions.named(layer.convention).names
    if not layer.use_log_std:
        return {mean_name: np.array(mean), var_name: np.array(var)}
    with np.errstate(divide="ignore"):
        return {mean_name: np.array(mean), _LOG_STD: np.log10(var) / 2}


def mean_and_var(layer: Layer, stored: Mapping[str, np.ndarray]) -> tuple[Array, Array]:
    """Undo `statistics`."""
    *_, mean_name, var_name = conventions.named(layer.convention).names
    var = 10 ** (2 * stored[_LOG_STD]) if layer.use_log_std else stored[var_name]
    return stored[mean_name], var


def _parameters(layer: Layer) -> dict[str, Array]:
    names = conventions.named(layer.convention).names
    pairs = () if layer.lock_gamma_beta else zip(names, (layer.weight, layer.bias), strict=False)
    return {name: array for name, array in pairs if array is not None}


def _like_parameters(layer: Layer, values: Any) -> np.ndarray:
    other = next((a for a in (layer.weight, layer.bias) if isinstance(a, np.ndarray)), None)
    return np.full(layer.running_mean.shape, values, np.float32 if other is None else other.dtype)


def complete(layer: Layer) -> None:
    """Add a weight of ones or a bias of zeros, if the layer's framework always stores both."""
    has_neither = layer.weight is None and layer.bias is None
    if layer.convention in ("keras", "flax") or (layer.convention == "torch" and has_neither):
        return
    if layer.weight is None:
        layer.weight, layer.fix_gamma = _like_parameters(layer, 1), True
    if layer.bias is None:
        layer.bias = _like_parameters(layer, 0)


def export(layer: Layer) -> dict[str, np.ndarray]:
    state = {name: _host(array, name).copy() for name, array in _parameters(layer).items()}
    state |= statistics(layer, *layer._newest)
    if layer.convention == "torch":
        state[_COUNTER] = np.array(layer.num_batches_tracked, np.int64)
    return state


def checked(
    given: Mapping[str, Array], shapes: Mapping[str, tuple[int, ...]], what: str
) -> dict[str, np.ndarray]:
    """Return the entries as float64, or one error that names everything wrong with them."""
    if not isinstance(given, Mapping):
        raise BadTypeError(f"{what} is of type {type(given).__name__}; pass a mapping of arrays")
    values = {name: _float64(given[name], name) for name in shapes if name in given}
    faults = [f"{name!r} is missing" for name in shapes if name not in given]
    faults += [f"{name!r} is not expected" for name in given if name not in shapes]
    for name, array in values.items():
        # Deeplearning4j keeps each vector as a matrix of one row.
        if array.shape not in (shapes[name], (1, *shapes[name])):
            faults.append(f"{name!r} has shape {array.shape}, not {shapes[name]}")
    if faults:
        raise BadValueError(f"{what} does not fit: {'; '.join(faults)}. It takes {list(shapes)}")
    return {name: array.reshape(shapes[name]) for name, array in values.items()}


def restore(layer: Layer, state: Mapping[str, Array], prefix: str) -> None:
    if isinstance(state, Mapping):
        # MXNet's files mark each name as a parameter or as a statistic, and Keras 2 numbers it.
        names = {re.sub("^(arg|aux):|:0$", "", str(key)): key for key in state}
        state = {n.removeprefix(prefix): state[k] for n, k in names.items() if n.startswith(prefix)}
    shapes = {name: array.shape for name, array in export(layer).items()}
    if isinstance(state, Mapping) and _COUNTER not in state:  # as in PyTorch's older checkpoints
        shapes.pop(_COUNTER, None)
    if isinstance(state, Mapping) and layer.convention in ("mxnet", "gluon"):
        # These store gamma and beta even when switched off. They then ignore gamma, but apply beta.
        shapes |= {name: layer.running_mean.shape for name in ("gamma", "beta") if name in state}
    values = checked(state, shapes, "state")
    count = values.get(_COUNTER, np.array(layer.num_batches_tracked)).item()
    if not (count >= 0 and float(count).is_integer()):
        raise BadValueError(f"{_COUNTER} is {count}; use a whole number that is not negative")
    for name in ARRAYS:
        target = getattr(layer, name)
        if target is not None and not (isinstance(target, np.ndarray) and target.flags.writeable):
            raise BadValueError(f"the layer's {name} cannot be loaded; use a writable NumPy array")

    for name, target in _parameters(layer).items():
        target[...] = values[name]
    if layer.bias is None and "beta" in values and values["beta"].any():
        layer.bias = _like_parameters(layer, values["beta"])
    layer.running_mean[...], layer.running_var[...] = mean_and_var(layer, values)
    layer.num_batches_tracked = int(count)


def save(kind: Callable[..., Layer], layer: Layer, path: str | os.PathLike[str]) -> None:
    held = {name: _host(a, name) for name in ARRAYS if (a := getattr(layer, name)) is not None}
    held |= dict(zip(_PENDING, layer._pending or (), strict=False))
    options = {name: getattr(layer, name) for name in (*_OPTIONS, _COUNTER, "training")}
    try:  # A file that `load` would refuse must not replace one that it takes.
        contents = layer_file.packed(options, held)
        _rebuild(kind, *layer_file.unpacked(io.BytesIO(contents)))
    except (Error, ValueError, TypeError, KeyError, AttributeError) as error:
        raise BadValueError(f"the layer cannot be saved as it is: {error}") from error
    files.write_atomically(Path(path), contents)


def _rebuild(
    kind: Callable[..., AnyLayer], options: dict[str, Any], stored: Mapping[str, np.ndarray]
) -> AnyLayer:
    dtypes, count, training = (options.pop(name) for name in ("dtypes", _COUNTER, "training"))
    options = {k: tuple(v) if isinstance(v, list) else v for k, v in options.items()}
    if not (isinstance(count, int | float) and 0 <= count < 2**63 and count == int(count)):
        raise ValueError(f"its {_COUNTER} is {count!r}")
    is_known = options.keys() | _SINCE_VERSION_1 == set(_OPTIONS)
    if not (is_known and set(dtypes) <= {*ARRAYS, *_PENDING}):
        raise ValueError(f"it has the options {list(options)} and the arrays {list(dtypes)}")
    for name, value in ("training", training), *((name, options.get(name)) for name in FLAGS):
        if value not in (True, False, None):
            raise ValueError(f"its {name} is {value!r}")
    channel_axes(options["axis"], HIGHEST_RANK)
    if not all(re.fullmatch(r"(b?float|u?int)\d\w*", name) for name in dtypes.values()):
        raise ValueError(f"its arrays have the types {dtypes}")
    shape = stored["running_mean"].shape
    layer = kind(shape, scale="weight" in dtypes, center="bias" in dtypes, **options)
    shapes = dict.fromkeys([*dtypes, *ARRAYS[2:]], shape)
    values = checked({name: stored[name] for name in dtypes}, shapes, "its state")
    for name in values.keys() & ARRAYS:
        setattr(layer, name, values[name].astype(dtype_named(dtypes[name])))
    if values.keys() & _PENDING:
        layer._pending = values["pending_mean"], values["pending_var"]
    layer.num_batches_tracked, layer.training = int(count), bool(training)
    return layer


def load(kind: Callable[..., AnyLayer], path: str | os.PathLike[str]) -> AnyLayer:
    with layer_file.opened(path) as (options, stored):
        return _rebuild(kind, options, stored)
