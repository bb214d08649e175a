"""A formula for each row of the table of activations, under the row's name.

A formula takes z, dy and the activation's parameter, and gives y and the gradient at z. None uses
`maximum`, which would turn NaN into 0.
"""

import triton
import triton.language as tl


@triton.jit
def identity(z: tl.tensor, dy: tl.tensor, parameter: tl.tensor) -> tl.tensor:
    return z, dy


@triton.jit
def relu(z: tl.tensor, dy: tl.tensor, parameter: tl.tensor) -> tl.tensor:
    return tl.where(z < 0, 0.0, z), tl.where(z <= 0, 0.0, dy)


@triton.jit
def relu6(z: tl.tensor, dy: tl.tensor, parameter: tl.tensor) -> tl.tensor:
    return tl.where(z < 0, 0.0, tl.where(z > 6, 6.0, z)), tl.where((z <= 0) | (z >= 6), 0.0, dy)


@triton.jit
def silu(z: tl.tensor, dy: tl.tensor, parameter: tl.tensor) -> tl.tensor:
    sigmoid = tl.sigmoid(z)
    return z * sigmoid, dy * sigmoid * (1 + z * (1 - sigmoid))


@triton.jit
def leaky_relu(z: tl.tensor, dy: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(z < 0, z * slope, z), tl.where(z <= 0, dy * slope, dy)


@triton.jit
def hardswish(z: tl.tensor, dy: tl.tensor, parameter: tl.tensor) -> tl.tensor:
    y = z * tl.where(z >= 3, 1.0, tl.where(z <= -3, 0.0, z * (1 / 6) + 0.5))
    return y, tl.where(z >= 3, dy, tl.where(z <= -3, 0.0, dy * (z * (1 / 3) + 0.5)))


@triton.jit
def gelu(z: tl.tensor, dy: tl.tensor, parameter: tl.tensor) -> tl.tensor:
    below = 0.5 + 0.5 * tl.erf(z * 0.5**0.5)
    density = tl.exp(-0.5 * z * z) * 0.3989422804014327  # 1 / sqrt(2 pi)
    return z * below, dy * (below + z * density)
