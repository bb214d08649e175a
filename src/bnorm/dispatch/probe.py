"""Run kernels on scratch data and compare them with the reference, never on a caller's arrays."""

import numpy as np

from bnorm.arrays import NUMPY, Array, Library
from bnorm.arrays.base import Form
from bnorm.arrays.numpy_arrays import dtype_named
from bnorm.backend import reference
from bnorm.backend.base import Kernel
from bnorm.definition import statistics
from bnorm.definition.operands import BackwardInputs, Grads, Inputs, Sums
from bnorm.definition.problem import GRADIENTS, Problem

# Relative L2 error. Wide enough for a vendor's float32 sums; a wrong formula is far outside it.
_TOLERANCE = {"float64": 1e-8, "float32": 2e-3, "float16": 2e-2, "bfloat16": 2e-2}
# The name of each array that a kernel may write, and what a message calls it.
_RESULTS = {"y": "y", "stats": "stats"} | {f"d{n}": f"the gradient of {n}" for n in GRADIENTS}


def _scratch(problems: tuple[Problem, ...]) -> dict[str, np.ndarray]:
    """Return every array that these problems have, the results too, with ordinary values."""
    random, first, last = np.random.default_rng(0), problems[0], problems[-1]
    # A lone backward gets multiples of 1/8, so that any precision puts z on one side of a kink.
    steps = 8 if first.op == "backward" else 1024

    def values(shape: int | tuple[int, int], dtype: str | None, low: float = -2) -> Array:
        whole = random.integers(int(low * steps), 2 * steps + 1, shape, np.int16)
        return dtype and (whole / np.float32(steps)).astype(dtype_named(dtype))

    size, channels, dtype = first.size, first.channels, first.dtype
    arrays = {"x": values(size, dtype), "residual": values(size, dtype) if first.residual else None}
    arrays["mask"] = random.random(first.count) < 0.7 if first.masked else None
    if first.op != "infer":
        rows = statistics.SECTION if first.has_batch_options else statistics.ROWS
        arrays["stats"] = values((rows, channels), "float64", low=0.5)
        arrays["stats"][statistics.COUNT :] = arrays["mask"].sum() if first.masked else first.count
    if first.op != "backward":
        for name in "weight", "bias", "mean", "var":
            arrays[name] = values(channels, getattr(first, name), low=0.5)
        arrays["renorm"] = values((4, channels), "float64", low=1.125) if first.renorm else None
        arrays["y"] = None if first.stage == "moments" else values(size, dtype)
    if last.op == "backward":
        arrays["dy"] = values(size, dtype)
        forms = {"weight": (channels, last.weight), "bias": (channels, last.bias)}
        arrays |= {f"d{n}": values(*forms.get(n, (size, dtype))) for n in sorted(last.needs)}
    if last.stage == "input":
        arrays |= {"sums": values((2, channels), "float64"), "count": np.array([4.0])}
    return {name: array for name, array in arrays.items() if array is not None}


class Probe:
    """Scratch data for one problem of any kind, or for a forward and its backward."""

    def __init__(self, library: Library, *problems: Problem) -> None:
        self._library, self._problems, self._host = library, problems, _scratch(problems)
        self._written = [name for name in _RESULTS if name in self._host]
        self._expected = self._host | {name: self._host[name].copy() for name in self._written}
        self._run(self._expected, *(reference.BACKEND.prepare(p, NUMPY) for p in problems))
        self._arrays = {name: self._placed(name) for name in self._host}

    @staticmethod
    def nbytes(problem: Problem) -> int:
        """Return a probe's memory: twelve tensors, and 56 bytes a value for the reference."""
        return 56 * problem.size + 12 * problem.nbytes

    def _placed(self, name: str) -> Array:
        """Return the array as a call would have it: a result is new, and a CPU's block NumPy's."""
        array, library, device = self._host[name], self._library, self._problems[0].device
        if name == "stats":
            return array.copy() if device == "cpu" else library.adopt(array.copy(), device)
        if name not in self._written:
            return library.adopt(array, device)
        result = library.allocator(Form(array.shape, (1,), array.dtype.name), device)(None)
        library.copy(result, library.adopt(array, device))
        return result

    def _run(self, arrays: dict[str, Array], *kernels: Kernel) -> None:
        get, workspace = arrays.get, None
        inputs, stats, mask = Inputs._make(map(get, Inputs._fields)), get("stats"), get("mask")
        for problem, kernel in zip(self._problems, kernels, strict=False):
            if problem.op == "backward":
                residual = inputs.residual if problem.activation else None
                joined = Sums(arrays["sums"], arrays["count"]) if "sums" in arrays else None
                given = BackwardInputs(
                    inputs.x, get("dy"), residual, stats, workspace, joined, mask
                )
                kernel.backward(given, Grads._make(get(f"d{name}") for name in GRADIENTS))
            elif problem.has_batch_options and kernel.with_batch_options:
                kernel.with_batch_options(inputs, get("y"), stats, mask, get("renorm"))
            else:
                workspace = kernel.forward(inputs, get("y"), stats)

    def run(self, *kernels: Kernel) -> None:
        self._run(self._arrays, *kernels)

    def disagreement(self, *kernels: Kernel) -> str | None:
        """Run the kernels of the first problems, and say if they differ from the reference."""
        self._arrays |= {name: self._placed(name) for name in self._written}
        self.run(*kernels)
        has_run_all = len(kernels) == len(self._problems)
        for name in self._written if has_run_all else ("y", "stats"):
            got, expected = self._arrays[name], self._expected[name].astype(np.float64)
            got = got if isinstance(got, np.ndarray) else self._library.to_numpy(got)
            # The floor is for a gradient that cancels to nothing, as with two values a channel.
            size = max(float(np.linalg.norm(expected)), 0.1 * expected.size**0.5)
            error = float(np.linalg.norm(got.astype(np.float64) - expected)) / size
            if not error <= max(_TOLERANCE[got.dtype.name], _TOLERANCE[self._problems[0].dtype]):
                return f"{_RESULTS[name]} is off by {error:.2g}, relative to the reference"
        return None
