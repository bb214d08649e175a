"""Frozen layers, which multiply and add by hand: those of torchvision, transformers and detectron2.

One is known by its four buffers, and is taken over only where a `trial` of its own forward shows
that it computes the formula.
"""

import operator

import torch
from torch import Tensor, nn

from bnorm.definition.operands import Inputs, Options
from bnorm.torch import internals, routes
from bnorm.torch.fusion import records, tensors
from bnorm.torch.fusion.records import Record
from bnorm.torch.layers import trial
from bnorm.torch.layers.trial import BUFFERS
from bnorm.torch.ops.request import Key, Request

_NOT_THE_FORMULA = "its forward does something other than the formula of a frozen BatchNorm"
_NEEDS_ITS_OWN = "a transform, a tracer, a mode or its input needs its own forward"

_values_in = operator.itemgetter(*BUFFERS)


def looks_frozen(module: nn.Module) -> bool:
    if isinstance(module, internals.BatchNormBase) or internals.is_scripted(module):
        return False
    buffers = internals.buffers(module)
    return all(buffers.get(name) is not None and buffers[name].dim() == 1 for name in BUFFERS)


def obstacle(layer: nn.Module) -> str | None:
    """Return the reason why a layer that looks frozen cannot be taken over, if there is one."""
    members = {**internals.parameters(layer), **internals.buffers(layer)}
    if others := [name for name in members if name not in BUFFERS and members[name] is not None]:
        return f"it has a parameter or a buffer of its own, {others[0]!r}"
    cases = (trial.Case(rank, torch.float32, needs_gradient=True) for rank in (4, 3, 5, 2))
    return None if any(trial.find(layer, type(layer), case) for case in cases) else _NOT_THE_FORMULA


def _against_kernels(x: object, buffers: tuple[Tensor, ...]) -> str | None:
    if internals.saved_tensor_hooks():  # Its own forward then saves the same on every call.
        return records.HOOKED
    if internals.is_intercepted() or internals.has_foreign_function_mode():
        return _NEEDS_ITS_OWN
    if type(x) is not Tensor or not x.is_floating_point() or routes.is_foreign(x):
        return _NEEDS_ITS_OWN
    channels = x.shape[1:2]
    for buffer in buffers:
        if type(buffer) is not Tensor or buffer.requires_grad or buffer.shape != channels:
            return _NEEDS_ITS_OWN
    return None


def forward(layer: nn.Module, kind: type[nn.Module], x: object, record: Record | None) -> object:
    """Return the layer's result, or None if its own forward must run."""
    try:
        weight, bias, mean, var = buffers = _values_in(internals.buffers(layer))
    except KeyError:
        return None
    if record is None:
        return None
    tensors.note_use(x, "batch_norm")
    needs_gradient = torch.is_grad_enabled() and getattr(x, "requires_grad", False)
    reason, finding = _against_kernels(x, buffers), None
    if reason is None:
        assert isinstance(x, Tensor)
        finding = trial.find(layer, kind, trial.Case(x.dim(), x.dtype, needs_gradient))
    if finding is None:
        if needs_gradient:
            records.note_unfused(record, reason or _NOT_THE_FORMULA)
        return None

    assert isinstance(x, Tensor)
    x = x if x.dtype is finding.dtype else x.to(finding.dtype)
    arrays, conditions = (x, weight, bias, mean, var, None), (trial.Finding, finding.eps)
    if (y := routes.repeat(arrays, conditions, record)) is None:
        inputs, options = Inputs(x, weight, bias, mean, var), Options(1, finding.eps)
        # On a GPU it is left to PyTorch's operator, as one of PyTorch's own layers is.
        request = Request(
            inputs, options, torch_compatible=not x.is_cpu, key=Key(arrays, conditions)
        )
        y = routes.normalize(request, record)
    for name in finding.children:
        y = internals.children(layer)[name](y)
    return y
