"""Converted models among PyTorch's tools."""

import copy

import onnx
import onnxruntime
import pytest
import torch
import torch.ao.quantization as quantization
import torchscript
from support import python
from torch import fx, nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from twins import network, same, step

import bnorm
import bnorm.torch as bt

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

OPACUS = """
import {0}, {1}, pytest
from opacus.validators import ModuleValidator as validator
from torch import nn
import bnorm.torch as bt

def model(layer):
    return nn.Sequential(nn.Linear(4, 4), layer, nn.ReLU())

for change in bt.convert, bt.fuse, bt.SyncBatchNorm.convert_sync_batchnorm:
    changed = change(model(nn.BatchNorm1d(4, track_running_stats=False)))
    fixed = validator.fix(changed)
    print(validator.is_valid(changed), type(fixed[1]).__name__, validator.is_valid(fixed))
with pytest.raises(bnorm.Error, match="would drop the activation"):
    validator.fix(model(bt.BatchNorm1d(4, activation="relu")))
"""


@pytest.mark.parametrize("order", [("opacus", "bnorm.torch"), ("bnorm.torch", "opacus")])
@pytest.mark.sweep
def test_opacus_refuses_and_fixes_a_converted_model(order):
    assert python(OPACUS.format(*order)).stdout.splitlines() == ["False GroupNorm True"] * 3


def test_freezing_by_class_after_the_sync_conversion():
    model = bt.SyncBatchNorm.convert_sync_batchnorm(network())
    found = [m for m in model.modules() if isinstance(m, nn.BatchNorm2d | nn.SyncBatchNorm)]
    assert [isinstance(m, bt.SyncBatchNorm) for m in found] == [True] * 6


def test_update_bn_leaves_frozen_statistics():
    layer = bt.BatchNorm1d(1, frozen=True)
    layer.running_mean.fill_(5), layer.running_var.fill_(4)
    torch.optim.swa_utils.update_bn([torch.tensor([[6.0], [8.0]])], layer)
    assert (layer.running_mean.item(), layer.running_var.item()) == (5, 4)
    layer.reset_parameters()
    assert (layer.running_mean.item(), layer.running_var.item()) == (0, 1)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(tmp_path, dynamo):
    model, x = (
        bt.fuse(network().append(bt.BatchNorm1d(4, activation="gelu"))),
        torch.randn(4, 3, 8, 8),
    )
    model(x), model.eval()(x)
    torch.onnx.export(model, (x,), tmp_path / "m.onnx", input_names=["x"], dynamo=dynamo)
    assert {node.domain for node in onnx.load(tmp_path / "m.onnx").graph.node} == {""}
    (got,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": x.numpy()})
    same(torch.from_numpy(got), model(x))


def test_fx_gives_the_graph_of_the_stock_model():
    stock, x = network(), torch.randn(4, 3, 8, 8)
    traced = fx.symbolic_trace(bt.fuse(copy.deepcopy(stock)))
    assert traced.code == fx.symbolic_trace(stock).code
    for training in True, False:
        same(traced.train(training)(x), stock.train(training)(x))


def test_torchscript():
    model, x = bt.fuse(network()).eval(), torch.randn(4, 3, 8, 8)
    same(torchscript.trace(model, x)(x[:3]), model(x[:3]))
    with pytest.raises(bnorm.Error, match="revert"):
        torchscript.script(model)
    same(torchscript.script(bt.revert(model))(x), model(x))


@pytest.mark.parametrize("training", [False, True])
def test_quantization(training):
    stock = nn.Sequential(
        quantization.QuantStub(),
        *(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.BatchNorm2d(4), quantization.DeQuantStub()),
    ).train(training)
    x, results = torch.randn(8, 3, 4, 4), []
    for model in bt.fuse(copy.deepcopy(stock)), stock:
        merge = quantization.fuse_modules_qat if training else quantization.fuse_modules
        model = merge(model, [["1", "2", "3"], *[["4", "5"]] * (not training)])
        model.qconfig = (
            quantization.default_qat_qconfig if training else quantization.default_qconfig
        )
        model = (quantization.prepare_qat if training else quantization.prepare)(model)
        model(x)
        model = quantization.convert(model.eval())
        results.append((model(x), list(map(type, model))))
    same(results[0][0], results[1][0])
    assert results[0][1] == results[1][1]


def test_a_checkpoint_that_ends_in_a_batch_norm_updates_as_stock_does():
    layers = bt.BatchNorm1d(2, update_once=False), nn.BatchNorm1d(2)
    x = torch.randn(4, 2, requires_grad=True)
    for layer in layers:
        checkpoint(layer, x, use_reentrant=False).sum().backward()
    same(*(layer.state_dict() for layer in layers))
    assert layers[0].num_batches_tracked == 2


@pytest.mark.parametrize(
    "x",
    [
        torch.randn(2, 5, 4).mT,
        torch.randn(2, 3, 5, 4).permute(0, 3, 2, 1),
        torch.randn(2, 3, 5, 4).permute(0, 3, 1, 2),
        torch.randn(2, 6, 5, 4).permute(0, 3, 1, 2)[:, :, ::2],
    ],
    ids=lambda x: str(x.stride()),
)
def test_a_converted_layer_gives_stocks_strides(x):
    stock = nn.BatchNorm1d(4) if x.dim() == 3 else nn.BatchNorm2d(4)
    assert bt.convert(copy.deepcopy(stock))(x).stride() == stock(x).stride()


def test_a_tensor_subclass_sees_batch_norm():
    seen = []

    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    x, stock = torch.randn(4, 2), nn.BatchNorm1d(2)
    y = bt.BatchNorm1d(2)(x.as_subclass(Spy))
    assert (type(y), "batch_norm" in seen) == (Spy, True)
    same(y.as_subclass(torch.Tensor), stock(x))


def test_unusual_arguments_that_stock_takes():
    x, results = torch.randn(4, 2, 3, 3, requires_grad=True), []
    dy = TwoTensor(torch.randn(x.shape), torch.randn(x.shape))
    for layer in bt.BatchNorm2d(2, eps=torch.tensor(0.1)), nn.BatchNorm2d(2, eps=torch.tensor(0.1)):
        (dx,) = torch.autograd.grad(layer(x), x, dy)
        with torch.no_grad():
            results.append((dx.a, dx.b, layer.eval()(x.detach().to_mkldnn()).to_dense()))
    same(*results)
    assert bt.batch_norm(torch.ones(0), torch.zeros(1), torch.ones(1)).shape == (0,)


@pytest.mark.parametrize("kind", [RuntimeError, ValueError, bnorm.Error])
def test_errors_are_of_pytorchs_kind_too(kind):
    for call in (
        lambda: bt.BatchNorm1d(3)(torch.ones(4, 5)),
        lambda: bt.BatchNorm1d(3).eval()(torch.ones(4, 5)),
        lambda: bt.batch_norm(torch.ones(4, 5), None, None),
    ):
        with pytest.raises(kind):
            call()


def test_revert_leaves_nothing_behind_unless_it_must():
    plain, adding, x = bt.BatchNorm2d(4), bt.BatchNorm2d(4), torch.randn(2, 4, 3, 3)
    assert vars(bt.revert(bt.fuse(plain))).keys() == vars(nn.BatchNorm2d(4)).keys()
    assert not plain._forward_hooks
    want = step(adding, adding, x, x)[:2]
    same(step(bt.revert(adding), adding, x, x)[:2], want)


def test_the_profiler_names_bnorm():
    with torch.profiler.profile() as profile, torch.no_grad():
        bt.BatchNorm1d(2).eval()(torch.ones(4, 2))
    assert "bnorm::batch_norm" in {event.name for event in profile.events()}
