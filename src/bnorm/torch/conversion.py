"""Put bnorm into a model, set its options, and take it out again. Each function works in place.

A module is converted by changing its class, so it stays the same object, with the same parameters,
hooks and training flag, in every place that shares it.
"""

import fnmatch
import itertools
import warnings
from collections.abc import Callable, Sequence

from torch import nn

from bnorm.definition import conventions
from bnorm.definition.activations import TABLE
from bnorm.errors import BadTypeError, BadValueError, UnsupportedError
from bnorm.torch import guards, internals
from bnorm.torch.fusion import records
from bnorm.torch.layers import base, swap
from bnorm.torch.layers.base import Layer, WithOptions, is_converted, modules_of
from bnorm.torch.options import OPTIONS, checked, switched_on

Where = str | Sequence[str] | Callable[[str, nn.Module], object] | None


def _convert_all(model: nn.Module, with_subclasses: bool) -> list[nn.Module]:
    """Convert what can be converted, and return all of the model's layers that are now bnorm's."""
    modules = modules_of(model)
    for module in modules:
        swap.convert_layer(module, with_subclasses)
    ours = [each for each in modules if is_converted(each) and swap.is_layer(each)]
    if not ours:
        layers = filter(swap.is_layer, modules)
        reasons = {swap.obstacle(layer) or "only fuse takes subclasses" for layer in layers}
        why = "; ".join(sorted(reasons)) or "the model has no BatchNorm module"
        warnings.warn(f"bnorm converted nothing: {why}", RuntimeWarning, stacklevel=3)
    return ours


def _activations_beside_layers(model: nn.Module) -> tuple[str, ...]:
    """Return the names of the activation modules that lie in or beside one of bnorm's layers."""
    kinds = set()
    for parent in model.modules():
        if any(map(is_converted, (parent, *parent.children()))):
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
    _convert_all(model, with_subclasses=False)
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
    layers = _convert_all(model, with_subclasses=True)
    new = records.new(len(layers), recompute, _activations_beside_layers(model))
    for layer, record in zip(layers, new, strict=True):
        vars(layer)["_bnorm_record"] = record
    return model


def revert(model: nn.Module) -> nn.Module:
    """Give back PyTorch's own modules and the model's own classes, in place. No output changes.

    A layer with an option becomes a subclass of PyTorch's that keeps it. Someone else's subclass
    that bnorm synchronizes, or has given an option, stays bnorm's. A folded model loses its
    guards, and has `Identity` for its BatchNorms. From then on nothing checks that its pairs stay
    together.

    Args:
        model: Any module.

    Returns:
        The model.

    Raises:
        bnorm.Error: If `model` is not a module.
    """
    guards.remove(modules := modules_of(model))
    for module in modules:
        if isinstance(module, Layer):
            module._bnorm_revert()
    return model


def matcher(where: Where, argument: str = "where") -> Callable[[str, nn.Module], object]:
    """Return a function of a layer's name and the layer, which says whether to choose it."""
    patterns = ["*"] if where is None else [where] if isinstance(where, str) else where
    if isinstance(patterns, list | tuple) and all(isinstance(each, str) for each in patterns):
        return lambda name, layer: any(fnmatch.fnmatchcase(name, each) for each in patterns)
    if isinstance(where, nn.Module) or not callable(where):
        raise BadTypeError(
            f"{argument} is of type {type(where).__name__}; pass a pattern such as 'backbone.*', "
            "a list of those, or a function of a layer's name and the layer"
        )
    return where


def chosen_layers(model: nn.Module, where: Where, argument: str = "where") -> dict[nn.Module, str]:
    """Return the layers with their names. One that lies in several places has several names."""
    matches, named = matcher(where, argument), model.named_modules(remove_duplicate=False)
    layers = [(name, layer) for name, layer in named if swap.is_layer(layer)]
    if not layers:
        raise BadValueError("the model has no BatchNorm module")
    chosen = {layer: name for name, layer in layers if matches(name, layer)}
    if not chosen:
        some = ", ".join(repr(name) for name, _ in layers[:3])
        raise BadValueError(
            f"{argument}={where!r} matches no BatchNorm. A pattern must match a whole name, and "
            f"the first names are {some}"
        )
    return chosen


def _obstacle(layer: nn.Module, name: str) -> str | None:
    """Return the reason why the layer cannot have this option switched on, if there is one."""
    if base.is_own_attribute(layer, name):
        return f"it has an attribute of its own named {name!r}"
    return swap.obstacle(layer) or base.obstacle_to(layer, name, swap.needs_patching(layer))


def configure(model: nn.Module, where: Where = None, **options: object) -> nn.Module:
    """Set options on some or all of a model's BatchNorms, in place.

    It works before or after `fuse`, on subclasses too, and between steps for a schedule. The
    options survive `model.train()`, copying and pickling. A layer that is given an option which
    PyTorch lacks becomes bnorm's, as under `convert`.

    Args:
        model: Any module.
        where: A shell pattern on a layer's name, such as "backbone.*", a list of those, or a
            function of the name and the layer that returns whether to choose it. By default all
            layers are chosen.
        **options: `momentum`, and any of the options of `BatchNorm2d`, such as `frozen`, `ghost`,
            `renorm`, `skip_nonfinite` and `update_once`. False or None switches one off, except
            that a momentum of None is a plain average.

    Returns:
        The model.

    Raises:
        bnorm.Error: If an option is unknown, a value is bad, no layer is chosen, or a chosen layer
            cannot take an option. Nothing has then been changed.
    """
    modules_of(model)
    if unknown := [name for name in options if name not in (*OPTIONS, "momentum")]:
        known = ", ".join((*OPTIONS, "momentum"))
        raise BadTypeError(f"configure has no option {unknown[0]!r}; its options are {known}")
    momentum = conventions.check_momentum(options.get("momentum"))
    values = checked({name: value for name, value in options.items() if name in OPTIONS})
    chosen, wanted = chosen_layers(model, where), switched_on(values)
    # The others multiply and add by hand, as torchvision's FrozenBatchNorm2d does.
    layers = [layer for layer in chosen if isinstance(layer, internals.BatchNormBase)]
    if not layers and (values != {"frozen": True} or "momentum" in options):
        raise UnsupportedError("every chosen layer is frozen by its own class, and takes no option")
    for layer, name in itertools.product(layers, wanted):
        if reason := _obstacle(layer, name):
            raise UnsupportedError(f"{chosen[layer]!r} cannot take {name}: {reason}")

    for layer in layers:
        if wanted and not isinstance(layer, Layer):
            swap.convert_layer(layer, with_subclasses=True)
        if isinstance(layer, WithOptions):
            layer._bnorm_assign(
                {n: v for n, v in values.items() if not base.is_own_attribute(layer, n)}
            )
        if "momentum" in options:
            layer.momentum = momentum
    return model
