"""The definition of BatchNorm, in float64 NumPy. Other back ends are checked against it."""

import functools

import numpy as np

from bnorm.arrays import Array, Library
from bnorm.arrays.numpy_arrays import dtype_named
from bnorm.backend.base import DEFAULT, Backend, Kernel, Support
from bnorm.definition import batching, statistics
from bnorm.definition.operands import BackwardInputs, Grads, Inputs
from bnorm.definition.problem import GRADIENTS, Problem


def activate(problem: Problem, z: np.ndarray) -> np.ndarray:
    return z if problem.activation is None else problem.activation.value(z)


def normalize(
    x: np.ndarray, stats: np.ndarray, residual: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return xhat and the activation's input, for x of shape (outer, channels, inner)."""
    mean, _, invstd, weight, bias = stats[:, :, None]
    xhat = (x - mean) * invstd
    z = xhat * weight + bias
    return xhat, z if residual is None else z + residual


def upstream(
    problem: Problem, x: np.ndarray, dy: np.ndarray, residual: Array, stats: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return xhat, and g: the gradient at the activation's input."""
    xhat, z = normalize(x, stats, residual)
    if problem.activation is None:
        return xhat, dy
    if problem.rounds_z:
        z = z.astype(dtype_named(problem.dtype)).astype(np.float64)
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


class _GhostBatch:
    """The positions of a ghost batch that count, packed into a tensor of their own."""

    def __init__(self, problem: Problem, index: int, mask: Array, stats: np.ndarray) -> None:
        self._rows = slice(index * problem.ghost_rows, (index + 1) * problem.ghost_rows)
        self._true = None if mask is None else mask.reshape(problem.outer, -1)[self._rows]
        self.stats = stats[index * statistics.SECTION :][: statistics.ROWS]

    def packed(self, tensor: Array) -> Array:
        if tensor is None or self._true is None:
            return tensor if tensor is None else tensor[self._rows]
        return tensor[self._rows].swapaxes(1, 2)[self._true][:, :, None]

    def scatter(self, tensor: np.ndarray, values: np.ndarray) -> None:
        if self._true is None:
            tensor[self._rows] = values
        else:
            tensor[self._rows] = 0
            tensor[self._rows].swapaxes(1, 2)[self._true] = values[:, :, 0]


@np.errstate(all="ignore")
def _forward(
    problem: Problem,
    library: Library,
    inputs: Inputs,
    y: Array,
    stats: Array,
    mask: Array = None,
    renorm: Array = None,
) -> None:
    whole_x, residual = _read(library, problem.shape, inputs.x, inputs.residual)
    weight, bias, mean, var = _read(library, (-1,), *inputs.per_channel)
    stats = np.empty((statistics.ROWS, problem.channels)) if stats is None else stats
    for ghost in (_GhostBatch(problem, index, mask, stats) for index in range(problem.ghosts)):
        x = ghost.packed(whole_x)
        if not problem.frozen:
            mean, var = moments(x) if len(x) else np.zeros((2, problem.channels))
        statistics.fill(ghost.stats, mean, var, problem.eps, weight, bias)
        if renorm is not None:
            r, d = batching.corrections(mean, var, problem.eps, renorm)
            ghost.stats[statistics.BIAS] += ghost.stats[statistics.WEIGHT] * d
            ghost.stats[statistics.WEIGHT] *= r
        if y is not None:
            _, values = normalize(x, ghost.stats, ghost.packed(residual))
            ghost.scatter(library.flat(y).reshape(problem.shape), activate(problem, values))


@np.errstate(all="ignore")
def _backward(problem: Problem, library: Library, given: BackwardInputs, out: Grads) -> None:
    tensors = _read(library, problem.shape, given.x, given.dy, given.residual)
    dx, dresidual = np.empty((2, *problem.shape))
    sums = np.zeros((2, problem.ghosts, problem.channels))
    for index in range(problem.ghosts):
        ghost = _GhostBatch(problem, index, given.mask, given.stats)
        x, dy, residual = map(ghost.packed, tensors)
        if problem.saved_as:
            statistics.refine(
                ghost.stats, *moments(x), problem.eps, statistics.SLACK[problem.saved_as]
            )
        xhat, g = upstream(problem, x, dy, residual, ghost.stats)
        if len(x):
            sums[:, index] = channel_sum(g), channel_sum(g * xhat)
        count = x.shape[0] * x.shape[2]
        means = sums[:, index] / count if given.joined is None else given.joined.means
        ghost.scatter(dx, input_gradient(problem, xhat, g, ghost.stats, means))
        ghost.scatter(dresidual, g)
    for name, target, values in zip(GRADIENTS, out, (dx, sums[1], sums[0], dresidual), strict=True):
        if target is not None:
            store(library.flat(target), values, add=name in problem.accumulate)


class Reference(Backend):
    name = "reference"
    support = Support(batch_options=True, saved_as=tuple(statistics.SLACK))

    def load(self) -> str:
        return f"NumPy {np.__version__}"

    def prepare(self, problem: Problem, library: Library, variant: str = DEFAULT) -> Kernel:
        forward = functools.partial(_forward, problem, library)
        backward = functools.partial(_backward, problem, library)
        return Kernel(forward, backward, "two passes in float64", with_batch_options=forward)


BACKEND = Reference()
