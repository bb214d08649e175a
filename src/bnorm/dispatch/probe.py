"""Run kernels on scratch data and compare them with the reference, never on a caller's arrays."""

import numpy as np

from bnorm.arrays import NUMPY, Array, Library
from bnorm.arrays.base import Form
from bnorm.arrays.numpy_arrays import dtype_named
from bnorm.backend import reference
from bnorm.backend.base import Kernel
from bnorm.definition import statistics
from bnorm.definition.operands import BackwardInputs, Grads, Inputs
from bnorm.definition.problem import GRADIENTS, Problem

# Relative L2 error. Wide enough for a vendor's float32 sums; a wrong formula is far outside it.
_TOLERANCE = {"float64": 1e-8, "float32": 2e-3, "float16": 2e-2, "bfloat16": 2e-2}


def difference(
    what: str, got: Array, expected: np.ndarray, problem: Problem, library: Library
) -> str | None:
    """Say how a result differs from the reference's, if it does by more than rounding."""
    got = got if isinstance(got, np.ndarray) else library.to_numpy(got)
    expected = expected.astype(np.float64)
    # The floor is for a gradient that cancels to nothing, as with two values a channel.
    size = max(float(np.linalg.norm(expected)), 0.1 * expected.size**0.5)
    error = float(np.linalg.norm(got.astype(np.float64) - expected)) / size
    if error <= max(_TOLERANCE[got.dtype.name], _TOLERANCE[problem.dtype]):
        return None
    return f"{what} is off by {error:.2g}, relative to the reference"


class Probe:
    """Ordinary data for a forward or infer problem and, after a forward, for its backward."""

    def __init__(self, problem: Problem, library: Library) -> None:
        self.problem, self.library = problem, library
        random = np.random.default_rng(0)

        def tensor() -> np.ndarray:
            return random.standard_normal(problem.size, np.float32).astype(
                dtype_named(problem.dtype)
            )

        def per_channel(dtype: str | None, low: float) -> np.ndarray | None:
            values = random.uniform(low, low + 1, problem.channels)
            return None if dtype is None else values.astype(dtype_named(dtype))

        self._host = [
            tensor(),
            per_channel(problem.weight, 0.5),
            per_channel(problem.bias, -0.5),
            per_channel(problem.mean, -0.5),
            per_channel(problem.var, 0.5),
            tensor() if problem.residual else None,
            tensor() if problem.op == "forward" else None,
        ]
        self._expected = self._from_reference()
        self._inputs = [a if a is None else library.adopt(a, problem.device) for a in self._host]
        self._outputs = self._allocate(library, problem.device)

    @staticmethod
    def nbytes(problem: Problem) -> int:
        """Return a probe's memory: eight tensors, and 56 bytes a value for the reference."""
        return 56 * problem.size + 8 * problem.nbytes

    def _allocate(self, library: Library, device: str) -> dict[str, Array]:
        problem = self.problem
        wanted = {"y": (problem.size, problem.dtype)}
        if problem.op == "forward":
            wanted["x"] = wanted["y"]
            if problem.residual:
                wanted["residual"] = wanted["y"]
            for name, dtype in (("weight", problem.weight), ("bias", problem.bias)):
                if dtype:
                    wanted[name] = (problem.channels, dtype)
        outputs = {
            name: library.allocator(Form((size,), (1,), dtype), device)(None)
            for name, (size, dtype) in wanted.items()
        }
        if problem.op == "forward":
            outputs["stats"] = library.block(statistics.ROWS, problem.channels, device)
        return outputs

    def _run(
        self, inputs: list[Array], out: dict[str, Array], forward: Kernel, backward: Kernel | None
    ) -> None:
        x, *_, residual, dy = inputs
        workspace = forward.forward(Inputs(*inputs[:-1]), out["y"], out.get("stats"))
        if backward is not None:
            residual = residual if self.problem.activation else None
            given = BackwardInputs(x, dy, residual, out["stats"], workspace)
            backward.backward(given, Grads(*map(out.get, GRADIENTS)))

    def _from_reference(self) -> dict[str, Array]:
        problem, oracle = self.problem, reference.BACKEND
        expected = self._allocate(NUMPY, "cpu")
        forward, backward = oracle.prepare(problem, NUMPY), None
        if problem.op == "forward":
            backward = oracle.prepare(problem.backward(oracle.name), NUMPY)
        self._run(self._host, expected, forward, backward)
        return expected

    def run(self, forward: Kernel, backward: Kernel | None) -> None:
        self._run(self._inputs, self._outputs, forward, backward)

    def disagreement(self, forward: Kernel, backward: Kernel | None) -> str | None:
        """Run the kernels, and say how their results differ from the reference's, if they do."""
        for output in self._outputs.values():
            output[...] = np.nan
        self.run(forward, backward)
        for name, expected in self._expected.items():
            if name in GRADIENTS and backward is None:
                continue
            what = f"the gradient of {name}" if name in GRADIENTS else name
            if fault := difference(what, self._outputs[name], expected, self.problem, self.library):
                return fault
        return None
