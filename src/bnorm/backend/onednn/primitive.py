"""One oneDNN primitive for one problem, which any number of threads may run at once."""

import numpy as np

from bnorm.arrays import NUMPY
from bnorm.arrays.base import Form
from bnorm.backend.onednn import api
from bnorm.definition.problem import Problem

_PER_CHANNEL = (api.MEAN, api.VARIANCE, api.SCALE, api.SHIFT, api.DIFF_SCALE, api.DIFF_SHIFT)


def _flags(problem: Problem) -> int:
    flags = api.USE_SCALE | api.USE_SHIFT
    if problem.frozen:
        flags |= api.USE_GLOBAL_STATS
    if problem.activation:
        flags |= api.FUSE_RELU
    return flags


def _tensor(dnnl: api.Binding, problem: Problem) -> api.Handle:
    # The rank stays low, since oneDNN accepts rank 6 and gets it wrong. Channels-last goes as
    # (N, C), since (N, C, 1, 1) would read as channels-first and miss the vector kernels.
    outer, channels, inner = problem.shape
    if inner == 1:
        return dnnl.describe((outer, channels), (channels, 1), problem.dtype)
    return dnnl.describe((outer, channels, inner), (channels * inner, inner, 1), problem.dtype)


def descriptor(dnnl: api.Binding, problem: Problem) -> api.Handle:
    """Describe the primitive, or raise `api.UnimplementedError` if this CPU has no kernel."""
    tensor, options = _tensor(dnnl, problem), (problem.eps, _flags(problem))
    kind = api.FORWARD_INFERENCE if problem.op == "infer" else api.FORWARD_TRAINING
    with dnnl.threads(problem.threads):
        create = "batch_normalization_forward_primitive_desc_create"
        arguments = (dnnl.engine, kind, tensor, tensor, *options, dnnl.attributes)
        forward = dnnl.create("primitive_desc", create, *arguments)
        if problem.op != "backward":
            return forward
        create = "batch_normalization_backward_primitive_desc_create"
        tensors = (tensor, tensor, tensor)
        return dnnl.create(
            "primitive_desc",
            create,
            dnnl.engine,
            api.BACKWARD,
            *tensors,
            *options,
            forward,
            dnnl.attributes,
        )


class _Resources:
    """What one call at a time may use: a stream, a scratchpad and an object for each argument."""

    def __init__(self, dnnl: api.Binding, layouts: dict[int, object], scratch_bytes: int) -> None:
        self.stream = dnnl.stream()
        self.scratch = (
            NUMPY.allocator(Form((max(scratch_bytes, 1 << 16),), (1,), "uint8"), "cpu")(None)
            if scratch_bytes
            else None
        )
        self.memories = {
            name: dnnl.create("memory", "memory_create", layout, dnnl.engine, None)
            for name, layout in layouts.items()
        }
        if self.scratch is not None:
            dnnl.call(
                "memory_set_data_handle", self.memories[api.SCRATCHPAD], NUMPY.address(self.scratch)
            )
        self.arguments = (api.Argument * len(layouts))(
            *(api.Argument(*pair) for pair in self.memories.items())
        )


class Primitive:
    def __init__(self, dnnl: api.Binding, problem: Problem, arguments: tuple[int, ...]) -> None:
        self._dnnl, self._threads = dnnl, problem.threads
        self._descriptor = descriptor(dnnl, problem)
        with dnnl.threads(problem.threads):
            self._primitive = dnnl.create("primitive", "primitive_create", self._descriptor)
        self.name = dnnl.kernel_name(self._descriptor)

        tensor, vector = _tensor(dnnl, problem), dnnl.describe((problem.channels,), (1,), "float32")
        self._layouts: dict[int, object] = {
            name: vector if name in _PER_CHANNEL else tensor for name in arguments
        }
        workspace, self.workspace_bytes = dnnl.extra_memory(self._descriptor, api.QUERY_WORKSPACE)
        scratchpad, self.scratch_bytes = dnnl.extra_memory(self._descriptor, api.QUERY_SCRATCHPAD)
        if self.workspace_bytes:
            self._layouts[api.WORKSPACE] = workspace
        if self.scratch_bytes:
            self._layouts[api.SCRATCHPAD] = scratchpad
        self._idle = [_Resources(dnnl, self._layouts, self.scratch_bytes)]

    def run(self, addresses: dict[int, int], workspace: np.ndarray | None) -> None:
        dnnl = self._dnnl
        if self.workspace_bytes:
            assert workspace is not None
            assert workspace.nbytes == self.workspace_bytes
            addresses[api.WORKSPACE] = NUMPY.address(workspace)
        try:
            resources = self._idle.pop()
        except IndexError:
            resources = _Resources(dnnl, self._layouts, self.scratch_bytes)
        for name, address in addresses.items():
            dnnl.call("memory_set_data_handle", resources.memories[name], address)
        with dnnl.threads(self._threads):
            count = len(resources.arguments)
            dnnl.call(
                "primitive_execute", self._primitive, resources.stream, count, resources.arguments
            )
            dnnl.call("stream_wait", resources.stream)
        self._idle.append(resources)
