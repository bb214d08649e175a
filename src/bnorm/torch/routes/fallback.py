"""When a call is left to PyTorch's operator although nothing watches it, and the quick way to it.

A layer takes about twice PyTorch's time on the host, and at small batches the host sets a GPU's
pace. So `fuse` gives a GPU's tensors to bnorm's kernels only if the user or a tuning says so.
"""

from typing import NamedTuple

import torch
from torch import Tensor, is_grad_enabled

from bnorm import settings
from bnorm.arrays.torch_tensors import cudnn_is_enabled
from bnorm.call.prepared import Arrays
from bnorm.call.update import GPU_BACKENDS
from bnorm.dispatch import choice, tuning
from bnorm.torch import internals
from bnorm.torch.fusion import records
from bnorm.torch.fusion.records import Record
from bnorm.torch.ops import aten
from bnorm.torch.request import Maybe, Request
from bnorm.torch.routes import autotune

ON_A_GPU = f"fuse leaves a GPU's tensors to PyTorch's operator. {choice.how_to_prefer('triton')}"
UNSERVED = "no back end serves its device and type, so PyTorch's operator ran"
_SLOWER = "PyTorch's own operator was faster when autotuning timed it"


def is_on_a_gpu(x: Tensor) -> bool:
    return x.is_cuda


def _is_preferred() -> bool:
    return any(name in GPU_BACKENDS for name in settings.current().prefer)


def leaves_every_gpu_call() -> bool:
    """Whether neither a setting nor a stored tuning could give a fused layer to the kernels."""
    return not (_is_preferred() or settings.current().autotune or tuning.has_module_timings())


def _may_skip_routes(record: Record | None, why: str) -> bool:
    """Under hooks every route must save alike, and `recompute` must see the result."""
    if internals.saved_tensor_hooks():
        return False
    if record and is_grad_enabled():
        if record["recompute"]:
            return False
        records.note_fallback(record, why)
    return True


def leaves_to_its_own_forward(x: object, record: Record | None) -> bool:
    """Whether a fused layer that has a forward of its own can simply run that, as on a GPU."""
    is_on_gpu = record is not None and type(x) is Tensor and is_on_a_gpu(x)
    return is_on_gpu and leaves_every_gpu_call() and _may_skip_routes(record, ON_A_GPU)


def reason(request: Request, is_fused: bool) -> str | None:
    """Return why PyTorch's operator is to run a call that bnorm's back ends have not refused."""
    x, options, running = request.inputs.x, request.options, request.running
    if not (x.is_cpu or x.is_cuda):
        return UNSERVED
    if options.batch_options is not None or x.layout != torch.strided:
        return None
    timed = None if request.group else request
    if timed and is_fused and options.activation is None:  # It may fuse, so it is timed with ReLU.
        timed = request._replace(options=options._replace(activation="relu"))
    if timed and settings.current().autotune and autotune.aten_is_faster(timed):
        return _SLOWER
    is_stock = request.layer.torch_compatible and options.activation is None and options.axis == 1
    if running is not None and (running.skip_nonfinite or not running.rule.unbiased):
        is_stock = False
    if not (is_fused and is_stock and is_on_a_gpu(x)) or _is_preferred():
        return None
    return None if timed and autotune.kernels_were_faster(timed) else ON_A_GPU


class OneCall(NamedTuple):
    """The call that a stock module makes. It is kept in the place of a prepared call."""

    training: bool
    momentum: float
    eps: float
    counts: bool
    reason: str

    def infer(self, arrays: Arrays) -> Tensor:
        x, weight, bias, mean, var, counter, _, _ = arrays
        training, momentum, eps, counts, _ = self
        z = torch.batch_norm(
            x, weight, bias, mean, var, training, momentum, eps, cudnn_is_enabled()
        )
        if counts:
            counter.add_(1)
        return z

    def with_graph(self, arrays: Arrays, record: Record | None) -> Maybe:
        return self.infer(arrays) if _may_skip_routes(record, self.reason) else None


def one_call(request: Request, why: str) -> OneCall | None:
    """Return the call that a stock module would make, if that is all that the request asks for."""
    (inputs, options, running, *_), signature = request, request.signature
    source = inputs if running is None else running
    taken = inputs.x, inputs.weight, inputs.bias, source.mean, source.var
    is_plain = inputs.residual is None and not (options.activation or options.batch_options)
    if not (
        request.layer.torch_compatible and is_plain and options.axis == 1 and aten.can_call(request)
    ):
        return None
    if signature is None or any(a is not b for a, b in zip(taken, signature.arrays, strict=False)):
        return None
    momentum = (running and running.factor) or 0.0
    counts = running is not None and running.counter is not None
    return OneCall(running is not None, momentum, options.eps, counts, why)
