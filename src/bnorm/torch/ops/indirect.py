"""A BatchNorm in operations that a compiler, a transform or a subclass can see, and its update."""

from collections.abc import Callable

import torch
from torch import Tensor

from bnorm.arrays.torch_tensors import TORCH, require_memory
from bnorm.call import check, update
from bnorm.definition import activations
from bnorm.definition import running as formulas
from bnorm.definition.operands import Inputs, Options, Running
from bnorm.errors import BadShapeError
from bnorm.torch import internals
from bnorm.torch.ops import composite, stock
from bnorm.torch.ops.request import Request, channels_of

# It returns y, with the mean and the biased variance that y was normalized by.
Forward = Callable[[Inputs, Options], tuple[Tensor, Tensor, Tensor]]


def _checked(request: Request) -> Request:
    options = request.options
    activations.parse(options.activation)
    eps = check.check_eps(options.eps, frozen=request.running is None)
    return request._replace(options=options._replace(eps=eps))


def _check_buffers(running: Running) -> None:
    if torch.compiler.is_compiling():
        return
    update.warn_if_too_coarse(running)
    for name in "mean", "var", "counter":
        if type(buffer := getattr(running, name)) is Tensor and not internals.is_intercepted():
            require_memory(buffer, f"the running {name}")


def run(forward: Forward, request: Request) -> Tensor:
    request = _checked(request)
    inputs, running, mask = request.inputs, request.running, request.mask
    channels = channels_of(inputs.x, request.options.axis)
    for name in "weight", "bias", "mean", "var":
        if (tensor := getattr(inputs, name)) is not None and tensor.shape != (channels,):
            raise BadShapeError(f"{name} has shape {tuple(tensor.shape)}; it must be ({channels},)")
    count, correction = inputs.x.numel() // channels if channels else 0, 1.0
    if running is not None and mask is None:
        correction = formulas.correction(running.rule, count)

    y, mean, var = forward(inputs, request.options)
    if running is not None and running.mean is not None:
        _check_buffers(running)
        if mask is not None:
            update.with_measured_count(TORCH, running, mean, var, mask.sum().to(mean.dtype))
        elif count > 0:
            update.by_formulas(TORCH, running, mean, var, correction)
    return y


def by_stock(request: Request) -> Tensor:
    """Use PyTorch's own operator, wherever it has what the request asks for."""
    if stock.can_call(request):
        return stock.call(_checked(request))
    return run(stock.forward if request.options.variation is None else composite.forward, request)
