"""Fusion by pending tensors. The user's forward always runs, and nothing global is patched.

A BatchNorm does at once all that can be observed, and returns one of the `tensors`, whose first use
decides which kernel gives its values (`pending`, `recipes`). `spellings` knows the uses that can be
merged, `nodes` their gradients, and `habits` what a layer expects from its earlier calls.
`boundary` ends a model's call.

`Program` and `_forward` are here because the pickles of release 0.1.0 name them.
"""

import functools
from typing import Any

import torch
from torch import nn

from bnorm.torch.fusion import boundary


class Program:
    pass


def _forward(program: Program, module: nn.Module, /, *args: Any, **keywords: Any) -> Any:
    if not torch.compiler.is_compiling():
        renew(module)
    return boundary.leave(module, args, type(module).forward(module, *args, **keywords))


def _is_old(module: nn.Module) -> bool:
    return (
        isinstance(own := vars(module).get("forward"), functools.partial) and own.func is _forward
    )


def renew(model: nn.Module) -> None:
    """Fuse again each part of a loaded model that release 0.1.0 had fused."""
    from bnorm.torch import conversion

    for module in conversion.modules_of(model):
        if _is_old(module):
            conversion.fuse(module)


def remove(module: nn.Module) -> None:
    boundary.remove(module)
    if _is_old(module):
        del module.forward
