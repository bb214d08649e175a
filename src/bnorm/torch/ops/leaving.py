"""When a call is left to PyTorch's operator although nothing watches it, and the quick way to it.

A layer takes about twice PyTorch's time on the host, and at small batches the host sets a GPU's
pace. So `fuse` gives a GPU's tensors to bnorm's kernels only if the user or a tuning says so.
"""

import contextlib
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from bnorm import settings
from bnorm.arrays.torch_tensors import TORCH, cudnn_is_enabled
from bnorm.call.step import Arrays
from bnorm.call.update import GPU_BACKENDS
from bnorm.dispatch import cache, choice, tuning
from bnorm.torch import internals
from bnorm.torch.ops import contest, stock
from bnorm.torch.ops.request import Request

ON_A_GPU = f"fuse leaves a GPU's tensors to PyTorch's operator. {choice.how_to_prefer('triton')}"
UNSERVED = "no back end serves its device and type, so PyTorch's operator ran"
_SLOWER = "PyTorch's own operator was faster when autotuning timed it"


class Settled(NamedTuple):
    reason: str
    call: Callable[[Arrays], Tensor] | None  # It is None if the request is more than one call.


_settled = cache.Table[Settled]()
_may_be_asked = cache.Table[bool]()


def is_on_a_gpu(x: Tensor) -> bool:
    return x.is_cuda


def _is_preferred() -> bool:
    return any(name in GPU_BACKENDS for name in settings.current().prefer)


def leaves_every_gpu_call() -> bool:
    """Whether neither a setting nor a stored tuning could give a fused layer to the kernels."""
    now = settings.current()
    if (may_be_asked := _may_be_asked.get(now)) is None:
        may_be_asked = _is_preferred() or now.autotune or tuning.has_module_timings()
        _may_be_asked.keep(now, may_be_asked)
    return not may_be_asked


def reason(request: Request, is_fused: bool) -> str | None:
    """Return why PyTorch's operator is to run a call that bnorm's back ends have not refused."""
    x, options, running = request.inputs.x, request.options, request.running
    if not (x.is_cpu or x.is_cuda):
        return UNSERVED
    if options.batch_options is not None or x.layout != torch.strided:
        return None
    timed = None if request.peers else request
    if timed and is_fused and options.activation is None:  # It may fuse, so it is timed with ReLU.
        timed = request._replace(options=options._replace(activation="relu"))
    if timed and settings.current().autotune and contest.is_won_by_stock(timed):
        return _SLOWER
    is_stock = request.torch_compatible and options.activation is None and options.axis == 1
    if running is not None and (running.skip_nonfinite or not running.rule.unbiased):
        is_stock = False
    if not (is_fused and is_stock and is_on_a_gpu(x)) or _is_preferred():
        return None
    return None if timed and contest.was_won_by_kernels(timed) else ON_A_GPU


def _key(x: Tensor, conditions: Hashable) -> Hashable:
    # Whether a back end serves can depend on the layout, and on PyTorch's switch for cuDNN.
    form = x.shape, x.stride(), x.dtype, x.device, x.requires_grad
    return form, conditions, settings.current(), is_grad_enabled(), cudnn_is_enabled()


def find(x: Tensor, conditions: Hashable) -> Settled | None:
    try:
        return _settled.get(_key(x, conditions))
    except (TypeError, RuntimeError):  # An option may have no hash, and x no strides.
        return None


def _one_call(request: Request, arrays: Arrays) -> Callable[[Arrays], Tensor] | None:
    """Return the call that a stock module would make, if that is all that the request asks for."""
    inputs, options, running = request.inputs, request.options, request.running
    source = inputs if running is None else running
    taken = inputs.x, inputs.weight, inputs.bias, source.mean, source.var
    is_plain = options.axis == 1 and options.activation is None and options.batch_options is None
    if not (request.torch_compatible and is_plain and stock.can_call(request)):
        return None
    if any(a is not b for a, b in zip(taken, arrays, strict=False)):
        return None
    training, eps = running is not None, options.eps
    factor = (running and running.factor) or 0.0
    counts = running is not None and running.counter is not None

    def call(arrays: Arrays) -> Tensor:
        x, weight, bias, mean, var, counter = arrays
        z = torch.batch_norm(x, weight, bias, mean, var, training, factor, eps, cudnn_is_enabled())
        if counts:
            counter.add_(1)
        return z

    return call


def settle(request: Request, why: str) -> None:
    """Remember a request that PyTorch's operator has just served, if it has a key."""
    x, key = request.inputs.x, request.key
    # During a capture a tuning is put off, and under hooks every route must save alike.
    if key is None or TORCH.is_capturing(str(x.device)) or internals.saved_tensor_hooks():
        return
    with contextlib.suppress(TypeError, RuntimeError):
        _settled.keep(_key(x, key.conditions), Settled(why, _one_call(request, key.arrays)))
