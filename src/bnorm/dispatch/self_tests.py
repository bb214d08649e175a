"""The known-answer check of a single kernel, of any operation, stage and batch options."""

from typing import Any

import numpy as np

from bnorm.arrays import NUMPY, Array, Library
from bnorm.arrays.numpy_arrays import dtype_named
from bnorm.backend import reference
from bnorm.backend.base import Kernel
from bnorm.definition import statistics
from bnorm.definition.operands import BackwardInputs, Grads, Inputs, Sums
from bnorm.definition.problem import GRADIENTS, Problem
from bnorm.dispatch import probe


def _arrays(problem: Problem) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return every array that the problem has, and the names of those that the kernel writes.

    The values are multiples of 1/8, so that any precision puts z on the same side of a kink.
    """
    random, size, channels = np.random.default_rng(0), problem.size, problem.channels

    def values(shape: Any, dtype: str | None = problem.dtype, low: int = -16) -> Any:
        eighths = random.integers(low, 17, shape) / 8
        return None if dtype is None else eighths.astype(dtype_named(dtype))

    is_backward = problem.op == "backward"
    reads_residual = problem.residual and not (is_backward and problem.activation is None)
    arrays = {"x": values(size), "residual": values(size) if reads_residual else None}
    arrays["mask"] = random.random(problem.count) < 0.7 if problem.masked else None
    if problem.op != "infer":
        arrays["stats"] = values((statistics.SECTION, channels), "float64", low=4)
        counted = problem.count if arrays["mask"] is None else arrays["mask"].sum()
        arrays["stats"][statistics.COUNT] = counted
    if is_backward:
        arrays["dy"] = values(size)
        shapes = {"weight": (channels, problem.weight), "bias": (channels, problem.bias)}
        written = [f"d{name}" for name in GRADIENTS if name in problem.needs]
        arrays |= {name: values(*shapes.get(name[1:], (size,))) for name in written}
        if problem.stage == "input":
            arrays |= {"sums": values((2, channels), "float64"), "count": np.array([4.0])}
    else:
        for name in "weight", "bias", "mean", "var":
            arrays[name] = values(channels, getattr(problem, name), low=4)
        arrays["renorm"] = values((4, channels), "float64", low=9) if problem.renorm else None
        arrays["y"] = None if problem.stage == "moments" else values(size)
        written = [name for name in ("y", "stats") if arrays.get(name) is not None]
    return {name: array for name, array in arrays.items() if array is not None}, written


def _run(kernel: Kernel, problem: Problem, arrays: dict[str, Array]) -> None:
    get = arrays.get
    if problem.op == "backward":
        joined = Sums(arrays["sums"], arrays["count"]) if "sums" in arrays else None
        x, dy, residual, stats, mask = map(get, ("x", "dy", "residual", "stats", "mask"))
        given = BackwardInputs(x, dy, residual, stats, joined=joined, mask=mask)
        kernel.backward(given, Grads._make(get(f"d{name}") for name in GRADIENTS))
        return
    inputs = Inputs._make(map(get, Inputs._fields))
    if kernel.with_batch_options is None:
        kernel.forward(inputs, get("y"), get("stats"))
    else:
        kernel.with_batch_options(inputs, *map(get, ("y", "stats", "mask", "renorm")))


def fault_of(kernel: Kernel, problem: Problem, library: Library) -> str | None:
    """Run a kernel on one ghost batch, and say how it differs from the reference."""
    expected, written = _arrays(problem)
    got = {name: library.adopt(array.copy(), problem.device) for name, array in expected.items()}
    _run(reference.BACKEND.prepare(problem, NUMPY), problem, expected)
    _run(kernel, problem, got)
    faults = (probe.difference(n, got[n], expected[n], problem, library) for n in written)
    return next(filter(None, faults), None)
