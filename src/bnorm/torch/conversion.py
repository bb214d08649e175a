"""Put bnorm into a model, and take it out again. Each function works in place.

A module is converted by changing its class, so it stays the same object, with the same parameters,
hooks and training flag, in every place that shares it.
"""

import warnings

from torch import nn

from bnorm.definition.activations import TABLE
from bnorm.errors import BadTypeError
from bnorm.torch.fusion import records
from bnorm.torch.layers import takeover
from bnorm.torch.layers.common import Ours, modules_of


def _take_all(model: nn.Module, with_subclasses: bool) -> list[Ours]:
    """Take over what can be taken, and return all of the model's layers that are now bnorm's."""
    modules = modules_of(model)
    for module in modules:
        takeover.take(module, with_subclasses)
    ours = [module for module in modules if isinstance(module, Ours)]
    if not ours:
        layers = filter(takeover.is_layer, modules)
        reasons = {takeover.obstacle(layer) or "only fuse takes subclasses" for layer in layers}
        why = "; ".join(sorted(reasons)) or "the model has no BatchNorm module"
        warnings.warn(f"bnorm converted nothing: {why}", RuntimeWarning, stacklevel=3)
    return ours


def _activations_beside_layers(model: nn.Module) -> tuple[str, ...]:
    """Return the names of the activation modules that lie in or beside one of bnorm's layers."""
    kinds = set()
    for parent in model.modules():
        if any(isinstance(module, Ours) for module in (parent, *parent.children())):
            kinds |= {type(child).__name__.lower() for child in parent.children()}
    return tuple(name for name in TABLE if name.replace("_", "") in kinds)


def convert(model: nn.Module) -> nn.Module:
    """Swap PyTorch's BatchNorm modules for bnorm's, in place.

    Args:
        model: Any module. Its subclasses of BatchNorm and its frozen layers are left as they are.

    Returns:
        The model.

    Raises:
        bnorm.Error: If `model` is not a module.
    """
    _take_all(model, with_subclasses=False)
    return model


def fuse(model: nn.Module, recompute: bool = False) -> nn.Module:
    """Give every BatchNorm bnorm's kernels, and one backward with its activation, in place.

    On a GPU the work is left to PyTorch, unless Triton is preferred or a tuning chose it. `report`
    says what was fused, what was not, and why.

    Args:
        model: Any module.
        recompute: Whether to drop each BatchNorm's result, and rebuild it from its input for
            backward. That saves memory on any device.

    Returns:
        The model.

    Raises:
        bnorm.Error: If `model` is not a module, or `recompute` is not True or False.
    """
    if not isinstance(recompute, bool):
        raise BadTypeError(f"recompute is {recompute!r}; use True or False")
    layers = _take_all(model, with_subclasses=True)
    new = records.new(len(layers), recompute, _activations_beside_layers(model))
    for layer, record in zip(layers, new, strict=True):
        vars(layer)["_bnorm_record"] = record
    return model


def revert(model: nn.Module) -> nn.Module:
    """Give back PyTorch's own modules and the model's own classes, in place. No output changes.

    A layer with an option becomes a subclass of PyTorch's that keeps it. Someone else's subclass
    that bnorm synchronizes, or has given an option, stays bnorm's.

    Args:
        model: Any module.

    Returns:
        The model.

    Raises:
        bnorm.Error: If `model` is not a module.
    """
    for module in modules_of(model):
        if isinstance(module, Ours):
            vars(module).pop("_bnorm_record", None)
            if module._bnorm_can_revert():
                module._bnorm_revert()
    return model
