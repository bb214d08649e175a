"""Open the pickles of earlier releases. This module alone knows their names and their state.

A pickle names a class or a function by its module, so `_OLD_NAMES` puts each where it used to be.
`_upgrade` then rewrites a module's state: that of a layer as it is loaded, and that of a container
when it is first called, or given to one of bnorm's functions.
"""

import functools
import sys
import types
from typing import Any

import torch
from torch import nn

from bnorm.torch import conversion, internals
from bnorm.torch.fusion import records
from bnorm.torch.layers import common, modules, options, reverted, subclasses
from bnorm.torch.layers.adopted import Adopted
from bnorm.torch.tools import reporting


class _Unneeded:
    """It stands for an object whose state nothing reads any more."""


def _upgrade_unless_compiling(module: nn.Module) -> None:
    if not torch.compiler.is_compiling():
        _upgrade(module)


def _traced_forward(program: _Unneeded, module: nn.Module, /, *args: Any, **keywords: Any) -> Any:
    """At e07b07b, `fuse` replaced the forward of each container with a partial call of this."""
    _upgrade_unless_compiling(module)
    return type(module).forward(module, *args, **keywords)


def _forward_with_options(
    module: nn.Module, axis: int, activation: object, frozen: bool, /, *args: Any, **keywords: Any
) -> Any:
    """Up to baee038, `revert` gave a stock module with options a partial call of this."""
    _upgrade(module)
    return module.forward(*args, **keywords)


def _fusion_hook(module: nn.Module, *arguments: object) -> None:
    """At baee038, `fuse` put this hook on the model."""
    _upgrade_unless_compiling(module)


def _recompute_hook(module: nn.Module, *arguments: object) -> None:
    """At baee038, `recompute=True` added this one, before the forward and after it."""
    _upgrade_unless_compiling(module)


def _upgrade(module: nn.Module) -> None:
    state = vars(module)
    if isinstance(module, common.Ours) and "_bnorm_is_twin" not in state:
        # Only the constructors of bnorm's classes set `axis`.
        state["_bnorm_is_twin"] = isinstance(module, Adopted) or "axis" not in state
        if isinstance(module, Adopted):
            state["_bnorm_tags"] = tuple(name for name in options.PLAIN if hasattr(module, name))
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
        reverted.give_options(module, given | {"_was_given_residual": True})


_OLD_NAMES: dict[str, dict[str, object]] = {
    "modules": {kind.__name__: kind for kind in modules.STOCK},
    "subclasses": {"_blank": subclasses.new_adopted},
    "conversion": {"_forward_with_options": _forward_with_options},
    "reporting": {"Report": reporting.Report, "Entry": reporting.Entry},
    "fusion": {"Program": _Unneeded, "_forward": _traced_forward},
    "fusion.habits": {"Habit": _Unneeded},
    "fusion.boundary": {"leave": _fusion_hook},
    "fusion.recompute": {"enter": _recompute_hook, "leave": _recompute_hook},
}


def install() -> None:
    for suffix, names in _OLD_NAMES.items():
        name = f"bnorm.torch.{suffix}"
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(names)
    common.upgrades.append(_upgrade)
