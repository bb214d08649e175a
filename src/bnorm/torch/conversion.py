"""Put bnorm into a model, and take it out again. Each function works in place.

A module is converted by changing its class, so it stays the same object, with the same parameters,
hooks and training flag, in every place that shares it.
"""

import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from bnorm.definition import conventions
from bnorm.definition.activations import Spelled
from bnorm.errors import BadTypeError
from bnorm.torch import composite, frozen, fusion, internals, subclasses, tools
from bnorm.torch.composite import Maybe
from bnorm.torch.fusion import boundary
from bnorm.torch.fusion.habits import Habit
from bnorm.torch.modules import OPTIONS, OURS, STOCK, SYNCHRONIZED, Base
from bnorm.torch.subclasses import Adopted

tools.enter_in_quantization(OURS)


def modules_of(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise BadTypeError(f"model is of type {type(model).__name__}; pass a torch.nn.Module")
    return list(model.modules())


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, internals.BatchNormBase) or frozen.looks_frozen(module)


def is_ours(module: nn.Module) -> bool:
    return isinstance(module, Base | Adopted)


def _class_of(module: nn.Module) -> type:
    return parametrize.type_before_parametrizations(module)


def _set_class(module: nn.Module, kind: type) -> None:
    if parametrize.is_parametrized(module):
        # Its properties are on a class of its own, which its copies share.
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(module))))
    module.__class__ = kind


def obstacle(module: nn.Module) -> str | None:
    """Why a layer cannot be given bnorm's kernels."""
    if "forward" in vars(module):
        return "its forward was replaced"
    if not isinstance(module, internals.BatchNormBase) and not any(
        frozen.trial(module, type(module), rank, torch.float32) for rank in (4, 3, 5, 2)
    ):
        return frozen.NOT_THE_FORMULA
    return None


def _take(module: Any, with_subclasses: bool) -> None:
    if is_ours(module) or not is_layer(module) or obstacle(module):
        return
    kind = _class_of(module)
    # bnorm's class would read an attribute that has an option's name as that option.
    is_tagged = any(hasattr(module, name) for name in OPTIONS)
    if (built := getattr(module, "cls_to_become", None)) is not None:  # it is lazy
        if built in OURS and not is_tagged:
            module.cls_to_become = OURS[built]
        else:
            module.cls_to_become = subclasses.adopted(built)
        # The first call still runs the lazy class's forward.
        _set_class(module, subclasses.adopted(kind))
    elif kind in OURS and not is_tagged:
        _set_class(module, OURS[kind])
    elif kind in OURS or with_subclasses:
        _set_class(module, subclasses.adopted(kind))
        if kind is nn.SyncBatchNorm:
            module._bnorm_group = (module.process_group,)


def _warn_if_none_is_ours(modules: list[nn.Module]) -> None:
    if not any(map(is_ours, modules)):
        reasons = {obstacle(m) or "only fuse takes subclasses" for m in modules if is_layer(m)}
        why = "; ".join(sorted(reasons)) or "the model has no BatchNorm module"
        warnings.warn(f"bnorm converted nothing: {why}", RuntimeWarning, stacklevel=3)


def convert(model: nn.Module) -> nn.Module:
    """Swap PyTorch's BatchNorm modules for bnorm's. Subclasses and frozen layers are left."""
    modules = modules_of(model)
    for module in modules:
        _take(module, with_subclasses=False)
    _warn_if_none_is_ours(modules)
    return model


def fuse(model: nn.Module, recompute: bool = False) -> nn.Module:
    """Give every BatchNorm bnorm's kernels, merged with the add and the activation that follow it.

    With `recompute`, a BatchNorm's result is not kept for backward, but made again from its input.
    `bnorm.torch.report(model)` says what was fused, what was not, and why.
    """
    if not isinstance(recompute, bool):
        raise BadTypeError(f"recompute is {recompute!r}; use True or False")
    modules = modules_of(model)
    for module in modules:
        fusion.remove(module)
        _take(module, with_subclasses=True)
        if is_ours(module):
            vars(module).setdefault("_bnorm_habit", Habit())
    _warn_if_none_is_ours(modules)
    if any(map(is_ours, modules)):
        boundary.install(model, recompute)
    return model


def synchronize(model: nn.Module, group: Any) -> nn.Module:
    layers: list[Any] = [m for m in modules_of(model) if isinstance(m, internals.BatchNormBase)]
    for layer in layers:
        if not is_ours(layer) and (why := obstacle(layer)):
            raise BadTypeError(f"{layer} cannot be synchronized: {why}")
    for layer in layers:
        _take(layer, with_subclasses=True)
        if isinstance(layer, Adopted):
            layer._bnorm_group = (group,)
        elif _class_of(layer) in SYNCHRONIZED:
            _set_class(layer, SYNCHRONIZED[_class_of(layer)])
        elif _class_of(layer) not in STOCK:  # the user's subclass of one of ours
            layer._may_synchronize = True
        if (built := vars(layer).get("cls_to_become")) in SYNCHRONIZED:
            layer.cls_to_become = SYNCHRONIZED[built]
        layer.process_group = group
    return model


def _forward_with_options(
    module: internals.BatchNormBase,
    axis: int,
    activation: Spelled,
    frozen: bool,
    input: Tensor,
    residual: Maybe = None,
) -> Tensor:
    """Pickles of reverted models name this function."""
    x = input if axis == 1 else input.movedim(axis, 1)
    if frozen:
        z = nn.functional.batch_norm(
            x, module.running_mean, module.running_var, module.weight, module.bias, eps=module.eps
        )
    else:
        z = type(module).forward(module, x)
    return composite.finish(z if axis == 1 else z.movedim(1, axis), residual, activation)


def _drop_options(module: Base) -> None:
    if module.fix_gamma and module.weight is not None:
        nn.init.ones_(module.weight)
    torch_rule = conventions.named("torch")
    module.momentum = torch_rule.translate(module.momentum, conventions.named(module.convention))
    options = module.axis, module.activation, module.frozen
    if options != (1, None, False) or module._was_given_residual:
        vars(module)["forward"] = functools.partial(_forward_with_options, module, *options)
    for name in (*OPTIONS, "_was_given_residual", "_limits", "_limits_tensor"):
        vars(module).pop(name, None)


def to_stock(module: Any) -> nn.Module:
    kind = _class_of(module)
    if isinstance(module, Adopted):
        _set_class(module, module._bnorm_original)
    elif kind in STOCK:
        _drop_options(module)
        _set_class(module, STOCK[kind])
        if STOCK[kind] is nn.SyncBatchNorm:
            vars(module).setdefault("process_group", None)
    if is_layer(module):
        for name in ("_bnorm_habit", "_bnorm_group", "cls_to_become"):
            vars(module).pop(name, None)
    return module


def revert(model: nn.Module) -> nn.Module:
    """Give back PyTorch's own modules, and the model's own classes."""
    for module in modules_of(model):
        fusion.remove(module)
        to_stock(module)
    return model
