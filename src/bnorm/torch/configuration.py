"""`configure`, which sets options on the layers of a model that one did not write."""

import fnmatch
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from bnorm.definition import batching, conventions
from bnorm.errors import BadTypeError, BadValueError, UnsupportedError
from bnorm.torch import internals
from bnorm.torch.layers import takeover
from bnorm.torch.layers.adopted import Adopted
from bnorm.torch.layers.common import Ours, modules_of
from bnorm.torch.layers.options import PLAIN, WithOptions

Where = str | Callable[[str, nn.Module], object] | None

_FLAGS = ("frozen", "skip_nonfinite", "update_once")
_CHECKS: dict[str, Callable[[Any], object]] = {
    "momentum": conventions.check_momentum,
    "ghost": batching.check_ghost,
    "renorm": batching.check_limits,
}


def _checked(name: str, value: object) -> object:
    if name in _CHECKS:
        return _CHECKS[name](value)
    if name not in _FLAGS:
        known = ", ".join((*_FLAGS, *_CHECKS))
        raise BadTypeError(f"configure has no option {name!r}; its options are {known}")
    if not isinstance(value, bool | np.bool_):
        raise BadTypeError(f"{name} is {value!r}; use True or False")
    return bool(value)


def _chosen(model: nn.Module, where: Where) -> dict[nn.Module, str]:
    """A layer that lies in several places is chosen by any of its names."""
    if not (where is None or isinstance(where, str) or callable(where)) or isinstance(
        where, nn.Module
    ):
        raise BadTypeError(
            f"where is of type {type(where).__name__}; pass a pattern such as 'backbone.*', or a "
            "function of a layer's name and the layer"
        )
    layers = [
        pair for pair in model.named_modules(remove_duplicate=False) if takeover.is_layer(pair[1])
    ]
    if not layers:
        raise BadValueError("the model has no BatchNorm module")
    chosen = {
        layer: name
        for name, layer in layers
        if where is None
        or (fnmatch.fnmatchcase(name, where) if isinstance(where, str) else where(name, layer))
    }
    if not chosen:
        some = ", ".join(repr(name) for name, _ in layers[:3])
        raise BadValueError(
            f"where={where!r} matches no BatchNorm. A pattern must match a whole name, and the "
            f"first names are {some}"
        )
    return chosen


def _has_own_attribute(layer: nn.Module, option: str) -> bool:
    if isinstance(layer, Adopted):
        return option in layer._bnorm_tags
    return not isinstance(layer, WithOptions) and hasattr(layer, option)


def _obstacle(layer: Any, wanted: list[str]) -> str | None:
    """Return the reason why the layer cannot have these options switched on, if there is one."""
    if reason := takeover.obstacle(layer):
        return reason
    for option in wanted:
        if _has_own_attribute(layer, option):
            return f"it has an attribute of its own named {option!r}"
    has_statistics = layer.track_running_stats and layer.running_mean is not None
    if not has_statistics and not {"frozen", "renorm"}.isdisjoint(wanted):
        return "it has no running statistics"
    if takeover.synchronizes(layer) and not {"ghost", "renorm"}.isdisjoint(wanted):
        return "a SyncBatchNorm has neither ghost batches nor renormalization"
    return None


def configure(model: nn.Module, where: Where = None, **options: Any) -> nn.Module:
    """Set options on some or all of a model's BatchNorms, in place.

    It works before or after `fuse`, on subclasses too, and between steps for a schedule. The
    options survive `model.train()`, copying and pickling. A layer that is given an option which
    PyTorch lacks becomes bnorm's, as under `convert`.

    Args:
        model: Any module.
        where: A shell pattern on a layer's name, such as "backbone.*", or a function of the name
            and the layer that returns whether to choose it. By default all layers are chosen.
        **options: Any of `frozen`, `momentum`, `ghost`, `renorm`, `skip_nonfinite` and
            `update_once`, with the meanings that they have in `BatchNorm2d`. False or None
            switches one off, except that a momentum of None is a plain average.

    Returns:
        The model.

    Raises:
        bnorm.Error: If an option is unknown, a value is bad, no layer is chosen, or a chosen layer
            cannot take an option. Nothing has then been changed.
    """
    modules_of(model)
    options = {name: _checked(name, value) for name, value in options.items()}
    chosen = _chosen(model, where)
    # The others multiply and add by hand, as torchvision's FrozenBatchNorm2d does.
    layers = [layer for layer in chosen if isinstance(layer, internals.BatchNormBase)]
    if not layers and options != {"frozen": True}:
        raise UnsupportedError("every chosen layer is frozen by its own class, and takes no option")
    wanted = [name for name, value in options.items() if value != PLAIN.get(name, value)]
    for layer in layers if wanted else ():
        if reason := _obstacle(layer, wanted):
            raise UnsupportedError(f"{chosen[layer]!r} cannot take {' or '.join(wanted)}: {reason}")

    for layer in layers:
        if wanted and not isinstance(layer, WithOptions):
            takeover.take(layer, with_subclasses=True)
        has_options = isinstance(layer, Ours | WithOptions)
        for name, value in options.items():
            if name == "momentum" or (has_options and not _has_own_attribute(layer, name)):
                setattr(layer, name, value)
    return model
