"""oneDNN, through its C interface. Per-channel values reach it as float32, as it requires."""

import functools

import numpy as np

from bnorm.arrays import NUMPY, Array, Library
from bnorm.backend import reference
from bnorm.backend.base import DEFAULT, UNCHECKED, Backend, Kernel, Support
from bnorm.backend.onednn import api, checks, openmp, primitive
from bnorm.definition import statistics
from bnorm.definition.operands import BackwardInputs, Grads, Inputs
from bnorm.definition.problem import Problem
from bnorm.host import process

_FORWARD_TENSORS: tuple[int, ...] = (api.SRC, api.DST)
_BACKWARD_TENSORS: tuple[int, ...] = (api.SRC, api.DIFF_DST, api.DIFF_SRC)
_FORWARD_VECTORS: tuple[int, ...] = (api.MEAN, api.VARIANCE, api.SCALE, api.SHIFT)
_BACKWARD_VECTORS: tuple[int, ...] = (
    api.MEAN,
    api.VARIANCE,
    api.SCALE,
    api.DIFF_SCALE,
    api.DIFF_SHIFT,
)
# Its kernels index with 32-bit integers in places.
_MOST_VALUES = 2**31 - 1


def _vectors(names: tuple[int, ...], channels: int) -> tuple[np.ndarray, dict[int, int]]:
    # Rows are padded to a cache line, for kernels that read a whole vector at the end of one.
    block = np.zeros((len(names), -(-channels // 16) * 16), np.float32)
    start, pitch = NUMPY.address(block), block.strides[0]
    return block[:, :channels], {name: start + row * pitch for row, name in enumerate(names)}


def _prepare(dnnl: api.Binding, problem: Problem, library: Library, is_checked: bool) -> Kernel:
    if problem.op == "backward":
        tensors, vectors = _BACKWARD_TENSORS, _BACKWARD_VECTORS
    else:
        tensors, vectors = _FORWARD_TENSORS, _FORWARD_VECTORS

    @functools.cache
    def for_team(threads: int) -> primitive.Primitive:
        return primitive.Primitive(dnnl, problem._replace(threads=threads), (*tensors, *vectors))

    def for_this_thread() -> primitive.Primitive:
        return for_team(openmp.granted(dnnl.openmp, problem.threads))

    prepared, exact = for_this_thread(), reference.BACKEND.prepare(problem, library)

    def is_wrong(mean: np.ndarray, var: np.ndarray) -> bool:
        return is_checked and not checks.is_in_range(problem, mean, var)

    def must_redo(x: np.ndarray, block: np.ndarray) -> bool:
        mean, var, _, _ = block
        if problem.activation and checks.may_give_nan(problem, x, block):
            return True
        if problem.frozen or not is_checked:
            return False
        return is_wrong(mean, var) or not checks.has_right_moments(problem, x, mean, var)

    @np.errstate(all="ignore")
    def forward(inputs: Inputs, y: Array, stats: Array) -> Array:
        weight, bias, mean, var = (a if a is None else library.flat(a) for a in inputs.per_channel)
        block, addresses = _vectors(vectors, problem.channels)
        for row, values, default in zip(
            block, (mean, var, weight, bias), (0, 1, 1, 0), strict=True
        ):
            row[...] = default if values is None else values
        if problem.frozen and is_wrong(*block[:2]):  # y may be x, so this is asked first.
            return exact.forward(inputs, y, stats)
        addresses.update(zip(tensors, map(library.address, (inputs.x, y)), strict=True))
        size = prepared.workspace_bytes
        workspace = np.empty(size, np.uint8) if size else None
        for_this_thread().run(addresses, workspace)
        if (is_checked or problem.activation) and must_redo(library.flat(inputs.x), block):
            return exact.forward(inputs, y, stats)
        if stats is not None:
            mean, var = (mean, var) if problem.frozen else block[:2]
            statistics.fill(stats, mean, var, problem.eps, weight, bias)
        return workspace

    @np.errstate(all="ignore")
    def backward(given: BackwardInputs, out: Grads) -> None:
        has_no_mask = problem.activation and given.workspace is None  # The reference ran forward.
        if has_no_mask or is_wrong(given.stats[statistics.MEAN], given.stats[statistics.VAR]):
            return exact.backward(given, out)
        block, addresses = _vectors(vectors, problem.channels)
        block[:3] = given.stats[[statistics.MEAN, statistics.VAR, statistics.WEIGHT]]
        addresses.update(
            zip(tensors, map(library.address, (given.x, given.dy, out.x)), strict=True)
        )
        for_this_thread().run(addresses, given.workspace)
        for name, values in (("weight", block[3]), ("bias", block[4])):
            if (target := getattr(out, name)) is not None:
                reference.store(library.flat(target), values, add=name in problem.accumulate)

    return Kernel(forward, backward, prepared.name, prepared.scratch_bytes)


class OneDnn(Backend):
    name = "onednn"
    support = Support(
        dtypes=("float32", "float16", "bfloat16"),
        activations=("relu",),
        residual=False,
        stages=False,
        saved_as=("float32",),  # It works in float32, and `checks` keeps large means from it.
    )
    needs_check = checks_results = True
    _dnnl: api.Binding

    def load(self) -> str:
        self._dnnl = api.load()
        return self._dnnl.version

    def unsupported_reasons(self, problem: Problem) -> list[str]:
        found = []
        if problem.op == "backward":
            if "x" not in problem.needs:
                found.append("the gradient of x is not needed; it always writes one")
            if "x" in problem.accumulate:
                found.append("the gradient of x is to be added to; it can only overwrite")
            if problem.activation and problem.forward_backend != self.name:
                found.append(
                    f"forward ran on {problem.forward_backend or 'a graph'}; "
                    "it needs its own ReLU mask"
                )
        if problem.size > _MOST_VALUES:
            found.append(f"x has {problem.size} values; it is trusted up to {_MOST_VALUES}")
        if problem.eps and np.float32(min(problem.eps, 1.0)) < np.finfo(np.float32).tiny:
            found.append(f"eps is {problem.eps:g}, which is below the range of its float32 eps")
        if not process.openmp_is_safe and self._dnnl.runtime == "TBB":
            found.append("this process is a fork, and TBB's threads do not survive one")
        if problem.size and problem.dtype in self.support.dtypes:
            try:
                primitive.descriptor(self._dnnl, problem)
            except api.UnimplementedError:
                found.append(f"it has no {problem.dtype} kernel for {problem.op} on this CPU")
        return found

    def prepare(self, problem: Problem, library: Library, variant: str = DEFAULT) -> Kernel:
        return _prepare(self._dnnl, problem, library, is_checked=variant != UNCHECKED)


BACKEND = OneDnn()
