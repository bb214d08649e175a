"""Keep a layer's options when another library builds a new module in its place.

The sync conversions of PyTorch, timm and Lightning, and timm's freezing, all make a module of their
own on the old one's tensors. PyTorch's registration hooks see that happen. They are installed when
the first layer has something to lose, and they never put one module in the place of another.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registry

from bnorm.errors import UnsupportedError
from bnorm.torch import internals
from bnorm.torch.layers import frozen_layers, interop, swap
from bnorm.torch.layers.base import Layer, WithOptions, options_of
from bnorm.torch.options import OPTIONS

# Each layer with something to lose, by the identity and by the address of its running mean.
_tracked = weakref.WeakValueDictionary[object, WithOptions]()


def _has_mixed_types(layer: nn.Module) -> bool:
    """PyTorch's operator refuses half-type parameters beside float32 statistics."""
    weight = internals.parameters(layer).get("weight")
    mean = internals.buffers(layer).get("running_mean")
    return weight is not None and mean is not None and weight.dtype != mean.dtype


def _would_lose(layer: object) -> bool:
    if not isinstance(layer, WithOptions):
        return False
    record = layer._bnorm_options
    return bool(record.beyond_pytorch()) or (
        not record.torch_compatible and _has_mixed_types(layer)
    )


def _marks(module: nn.Module) -> tuple[object, ...]:
    """Return what a module shares with one that has been built on its tensors."""
    tensor = internals.buffers(module).get("running_mean")
    if tensor is None and (tensor := internals.parameters(module).get("weight")) is None:
        return ()
    is_plain = type(tensor) in (Tensor, nn.Parameter) and internals.has_memory(tensor)
    address = tensor.data_ptr() if is_plain else 0
    return (id(tensor), (tensor.device, address)) if address else (id(tensor),)


def _shares_tensors(new: nn.Module, old: nn.Module) -> bool:
    return not {*_marks(new)}.isdisjoint(_marks(old))


def _predecessor(new: nn.Module) -> WithOptions | None:
    """Return the layer whose tensors `new` has, if that has anything that `new` would lose."""
    found = (_tracked.get(mark) for mark in _marks(new))
    return next(
        (old for old in found if old and _would_lose(old) and _shares_tensors(new, old)), None
    )


def _carry_over(old: WithOptions, new: Any) -> None:
    record = old._bnorm_options
    kept, is_patched = record.beyond_pytorch(), swap.needs_patching(new)
    fit = (name in OPTIONS and OPTIONS[name].works_when_patched for name in kept)
    if swap.obstacle(new) or (is_patched and not all(fit)):
        interop.refuse_options(old, f"A {type(new).__name__} in its place")
    swap.convert_layer(new, with_subclasses=True)
    own = options_of(new)
    if is_patched:
        new._bnorm_set(own._replace(**kept, assigned=tuple(kept)))
    else:
        new._bnorm_set(record._replace(uses_aten=False, synchronizes=own.synchronizes))


def _on_buffer(module: nn.Module, name: str, tensor: Tensor | None) -> None:
    """A conversion assigns the variance last. It may be given a lone layer, which has no parent."""
    if torch.compiler.is_compiling() or type(module) is not nn.SyncBatchNorm:
        return
    if (
        name == "running_var"
        and name in internals.buffers(module)
        and (old := _predecessor(module))
    ):
        _carry_over(old, module)


def _on_module(parent: nn.Module, name: str, new: nn.Module | None) -> None:
    if torch.compiler.is_compiling() or new is None or isinstance(new, Layer):
        return
    if internals.is_scripted(parent) or internals.is_scripted(new) or not swap.is_layer(new):
        return
    old: Any = internals.children(parent).get(name)
    is_successor = _would_lose(old) and _shares_tensors(new, old)
    if frozen_layers.looks_frozen(new):
        old = old if is_successor else _predecessor(new)
        if kept := options_of(old).beyond_pytorch():
            raise UnsupportedError(
                f"a {type(new).__name__} in its place would drop the {', '.join(kept)} of {old}. "
                "Freeze it with bnorm.torch.configure(model, frozen=True)"
            )
    elif is_successor or (
        _would_lose(old) and not _marks(old) and isinstance(new, nn.SyncBatchNorm)
    ):
        _carry_over(old, new)


@functools.cache
def _install() -> None:
    registry.register_module_buffer_registration_hook(_on_buffer)
    registry.register_module_module_registration_hook(_on_module)


def track(layer: WithOptions) -> None:
    if _would_lose(layer):
        _install()
        _tracked.update(dict.fromkeys(_marks(layer), layer))
