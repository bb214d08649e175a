"""The operator in PyTorch's own operations, for whatever must see through it.

These are differentiable to any order, in forward mode too, and can be mapped with `vmap`.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bnorm.definition import activations, statistics
from bnorm.definition.activations import Spelled
from bnorm.definition.operands import Grads, Inputs, Options

Maybe = Tensor | None


def finish(z: Tensor, residual: Maybe, spelled: Spelled) -> Tensor:
    z = z if residual is None else z + residual
    if (activation := activations.parse(spelled)) is None:
        return z
    row = activations.TABLE[activation.name]
    function = getattr(F, row.spellings[0][0])
    return function(z) if row.parameter is None else function(z, activation.parameter)


def adds_apart(x: Tensor, residual: Maybe) -> bool:
    """Under autocast the sum takes the wider type, as it would from PyTorch's add.

    A residual of another shape is left for the operator to refuse, since an add would broadcast it.
    """
    return isinstance(residual, Tensor) and residual.dtype != x.dtype and residual.shape == x.shape


def is_same(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def wide(x: Tensor) -> Tensor:
    """Dense and float64, except on Apple's GPUs, which have none."""
    x = x if x.layout == torch.strided else x.to_dense()
    return x.to(torch.float32 if x.is_mps else torch.float64)


def channel_sum(values: Tensor) -> Tensor:
    return values.unsqueeze(0).sum(tuple(range(values.dim())))


def moments(x: Tensor, mean: Any = None, var: Any = None) -> tuple[Tensor, Tensor]:
    """x has its channels last."""
    if mean is not None:
        return wide(mean), wide(var)
    count = max(x.shape[:-1].numel(), 1)
    mean = channel_sum(x) / count
    return mean, channel_sum((x - mean) ** 2) / count


def affine(xhat: Tensor, weight: Maybe, bias: Maybe) -> Tensor:
    z = xhat if weight is None else xhat * weight
    return z if bias is None else z + bias


def forward(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """y, with the mean and the biased variance that it used."""
    x = wide(inputs.x).movedim(options.axis, -1)  # type: ignore[arg-type]
    mean, var = moments(x, inputs.mean, inputs.var)
    z = affine((x - mean) * (var + options.eps).rsqrt(), inputs.weight, inputs.bias)
    y = finish(z.movedim(-1, options.axis), inputs.residual, options.activation)  # type: ignore[arg-type]
    return y.to(inputs.x.dtype), mean.detach(), var.detach()


def stock(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """As `forward`, by PyTorch's own operator."""
    x, weight, bias, mean, var, residual = inputs
    axis, training = options.axis, mean is None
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
    z = z if axis == 1 else z.movedim(1, axis)  # type: ignore[arg-type]
    return finish(z, residual, options.activation), mean, var


def as_in_forward(x: Tensor, weight: Maybe, bias: Maybe, stats: Tensor, frozen: bool) -> Inputs:
    """The inputs that gave this block of statistics. The bias may have been changed since."""
    if bias is not None:
        bias = bias - bias.detach() + stats[statistics.BIAS]
    stored = (stats[statistics.MEAN], stats[statistics.VAR]) if frozen else (None, None)
    return Inputs(x, weight, bias, *stored)


def backward(dy: Tensor, inputs: Inputs, options: Options, gate: Maybe) -> Grads:
    """With a `gate`, the activation's gradient is read from that, and not from x and residual."""
    axis, activation = options.axis, activations.parse(options.activation)
    assert isinstance(axis, int)
    x, g = wide(inputs.x).movedim(axis, -1), wide(dy).movedim(axis, -1)
    mean, var = moments(x, inputs.mean, inputs.var)
    invstd = (var + options.eps).rsqrt()
    xhat = (x - mean) * invstd
    if activation is not None:
        z = affine(xhat, inputs.weight, inputs.bias)
        if gate is not None:
            z = wide(gate).movedim(axis, -1)
        elif inputs.residual is not None:
            z = z + wide(inputs.residual).movedim(axis, -1)
        g = activation.gradient(z, g, torch)
    dbias, dweight = channel_sum(g), channel_sum(g * xhat)
    count = max(x.shape[:-1].numel(), 1)
    centred = g if inputs.mean is not None else g - (dbias + xhat * dweight) / count
    dx, dtype = affine(centred * invstd, inputs.weight, None), inputs.x.dtype
    return Grads(dx.movedim(-1, axis).to(dtype), dweight, dbias, g.movedim(-1, axis).to(dtype))
