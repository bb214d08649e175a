"""Give one of PyTorch's layers, or someone else's, a class that runs bnorm's kernels."""

from typing import Any

from torch import nn
from torch.distributed import ProcessGroup

from bnorm.errors import BadTypeError
from bnorm.torch import internals
from bnorm.torch.layers import frozen_layers
from bnorm.torch.layers.base import Layer, class_of, is_converted, modules_of, options_of, set_class
from bnorm.torch.layers.modules import OURS, STOCK, SYNCHRONIZED, SyncBatchNorm
from bnorm.torch.layers.patched import Patched, patched_class


def is_batch_norm(module: nn.Module) -> bool:
    """Whether it is one of PyTorch's or a subclass. One that `fold` has emptied does not count."""
    return isinstance(module, internals.BatchNormBase) and "_bnorm_guard" not in vars(module)


def is_layer(module: nn.Module) -> bool:
    return is_batch_norm(module) or frozen_layers.looks_frozen(module)


def obstacle(layer: nn.Module) -> str | None:
    """Return the reason why a layer cannot be given bnorm's kernels, if there is one."""
    if "forward" in vars(layer):
        return "its forward was replaced"
    return None if isinstance(layer, internals.BatchNormBase) else frozen_layers.obstacle(layer)


def needs_patching(layer: nn.Module) -> bool:
    """Whether the layer keeps a forward of its own as one of bnorm's."""
    if isinstance(layer, Layer):
        return isinstance(layer, Patched)
    return class_of(layer) not in OURS


def convert_layer(module: Any, with_subclasses: bool) -> None:
    if is_converted(module) or not is_layer(module) or obstacle(module):
        return
    kind = class_of(module)
    if isinstance(module, Layer):  # It has been reverted.
        set_class(module, OURS[STOCK[kind]])
    elif (built := getattr(module, "cls_to_become", None)) is not None:  # The layer is lazy.
        vars(module)["cls_to_become"] = OURS.get(built) or patched_class(built)
        # The first call still runs the lazy class's forward.
        set_class(module, patched_class(kind))
    elif kind in OURS or with_subclasses:
        set_class(module, OURS.get(kind) or patched_class(kind))
    else:
        return
    synchronizes = options_of(module).synchronizes or kind is nn.SyncBatchNorm
    module._bnorm_set(options_of(module)._replace(uses_aten=False, synchronizes=synchronizes))


def _synchronize(layer: Any, group: ProcessGroup | None) -> None:
    convert_layer(layer, with_subclasses=True)
    if class_of(layer) in SYNCHRONIZED:
        set_class(layer, SYNCHRONIZED[class_of(layer)])
    if (built := vars(layer).get("cls_to_become")) in SYNCHRONIZED:
        layer.cls_to_become = SYNCHRONIZED[built]
    layer.process_group = group
    layer._bnorm_set(options_of(layer)._replace(synchronizes=True))


def convert_sync_batchnorm(
    cls: type, module: nn.Module, process_group: ProcessGroup | None = None
) -> nn.Module:
    """Make every BatchNorm of a model take its statistics across processes, in place.

    Args:
        module: Any module.
        process_group: The processes whose batches count as one. By default they are all.

    Returns:
        The module.

    Raises:
        bnorm.Error: If a layer's forward has been replaced. Nothing has then been changed.
    """
    layers = [*filter(is_batch_norm, modules_of(module))]
    for layer in layers:
        if not isinstance(layer, Layer) and (why := obstacle(layer)):
            raise BadTypeError(f"{layer} cannot be synchronized: {why}")
    for layer in layers:
        _synchronize(layer, process_group)
    return module


SyncBatchNorm.convert_sync_batchnorm = classmethod(convert_sync_batchnorm)  # type: ignore[assignment]
