"""Plain copies of a number of bytes: the speed that memory allows, to measure kernels against."""

import functools
from collections.abc import Callable

import numpy as np

from bnorm.arrays import NUMPY
from bnorm.arrays.base import Form
from bnorm.definition.operands import Inputs
from bnorm.definition.problem import Problem


def copiers(nbytes: int, threads: int, compiled: bool = True) -> dict[str, Callable[[], object]]:
    """Return several ways to copy, since the fastest depends on the size and the machine."""
    size = -(-nbytes // 4)
    allocate = NUMPY.allocator(Form((size,), (1,), "float32"), "cpu")
    source, target = allocate(None), allocate(None)
    source[...] = target[...] = 1
    ways: dict[str, Callable[[], object]] = {"NumPy": functools.partial(np.copyto, target, source)}
    if compiled:
        from bnorm.backend.native import launch

        problem = Problem("infer", 1, 1, size, "float32", threads=threads, frozen=True)
        for variant in ("cached stores", "streaming stores"):
            run = launch.prepare(problem, NUMPY, variant, copy=True).forward
            ways[variant] = functools.partial(run, Inputs(source), target, None)
    return ways
