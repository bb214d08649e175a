"""bnorm and each of its peers, set up on the same data. A side returns y, and dx if it trains."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import harness
import numpy as np
import onnx
import onnxruntime
import torch
from cases import Case

import bnorm
from bnorm.backend import registry
from bnorm.backend.onednn import api, primitive
from bnorm.definition.problem import Problem

EPS = 1e-5
Side = Callable[[], tuple[torch.Tensor, ...]]
Operator = Callable[..., tuple[torch.Tensor, ...]]
aten = torch.ops.aten


class Data(NamedTuple):
    x: torch.Tensor
    dy: torch.Tensor
    residual: torch.Tensor | None
    weight: torch.Tensor
    bias: torch.Tensor
    mean: torch.Tensor
    var: torch.Tensor


def make_data(case: Case) -> Data:
    torch.manual_seed(0)
    dtype = getattr(torch, case.dtype)

    def tensor() -> torch.Tensor:
        values = torch.randn(case.shape).to(dtype)
        return values.movedim(1, -1).contiguous().movedim(-1, 1) if case.channels_last else values

    kind = torch.float64 if dtype == torch.float64 else torch.float32
    weight, bias, mean, var = torch.rand(4, case.shape[1], dtype=kind) + 0.5
    return Data(
        tensor(), tensor(), tensor() if case.fused else None, weight, bias - 1, mean - 1, var
    )


def ours(case: Case, d: Data, backend: str | None = None) -> Side:
    activation = "relu" if case.fused else None

    def train() -> tuple[torch.Tensor, ...]:
        y, saved = bnorm.forward(
            d.x, d.weight, d.bias, activation=activation, residual=d.residual, backend=backend
        )
        return y, bnorm.backward(d.dy, saved).x

    def infer() -> tuple[torch.Tensor, ...]:
        return (bnorm.infer(d.x, d.weight, d.bias, mean=d.mean, var=d.var, backend=backend),)

    return train if case.training else infer


def _from_operators(case: Case, d: Data, wrap: Callable[[Operator], Operator]) -> Side:
    """PyTorch's operators called directly, so that it pays nothing for autograd."""

    @wrap
    def forward(d: Data) -> tuple[torch.Tensor, ...]:
        stored = (None, None) if case.training else (d.mean, d.var)
        y, *saved = torch.native_batch_norm(d.x, d.weight, d.bias, *stored, case.training, 0.1, EPS)
        y = y if d.residual is None else y.add_(d.residual).relu_()
        return (y, *saved) if case.training else (y,)

    @wrap
    def backward(
        d: Data, y: torch.Tensor, mean: torch.Tensor, invstd: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        g = d.dy if d.residual is None else aten.threshold_backward.default(d.dy, y, 0)
        arguments = (g, d.x, d.weight, None, None, mean, invstd, True, EPS, [True] * 3)
        gradients = aten.native_batch_norm_backward.default(*arguments)
        return tuple(gradients) if d.residual is None else (*gradients, g)

    def train() -> tuple[torch.Tensor, ...]:
        results = forward(d)
        return results[0], backward(d, *results)[0]

    return train if case.training else lambda: forward(d)


def eager(case: Case, d: Data) -> Side:
    """PyTorch has no channels-last kernel for rank 3, so it gets the same memory as rank 4."""
    if len(case.shape) != 3 or not case.channels_last:
        return _from_operators(case, d, lambda function: function)
    x, dy = (t.movedim(1, -1).unsqueeze(2).movedim(-1, 1) for t in (d.x, d.dy))
    side = _from_operators(case, d._replace(x=x, dy=dy), lambda function: function)
    return lambda: tuple(result.squeeze(3) for result in side())


def compiled(case: Case, d: Data) -> Side:
    """Each direction on its own. Through autograd it saves a mask for ReLU, at 4x the time."""
    torch.compiler.reset()
    return _from_operators(
        case, d, functools.partial(harness.compiled, dynamic=False, fullgraph=True)
    )


def onednn(case: Case, d: Data) -> Side | None:
    """Bare primitives on ready outputs. It cannot fuse the add, so PyTorch does that in place."""
    if not next(backend.available for backend in bnorm.backends() if backend.name == "onednn"):
        return None
    dnnl = registry.get("onednn")._dnnl  # type: ignore[attr-defined]
    batch, channels, plane = case.shape[0], case.shape[1], math.prod(case.shape[2:])
    outer, inner = (batch * plane, 1) if case.channels_last else (batch, plane)
    op, threads = "forward" if case.training else "infer", torch.get_num_threads()
    problem = Problem(
        op, outer, channels, inner, case.dtype, threads=threads, frozen=not case.training
    )
    y, dx, g = (torch.empty_like(d.x) for _ in range(3))
    mean, var, dweight, dbias = d.mean.clone(), d.var.clone(), d.var.clone(), d.var.clone()
    shared = {api.SRC: d.x, api.MEAN: mean, api.VARIANCE: var, api.SCALE: d.weight}
    arguments = [{**shared, api.SHIFT: d.bias, api.DST: y}]
    if case.training:
        gradients = {api.DIFF_SRC: dx, api.DIFF_SCALE: dweight, api.DIFF_SHIFT: dbias}
        arguments.append({**shared, **gradients, api.DIFF_DST: g if case.fused else d.dy})
    try:
        problems = (problem, problem.backward("onednn"))
        steps = [
            primitive.Primitive(dnnl, p, tuple(a))
            for p, a in zip(problems, arguments, strict=False)
        ]
    except api.UnimplementedError:
        return None
    addresses = [{name: t.data_ptr() for name, t in each.items()} for each in arguments]

    def run(alive: object = arguments) -> tuple[torch.Tensor, ...]:
        steps[0].run(addresses[0], None)
        if not case.training:
            return (y,)
        if d.residual is not None:
            aten.threshold_backward.grad_input(d.dy, y.add_(d.residual).relu_(), 0, grad_input=g)
        steps[1].run(addresses[1], None)
        return y, dx

    return run


def onnx_runtime(case: Case, d: Data) -> Side | None:
    """Bound inputs and a ready output. It has channels on axis 1, so NHWC goes in as (N, C)."""
    if case.training:
        return None
    y = torch.empty_like(d.x)
    source, target = (
        (t.movedim(1, -1).reshape(-1, case.shape[1]) if case.channels_last else t).numpy()
        for t in (d.x, y)
    )
    make, stored = (
        onnx.helper,
        {name: getattr(d, name) for name in ("weight", "bias", "mean", "var")},
    )
    graph = make.make_graph(
        [make.make_node("BatchNormalization", ["x", *stored], ["y"], epsilon=EPS)],
        "bn",
        *(
            [make.make_tensor_value_info(name, onnx.TensorProto.FLOAT, source.shape)]
            for name in "xy"
        ),
        [onnx.numpy_helper.from_array(t.numpy(), name) for name, t in stored.items()],
    )
    model = make.make_model(graph, opset_imports=[make.make_opsetid("", 15)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin within a run and stop after it, so they do not slow the next side.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    binding.bind_cpu_input("x", source)
    binding.bind_output("y", "cpu", 0, np.float32, target.shape, target.ctypes.data)

    def run() -> tuple[torch.Tensor, ...]:
        session.run_with_iobinding(binding)
        return (y,)

    return run


PEERS = {
    "PyTorch": eager,
    "torch.compile": compiled,
    "oneDNN": onednn,
    "ONNX Runtime": onnx_runtime,
}
