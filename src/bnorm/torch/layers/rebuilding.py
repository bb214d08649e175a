"""Keep a layer's options when another library builds a new module in its place.

The sync conversions of PyTorch, timm and Lightning, and timm's freezing, all make a module of their
own on the old one's tensors. PyTorch's registration hooks see that happen.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registry

from bnorm.torch import internals
from bnorm.torch.layers import frozen, interop, options, takeover
from bnorm.torch.layers.adopted import OPTIONS, Adopted
from bnorm.torch.layers.common import Ours
from bnorm.torch.layers.options import WithOptions

# With stored statistics, only these change the result.
_IN_INFERENCE = {"activation", "axis", "fix_gamma", "_was_given_residual"}


def _options_of(layer: object) -> dict[str, Any]:
    if not isinstance(layer, WithOptions | Adopted):
        return {}
    given = layer._bnorm_options()
    return {name: value for name, value in given.items() if name not in options.SAFE_RULES}


def _has_mixed_types(layer: Any) -> bool:
    """PyTorch's operator refuses half-type parameters beside float32 statistics."""
    weight, mean = internals.parameters(layer).get("weight"), layer.running_mean
    return weight is not None and mean is not None and weight.dtype != mean.dtype


def _address(module: nn.Module, name: str) -> object:
    tensor: Any = internals.buffers(module).get(name, internals.parameters(module).get(name))
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta:
        return None if tensor is None else id(tensor)
    return tensor.device, tensor.data_ptr()


def _takes_the_place_of(new: nn.Module, old: nn.Module) -> bool:
    name = "weight" if internals.buffers(old).get("running_mean") is None else "running_mean"
    return _address(old, name) is not None and _address(new, name) == _address(old, name)


def _predecessor(new: nn.Module) -> nn.Module | None:
    """Return the layer whose tensors `new` has, if that has anything that `new` would lose."""
    for old in list(options.living):
        is_ours = old is not new and isinstance(old, WithOptions | Adopted)
        if (
            is_ours
            and _takes_the_place_of(new, old)
            and (_options_of(old) or _has_mixed_types(old))
        ):
            return old
    return None


def _carry_over(old: Any, new: nn.Module) -> None:
    given = _options_of(old)
    can_have_all = type(new) is nn.SyncBatchNorm or given.keys() <= set(OPTIONS)
    if not can_have_all:
        interop.refuse_options(old, f"A {type(new).__name__} in its place")
    takeover.take(new, with_subclasses=True)
    for name, value in given.items():
        setattr(new, name, value)
    if isinstance(old, WithOptions) and isinstance(new, WithOptions):
        for name in (*options.SAFE_RULES, "_bnorm_is_twin"):
            setattr(new, name, getattr(old, name))


def _frozen_copy(old: nn.Module) -> nn.Module:
    layer: Any = copy.deepcopy(old).requires_grad_(False)
    layer.frozen = True
    return layer


def _on_buffer(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    """A conversion assigns the variance last. It may be given a lone layer, which has no parent."""
    is_assigned = name == "running_var" and name in internals.buffers(module)
    if is_assigned and type(module) is nn.SyncBatchNorm and (old := _predecessor(module)):
        _carry_over(old, module)


def _on_module(parent: nn.Module, name: str, new: nn.Module | None) -> nn.Module | None:
    if torch.compiler.is_compiling() or new is None or isinstance(new, Ours | WithOptions):
        return None
    if internals.is_scripted(parent) or internals.is_scripted(new):
        return None
    old: Any = internals.children(parent).get(name)
    if isinstance(new, internals.BatchNormBase) and _options_of(old):
        has_no_tensors = not (old.affine or old.track_running_stats)
        if _takes_the_place_of(new, old) or (has_no_tensors and isinstance(new, nn.SyncBatchNorm)):
            _carry_over(old, new)
    elif frozen.looks_frozen(new):
        old = old if isinstance(old, WithOptions) else _predecessor(new)
        if _options_of(old).keys() & _IN_INFERENCE and _takes_the_place_of(new, old):
            return _frozen_copy(old)
    return None


def install() -> None:
    registry.register_module_buffer_registration_hook(_on_buffer)
    registry.register_module_module_registration_hook(_on_module)  # type: ignore[arg-type]
