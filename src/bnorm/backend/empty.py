"""The kernel for a call that reads no values of x. It is the same whichever back end was chosen."""

import numpy as np

from bnorm.arrays import Array, Library
from bnorm.backend.base import Kernel
from bnorm.definition import statistics
from bnorm.definition.operands import BackwardInputs, Grads, Inputs
from bnorm.definition.problem import Problem


def prepare(problem: Problem, library: Library) -> Kernel:
    @np.errstate(all="ignore")
    def forward(inputs: Inputs, y: Array, stats: Array) -> None:
        weight, bias, mean, var = (a if a is None else library.flat(a) for a in inputs.per_channel)
        if stats is not None:
            mean, var = (mean, var) if problem.frozen else (0.0, 0.0)
            statistics.fill(stats, mean, var, problem.eps, weight, bias)

    def backward(given: BackwardInputs, out: Grads) -> None:
        for name, target in out._asdict().items():
            if target is not None and name not in problem.accumulate:
                target[...] = 0

    def with_batch_options(inputs: Inputs, y: Array, sections: Array, *rest: Array) -> None:
        for start in range(0, 0 if sections is None else len(sections), statistics.SECTION):
            forward(inputs, y, sections[start:])

    return Kernel(forward, backward, "none, as x is empty", with_batch_options=with_batch_options)
