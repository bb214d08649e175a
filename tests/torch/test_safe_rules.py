"""A layer made from bnorm's classes is safe, and one taken over from PyTorch equals its twin."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import python
from torch import nn
from torch.utils.checkpoint import checkpoint
from twins import NormAct, same, step

import bnorm
import bnorm.torch as bt

TENS = torch.tensor([[9.0], [11.0]], requires_grad=True)


def state(layer):
    return layer.running_mean[0].item(), layer.num_batches_tracked.item()


def compiled(function):
    return torch.compile(function, backend="aot_eager")


@pytest.mark.parametrize(
    "way",
    [
        *("native", "reference", "compiled", "mask", "function"),
        pytest.param("triton", marks=pytest.mark.linux),
    ],
)
@pytest.mark.parametrize("bad", [torch.inf, torch.nan, 3e38])
def test_an_update_that_is_not_finite_is_left_out(way, bad, request):
    layer, good = bt.BatchNorm1d(40), torch.tensor([[9.0], [11.0]]).repeat(1, 40)
    call = {
        "compiled": compiled(layer),
        "mask": lambda x: layer(x, mask=torch.ones(2, dtype=torch.bool)),
        "function": lambda x: bt.batch_norm(
            x, layer.running_mean, layer.running_var, training=True
        ),
    }.get(way, layer)
    if way == "triton":
        request.getfixturevalue("interpreter")
    spoilt = good.clone()
    spoilt[0, 37] = bad
    with bnorm.config(prefer=way if way in ("reference", "triton") else "native"):
        call(good)
        assert call(spoilt)[:, 37].isnan().all() == (bad != 3e38)
        call(good)
    assert state(layer) == pytest.approx((1.9, 0 if way == "function" else 2))
    assert layer.running_var.tolist() == pytest.approx([1.19] * 40)


@pytest.mark.parametrize("take", [bt.convert, bt.fuse])
@pytest.mark.filterwarnings("ignore:bnorm fused nothing")
def test_a_layer_that_was_taken_over_keeps_pytorchs_rules(take):
    layer = take(nn.BatchNorm1d(1))
    checkpoint(layer, TENS, use_reentrant=False).exp().sum().backward()
    assert state(layer) == pytest.approx((1.9, 2))
    layer(TENS / 0)
    assert layer.running_var.isnan().all()
    assert layer.bfloat16().running_mean.dtype == torch.bfloat16


class OwnCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x.detach().requires_grad_()
        return block(x)

    @staticmethod
    def backward(ctx, dy):
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.block(ctx.x), ctx.x, dy)


def newer(block):
    return lambda x: checkpoint(block, x, use_reentrant=False)


def older(block):
    return lambda x: checkpoint(block, x, use_reentrant=True)


CHECKPOINTS = {
    "newer": newer,
    "older": older,
    "nested": lambda block: newer(lambda x: newer(block)(x).sin()),
    "another library's": lambda block: lambda x: OwnCheckpoint.apply(block, x),
    "newer, around compiled": lambda block: newer(compiled(block)),
    "older, around compiled": lambda block: older(compiled(block)),
    "compiled": lambda block: compiled(newer(block)),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("is_function", [False, True])
@pytest.mark.one_in(2)
def test_a_checkpoint_updates_once(kind, is_function):
    layer = bt.BatchNorm1d(1)

    def block(x):
        if is_function:
            return bt.batch_norm(x, layer.running_mean, layer.running_var, training=True).exp()
        return layer(x).exp()

    call = CHECKPOINTS[kind](block)
    for steps, mean in (1, 1), (2, 1.9):
        call(TENS).sum().backward()
        assert state(layer) == pytest.approx((mean, 0 if is_function else steps))


@pytest.mark.parametrize("around", [lambda block: block, older])
def test_a_first_forward_in_a_backward_hook_updates(around):
    layer = bt.BatchNorm1d(1)

    def block(x):
        if (y := x * 2).requires_grad:
            y.register_hook(lambda dy: layer(TENS) * 0 + dy)
        return y.exp()

    around(block)(TENS).sum().backward()
    assert state(layer) == pytest.approx((1, 1))


@pytest.mark.parametrize("kind", ["newer, around compiled", "older, around compiled", "compiled"])
@pytest.mark.parametrize("once", [True, False])
def test_renorm_in_a_compiled_checkpoint(kind, once):
    layer = bt.BatchNorm1d(1, renorm=(3, 20), update_once=once)
    with pytest.raises(bnorm.UnsupportedError, match="checkpointing"):
        CHECKPOINTS[kind](lambda x: layer(x).sin())(TENS).sum().backward()


def cast_from_outside(layer, dtype):
    for tensor in *layer.parameters(), layer.running_mean, layer.running_var:
        tensor.data = tensor.data.to(dtype)
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda dtype: nn.Sequential(bt.BatchNorm1d(1)).to(dtype)[0],
        lambda dtype: bt.BatchNorm1d(1, dtype=dtype),
        lambda dtype: cast_from_outside(bt.BatchNorm1d(1), dtype),
    ],
)
@pytest.mark.parametrize(
    ("dtype", "mean", "deviation"), [(torch.bfloat16, 100, 1), (torch.half, 0, 400)]
)
def test_the_statistics_stay_in_float32(make, dtype, mean, deviation):
    layer, x = make(dtype), torch.tensor([[mean - deviation], [mean + deviation]], dtype=dtype)
    for _ in range(150):
        layer(x)
    assert (layer.weight.dtype, layer.running_mean.dtype) == (dtype, torch.float32)
    stored = layer.running_mean.item(), layer.running_var.item()
    assert stored == pytest.approx((mean, 2 * deviation**2), rel=1e-4)
    want = layer.eval()(x)
    exported = torch.export.export(layer, (x,)).module()
    synchronized = nn.SyncBatchNorm.convert_sync_batchnorm(layer)
    for other in exported, synchronized, bt.revert(copy.deepcopy(layer)):
        torch.testing.assert_close(other(x), want)


def test_the_function_refuses_statistics_that_would_stall():
    mean, var = torch.zeros(1).bfloat16(), torch.ones(1).bfloat16()
    with pytest.raises(bnorm.Error, match="keep them in float32"):
        bt.batch_norm(TENS.bfloat16(), mean, var, training=True, momentum=0.01)
    assert (mean.item(), var.item()) == (0, 1)


def test_threads_lose_no_update():
    layer, x = bt.BatchNorm1d(2000, momentum=None), torch.randn(2, 2000)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: layer(x + n), range(1000)))
    assert layer.num_batches_tracked == 1000
    torch.testing.assert_close(layer.running_mean, x.mean(0) + 499.5, rtol=1e-4, atol=0)


@pytest.mark.parametrize("training", [True, False])
def test_compiled_code_is_as_exact_as_the_kernels(training):
    for x in torch.randn(8, 3, 5) + 1e6, torch.randn(8, 3, 5) * 1e18:
        layer = bt.BatchNorm1d(3).train(training)
        layer.running_mean.copy_(x.mean((0, 2))), layer.running_var.copy_(x.var((0, 2)))
        twin = copy.deepcopy(layer)
        same(step(compiled(twin), twin, x), step(layer, layer, x))


EXPORTED = {
    "fused": lambda: bt.fuse(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), NormAct(4))),
    "converted": lambda: bt.convert(nn.Sequential(nn.BatchNorm2d(4))),
    "made": lambda: nn.Sequential(bt.BatchNorm2d(4, activation="gelu", axis=-1)),
    "another convention": lambda: nn.Sequential(bt.BatchNorm2d(4, convention="mxnet")),
    "varied": lambda: nn.Sequential(bt.BatchNorm2d(4, ghost=2, renorm=(2, 1))),
}


@pytest.mark.parametrize("kind", EXPORTED)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.one_in(3)
def test_an_export_holds_only_pytorchs_operators(kind, training, strict):
    model, x = EXPORTED[kind]().train(training), torch.randn(4, 4, 4, 4) + 3
    program = torch.export.export(copy.deepcopy(model), (x,), strict=strict)
    calls = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert {getattr(each, "namespace", "aten") for each in calls} == {"aten"}
    exported = program.module()
    (*got, after), (*want, wanted) = step(exported, exported, x), step(model, model, x)
    same((got, after), (want, {name: wanted[name] for name in after}))


@pytest.mark.parametrize("kind", ["fused", "converted", "made", "another convention"])
def test_an_export_can_be_switched_to_eval_mode(kind):
    """As torchao does it: by the argument of each `batch_norm`."""
    model, x = EXPORTED[kind](), torch.randn(4, 4, 4, 4) + 3
    model(x)
    exported = torch.export.export(copy.deepcopy(model), (x,)).module()
    for node in exported.graph.find_nodes(
        op="call_function", target=torch.ops.aten.batch_norm.default
    ):
        node.update_arg(5, False)
    exported.recompile()
    for _ in range(2):
        same(exported(x), model.eval()(x))


def test_an_export_opens_without_bnorm(tmp_path):
    model, x = EXPORTED["made"]().eval(), torch.ones(4, 4, 4, 4)
    torch.export.save(torch.export.export(model, (x,)), file := io.BytesIO())
    (tmp_path / "m.pt2").write_bytes(file.getvalue())
    result = python(f"""
        import sys, torch
        sys.modules["bnorm"] = None
        print(torch.export.load("{tmp_path}/m.pt2").module()(torch.ones(4, 4, 4, 4)).sum().item())
    """)
    assert float(result.stdout) == pytest.approx(model(x).sum().item(), rel=1e-5)


@pytest.mark.parametrize("name", ["x", "residual", "weight"])
def test_the_functions_on_arrays_refuse_what_needs_a_graph(name):
    given = {"x": torch.randn(4, 2), "residual": torch.randn(4, 2), "weight": torch.ones(2)}
    given[name] = given[name].requires_grad_() * 1
    stored = {"mean": torch.zeros(2), "var": torch.ones(2)}
    for function in bnorm.forward, bnorm.infer:
        with pytest.raises(bnorm.Error, match=r"bnorm\.torch\.batch_norm, or detach"):
            function(**given, **stored)
        with torch.no_grad():
            function(**given, **stored)
