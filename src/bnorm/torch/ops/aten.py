"""PyTorch's own operator, and the order of memory that it gives its result."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from bnorm.definition.operands import Inputs, Options, RunningStats
from bnorm.torch import internals
from bnorm.torch.ops import decomposition, updating
from bnorm.torch.request import Request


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
    if not request.layer.torch_compatible and any(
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
        if request.layer.torch_compatible
        else request._replace(inputs=_in_wide_type(request.inputs))
    )


def _train(x: Tensor, request: Request, running: RunningStats) -> Tensor:
    (_, weight, bias, *_), eps, group = request.inputs, request.options.eps, request.group
    factor, var = running.factor or 0, running.var if running.rule.unbiased else running.var.clone()
    if group is None:
        z = F.batch_norm(x, running.mean, var, weight, bias, True, factor, eps)
    else:
        statistics = running.mean, var, eps, float(factor)
        z = internals.sync_batch_norm(
            x, weight, bias, *statistics, group, dist.get_world_size(group)
        )
    if running.counter is not None:
        running.counter.add_(1)
    if not running.rule.unbiased:
        # It added factor * n / (n - 1) of the variance, or nothing if a tool has changed its mode.
        excess = (var - (1 - factor) * running.var) / (x.numel() // x.shape[1])
        running.var.copy_(torch.where(var == running.var, var, var - excess))
    return z


def with_stock_factor(request: Request) -> Request:
    """For a plain average, read the counter on the host, as PyTorch's module does."""
    running = request.running
    if running is None or running.factor is not None or running.rule.name != "torch":
        return request
    running = running._replace(momentum=1 / (int(running.counter) + 1))
    return request._replace(running=running, signature=None)


def _call(request: Request) -> Tensor:
    """Make the very call that a stock module makes."""
    (x, weight, bias, mean, var, residual), options = request.inputs, request.options
    x, axis = decomposition.masked(x, options), request.axis
    x = x if axis == 1 else x.movedim(axis, 1)
    if request.running is None:
        z = F.batch_norm(x, mean, var, weight, bias, False, 0.0, options.eps)
    else:
        z = _train(x, request, request.running)
    z = decomposition.masked(z if axis == 1 else z.movedim(1, axis), options)
    return decomposition.finish_masked(z, residual, options)


def _measuring(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Return y, the mean and the biased variance, as `decomposition.forward` does."""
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
    return decomposition.finish(z, residual, options.activation), mean, var


def forward(request: Request) -> Tensor:
    """Use PyTorch's own operator, wherever it has what the request asks for."""
    if internals.is_exporting() and request.running is not None:
        # An export follows PyTorch's rules, so that tools which switch its mode recognize it.
        request = request._replace(running=request.running._replace(skip_nonfinite=False))
    if can_call(request):
        return _call(in_one_type(updating.with_checked_eps(request)))
    is_plain = request.options.batch_options is None
    return updating.run(_measuring if is_plain else decomposition.forward, request)


def in_its_order(x: Tensor) -> Tensor:
    """Return x with the strides that PyTorch's BatchNorm gives its result."""
    if x.layout != torch.strided:
        return x
    order = internals.result_format(x)
    x = x.contiguous(memory_format=order)
    if torch.compiler.is_compiling() or 1 not in x.shape:
        return x
    # The next convolution takes its own order from the strides of dimensions of size 1 too.
    strides = torch.empty(x.shape, device="meta", memory_format=order).stride()
    return x if x.stride() == strides else x.as_strided(x.shape, strides)
