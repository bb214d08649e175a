"""PyTorch's own operator, and the order of memory that it gives its result."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from bnorm.definition.conventions import CONVENTIONS, check_momentum
from bnorm.definition.operands import Inputs, Options, RunningStats
from bnorm.torch import internals
from bnorm.torch.ops import composite
from bnorm.torch.ops.composite import Maybe
from bnorm.torch.ops.request import Peers, Request, number


def can_call(request: Request) -> bool:
    """Whether one call of `F.batch_norm` does what is asked, the running update included."""
    running = request.running
    if running is None:
        return True
    if (
        request.options.batch_options is not None
        or running.factor is None
        or running.skip_nonfinite
    ):
        return False
    buffers = (each for each in (running.mean, running.var) if each is not None)
    if not request.torch_compatible and any(
        each.dtype != _wide_type(request.inputs.x) for each in buffers
    ):
        return False
    return running.rule.unbiased or (running.mean is not None and internals.is_exporting())


def _wide_type(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _in_wide_type(inputs: Inputs) -> Inputs:
    x, *vectors, residual = inputs
    dtype = _wide_type(x)
    return Inputs(
        x, *(v if v is None or v.dtype == dtype else v.to(dtype) for v in vectors)
    )._replace(residual=residual)


def in_one_type(request: Request) -> Request:
    """PyTorch wants all the vectors in one type, where bnorm's own layers take any mixture."""
    return (
        request
        if request.torch_compatible
        else request._replace(inputs=_in_wide_type(request.inputs))
    )


def _train(x: Tensor, weight: Maybe, bias: Maybe, running: RunningStats, eps: float) -> Tensor:
    factor, var = running.factor or 0, running.var if running.rule.unbiased else running.var.clone()
    z = F.batch_norm(x, running.mean, var, weight, bias, True, factor, eps)
    if running.counter is not None:
        running.counter.add_(1)
    if not running.rule.unbiased:
        # It added factor * n / (n - 1) of the variance, or nothing if a tool has changed its mode.
        excess = (var - (1 - factor) * running.var) / (x.numel() // x.shape[1])
        running.var.copy_(torch.where(var == running.var, var, var - excess))
    return z


def _synchronized(request: Request, running: RunningStats, peers: Peers) -> Tensor:
    (x, weight, bias, *_), group = request.inputs, peers.group or dist.group.WORLD
    statistics = running.mean, running.var, request.options.eps, running.factor or 0.0
    z = internals.sync_batch_norm(x, weight, bias, *statistics, group, dist.get_world_size(group))
    if running.counter is not None:
        running.counter.add_(1)
    return z


def with_stock_factor(request: Request) -> Request:
    """For a plain average, read the counter on the host, as PyTorch's module does."""
    running = request.running
    if running is None or running.factor is not None or running.rule.name != "torch":
        return request
    running = running._replace(momentum=1 / (int(running.counter) + 1))
    return request._replace(running=running, key=None)


def call(request: Request) -> Tensor:
    """Make the very call that a stock module makes."""
    (x, weight, bias, mean, var, residual), options = in_one_type(request).inputs, request.options
    axis = options.axis
    assert isinstance(axis, int)
    x = composite.masked(x, options)
    x = x if axis == 1 else x.movedim(axis, 1)
    if request.running is None:
        z = F.batch_norm(x, mean, var, weight, bias, False, 0.0, options.eps)
    elif request.peers is not None:
        z = _synchronized(request, request.running, request.peers)
    else:
        z = _train(x, weight, bias, request.running, options.eps)
    z = composite.masked(z if axis == 1 else z.movedim(1, axis), options)
    return composite.finish_masked(z, residual, options)


class Call(NamedTuple):
    """The arguments of `F.batch_norm`."""

    input: Tensor
    running_mean: Maybe
    running_var: Maybe
    weight: Maybe = None
    bias: Maybe = None
    training: bool = False
    momentum: float | None = 0.1
    eps: float = 1e-5

    def as_request(self) -> Request:
        inputs, running = Inputs(self.input, self.weight, self.bias), None
        mean, var = self.running_mean, self.running_var
        if not self.training:
            inputs = inputs._replace(mean=mean, var=var)
        elif mean is None and var is None:
            running = RunningStats(CONVENTIONS["torch"])
        else:
            momentum = number(self.momentum)
            momentum = momentum if type(momentum) is float else check_momentum(momentum)
            running = RunningStats(CONVENTIONS["torch"], mean, var, None, momentum)
        return Request(inputs, Options(1, number(self.eps)), running, torch_compatible=True)


def recognize(function: object, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call | None:
    """Return the arguments, if a function mode has been shown a call of PyTorch's BatchNorm."""
    if function is F.batch_norm:
        return Call(*args, **kwargs)
    if function is torch.batch_norm and len(args) == 9:
        x, weight, bias, mean, var, training, momentum, eps, _ = args
        return Call(x, mean, var, weight, bias, training, momentum, eps)
    return None


def forward(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Return y, the mean and the biased variance, as `composite.forward` does."""
    x, weight, bias, mean, var, residual = _in_wide_type(inputs)
    axis, training = options.axis, mean is None
    assert isinstance(axis, int)
    moved = x if axis == 1 else x.movedim(axis, 1)
    if training:
        # With a momentum of 1 it leaves the batch's statistics in these, the variance unbiased.
        mean, var = (x.new_zeros(moved.shape[1], dtype=_wide_type(x)) for _ in range(2))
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
