"""The end of a call of the model that `fuse` was given. Nothing pending gets past it."""

import collections
import warnings
from typing import Any

import torch
from torch import nn

from bnorm.errors import InputChangedError
from bnorm.torch import internals
from bnorm.torch.fusion import habits, recompute, tensors


def _settle(z: torch.Tensor, output: Any) -> None:
    try:
        tensors.settle(z, "the model's caller")
    except InputChangedError:
        # Perhaps only the traceback of an earlier call holds it. Any use of it raises again.
        if any(leaf is z for leaf in internals.leaves(output)):
            raise


def leave(model: nn.Module, args: Any, output: Any) -> Any:
    """A forward hook. Pickles name it."""
    if torch.compiler.is_compiling():
        return output
    opened, has_filled = tensors.opened.tensors, False
    try:
        while opened:
            if (z := opened.pop()()) is not None and type(z) is not torch.Tensor:
                _settle(z, output)
                has_filled |= type(z) is tensors.Filled
    finally:
        habits.model_calls += 1
    if "_bnorm_is_new" in model.__dict__:
        _warn_if_nothing_fused(model)
    if has_filled:
        return internals.map_only(tensors.Filled, lambda z: z.view_as(z), output)
    return output


def _warn_if_nothing_fused(model: nn.Module) -> None:
    found = (vars(module).get("_bnorm_habit") for module in model.modules())
    ran = [habit for habit in found if habit is not None and habit.has_run]
    if not ran or internals.is_intercepted() or not vars(model).pop("_bnorm_is_new", False):
        return
    if not any(habit.fused for habit in ran):
        ((reason, count),) = collections.Counter(habit.reason for habit in ran).most_common(1)
        warnings.warn(
            f"bnorm fused nothing in this model. For {count} of the {len(ran)} BatchNorms that "
            f"ran, {reason}. bnorm.torch.report(model) lists them all",
            RuntimeWarning,
            stacklevel=2,
        )


def install(model: nn.Module, recomputes: bool) -> None:
    model.register_forward_hook(leave)
    if recomputes:
        model.register_forward_pre_hook(recompute.enter)
        model.register_forward_hook(recompute.leave, always_call=True)
    vars(model)["_bnorm_is_new"] = True


def remove(module: nn.Module) -> None:
    internals.remove_hooks(module, leave, recompute.enter, recompute.leave)
    vars(module).pop("_bnorm_is_new", None)
