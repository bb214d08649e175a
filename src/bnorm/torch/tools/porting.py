"""`from_layer`, which turns a `bnorm.BatchNorm` into a stock module."""

import numpy as np
import torch
from torch import nn

from bnorm.definition import activations, conventions
from bnorm.errors import BadTypeError, BadValueError
from bnorm.layer import BatchNorm
from bnorm.torch.layers import modules

_BY_RANK = {2: nn.BatchNorm1d, 3: nn.BatchNorm1d, 4: nn.BatchNorm2d, 5: nn.BatchNorm3d}


def as_module(activation: activations.Activation) -> nn.Module:
    wanted = activation.name.replace("_", "")
    kind = next(getattr(nn, name) for name in nn.modules.__all__ if name.lower() == wanted)
    return kind(activation.parameter) if activations.TABLE[activation.name].parameter else kind()


def from_layer(layer: BatchNorm, rank: int) -> nn.Module:
    """Make a PyTorch module that gives a layer's outputs, for channels-first input.

    Args:
        layer: A `bnorm.BatchNorm`. A fixed or missing gamma is written as ones, which do not train.
        rank: The number of the input's dimensions.

    Returns:
        A stock module in the layer's mode. With an activation, or values for each activation, it is
        a `Sequential`. With `use_global_stats`, `ghost` or `renorm`, it is a subclass of PyTorch's
        that keeps those.

    Raises:
        bnorm.Error: If `layer` is no such layer, or PyTorch has no module for that rank.
    """
    if not isinstance(layer, BatchNorm):
        raise BadTypeError(f"layer is of type {type(layer).__name__}; pass a bnorm.BatchNorm")
    shape = layer.running_mean.shape
    if isinstance(rank, bool) or not isinstance(rank, int | np.integer):
        raise BadTypeError(f"rank is {rank!r}; use the number of x's dimensions, such as 4")
    if rank - len(shape) + 1 not in _BY_RANK:
        raise BadValueError(f"rank is {rank}; use {len(shape) + 1} to {len(shape) + 4}")

    given = {"weight": None if layer.fix_gamma else layer.weight, "bias": layer.bias}
    given["running_mean"], given["running_var"] = layer._newest
    is_double = any(
        str(a.dtype).endswith("float64") for a in (layer.weight, layer.bias) if a is not None
    )
    momentum = conventions.named("torch").translate(
        layer.momentum, conventions.named(layer.convention)
    )
    norm = _BY_RANK[rank - len(shape) + 1](
        layer.running_mean.size,
        layer.eps,
        momentum,
        affine=layer.weight is not None or layer.bias is not None,
        dtype=torch.float64 if is_double else torch.float32,
    )
    with torch.no_grad():
        for name in "weight", "bias", "running_mean", "running_var":
            target, values = getattr(norm, name), given[name]
            if values is not None:
                values = values if torch.is_tensor(values) else torch.tensor(np.float64(values))
                target.copy_(values.reshape(-1))
            if isinstance(target, nn.Parameter):
                target.requires_grad_(values is not None and not layer.lock_gamma_beta)
        getattr(norm, "num_batches_tracked").fill_(layer.num_batches_tracked)  # noqa: B009

    kept = {"frozen": layer.use_global_stats, "ghost": layer.ghost, "renorm": layer.renorm}
    modules.keep_options(norm, {name: value for name, value in kept.items() if value})

    parts: list[nn.Module] = [norm]
    if len(shape) > 1:
        parts = [nn.Flatten(1, len(shape)), norm, nn.Unflatten(1, shape)]
    if (activation := activations.parse(layer.activation)) is not None:
        parts.append(as_module(activation))
    module = norm if len(parts) == 1 else nn.Sequential(*parts)
    return module.train(bool(layer.training))
