"""A plain BatchNorm for `torch.compile`: bnorm's kernel takes the moments, and the rest is traced.

The compiler merges the traced arithmetic with the layers around it, as it does with PyTorch's own
BatchNorm. Around one opaque operator it saved each activation's mask in another order of memory,
and MobileNetV2 trained at 0.57x of stock's speed.
"""

from typing import Any

import torch
from torch import Tensor

from bnorm.call import stages
from bnorm.definition.operands import Inputs, Options
from bnorm.definition.statistics import MEAN, VAR
from bnorm.errors import UnsupportedError
from bnorm.torch import internals
from bnorm.torch.ops import composite, library
from bnorm.torch.ops.groups import Groups
from bnorm.torch.ops.request import Request, refuse_second_renorm


@torch.library.custom_op("bnorm::batch_norm_moments", mutates_args=(), tags=library.TAGS)
def moments(x: Tensor, axis: int, eps: float) -> Tensor:
    """Return the mean and the biased variance of each channel, as two rows of float64."""
    try:
        stats = torch.as_tensor(stages.moments(Inputs(x), Options(axis, eps)).stats)
        return stats[MEAN : VAR + 1].clone()
    except UnsupportedError:
        if x.is_cpu:
            raise
        return torch.stack(Groups().moments(composite.wide(x).movedim(axis, -1)))


@moments.register_fake
def _(x: Tensor, axis: int, eps: float) -> Tensor:
    return x.new_empty((2, x.shape[axis]), dtype=torch.float64)


def _affine(
    x: Tensor, axis: int, mean: Tensor, unit: Tensor, gain: Tensor, shift: Tensor
) -> Tensor:
    """Return (x - mean) * unit * gain + shift in x's type. `unit` is a constant near 1 / sigma.

    As in the kernels, x and the centre are halved so that their difference cannot overflow, and
    what the centre loses to rounding goes into the shift.
    """
    dtype = torch.promote_types(x.dtype, torch.float32)
    half_centre = (mean.detach() / 2).to(dtype)
    shift = shift - (mean - 2 * half_centre.double()) * unit * gain
    shape = (x.shape[axis], *[1] * (x.dim() - 1 - axis % x.dim()))

    def stored(vector: Tensor) -> Tensor:
        # With `view`, Inductor would repeat each channel's float64 arithmetic for every value.
        return vector.to(dtype).as_strided(shape, [1] * len(shape))

    near_one = (x.to(dtype) * 0.5 - stored(half_centre)) * stored(2 * unit)
    return (near_one * stored(gain) + stored(shift)).to(x.dtype)


def _save(ctx: Any, inputs: tuple[Tensor, int, float], output: Tensor) -> None:
    x, ctx.axis, ctx.eps = inputs
    ctx.save_for_backward(x, output)


def _backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None, None]:
    """dx = (dmean + 2 * (x - mean) * dvar) / count"""
    x, (mean, var) = ctx.saved_tensors
    dmean, dvar = gradients / (x.numel() // x.shape[ctx.axis])
    unit = (var.detach() + ctx.eps).rsqrt()
    return _affine(x, ctx.axis, mean, unit, 2 * dvar / unit, dmean), None, None


moments.register_autograd(_backward, setup_context=_save)


@torch.library.custom_op(
    "bnorm::is_first_forward", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
def is_first_forward(mean: Tensor, is_renormalized: bool) -> Tensor:
    """Return False if an eager checkpoint is running this compiled code again."""
    is_second = internals.is_second_forward()
    if is_second and is_renormalized:
        refuse_second_renorm()
    return mean.new_full((), not is_second, dtype=torch.bool)


@is_first_forward.register_fake
def _(mean: Tensor, is_renormalized: bool) -> Tensor:
    return mean.new_empty((), dtype=torch.bool)


class _Effect:
    """The compiler leaves a checkpoint to eager code if it sets an outer object's attribute."""

    newest: object = None


_effect = _Effect()


def may_update(request: Request, mean: Tensor) -> Tensor | None:
    """Return a flag by which the compiled update is left out, or None if it never is."""
    batch_options = request.options.batch_options
    is_renormalized = batch_options is not None and batch_options.renorm is not None
    if is_renormalized:  # Inside a compiled checkpoint, backward would read the updated statistics.
        _effect.newest = _Effect()  # The compiler would pass over a value that is there already.
    return (
        is_first_forward(mean, is_renormalized) if is_renormalized or request.updates_once else None
    )


def forward(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Return y, the mean and the biased variance, as `composite.forward` does."""
    x, weight, bias, mean, var, residual = inputs
    is_plain = residual is None and options.activation is None and options.batch_options is None
    # An activation of the layer's own is one pass in the kernels, which the compiler cannot beat.
    if not (is_plain and x.layout == torch.strided and x.is_floating_point() and x.numel()):
        return library.forward(inputs, options)
    assert isinstance(options.axis, int)
    if mean is None:
        mean, var = moments(x, options.axis, options.eps)
    else:  # These are copies, so that backward has the values of now.
        mean, var = (each.to(torch.float64, copy=True) for each in (mean, var))
    invstd = (var + options.eps).rsqrt()
    unit = invstd.detach()
    gain = invstd / unit if weight is None else invstd / unit * weight
    shift = torch.zeros_like(mean) if bias is None else bias
    return _affine(x, options.axis, mean, unit, gain, shift), mean.detach(), var.detach()
