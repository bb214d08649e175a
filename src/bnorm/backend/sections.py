"""The work on the block of statistics that a variation needs, which all back ends share.

A kernel sees only the block's sections, one for each run, with `COUNT` filled in already. Backward
gives it, for the parameters' gradients, float64 blocks with a row for each run, unless there is one
run and nothing to correct.
"""

from collections.abc import Callable

import numpy as np

from bnorm.arrays import Array, Library
from bnorm.backend.base import Kernel
from bnorm.definition import statistics, variations
from bnorm.definition.description import Call
from bnorm.definition.operands import Grads, Inputs, Upstream
from bnorm.definition.problem import Problem
from bnorm.definition.statistics import COUNT, HEAD, MEAN, RENORM, SECTION, VAR

_PARAMETERS = frozenset(("weight", "bias"))


def _by_run(problem: Problem, stats: Array) -> Array:
    return stats[HEAD:].reshape(problem.runs, SECTION, problem.channels)


def _count(problem: Problem, mask: Array, counts: Array) -> None:
    size, last = problem.run_rows * problem.inner, problem.runs - 1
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
    variation: variations.Variation,
) -> None:
    assert kernel.varied is not None
    problem, flat = call.problem, call.library.flat
    mask = None if variation.mask is None else flat(variation.mask)
    if stats is None:
        kernel.varied(inputs, y, None, mask, None)
        return
    runs, renorm = _by_run(problem, stats), None
    _count(problem, mask, runs[:, COUNT])
    if variation.renorm is not None:
        renorm = stats[RENORM]
        for row, value in enumerate(variation.renorm):
            renorm[row] = value if isinstance(value, float) else flat(value)
    kernel.varied(inputs, y, stats[HEAD:], mask, renorm)

    stats[:SECTION] = runs[0]
    if problem.runs > 1 or problem.renorm:
        moments = runs[0, MEAN], runs[0, VAR]
        if problem.runs > 1:
            counts = runs[:, COUNT, :1]
            moments = statistics.pooled(runs[:, MEAN], runs[:, VAR], counts)
            stats[COUNT] = counts.sum()
        weight, bias = (a if a is None else flat(a) for a in (inputs.weight, inputs.bias))
        statistics.fill(stats, *moments, problem.eps, weight, bias)


def prepare_backward(
    problem: Problem, library: Library, prepare: Callable[[Problem], Kernel]
) -> Kernel:
    by_run = bool(problem.needs & _PARAMETERS) and (problem.runs > 1 or problem.renorm)
    own = problem
    if by_run:
        needs, accumulate = problem.needs | _PARAMETERS, problem.accumulate - _PARAMETERS
        own = own._replace(weight="float64", bias="float64", needs=needs, accumulate=accumulate)
    kernel = prepare(own)

    @np.errstate(all="ignore")
    def backward(given: Upstream, out: Grads) -> None:
        stats, mask = given.stats, None if given.mask is None else library.flat(given.mask)
        given = given._replace(stats=stats[HEAD:], mask=mask)
        if not by_run:
            kernel.backward(given, out)
            return
        of_product, of_g = (
            library.block(problem.runs, problem.channels, problem.device) for _ in range(2)
        )
        kernel.backward(
            given, out._replace(weight=library.whole(of_product), bias=library.whole(of_g))
        )
        if problem.renorm:
            runs = _by_run(problem, stats)
            r, d = variations.corrections(runs[:, MEAN], runs[:, VAR], problem.eps, stats[RENORM])
            of_product = r * of_product + d * of_g
        for name, target, sums in ("weight", out.weight, of_product), ("bias", out.bias, of_g):
            if target is not None:
                flat = library.flat(target)
                total = sums.sum(0)
                flat[...] = total + flat if name in problem.accumulate else total

    return kernel._replace(backward=backward)
