"""The weight and the bias with which a layer alone does a pair's work, found in float64."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from bnorm.torch import internals
from bnorm.torch.layers.base import options_of
from bnorm.torch.layers.modules import BatchNorm
from bnorm.torch.tools.folding import linearity
from bnorm.torch.tools.folding.pairs import Pair

Forward = Callable[..., Tensor]

# The next layer would add up values with the mean still in them. A mean of so many deviations
# costs it six bits, where the BatchNorm had taken the mean out first.
_FARTHEST_MEAN = 64


def _wide(tensor: Tensor | None, absent: float = 0.0) -> Any:
    # It moves first, since Apple's GPUs have no float64.
    return absent if tensor is None else tensor.detach().cpu().double()


def _of_inputs(layer: Any, values: Tensor) -> Tensor:
    """Spread one value for each channel over the inputs of a weight (features, inputs, ...)."""
    groups, (features, inputs, *kernel) = getattr(layer, "groups", 1), layer.weight.shape
    values = values.repeat_interleave(groups * inputs // len(values)).reshape(groups, inputs)
    return values.repeat_interleave(features // groups, 0).reshape(-1, inputs, *[1] * len(kernel))


def merged(norm: Any, pair: Pair) -> tuple[nn.Parameter, nn.Parameter] | str:
    """Return the new weight and bias, or the reason why these values cannot be folded."""
    layer, old = pair.layer, pair.layer.weight
    old_bias = getattr(layer, "bias", None)
    gamma = None if options_of(norm).fix_gamma else norm.weight
    mean, scale = (
        _wide(norm.running_mean),
        _wide(gamma, 1.0) / (_wide(norm.running_var) + pair.eps).sqrt(),
    )
    beta = _wide(norm.bias) + torch.zeros_like(mean)
    if pair.linearity is not None:
        weight, gain = pair.linearity.scaled(_wide(old), scale), pair.linearity.bias_gain
        bias = ((_wide(old_bias) * gain - mean) * scale + beta) / gain
    elif (mean * scale).abs().max() > _FARTHEST_MEAN:
        return "its mean is so far from 0 that the layer after it would lose digits"
    else:
        # The mean is taken out by the rounded weight, which is what will multiply it.
        weight = (_wide(old) * _of_inputs(layer, scale)).to(old.dtype).double()
        shifts = _wide(old) * _of_inputs(layer, beta) - weight * _of_inputs(layer, mean)
        bias = _wide(old_bias) + shifts.flatten(1).sum(1)
    like = old if old_bias is None else old_bias
    weight, bias = weight.to(old.dtype), bias.to(like.dtype)
    if not (weight.isfinite().all() and bias.isfinite().all()):
        return "the folded weights would not be finite, as with a negative variance"
    return (
        nn.Parameter(torch.empty_like(old).copy_(weight), old.requires_grad),
        nn.Parameter(bias.to(like.device), like.requires_grad),
    )


def unfolded(norm: nn.Module, pair: Pair, so_far: Forward | None) -> Forward:
    """Return a function that computes the pair as it is now, on tensors like the watched ones.

    `so_far` computes the layer with the BatchNorm on its other side, if that has been folded.
    """
    layer, norm = (
        so_far or linearity.with_own_tables(pair.layer).forward,
        linearity.with_own_tables(norm),
    )
    children = internals.children(norm)
    children.update(dict.fromkeys(children, nn.Identity()))
    if isinstance(norm, BatchNorm):
        norm._bnorm_assign({"activation": None})

    def normalize(x: Tensor) -> Tensor:
        return norm.forward(x.reshape(pair.shape)).reshape(x.shape)

    if pair.linearity is None:
        return lambda x: layer(normalize(x))
    return lambda *given: normalize(layer(*given))
