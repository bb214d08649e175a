"""The running update in operations that a compiler, a transform or a subclass can see."""

from collections.abc import Callable

import torch
from torch import Tensor

from bnorm.arrays.torch_tensors import TORCH, require_memory
from bnorm.call import check, update
from bnorm.definition import running as formulas
from bnorm.definition.operands import Inputs, Options, RunningStats
from bnorm.errors import BadShapeError
from bnorm.torch import internals
from bnorm.torch.request import Request, channels_of, refuse_recomputed_renorm

# It returns y, with the mean and the biased variance that y was normalized by.
Forward = Callable[[Inputs, Options], tuple[Tensor, Tensor, Tensor]]


@torch.library.custom_op(
    "bnorm::is_first_forward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def is_first_forward(mean: Tensor, is_renormalized: bool) -> Tensor:
    """Return False if an eager checkpoint is running this compiled code again."""
    is_second = internals.is_recomputation()
    if is_second and is_renormalized:
        refuse_recomputed_renorm()
    return mean.new_full((), not is_second, dtype=torch.bool)


@is_first_forward.register_fake
def _(mean: Tensor, is_renormalized: bool) -> Tensor:
    return mean.new_empty((), dtype=torch.bool)


class _Effect:
    """The compiler leaves a checkpoint to eager code if it sets an outer object's attribute."""

    newest: object = None


_effect = _Effect()


def _may_update(request: Request, mean: Tensor) -> Tensor | None:
    """Return a flag by which the compiled update is left out, or None if it never is."""
    batch_options = request.options.batch_options
    is_renormalized = batch_options is not None and batch_options.renorm is not None
    if is_renormalized:  # Inside a compiled checkpoint, backward would read the updated statistics.
        _effect.newest = _Effect()  # The compiler would pass over a value that is there already.
    return (
        is_first_forward(mean, is_renormalized)
        if is_renormalized or request.layer.update_once
        else None
    )


def with_checked_eps(request: Request) -> Request:
    eps = check.check_eps(request.options.eps, frozen=request.running is None)
    return request._replace(options=request.options._replace(eps=eps))


def _check_buffers(running: RunningStats) -> None:
    if torch.compiler.is_compiling():
        return
    update.warn_if_too_coarse(running)
    for name in "mean", "var", "counter":
        if type(buffer := getattr(running, name)) is Tensor and not internals.is_intercepted():
            require_memory(buffer, f"the running {name}")


def run(forward: Forward, request: Request) -> Tensor:
    """Call the forward, and then update."""
    request = with_checked_eps(request)
    inputs, running, mask = request.inputs, request.running, request.mask
    channels = channels_of(inputs.x, request.axis)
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
        allowed = _may_update(request, mean) if is_compiled else None
        if mask is not None:
            measured = mask.sum().to(mean.dtype)
            update.with_measured_count(TORCH, running, mean, var, measured, allowed)
        elif count > 0:
            update.by_formulas(TORCH, running, mean, var, correction, allowed)
    return y
