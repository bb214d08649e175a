"""The work on the block of statistics that batch options need, which all back ends share.

A kernel sees only the block's sections, one for each ghost batch, with `COUNT` filled in already.
Backward gives it, for the parameters' gradients, float64 blocks with a row for each ghost batch,
unless there is only one and nothing to correct.
"""

from collections.abc import Callable

import numpy as np

from bnorm.arrays import Array, Library
from bnorm.backend.base import Kernel
from bnorm.definition import batching, statistics
from bnorm.definition.description import Call
from bnorm.definition.operands import BackwardInputs, Grads, Inputs
from bnorm.definition.problem import Problem
from bnorm.definition.statistics import COUNT, HEAD, MEAN, RENORM, SECTION, VAR

_PARAMETERS = frozenset(("weight", "bias"))


def _by_ghost(problem: Problem, stats: Array) -> Array:
    return stats[HEAD:].reshape(problem.ghosts, SECTION, problem.channels)


def _count(problem: Problem, mask: Array, counts: Array) -> None:
    size, last = problem.ghost_rows * problem.inner, problem.ghosts - 1
    if mask is None:
        counts[:last], counts[last] = size, problem.count - last * size
        return
    if last:
        counts[:last] = mask[: last * size].reshape(last, size).sum(1)[:, None]
    rest = mask[last * size :]
    counts[last] = np.count_nonzero(rest) if type(rest) is np.ndarray else rest.sum()


@np.errstate(all="ignore")
def forward(
    call: Call,
    kernel: Kernel,
    inputs: Inputs,
    y: Array,
    stats: Array,
    mask: Array,
    limits: Array,
) -> None:
    """`limits` is the field `renorm` of `BatchOptions`."""
    assert kernel.with_batch_options is not None
    problem, flat = call.problem, call.library.flat
    mask = None if mask is None else flat(mask)
    if stats is None:
        kernel.with_batch_options(inputs, y, None, mask, None)
        return
    ghosts, renorm = _by_ghost(problem, stats), None
    _count(problem, mask, ghosts[:, COUNT])
    if limits is not None:
        renorm = stats[RENORM]
        for row, value in enumerate(limits):
            renorm[row] = value if isinstance(value, float) else flat(value)
    kernel.with_batch_options(inputs, y, stats[HEAD:], mask, renorm)

    stats[:SECTION] = ghosts[0]
    if problem.ghosts > 1 or problem.renorm:
        moments = ghosts[0, MEAN], ghosts[0, VAR]
        if problem.ghosts > 1:
            counts = ghosts[:, COUNT, :1]
            moments = statistics.pooled(ghosts[:, MEAN], ghosts[:, VAR], counts)
            stats[COUNT] = counts.sum()
        weight, bias = (a if a is None else flat(a) for a in (inputs.weight, inputs.bias))
        statistics.fill(stats, *moments, problem.eps, weight, bias)


def prepare_backward(
    problem: Problem, library: Library, prepare: Callable[[Problem], Kernel]
) -> Kernel:
    by_ghost = bool(problem.needs & _PARAMETERS) and (problem.ghosts > 1 or problem.renorm)
    own = problem
    if by_ghost:
        needs, accumulate = problem.needs | _PARAMETERS, problem.accumulate - _PARAMETERS
        own = own._replace(weight="float64", bias="float64", needs=needs, accumulate=accumulate)
    kernel = prepare(own)

    @np.errstate(all="ignore")
    def backward(given: BackwardInputs, out: Grads) -> None:
        stats, mask = given.stats, None if given.mask is None else library.flat(given.mask)
        given = given._replace(stats=stats[HEAD:], mask=mask)
        if not by_ghost:
            kernel.backward(given, out)
            return
        of_product, of_g = (
            library.block(problem.ghosts, problem.channels, problem.device) for _ in range(2)
        )
        kernel.backward(
            given, out._replace(weight=library.whole(of_product), bias=library.whole(of_g))
        )
        if problem.renorm:
            ghosts = _by_ghost(problem, stats)
            r, d = batching.corrections(ghosts[:, MEAN], ghosts[:, VAR], problem.eps, stats[RENORM])
            of_product = r * of_product + d * of_g
        for name, target, sums in ("weight", out.weight, of_product), ("bias", out.bias, of_g):
            if target is not None:
                flat = library.flat(target)
                total = sums.sum(0)
                flat[...] = total + flat if name in problem.accumulate else total

    return kernel._replace(backward=backward)
