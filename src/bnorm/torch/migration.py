"""Open the pickles of earlier releases. This module alone knows their names and their state.

A pickle names a class or a function by its module, so `_OLD_NAMES` puts each where it used to be.
`_upgrade` then rewrites a module's state: that of a layer as it is loaded, and that of a container
when it is first called, or given to one of bnorm's functions.
"""

import functools
import sys
import types

import torch
from torch import nn

from bnorm.errors import Error
from bnorm.torch import conversion, internals, options
from bnorm.torch.fusion import records
from bnorm.torch.layers import base, modules, patched
from bnorm.torch.options import OPTIONS, LayerOptions
from bnorm.torch.tools import reporting


class _Unneeded:
    """It stands for an object whose state nothing reads any more."""


def _upgrade_unless_compiling(module: nn.Module) -> None:
    if not torch.compiler.is_compiling():
        _upgrade(module)


def _traced_forward(
    program: _Unneeded, module: nn.Module, /, *args: object, **keywords: object
) -> object:
    """At e07b07b, `fuse` replaced the forward of each container with a partial call of this."""
    _upgrade_unless_compiling(module)
    return type(module).forward(module, *args, **keywords)


def _forward_with_options(
    module: nn.Module,
    axis: int,
    activation: object,
    frozen: bool,
    /,
    *args: object,
    **keywords: object,
) -> object:
    """Up to baee038, `revert` gave a stock module with options a partial call of this."""
    _upgrade(module)
    return module.forward(*args, **keywords)


def _fusion_hook(module: nn.Module, *arguments: object) -> None:
    """At baee038, `fuse` put this hook on the model."""
    _upgrade_unless_compiling(module)


def _recompute_hook(module: nn.Module, *arguments: object) -> None:
    """At baee038, `recompute=True` added this one, before the forward and after it."""
    _upgrade_unless_compiling(module)


def _is_a_value(name: str, value: object) -> bool:
    try:
        options.checked({name: value})
    except Error:
        return False
    return True


def _gather_options(layer: base.Layer, is_reverted: bool = False) -> None:
    """Up to 0.2.0, each option was an attribute of the layer."""
    state, is_patched = vars(layer), isinstance(layer, patched.Patched)
    is_reverted |= isinstance(layer, modules.RevertedSyncBatchNorm)
    # Before 0.2.0 this was not stored, and only the constructors of bnorm's classes set `axis`.
    is_compatible = state.pop("_bnorm_is_twin", is_patched or is_reverted or "axis" not in state)
    assigned, limits = state.pop("_bnorm_given", ()), state.pop("_limits", None)
    if limits is not None:
        state["renorm"] = limits
    names = [name for name in (assigned if is_patched else OPTIONS) if name in state]
    given = {name: state.pop(name) for name in names if _is_a_value(name, state[name])}
    if (group := state.pop("_bnorm_group", None)) is not None:
        (state["process_group"],) = group
    is_synchronized = isinstance(layer, modules.SyncBatchNorm | modules.RevertedSyncBatchNorm)
    record = LayerOptions(
        **options.checked(given),
        torch_compatible=is_compatible,
        uses_aten=is_reverted,
        synchronizes=state.pop("_may_synchronize", is_synchronized or group is not None),
        has_more_inputs=state.pop("_was_given_residual", False),
        assigned=tuple(given) if is_patched else (),
    )
    state.pop("_bnorm_tags", None), state.pop("_limits_tensor", None)
    layer._bnorm_set(record)
    if isinstance(layer, base.WithOptions) and record.fix_gamma:
        layer._bnorm_train_gamma()


def _reverted(kind: type) -> type:
    """In 0.2.0, a reverted layer with an option had a class of its own."""

    def open_as_reverted(layer: base.Layer, state: dict[str, object]) -> None:
        layer.__class__ = kind
        nn.Module.__setstate__(layer, state)
        _gather_options(layer, is_reverted=True)

    return type(f"Reverted{kind.__name__}", (kind,), {"__setstate__": open_as_reverted})


def _upgrade(module: nn.Module) -> None:
    state = vars(module)
    if isinstance(module, base.Layer) and "_bnorm_options" not in state:
        _gather_options(module)
    if state.pop("_bnorm_habit", None) is not None:
        (record,) = records.new(1, recompute=False)
        state["_bnorm_record"] = record | {"tally": None}

    state.pop("_bnorm_is_new", None)
    if _recompute_hook in internals.remove_forward_hooks(module, _fusion_hook, _recompute_hook):
        conversion.fuse(module, recompute=True)
    forward = state.get("forward")
    if isinstance(forward, functools.partial) and forward.func is _traced_forward:
        del state["forward"]
        conversion.fuse(module)
    elif isinstance(forward, functools.partial) and forward.func is _forward_with_options:
        del state["forward"]
        _, axis, activation, frozen = forward.args
        given = {"axis": axis, "activation": activation, "frozen": frozen}
        modules.keep_options(module, options.checked(given) | {"has_more_inputs": True})


_OLD_NAMES: dict[str, dict[str, object]] = {
    "": {
        "new_adopted": patched.new_patched,
        **{f"Reverted{kind.__name__}": _reverted(kind) for kind in modules.SYNCHRONIZED},
    },
    "modules": {kind.__name__: kind for kind in modules.STOCK},
    "subclasses": {"_blank": patched.new_patched},
    "conversion": {"_forward_with_options": _forward_with_options},
    "reporting": {"Report": reporting.Report, "Entry": reporting.Entry},
    "fusion": {"Program": _Unneeded, "_forward": _traced_forward},
    "fusion.habits": {"Habit": _Unneeded},
    "fusion.boundary": {"leave": _fusion_hook},
    "fusion.recompute": {"enter": _recompute_hook, "leave": _recompute_hook},
}


def install() -> None:
    for suffix, names in _OLD_NAMES.items():
        name = f"bnorm.torch.{suffix}".removesuffix(".")
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(names)
    base.upgrades.append(_upgrade)
