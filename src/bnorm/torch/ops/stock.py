"""PyTorch's own operator, and the order of memory that it gives its result."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bnorm.definition.operands import Inputs, Options
from bnorm.torch import internals
from bnorm.torch.ops import composite
from bnorm.torch.ops.request import Request


def can_call(request: Request) -> bool:
    """Whether one call of `F.batch_norm` does all that is asked, the running update included."""
    running = request.running
    if request.options.axis != 1 or request.options.variation is not None:
        return False
    return running is None or (
        running.rule.name == "torch" and running.factor is not None and not running.skip_nonfinite
    )


def call(request: Request) -> Tensor:
    """Make the very call that a stock module makes."""
    (x, weight, bias, mean, var, residual), running = request.inputs, request.running
    eps = request.options.eps
    if running is None:
        z = F.batch_norm(x, mean, var, weight, bias, False, 0.0, eps)
    else:
        z = F.batch_norm(x, running.mean, running.var, weight, bias, True, running.factor or 0, eps)
        if running.counter is not None:
            running.counter.add_(1)
    return composite.finish(z, residual, request.options.activation)


def forward(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Return y, the mean and the biased variance, as `composite.forward` does."""
    x, weight, bias, mean, var, residual = inputs
    axis, training = options.axis, mean is None
    assert isinstance(axis, int)
    moved = x if axis == 1 else x.movedim(axis, 1)
    if training:
        # With a momentum of 1 it leaves the batch's statistics in these, the variance unbiased.
        like = next((p for p in (weight, bias) if p is not None), x)
        mean, var = like.new_zeros(moved.shape[1]), like.new_zeros(moved.shape[1])
    z = torch.batch_norm(
        moved, weight, bias, mean, var, training, 1.0, options.eps, torch.backends.cudnn.enabled
    )
    if training:
        count = moved.numel() // max(moved.shape[1], 1)
        var = var * ((count - 1) / count) if count > 1 else torch.zeros_like(var)
    z = z if axis == 1 else z.movedim(1, axis)
    return composite.finish(z, residual, options.activation), mean, var


def in_its_order(x: Tensor) -> Tensor:
    """Return x with the strides that PyTorch's BatchNorm gives its result."""
    if x.layout != torch.strided:
        return x
    if x.is_contiguous():
        order = torch.contiguous_format
    elif x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last):
        order = torch.channels_last
    else:
        order = internals.suggested_format(x)
    x = x.contiguous(memory_format=order)
    if torch.compiler.is_compiling() or 1 not in x.shape:
        return x
    # The next convolution takes its own order from the strides of dimensions of size 1 too.
    strides = torch.empty(x.shape, device="meta", memory_format=order).stride()
    return x if x.stride() == strides else x.as_strided(x.shape, strides)
