"""Sparse x: the dense result with the implicit zeros counted, without ever making x dense.

The statistics come from the stored values alone. The rest goes through the reference's formulas a
small block at a time, so the working memory does not grow with the tensor.
"""

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from bnorm.arrays import Array, Library
from bnorm.arrays.sparse_arrays import Entries
from bnorm.backend import reference
from bnorm.backend.base import DEFAULT, Backend, Kernel, Support
from bnorm.definition import statistics
from bnorm.definition.operands import BackwardInputs, Grads, Inputs
from bnorm.definition.problem import Problem

# Values in a block. Its half-dozen float64 temporaries then stay inside a 1 MB cache.
_BLOCK = 1 << 14


class _Block:
    """A box of the (outer, channels, inner) tensor that is one run of its memory."""

    def __init__(self, problem: Problem, corner: tuple[int, ...], shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.channels = slice(corner[1], corner[1] + shape[1])
        start = (corner[0] * problem.channels + corner[1]) * problem.inner + corner[2]
        self.run = slice(start, start + shape[0] * shape[1] * shape[2])

    def read(self, source: Entries | np.ndarray | None) -> Array:
        if source is None:
            return None
        start, stop = self.run.start, self.run.stop
        values = source.dense(start, stop) if isinstance(source, Entries) else source[start:stop]
        return np.asarray(values, np.float64).reshape(self.shape)


def _blocks(problem: Problem) -> Iterator[_Block]:
    _, channels, inner = problem.shape
    steps = [max(_BLOCK // size, 1) for size in (channels * inner, inner, 1)]
    for corner in itertools.product(*map(range, (0, 0, 0), problem.shape, steps)):
        shape = tuple(min(s, n - at) for s, n, at in zip(steps, problem.shape, corner, strict=True))
        yield _Block(problem, corner, shape)


def _moments(
    problem: Problem, channel: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    per_channel = functools.partial(np.bincount, channel, minlength=problem.channels)
    zeros = problem.count - per_channel()
    mean = per_channel(values) / problem.count
    # Each implicit zero lies -mean from the mean. The correction is the reference's.
    mean += (per_channel(values - mean[channel]) - zeros * mean) / problem.count
    var = (per_channel((values - mean[channel]) ** 2) + zeros * mean * mean) / problem.count
    return mean, np.where(np.isfinite(var), var, np.nan)


def _flat(library: Library, *given: Array) -> list[Array]:
    return [a if a is None or isinstance(a, Entries) else library.flat(a) for a in given]


@np.errstate(all="ignore")
def _forward(problem: Problem, library: Library, inputs: Inputs, y: Array, stats: Array) -> None:
    x, weight, bias, mean, var, residual, y = _flat(library, *inputs, y)
    stats = np.empty((statistics.ROWS, problem.channels)) if stats is None else stats
    channel, values = x.positions // problem.inner % problem.channels, x.values.astype(np.float64)
    if not problem.frozen:
        mean, var = _moments(problem, channel, values)
    statistics.fill(stats, mean, var, problem.eps, weight, bias)
    if y is None:
        return

    def response(x: np.ndarray, stats: np.ndarray) -> np.ndarray:
        return reference.activate(problem, reference.normalize(x, stats, None)[1])

    if residual is not None:
        for block in _blocks(problem):
            _, sums = reference.normalize(
                block.read(x), stats[:, block.channels], block.read(residual)
            )
            reference.store(y[block.run], reference.activate(problem, sums), add=False)
        return
    # All the zeros of a channel give one value. Fill with that, then put the others right.
    y.reshape(problem.shape)[...] = response(np.zeros((1, 1, 1)), stats).astype(y.dtype)
    for start in range(0, len(values), _BLOCK):
        some = slice(start, start + _BLOCK)
        y[x.positions[some]] = response(values[some, None], stats[:, channel[some]])[:, 0]


@np.errstate(all="ignore")
def _backward(problem: Problem, library: Library, given: BackwardInputs, out: Grads) -> None:
    x, dy, residual = _flat(library, given.x, given.dy, given.residual)
    stats, joined = given.stats, given.joined
    dx, dweight, dbias, dresidual = _flat(library, *out)

    def upstream() -> Iterator[tuple[_Block, np.ndarray, np.ndarray]]:
        for block in _blocks(problem):
            inputs = block.read(x), block.read(dy), block.read(residual)
            yield block, *reference.upstream(problem, *inputs, stats[:, block.channels])

    sums = np.zeros((2, problem.channels))
    if dweight is not None or dbias is not None or (dx is not None and not problem.frozen):
        for block, xhat, g in upstream():
            sums[:, block.channels] += g.sum(axis=(0, 2)), (g * xhat).sum(axis=(0, 2))
    for name, target, values in (("bias", dbias, sums[0]), ("weight", dweight, sums[1])):
        if target is not None:
            reference.store(target, values, add=name in problem.accumulate)

    means = sums / problem.count if joined is None else joined.means
    if dx is not None or dresidual is not None:
        for block, xhat, g in upstream():
            if dx is not None:
                per_channel = stats[:, block.channels], means[:, block.channels]
                values = reference.input_gradient(problem, xhat, g, *per_channel)
                reference.store(dx[block.run], values, add="x" in problem.accumulate)
            if dresidual is not None:
                reference.store(dresidual[block.run], g, add="residual" in problem.accumulate)


class Sparse(Backend):
    name = "sparse"
    support = Support(sparse=True)

    def load(self) -> str:
        return f"NumPy {np.__version__}"

    def prepare(self, problem: Problem, library: Library, variant: str = DEFAULT) -> Kernel:
        forward = functools.partial(_forward, problem, library)
        backward = functools.partial(_backward, problem, library)
        return Kernel(forward, backward, "stored values, in float64")


BACKEND = Sparse()
