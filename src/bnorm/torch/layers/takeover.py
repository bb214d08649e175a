"""Give one of PyTorch's layers, or someone else's, a class that runs bnorm's kernels."""

from typing import Any

from torch import nn
from torch.distributed import ProcessGroup

from bnorm.errors import BadTypeError
from bnorm.torch import internals
from bnorm.torch.layers import frozen, options, subclasses
from bnorm.torch.layers.adopted import Adopted
from bnorm.torch.layers.base import OURS, STOCK, SYNCHRONIZED
from bnorm.torch.layers.classes import class_of, set_class
from bnorm.torch.layers.common import Ours, modules_of
from bnorm.torch.layers.reverted import REVERTED

_FROM_REVERTED = {reverted: stock for stock, reverted in REVERTED.items()}


def is_layer(module: nn.Module) -> bool:
    return isinstance(module, internals.BatchNormBase) or frozen.looks_frozen(module)


def obstacle(layer: nn.Module) -> str | None:
    """Return the reason why a layer cannot be given bnorm's kernels, if there is one."""
    if "forward" in vars(layer):
        return "its forward was replaced"
    return None if isinstance(layer, internals.BatchNormBase) else frozen.obstacle(layer)


def synchronizes(layer: nn.Module) -> bool:
    """Whether the layer takes its statistics across processes, where there are several."""
    is_ours = getattr(layer, "_may_synchronize", False) or getattr(layer, "_bnorm_group", None)
    return bool(is_ours) or isinstance(layer, nn.SyncBatchNorm)


def take(module: nn.Module, with_subclasses: bool) -> None:
    if isinstance(module, Ours) or not is_layer(module) or obstacle(module):
        return
    kind, state = class_of(module), vars(module)
    # bnorm's class would read an attribute that has an option's name as that option.
    tags = tuple(name for name in options.PLAIN if hasattr(module, name))
    is_tagged = bool(tags)
    if kind in _FROM_REVERTED:
        set_class(module, OURS[_FROM_REVERTED[kind]])
    elif (built := getattr(module, "cls_to_become", None)) is not None:  # The layer is lazy.
        can_convert = built in OURS and not is_tagged
        state["cls_to_become"] = OURS[built] if can_convert else subclasses.adopted(built)
        # The first call still runs the lazy class's forward.
        set_class(module, subclasses.adopted(kind))
    elif kind in OURS and not is_tagged:
        set_class(module, OURS[kind])
    elif kind in OURS or with_subclasses:
        set_class(module, subclasses.adopted(kind))
        if kind is nn.SyncBatchNorm:
            state["_bnorm_group"] = (module.process_group,)
    else:
        return
    state["_bnorm_is_twin"] = True
    if isinstance(module, Adopted) and tags:
        state["_bnorm_tags"] = tags
    options.living.add(module)


def synchronize(model: nn.Module, group: ProcessGroup | None) -> nn.Module:
    layers: list[Any] = [m for m in modules_of(model) if isinstance(m, internals.BatchNormBase)]
    for layer in layers:
        if not isinstance(layer, Ours) and (why := obstacle(layer)):
            raise BadTypeError(f"{layer} cannot be synchronized: {why}")
    for layer in layers:
        take(layer, with_subclasses=True)
        if isinstance(layer, Adopted):
            layer._bnorm_group = (group,)
        elif class_of(layer) in SYNCHRONIZED:
            set_class(layer, SYNCHRONIZED[class_of(layer)])
        elif class_of(layer) not in STOCK:  # It is a user's subclass of one of ours.
            layer._may_synchronize = True
        if (built := vars(layer).get("cls_to_become")) in SYNCHRONIZED:
            layer.cls_to_become = SYNCHRONIZED[built]
        layer.process_group = group
    return model
