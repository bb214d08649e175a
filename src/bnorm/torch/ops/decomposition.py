"""The operator in PyTorch's own operations, for whatever must see through it.

These are differentiable to any order, in forward mode too, and can be mapped with `vmap`.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bnorm.definition import activations, batching, statistics
from bnorm.definition.activations import Spelled
from bnorm.definition.operands import Grads, Inputs, Options
from bnorm.torch.request import Maybe, widest


def channel_sum(values: Tensor) -> Tensor:
    return values.unsqueeze(0).sum(tuple(range(values.dim())))


class Groups:
    """It knows which values share statistics. The tensors that it takes have channels last."""

    def __init__(self, mask: Tensor | None = None, ghost: int | None = None) -> None:
        self._mask, self._ghost = None if mask is None else mask.unsqueeze(-1), ghost

    def only(self, values: Tensor) -> Tensor:
        """Put 0 at the positions that do not count, whatever they hold, and in every derivative."""
        return values if self._mask is None else torch.where(self._mask, values, 0)

    def _total(self, values: Tensor) -> Tensor:
        if self._ghost is None or not values.numel():
            return channel_sum(values)
        samples, channels = values.shape[0], values.shape[-1]
        ghost = min(self._ghost, samples)
        each = F.pad(values.reshape(samples, -1, channels).sum(1), (0, 0, 0, -samples % ghost))
        spread = each.reshape(-1, ghost, channels).sum(1).repeat_interleave(ghost, 0)[:samples]
        return spread.reshape(samples, *[1] * (values.dim() - 2), channels)

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean of each value's group, in a shape that broadcasts against the values."""
        counts = self._total(self.only(values.new_ones(*values.shape[:-1], 1)))
        return self._total(self.only(values)) / counts.clamp(min=1)

    def moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.mean(x)
        return mean, self.mean((x - mean) ** 2)


def finish(z: Tensor, residual: Maybe, spelled: Spelled) -> Tensor:
    z = z if residual is None else z + residual
    if (activation := activations.parse(spelled)) is None:
        return z
    row = activations.TABLE[activation.name]
    function = getattr(F, row.aliases[0][0])
    return function(z) if row.parameter is None else function(z, activation.parameter)


def adds_apart(x: Tensor, residual: Maybe) -> bool:
    """Under autocast the sum takes the wider type, as it would from PyTorch's add.

    A residual of another shape is left for the operator to refuse, since an add would broadcast it.
    """
    return isinstance(residual, Tensor) and residual.dtype != x.dtype and residual.shape == x.shape


def wide(x: Tensor) -> Tensor:
    """Return x dense, and in the widest type of its device."""
    x = x if x.layout == torch.strided else x.to_dense()
    return x.to(widest(x))


def affine(xhat: Tensor, weight: Maybe, bias: Maybe) -> Tensor:
    z = xhat if weight is None else xhat * weight
    return z if bias is None else z + bias


class _Normalized(NamedTuple):
    """Its tensors have their channels last."""

    groups: Groups
    xhat: Tensor
    corrected: Tensor  # xhat * r + d
    slope: Tensor  # of that in x, with the statistics held still


def _normalized(inputs: Inputs, options: Options) -> _Normalized:
    mask, ghost, renorm = options.batch_options or batching.BatchOptions()
    groups = Groups(mask, ghost)
    x = groups.only(wide(inputs.x).movedim(options.axis, -1))  # type: ignore[arg-type]
    mean, var = groups.moments(x) if inputs.mean is None else (wide(inputs.mean), wide(inputs.var))
    invstd = (var + options.eps).rsqrt()
    xhat = (x - mean) * invstd
    if renorm is None:
        return _Normalized(groups, xhat, xhat, invstd)
    given = [each if isinstance(each, float) else wide(each) for each in renorm]
    r, d = batching.corrections(mean.detach(), var.detach(), options.eps, given)
    return _Normalized(groups, xhat, xhat * r + d, invstd * r)


def masked(values: Tensor, options: Options) -> Tensor:
    """Put 0 at the positions that do not count, in a tensor that has the shape of x."""
    if options.batch_options is None or options.batch_options.mask is None:
        return values
    return torch.where(options.batch_options.mask.unsqueeze(options.axis), values, 0)


def finish_masked(z: Tensor, residual: Maybe, options: Options) -> Tensor:
    return finish(z, None if residual is None else masked(residual, options), options.activation)


def forward(inputs: Inputs, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Return y, with the mean and the biased variance that were given, or the whole batch's."""
    axis, mask = options.axis, (options.batch_options or batching.BatchOptions()).mask
    assert isinstance(axis, int)
    z = affine(_normalized(inputs, options).corrected, inputs.weight, inputs.bias).movedim(-1, axis)
    y = masked(finish_masked(z, inputs.residual, options), options)
    if inputs.mean is not None:
        return y.to(inputs.x.dtype), wide(inputs.mean).detach(), wide(inputs.var).detach()
    return y.to(inputs.x.dtype), *Groups(mask).moments(wide(inputs.x.detach()).movedim(axis, -1))


def as_in_forward(x: Tensor, weight: Maybe, bias: Maybe, stats: Tensor, frozen: bool) -> Inputs:
    """Return the inputs that gave these statistics, in their places in the graph.

    The weight is None if it needs no gradient. Both it and the bias may have been changed since.
    """
    weight = stats[statistics.WEIGHT] + (0 if weight is None else weight - weight.detach())
    bias = stats[statistics.BIAS] + (0 if bias is None else bias - bias.detach())
    stored = (stats[statistics.MEAN], stats[statistics.VAR]) if frozen else (None, None)
    return Inputs(x, weight, bias, *stored)


def backward(
    dy: Tensor, inputs: Inputs, options: Options, gate: Maybe, means: Maybe = None
) -> Grads:
    """Return the gradients. The activation's is read from `gate` if there is one, or from x.

    `means` has those of g and of g * xhat over all processes, whose moments `inputs` then has.
    """
    axis, activation = options.axis, activations.parse(options.activation)
    assert isinstance(axis, int)
    groups, xhat, corrected, slope = _normalized(inputs, options)
    g = groups.only(wide(dy).movedim(axis, -1))
    if activation is not None:
        z = affine(corrected, inputs.weight, inputs.bias)
        if gate is not None:
            z = wide(gate).movedim(axis, -1)
        elif inputs.residual is not None:
            z = z + wide(inputs.residual).movedim(axis, -1)
        g = activation.gradient(groups.only(z), g, torch)
    dbias, dweight = channel_sum(g), channel_sum(groups.only(g * corrected))
    if means is not None:
        centred = g - means[0] - xhat * means[1]
    elif inputs.mean is None:
        centred = g - groups.mean(g) - xhat * groups.mean(g * xhat)
    else:
        centred = g
    dx, dtype = groups.only(affine(centred * slope, inputs.weight, None)), inputs.x.dtype
    return Grads(dx.movedim(-1, axis).to(dtype), dweight, dbias, g.movedim(-1, axis).to(dtype))
