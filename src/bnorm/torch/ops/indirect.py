"""A BatchNorm in operations that a compiler, a transform or a subclass can see, and its update."""

from collections.abc import Callable

import torch
from torch import Tensor

from bnorm.arrays.torch_tensors import TORCH, require_memory
from bnorm.call import check, update
from bnorm.definition import activations
from bnorm.definition import running as formulas
from bnorm.definition.operands import Inputs, Options, RunningStats
from bnorm.errors import BadShapeError, UnsupportedError
from bnorm.torch import internals
from bnorm.torch.ops import compiled, composite, groups, stock
from bnorm.torch.ops.request import Request, channels_of, check_running, check_stored

# It returns y, with the mean and the biased variance that y was normalized by.
Forward = Callable[[Inputs, Options], tuple[Tensor, Tensor, Tensor]]


def check_request(request: Request) -> None:
    """Raise for what no route may be given, before anything is written."""
    inputs, options = request.inputs, request.options
    if options.batch_options is not None:
        channels_of(inputs.x, options.axis)
        assert isinstance(options.axis, int)
        groups.check(inputs.x, options.axis, options.batch_options)
        if request.peers is not None and (
            options.batch_options.ghost or options.batch_options.renorm
        ):
            raise UnsupportedError("SyncBatchNorm cannot have ghost batches or renormalization")
    if request.running is None:
        check_stored(inputs)
    else:
        check_running(request.running, inputs.x, options.axis)


def _checked(request: Request) -> Request:
    options = request.options
    activations.parse(options.activation)
    eps = check.check_eps(options.eps, frozen=request.running is None)
    return request._replace(options=options._replace(eps=eps))


def _check_buffers(running: RunningStats) -> None:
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
        is_compiled = torch.compiler.is_compiling() and not internals.is_exporting()
        allowed = compiled.may_update(request, mean) if is_compiled else None
        if mask is not None:
            measured = mask.sum().to(mean.dtype)
            update.with_measured_count(TORCH, running, mean, var, measured, allowed)
        elif count > 0:
            update.by_formulas(TORCH, running, mean, var, correction, allowed)
    return y


def by_stock(request: Request) -> Tensor:
    """Use PyTorch's own operator, wherever it has what the request asks for."""
    if internals.is_exporting() and request.running is not None:
        # An export follows PyTorch's rules, so that tools which switch its mode recognize it.
        request = request._replace(running=request.running._replace(skip_nonfinite=False))
    if stock.can_call(request):
        return stock.call(_checked(request))
    return run(
        stock.forward if request.options.batch_options is None else composite.forward, request
    )
