"""The three cuDNN calls as kernels. All work is queued on the caller's stream; nothing waits."""

import ctypes

from bnorm.arrays import Array, Library
from bnorm.arrays.base import Form
from bnorm.backend.base import Kernel
from bnorm.backend.cudnn import api, rules
from bnorm.definition import statistics
from bnorm.definition.operands import BackwardInputs, Grads, Inputs
from bnorm.definition.problem import Problem


class _Prepared:
    def __init__(self, cudnn: api.Binding, problem: Problem, library: Library) -> None:
        self.cudnn, self.problem, self.library = cudnn, problem, library
        order, dims, self.mode = rules.shape(problem)
        self.tensor, self.per_channel = cudnn.descriptors(order, problem.dtype, dims, self.mode)
        # This differs from the caller's eps only if that is the minimum's float32 alias.
        self.eps = max(problem.eps, rules.min_epsilon(cudnn.version))

        # Per-channel arrays and blending factors are float32 unless the data is float64.
        self.dtype = "float64" if problem.dtype == "float64" else "float32"
        scalar = ctypes.c_double if self.dtype == "float64" else ctypes.c_float
        self.zero, self.one = ctypes.byref(scalar(0)), ctypes.byref(scalar(1))
        form = Form((6, problem.channels), (problem.channels, 1), self.dtype)
        self._new_vectors = library.allocator(form, problem.device)

    def _vectors(self, *values: Array) -> tuple[Array, list[int]]:
        """Return six vectors of cuDNN's type, the first ones filled, and their addresses."""
        block = self._new_vectors(None)
        for row, value in enumerate(values):
            block[row] = value
        start, pitch = self.library.address(block), block.nbytes // len(block)
        return block, [start + row * pitch for row in range(len(block))]

    def _call(self, name: str, *arguments: object) -> None:
        device = self.problem.device
        with self.cudnn.handle(device, self.library.stream(device)) as handle:
            self.cudnn.call(f"cudnnBatchNormalization{name}", handle, self.mode, *arguments)

    def forward(self, inputs: Inputs, y: Array, stats: Array) -> None:
        problem, library = self.problem, self.library
        with library.on_device(problem.device):
            weight, bias, mean, var = (
                a if a is None else library.flat(a) for a in inputs.per_channel
            )
            affine = 1.0 if weight is None else weight, 0.0 if bias is None else bias
            block, at = self._vectors(*affine, *((mean, var) if problem.frozen else (0.0, 0.0)))
            tensors = self.tensor, library.address(inputs.x), self.tensor, library.address(y)
            shared = self.one, self.zero, *tensors, self.per_channel, *at[:2]
            if problem.frozen:
                self._call("ForwardInference", *shared, *at[2:4], self.eps)
            else:
                # cuDNN saves only invstd, from which a variance far below eps cannot be recovered.
                # So it gets two zeroed scratch vectors as "running" statistics, with a factor of
                # 1: it leaves the batch's own there, the variance unbiased.
                self._call("ForwardTraining", *shared, 1.0, *at[2:4], self.eps, *at[4:6])
                mean, var = block[4], block[3] * ((problem.count - 1) / problem.count)
            if stats is not None:
                statistics.fill(stats, mean, var, problem.eps, weight, bias)

    def backward(self, given: BackwardInputs, out: Grads) -> None:
        problem, library = self.problem, self.library
        x, dy, stats = given.x, given.dy, given.stats
        dx, dweight, dbias, _ = out
        with library.on_device(problem.device):
            block, at = self._vectors(
                stats[statistics.WEIGHT], stats[statistics.MEAN], stats[statistics.INVSTD]
            )
            blends = (
                self.one,
                self.one if "x" in problem.accumulate else self.zero,
                self.one,
                self.zero,
            )
            tensors = (part for a in (x, dy, dx) for part in (self.tensor, library.address(a)))
            self._call(
                "Backward", *blends, *tensors, self.per_channel, at[0], *at[3:5], self.eps, *at[1:3]
            )
            for name, target, values in (("weight", dweight, block[3]), ("bias", dbias, block[4])):
                if target is not None:
                    flat = library.flat(target)
                    flat[...] = flat + values if name in problem.accumulate else values


def prepare(cudnn: api.Binding, problem: Problem, library: Library) -> Kernel:
    prepared = _Prepared(cudnn, problem, library)
    order, dims, mode = rules.shape(problem)
    description = (
        f"{'per-activation' if mode == api.PER_ACTIVATION else 'spatial'} mode, "
        f"{'NHWC' if order == api.NHWC else 'NCHW'} {'x'.join(map(str, dims))}"
    )
    return Kernel(prepared.forward, prepared.backward, description)
