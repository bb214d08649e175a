"""The weight and the bias with which a layer alone does a pair's work, found in float64."""

from collections.abc import Mapping

import torch
from torch import Tensor

from bnorm.torch.guards.pairs import Pair
from bnorm.torch.layers.base import options_of

# The next layer would add up values with the mean still in them. A mean of so many deviations
# costs it six bits, where the BatchNorm had taken the mean out first.
_FARTHEST_MEAN = 64


def _wide(tensor: Tensor | None, absent: float = 0.0) -> Tensor:
    # It moves first, since Apple's GPUs have no float64.
    return (
        torch.tensor(absent, device="cpu") if tensor is None else tensor.detach().cpu()
    ).double()


def _of_features(weight: Tensor, values: Tensor, is_transposed: bool) -> Tensor:
    """Spread one value for each channel over the features of a weight."""
    if is_transposed:  # The weight is (inputs, features of a group, ...).
        values = values.reshape(-1, weight.shape[1])
        values = values.repeat_interleave(len(weight) // len(values), 0)
    return values.reshape(*values.shape, *[1] * (weight.dim() - values.dim()))


def _of_inputs(weight: Tensor, values: Tensor, groups: int) -> Tensor:
    """Spread one value for each channel over the inputs of a weight (features, inputs, ...)."""
    features, inputs, *kernel = weight.shape
    values = values.repeat_interleave(groups * inputs // len(values)).reshape(groups, inputs)
    return values.repeat_interleave(features // groups, 0).reshape(-1, inputs, *[1] * len(kernel))


def merged(
    pair: Pair, arrays: Mapping[str, Tensor | None], old: Tensor, old_bias: Tensor | None
) -> tuple[Tensor, Tensor] | str:
    """Return the new weight and bias, or the reason why the BatchNorm's `arrays` cannot fold."""
    gamma = None if options_of(pair.norm).fix_gamma else arrays.get("weight")
    mean, weight = _wide(arrays["running_mean"]), _wide(old)
    scale = _wide(gamma, 1.0) / (_wide(arrays["running_var"]) + pair.eps).sqrt()
    beta = _wide(arrays.get("bias")) + torch.zeros_like(mean)
    if pair.function is not None:
        weight = weight * _of_features(weight, scale, "transpose" in pair.function)
        bias = (_wide(old_bias) - mean) * scale + beta
    elif (mean * scale).abs().max() > _FARTHEST_MEAN:
        return "its mean is so far from 0 that the layer after it would lose digits"
    else:
        groups = getattr(pair.layer, "groups", 1)
        scale, mean, beta = (_of_inputs(old, each, groups) for each in (scale, mean, beta))
        # The mean is taken out by the rounded weight, which is what will multiply it.
        weight = (weight * scale).to(old.dtype).double()
        bias = _wide(old_bias) + (_wide(old) * beta - weight * mean).flatten(1).sum(1)
    like = old if old_bias is None else old_bias
    weight, bias = weight.to(old.dtype), bias.to(like.dtype)
    if not (weight.isfinite().all() and bias.isfinite().all()):
        return "the folded weights would not be finite, as with a negative variance"
    return torch.empty_like(old).copy_(weight), bias.to(like.device)
