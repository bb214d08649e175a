"""A formula for each row of the table of activations. NaN goes through them all.

A formula takes z, dy and the activation's parameter, and gives y and the gradient at z. Each kernel
uses one of the two, and LLVM drops the other.
"""

import math
from collections.abc import Callable

from bnorm.backend.native.kernels import series
from bnorm.backend.native.kernels.pipeline import inline
from bnorm.backend.native.kernels.vectors import Formula, Vec, fma, if_at_most, if_below, magnitude


@inline
def _identity(z: Vec, dy: Vec, parameter: float) -> tuple[Vec, Vec]:
    return z, dy


@inline
def _relu(z: Vec, dy: Vec, parameter: float) -> tuple[Vec, Vec]:
    return if_below(z, 0, 0, z), if_at_most(z, 0, 0, dy)


@inline
def _relu6(z: Vec, dy: Vec, parameter: float) -> tuple[Vec, Vec]:
    positive = if_below(z, 0, 0, z)
    return if_below(6, positive, 6, positive), if_at_most(6, z, 0, if_at_most(z, 0, 0, dy))


@inline
def _leaky_relu(z: Vec, dy: Vec, slope: float) -> tuple[Vec, Vec]:
    return if_below(z, 0, z * slope, z), if_at_most(z, 0, dy * slope, dy)


@inline
def _hardswish(z: Vec, dy: Vec, parameter: float) -> tuple[Vec, Vec]:
    ramp = fma(z, 1 / 6, 0.5)
    y = z * if_at_most(3, z, 1, if_at_most(z, -3, 0, ramp))
    return y, if_at_most(3, z, dy, if_at_most(z, -3, 0, dy * fma(z, 1 / 3, 0.5)))


def _silu(dtype: str) -> Formula:
    exp_parts = series.exp_parts(dtype)

    @inline
    def silu(z: Vec, dy: Vec, parameter: float) -> tuple[Vec, Vec]:
        fraction, power = exp_parts(0 - z)
        sigmoid = 1 / fma(fraction, power, 1)
        return z * sigmoid, dy * sigmoid * fma(z, 1 - sigmoid, 1)

    return silu


def _gelu(dtype: str) -> Formula:
    normal_tail, peak = series.normal_tail(dtype), 1 / math.sqrt(2 * math.pi)

    @inline
    def gelu(z: Vec, dy: Vec, parameter: float) -> tuple[Vec, Vec]:
        bell, tail = normal_tail(magnitude(z))
        below = if_below(z, 0, tail, 1 - tail)
        return z * below, dy * fma(z * peak, bell, below)

    return gelu


_FORMULAS: dict[str | None, Callable[[str], Formula]] = {
    None: lambda dtype: _identity,
    "relu": lambda dtype: _relu,
    "relu6": lambda dtype: _relu6,
    "silu": _silu,
    "leaky_relu": lambda dtype: _leaky_relu,
    "hardswish": lambda dtype: _hardswish,
    "gelu": _gelu,
}


def formula(name: str | None, dtype: str) -> Formula:
    return _FORMULAS[name](dtype)
