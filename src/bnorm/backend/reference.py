"""The definition of batch normalization, in float64 NumPy. Every other back end answers to it."""

import functools

import numpy as np

from bnorm.arrays import Array, Library
from bnorm.backend.base import DEFAULT, Backend, Kernel, Support
from bnorm.definition import statistics
from bnorm.definition.operands import Grads, Inputs, Upstream
from bnorm.definition.problem import GRADIENTS, Problem


def activate(problem: Problem, z: np.ndarray) -> np.ndarray:
    return z if problem.activation is None else problem.activation.value(z)


def normalize(
    x: np.ndarray, stats: np.ndarray, residual: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """xhat and the activation's input, for x of shape (outer, channels, inner)."""
    mean, _, invstd, weight, bias = stats[:, :, None]
    xhat = (x - mean) * invstd
    z = xhat * weight + bias
    return xhat, z if residual is None else z + residual


def upstream(
    problem: Problem, x: np.ndarray, dy: np.ndarray, residual: Array, stats: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """xhat, and g: the gradient at the activation's input."""
    xhat, z = normalize(x, stats, residual)
    if problem.activation is None:
        return xhat, dy
    return xhat, problem.activation.gradient(residual if problem.gated else z, dy)


def input_gradient(
    problem: Problem, xhat: np.ndarray, g: np.ndarray, stats: np.ndarray, means: np.ndarray
) -> np.ndarray:
    mean_g, mean_g_xhat = means[:, :, None]
    centred = g if problem.frozen else g - mean_g - xhat * mean_g_xhat
    return np.asarray(centred * (stats[statistics.WEIGHT] * stats[statistics.INVSTD])[:, None])


def channel_sum(values: np.ndarray) -> np.ndarray:
    # NumPy adds pairwise only along the axis that is contiguous, so put the whole channel there.
    by_channel = np.ascontiguousarray(values.swapaxes(0, 1))
    return np.asarray(by_channel.reshape(len(by_channel), -1).sum(axis=1))


def moments(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count = x.shape[0] * x.shape[2]
    mean = channel_sum(x) / count
    # Taking out what the first sum rounded makes a constant channel's variance exactly 0.
    mean += channel_sum(x - mean[:, None]) / count
    var = channel_sum((x - mean[:, None]) ** 2) / count
    return mean, np.where(np.isfinite(var), var, np.nan)


def store(target: np.ndarray, values: np.ndarray, add: bool) -> None:
    values = values.reshape(target.shape)
    target[...] = values + target.astype(np.float64) if add else values


def _read(library: Library, shape: tuple[int, ...], *given: Array) -> list[Array]:
    return [None if a is None else library.flat(a).astype(np.float64).reshape(shape) for a in given]


@np.errstate(all="ignore")
def _forward(
    problem: Problem, library: Library, inputs: Inputs, y: Array, z: Array, stats: Array
) -> None:
    x, residual = _read(library, problem.shape, inputs.x, inputs.residual)
    weight, bias, mean, var = _read(library, (-1,), *inputs[1:5])
    if not problem.frozen:
        mean, var = moments(x)
    stats = np.empty((statistics.ROWS, problem.channels)) if stats is None else stats
    statistics.fill(stats, mean, var, problem.eps, weight, bias)
    if y is not None:
        _, values = normalize(x, stats, residual)
        store(library.flat(y), activate(problem, values), add=False)
        if z is not None:
            store(library.flat(z), values, add=False)


@np.errstate(all="ignore")
def _backward(problem: Problem, library: Library, given: Upstream, out: Grads) -> None:
    x, dy, residual = _read(library, problem.shape, *given[:3])
    stats, joined = given.stats, given.joined
    xhat, g = upstream(problem, x, dy, residual, stats)
    dbias, dweight = channel_sum(g), channel_sum(g * xhat)
    means = np.stack([dbias, dweight]) / problem.count if joined is None else joined.means
    dx = input_gradient(problem, xhat, g, stats, means) if "x" in problem.needs else g
    for name, target, values in zip(GRADIENTS, out, (dx, dweight, dbias, g), strict=True):
        if target is not None:
            store(library.flat(target), values, add=name in problem.accumulate)


class Reference(Backend):
    name = "reference"
    support = Support()

    def load(self) -> str:
        return f"NumPy {np.__version__}"

    def prepare(self, problem: Problem, library: Library, variant: str = DEFAULT) -> Kernel:
        forward = functools.partial(_forward, problem, library)
        backward = functools.partial(_backward, problem, library)
        return Kernel(forward, backward, "two passes in float64")


BACKEND = Reference()
