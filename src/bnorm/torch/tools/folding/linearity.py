"""Whether scaling a layer's weight, and replacing its bias, scales and shifts its features."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bnorm.torch import internals
from bnorm.torch.tools import measuring

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_STOCK = (*CONVOLUTIONS, *_TRANSPOSED, nn.Linear)
_METHODS = ("forward", "_conv_forward", "_output_padding", "__call__")


class Linearity(NamedTuple):
    weight_axis: int  # The features lie along this axis of the weight.
    groups: int = 1  # A transposed convolution's weight is (inputs, features of a group, ...).
    bias_gain: float = 1.0

    def scaled(self, weight: Tensor, scale: Tensor) -> Tensor:
        if self.weight_axis == 1:
            scale = scale.reshape(self.groups, -1).repeat_interleave(len(weight) // self.groups, 0)
        return weight * scale.reshape(*scale.shape, *[1] * (weight.dim() - scale.dim()))


def feature_axis(layer: Any, rank: int) -> int:
    """Return the axis of a result on which its features would lie, or -1 for another module."""
    weight = internals.parameters(layer).get("weight")
    if isinstance(layer, _STOCK):
        return rank - 1 - len(getattr(layer, "kernel_size", ()))
    return -1 if weight is None or weight.dim() < 2 else rank - weight.dim() + 1


def is_stock(layer: nn.Module) -> bool:
    """Whether it runs the code of one of PyTorch's convolutions, or of its Linear."""
    base = next((kind for kind in _STOCK if isinstance(layer, kind)), None)
    return base is not None and all(
        name not in vars(layer) and getattr(type(layer), name, None) == getattr(base, name, None)
        for name in _METHODS
    )


def with_own_tables(module: nn.Module) -> Any:
    """Return a module like this one, whose parameters and children can be replaced."""
    other = object.__new__(type(module))
    vars(other).update(measuring.state_of(module))
    return other


def _of_stock(layer: Any) -> Linearity:
    return Linearity(1, layer.groups) if isinstance(layer, _TRANSPOSED) else Linearity(0)


def _has_other_parts(layer: nn.Module) -> bool:
    """An adapter or a quantizer that does nothing now may be switched on later."""
    kinds = {type(child) for child in layer.children()} - {nn.Identity}
    has_others = any(n not in ("weight", "bias") for n, _ in layer.named_parameters(recurse=False))
    return has_others or any(kind.__module__ != nn.ZeroPad2d.__module__ for kind in kinds)


def _try(layer: Any, guess: Linearity, shape: tuple[int, ...], axis: int) -> Linearity | None:
    features = layer.weight.shape[guess.weight_axis] * guess.groups
    generator = torch.Generator().manual_seed(0)

    def noise(*size: int) -> Tensor:
        values = torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(layer.weight.device)

    def run(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        double = with_own_tables(layer)
        double.weight, double.bias = nn.Parameter(weight.clone()), nn.Parameter(bias.clone())
        return double.forward(x.clone()).movedim(axis, -1).reshape(-1, features)

    # A GPU may multiply in TF32, with ten bits.
    tolerance = 1e-4 if layer.weight.is_cpu else 1e-2
    # Both signs and several sizes show an activation, a clamp or a normalization.
    for size in 1e-2, 1, 1e3:
        x, weight, bias = noise(*shape) * size, noise(*layer.weight.shape), noise(features) * size
        scale, shift = noise(features).sign() * 10 ** noise(features), noise(features) * size
        gain = float(run(x, 0 * weight, torch.ones_like(bias))[0, 0])
        want = (run(x, weight, bias) - gain * bias) * scale + gain * shift
        error = run(x, guess.scaled(weight, scale), shift) - want
        sizes = want.abs().amax(0) + (gain * bias * scale).abs() + (gain * shift).abs()
        if not (gain and math.isfinite(gain) and (error.abs() <= tolerance * sizes).all()):
            return None
    return guess._replace(bias_gain=gain)


def find(layer: Any, shape: tuple[int, ...], axis: int) -> Linearity | None:
    """Try a layer that is not PyTorch's own on random values, with an input of this shape."""
    if is_stock(layer):
        return _of_stock(layer)
    if _has_other_parts(layer) or any(name in vars(layer) for name in _METHODS):
        return None
    if type(layer).__call__ is not nn.Module.__call__:
        return None
    guesses = [_of_stock(layer)] if isinstance(layer, _STOCK) else [Linearity(0), Linearity(1)]
    with internals.same_random_state(), torch.autocast(layer.weight.device.type, enabled=False):
        for guess in guesses:
            try:
                if found := _try(layer, guess, shape, axis):
                    return found
            except Exception:  # It is the layer's own code, on values that it may not expect.
                continue
    return None
