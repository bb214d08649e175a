import copy
import io
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from recorded import INPUTS, RECORDED, convention_of
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import COMPILERS, same, step, twins

import bnorm
import bnorm.torch as bt

ACTIVATIONS = {None: lambda z: z, "relu": F.relu, "relu6": F.relu6, "silu": F.silu}
ACTIVATIONS[("leaky_relu", 0.2)] = lambda z: F.leaky_relu(z, 0.2)
CPU_BACKENDS = ["native", "onednn", "reference"]


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("BatchNorm1d", (9, 4)),
        ("BatchNorm1d", (5, 4, 3)),
        ("BatchNorm2d", (5, 4, 3, 2)),
        ("BatchNorm3d", (2, 4, 3, 2, 2)),
    ],
)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": None},
        {"momentum": 0.7, "eps": 0.1},
        {"affine": False},
        pytest.param({"bias": False}, marks=pytest.mark.recent_torch),
        {"track_running_stats": False},
    ],
    ids=str,
)
def test_alike_to_pytorchs(kind, shape, options):
    stock, ours = twins(kind, **options)
    assert repr(ours) == repr(stock)
    for training in True, True, False:
        x = torch.randn(shape) * 2 + 1
        same(step(ours.train(training), ours, x), step(stock.train(training), stock, x))
    stock.load_state_dict(ours.state_dict())
    with pytest.raises(ValueError, match="expected"):
        ours(torch.ones(2, 4, 1, 1, 1, 1))


@pytest.mark.parametrize("training", [True, False])
def test_the_function(training):
    x, values = torch.randn(6, 3, 2), torch.rand(4, 3) + 0.5
    mine, theirs = values.clone(), values.clone()
    same(
        bt.batch_norm(x, *mine, training, 0.3, 1e-2), F.batch_norm(x, *theirs, training, 0.3, 1e-2)
    )
    same(mine, theirs)
    same(bt.batch_norm(x, None, None, training=True), F.batch_norm(x, None, None, training=True))


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.one_in(2)
def test_residual_and_activation(activation, training, layout):
    stock, ours = (m.train(training) for m in twins(ours={"activation": activation}))
    x, residual = (torch.randn(5, 4, 3, 7).to(memory_format=layout) for _ in range(2))
    got = step(ours, ours, x, residual)
    same(got, step(lambda x, r: ACTIVATIONS[activation](stock(x) + r), stock, x, residual))
    assert got[0].stride() == got[1][0].stride() == x.stride()


def test_axis_and_frozen():
    (stock, ours), x = twins("BatchNorm1d", ours={"axis": -1}), torch.randn(5, 7, 4)
    same(step(ours, ours, x), step(lambda x: stock(x.mT).mT, stock, x))
    stock, ours = twins("BatchNorm1d", ours={"frozen": True})
    same(step(ours.train(), ours, x.mT), step(stock.eval(), stock, x.mT))
    assert repr(ours).endswith("frozen=True)")


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("run", RECORDED["runs"], ids=lambda run: run["name"])
def test_each_framework_is_reproduced(backend, run):
    passed, inputs = run["settings"]["passed"], {k: torch.from_numpy(v) for k, v in INPUTS.items()}
    module = bt.BatchNorm2d(
        3,
        convention=convention_of(run),
        fix_gamma=passed.get("fix_gamma"),
        frozen=passed.get("use_global_stats", False),
    )
    module.load_state_dict({name: inputs[name] for name in ("weight", "bias")}, strict=False)
    with bnorm.config(prefer=backend):
        for index, (x, dy) in enumerate(zip(inputs["x"], inputs["dy"], strict=True)):
            y = module(x := x.clone().requires_grad_())
            module.zero_grad()
            y.backward(dy)
            assert (module.weight.grad is None) == module.fix_gamma
            grads = (
                x.grad,
                torch.zeros(3) if module.fix_gamma else module.weight.grad,
                module.bias.grad,
            )
            for name, got in zip(("y", "dx", "dweight", "dbias"), (y, *grads), strict=True):
                if name in run:
                    same(got, torch.tensor(run[name][index]))
        same(module.eval()(inputs["x_eval"]), torch.tensor(run["y_eval"]))
    assert_close(module.running_var, torch.tensor(run["running_var"]), rtol=1e-5, atol=0)


def test_copies_and_casts():
    module, x = bt.BatchNorm1d(4, activation="relu", convention="keras"), torch.randn(6, 4)
    for other in pickle.loads(pickle.dumps(module)), copy.deepcopy(module):
        assert repr(other) == repr(module)
        same(other(x), module(x))
    for dtype in torch.float64, torch.bfloat16, torch.float16:
        cast = bt.BatchNorm1d(4).to(dtype)
        y, grads, state = step(cast, cast, (x + 1).to(dtype))
        assert {t.dtype for t in (y, *grads)} == {dtype}
        want = (0.1 * (x + 1).mean(0)).to(torch.promote_types(dtype, torch.float32))
        assert_close(state["running_mean"], want, rtol=2e-2, atol=0)


@pytest.mark.parametrize("backend", [*CPU_BACKENDS, "sparse"])
@pytest.mark.parametrize(("convention", "var"), [("torch", 1.0667), ("onnx", 1.025)])
def test_the_rule_is_the_same_whatever_ran(backend, convention, var):
    module, x = bt.BatchNorm1d(1, convention=convention), torch.tensor([[1.0], [2], [3], [4]])
    with bnorm.config(prefer=backend, disable=[] if backend == "native" else ["native"]):
        module(x.to_sparse() if backend == "sparse" else x)
    assert module.running_var.item() == pytest.approx(var, abs=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_no_momentum_is_a_plain_average(compiled):
    module = bt.BatchNorm1d(1, momentum=None)
    function = torch.compile(module, fullgraph=True, backend="aot_eager") if compiled else module
    for mean in (1.0, 2.0, 6.0):
        function(torch.tensor([[mean - 1], [mean + 1]]))
    assert (module.running_mean.item(), module.num_batches_tracked.item()) == (pytest.approx(3), 3)


def test_bad_input_changes_nothing():
    module = bt.BatchNorm1d(3)
    before = copy.deepcopy(module.state_dict())
    for x, message in (
        (torch.ones(1, 3), "more than 1 value"),
        (torch.ones(4, 5), "running_mean has shape"),
        (torch.ones(4, 3).long(), "int64"),
    ):
        with pytest.raises(bnorm.Error, match=message):
            module(x)
    y, (dx, dweight, _), after = step(module, module, torch.ones(0, 3))
    assert y.shape == dx.shape == (0, 3)
    assert not dweight.any()
    assert_close(after, before)


def test_strided_statistics_and_parameters():
    x, flat = torch.randn(6, 3, requires_grad=True), torch.rand(3, 4) + 0.5
    dense = [column.clone() for column in flat.unbind(1)]
    results = [
        f(x, *values, True)
        for f, values in ((bt.batch_norm, flat.unbind(1)), (F.batch_norm, dense))
    ]
    same(*((y, torch.autograd.grad(y, x, x.detach().cos())) for y in results))
    same(flat.T, torch.stack(dense))


def test_eval_gradients_use_the_statistics_of_forward_time():
    module, x = twins("BatchNorm1d")[1].eval(), torch.randn(6, 4, requires_grad=True)
    y = module(x)
    module.train()(torch.randn(6, 4) * 100)
    y.backward(x.detach())
    same(x.grad, x * module.weight / (1 + 1e-5) ** 0.5)


@pytest.mark.parametrize(
    ("activation", "training"), [(None, True), (None, False), ("silu", True), ("relu", True)]
)
def test_derivatives_of_every_kind(activation, training):
    shapes = (5, 2), (2,), (2,), (5, 2)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    stored = [None] * 2 if training else list(torch.rand(2, 2, dtype=torch.float64) + 1)

    def function(x, weight, bias, residual):
        return bt.batch_norm(
            x, *stored, weight, bias, training, activation=activation, residual=residual
        )

    def gradient(*inputs):
        return torch.autograd.grad(function(*inputs).sin().sum(), inputs[0], create_graph=True)

    with bnorm.config(prefer="reference"):
        assert torch.autograd.gradcheck(
            function, inputs, check_forward_ad=True, check_batched_grad=True
        )
        assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True)
        assert torch.autograd.gradgradcheck(gradient, inputs)  # the third derivative


def test_function_transforms_equal_a_loop():
    module, batches = (
        twins("BatchNorm1d", track_running_stats=False, dtype=torch.float64)[1],
        torch.randn(3, 5, 4).double(),
    )
    same(torch.vmap(module)(batches), torch.stack([module(x) for x in batches]))
    same(
        torch.func.jacrev(module)(batches[0]),
        torch.autograd.functional.jacobian(module, batches[0]),
    )

    def loss(x):
        return module(x).sin().sum()

    same(
        torch.func.jacfwd(torch.func.jacfwd(loss))(batches[0]),
        torch.autograd.functional.hessian(loss, batches[0]),
    )
    with pytest.raises(RuntimeError, match="in-place|inplace"):  # noqa: RUF043
        torch.vmap(bt.BatchNorm1d(4))(batches.float())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(("once", "expected"), [(True, (0.1, 1)), (False, (0.19, 2))])
def test_activation_checkpointing(reentrant, once, expected):
    module, x = (
        bt.BatchNorm1d(1, update_once=once),
        torch.tensor([[0.0], [2.0]], requires_grad=True),
    )
    checkpoint(lambda x: module(x).exp(), x, use_reentrant=reentrant).sum().backward()
    assert (module.running_mean.item(), module.num_batches_tracked.item()) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("skip", [False, True])
def test_a_batch_with_an_infinity(skip):
    module = bt.BatchNorm1d(2, skip_nonfinite=skip)
    assert module(torch.tensor([[1, torch.inf], [3, 0]]))[:, 1].isnan().all()
    module(torch.tensor([[0.0, 1], [2, 1]]))
    assert module.running_var.isfinite().all() == skip
    assert module.num_batches_tracked == 2 - skip


def test_autocast_and_inference_mode():
    (stock, ours), convolution, x = twins(), nn.Conv2d(4, 4, 1), torch.randn(5, 4, 3, 3)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(ours(convolution(x)), stock(convolution(x)), rtol=2e-2, atol=2e-2)
        assert ours(convolution(x), x).dtype == (stock(convolution(x)) + x).dtype == torch.float32
    stock, ours = twins()
    with torch.inference_mode():
        for training in True, False:
            same(ours.train(training)(x + 1), stock.train(training)(x + 1))


@pytest.mark.parametrize("backend", COMPILERS)
@pytest.mark.parametrize("training", [True, False])
def test_compile(training, backend):
    module = twins(ours={"activation": "relu", "skip_nonfinite": True})[1].train(training)
    other = copy.deepcopy(module)
    compiled = torch.compile(other, fullgraph=True, backend=backend, dynamic=not training)
    for x in torch.randn(5, 4, 3, 6), torch.randn(5, 6, 3, 8).transpose(1, 3)[:, ::2]:
        got, want = step(compiled, other, x, x.cos()), step(module, module, x, x.cos())
        same(got, want)
        assert got[0].stride() == want[0].stride()


@pytest.mark.parametrize("backend", COMPILERS)
@pytest.mark.parametrize("training", [True, False])
def test_compiled_vectors_may_be_views(training, backend):
    stock, module = (each.train(training) for each in twins())
    for name, vector in module.state_dict(keep_vars=True).items():
        if vector.dim():
            vector.data = (torch.rand(5, 3) + 0.5)[1:, 2]
            getattr(stock, name).data.copy_(vector)
    compiled, x = torch.compile(module, fullgraph=True, backend=backend), torch.randn(5, 4, 3, 6)
    same(step(compiled, module, x), step(stock, stock, x))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("training", [True, False])
def test_export(strict, training):
    module, file = twins(ours={"activation": ("leaky_relu", 0.2)})[1].train(training), io.BytesIO()
    batch = {"input": {0: torch.export.Dim("batch", min=2)}}
    torch.export.save(
        torch.export.export(
            copy.deepcopy(module), (torch.randn(5, 4, 3, 3),), dynamic_shapes=batch, strict=strict
        ),
        file,
    )
    exported, x = torch.export.load(file).module(), torch.randn(7, 4, 3, 3)
    assert "bnorm" not in exported.code
    same(step(exported, exported, x)[:2], step(module, module, x)[:2])
    same(exported.running_var, module.running_var)


@pytest.mark.parametrize(("frozen", "activation"), [(False, None), (False, "relu"), (True, "silu")])
def test_opcheck(frozen, activation):
    x, residual = (torch.randn(3, 5, 2, 4).transpose(1, 3).requires_grad_() for _ in range(2))
    weight, bias = (torch.randn(4, requires_grad=True) for _ in range(2))
    stored = list(torch.rand(2, 4) + 1) if frozen else [None] * 2
    arguments = (x, weight, bias, *stored, residual, 1, 1e-5, activation)
    assert set(torch.library.opcheck(torch.ops.bnorm.batch_norm, arguments).values()) == {"SUCCESS"}
    y, stats = (t.detach() for t in torch.ops.bnorm.batch_norm(*arguments))
    arguments = (
        y.cos(),
        x.detach(),
        weight.detach(),
        None,
        None,
        stats,
        frozen,
        1,
        1e-5,
        activation,
        [True, True, False, False],
    )
    assert set(torch.library.opcheck(torch.ops.bnorm.batch_norm_backward, arguments).values()) == {
        "SUCCESS"
    }


def test_sparse_input_and_its_gradient():
    (stock, ours), x = twins("BatchNorm1d"), torch.randn(6, 4).relu()
    got, want = step(ours, ours, x.to_sparse()), step(stock, stock, x)
    same(
        (got[0], got[1][0].to_dense(), got[1][1:], got[2]),
        (want[0], want[1][0], want[1][1:], want[2]),
    )


def test_a_device_with_no_back_end():
    x = torch.ones(5, 3, 4, device="meta", requires_grad=True)
    module = bt.BatchNorm1d(4, axis=-1, activation="relu", device="meta")
    module(x, x).sum().backward()
    assert (x.grad.shape, module.eval()(x).device.type) == (x.shape, "meta")
    decision = bnorm.explain(x)
    assert (decision.backend, "PyTorch's own operator" in str(decision)) == (None, True)


def test_pytorchs_own_operator_follows_the_same_rules(monkeypatch):
    module, x = (
        twins("BatchNorm1d", ours={"axis": -1, "convention": "onnx", "activation": "relu"})[1],
        torch.randn(5, 3, 4),
    )
    other = copy.deepcopy(module)
    want = step(module, module, x, x.cos())
    monkeypatch.setattr(bt.internals, "is_jit_tracing", lambda: True)
    same(step(other.forward, other, x, x.cos()), want)


def test_threads_follow_pytorchs():
    before, x = torch.get_num_threads(), torch.randn(8, 16, 32, 32)
    try:
        for threads in 1, 3:
            torch.set_num_threads(threads)
            assert f"{threads} thread" in repr(bnorm.forward(x)[1])
    finally:
        torch.set_num_threads(before)


def test_accuracy_where_pytorch_loses_it():
    x = torch.randn(8, 4, 16, 16) + 1e6
    want = F.batch_norm(x.double(), None, None, training=True)
    np.testing.assert_allclose(bt.BatchNorm2d(4)(x).detach(), want, atol=1e-5)
