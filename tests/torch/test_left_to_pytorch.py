"""Where PyTorch's own operator runs: under `fuse` on a GPU, and wherever no back end serves."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from recomputed_nets import SETTINGS, Edited, Varied
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import ON_TRITON, NormAct, fusions, kept_bytes, network, same, step

import bnorm
import bnorm.torch as bt
from bnorm.torch import internals, routes
from bnorm.torch.fusion import origins
from bnorm.torch.layers import modules
from bnorm.torch.routes import autotune, fallback

EVERY_BACKEND = [each.name for each in bnorm.backends()]


@pytest.fixture(params=ON_TRITON)
def gpu(request, monkeypatch, fresh):
    """A card, or the CPU taken for one, with Triton's interpreter as its only back end."""
    if request.param == "cpu":
        request.getfixturevalue("interpreter")
        monkeypatch.setattr(fallback, "is_on_a_gpu", lambda x: True)
    with bnorm.config(disable="native,onednn"), torch.backends.cudnn.flags(True, allow_tf32=False):
        yield request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def unserved(request):
    with bnorm.config(disable=EVERY_BACKEND), torch.backends.cudnn.flags(True, allow_tf32=False):
        yield request.param


def operators(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return sorted(event.name for event in profile.events() if event.name.startswith("aten::"))


def identical(a, b):
    assert_close(a, b, rtol=0, atol=0)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.one_in(2)
def test_fuse_on_a_gpu_is_the_stock_model(gpu, training, momentum):
    stock = nn.Sequential(*network()[:4], NormAct(8), nn.BatchNorm2d(8, momentum=momentum))
    stock, x = stock.to(gpu).train(training), torch.randn(4, 3, 6, 6, device=gpu)
    fused = bt.fuse(copy.deepcopy(stock))
    assert "BNORM_PREFER=triton" in str(bt.report(fused))
    for _ in range(3):
        same(step(fused, fused, x), step(stock, stock, x))
    assert operators(lambda: fused(x)) == operators(lambda: stock(x))
    assert {entry.reason for entry in bt.report(fused)} == {fallback.ON_A_GPU}
    with bnorm.config(prefer="triton"):
        same(step(fused, fused, x), step(stock, stock, x))
    assert fusions(fused) == ["silu", "relu", None, "relu", None]


def test_convert_takes_the_kernels_and_a_fused_twin_still_does_not(gpu):
    x = torch.randn(4, 3, device=gpu)
    for change, node in [(bt.convert, "_NormalizeBackward"), (bt.fuse, "BatchNormBackward")] * 2:
        assert node in change(nn.BatchNorm1d(3, device=gpu))(x).grad_fn.name()


@pytest.mark.parametrize("kernels_win", [True, False])
def test_a_stored_tuning_may_choose_the_kernels(gpu, monkeypatch, kernels_win):
    def timed(sides, *arguments):
        return {name: 1.0 + ((name == "pytorch") == kernels_win) for name in sides}

    monkeypatch.setattr(autotune, "interleaved_medians", timed)
    fused = bt.fuse(nn.Sequential(nn.BatchNorm1d(3), nn.ReLU(), NormAct(3)).to(gpu))
    x = torch.randn(8, 3, device=gpu)
    with bnorm.config(autotune=True, disable="native,onednn,reference"):
        fused(x)
    with bnorm.config(disable="native,onednn,reference"):
        fused(x)
        assert fusions(fused) == ["relu" if kernels_win else None] * 2
        fused(x[:4])
        assert fusions(fused) == [None, None]


@pytest.mark.parametrize("prefer", [(), "triton"])
def test_settings_around_a_checkpoint_that_its_second_forward_lacks(gpu, prefer):
    stock = nn.Sequential(nn.Conv2d(3, 4, 1), NormAct(4), nn.BatchNorm2d(4), nn.SiLU()).to(gpu)
    fused, x = bt.fuse(copy.deepcopy(stock)), torch.randn(4, 3, 2, 2, device=gpu)

    def checkpointed(model, x):
        with bnorm.config(prefer=prefer):
            return checkpoint(model, x, use_reentrant=False)

    for _ in range(2):
        same(*(step(lambda x, m=m: checkpointed(m, x), m, x) for m in (fused, stock)))


def test_a_fused_sync_batch_norm_makes_pytorchs_own_call(gpu, monkeypatch):
    layer, x = bt.fuse(nn.SyncBatchNorm(3, 1e-3, 0.3, device=gpu)), torch.randn(4, 3, device=gpu)
    monkeypatch.setattr(modules, "spanning", lambda group: "the group")
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    with mock.patch.object(internals, "sync_batch_norm") as theirs:
        assert layer(x) is theirs.return_value
    tensors = x, layer.weight, layer.bias, layer.running_mean, layer.running_var
    theirs.assert_called_once_with(*tensors, 1e-3, 0.3, "the group", 2)
    assert layer.num_batches_tracked == 1


def test_explain_says_what_the_modules_do():
    said = " ".join(str(bnorm.explain((32, 8, 4, 4), device="cuda")).split())
    assert "fuse leaves this to PyTorch's own operator. To use triton, set BNORM_PREFER" in said
    assert "prefer='cudnn'" in bnorm.explain((32, 8), dtype="f64", device="cuda").fallback
    with bnorm.config(prefer="triton"):
        assert bnorm.explain((32, 8, 4, 4), device="cuda").fallback is None


@pytest.mark.gpu
@pytest.mark.parametrize(("disable", "dtype"), [("triton", torch.float32), ((), torch.float64)])
def test_a_module_takes_cudnn_only_on_request(disable, dtype):
    layer = bt.convert(nn.BatchNorm2d(3, device="cuda", dtype=dtype))
    x = torch.randn(4, 3, 2, 2, device="cuda", dtype=dtype)
    with bnorm.config(disable=disable):
        assert "BatchNormBackward" in layer(x).grad_fn.name()


@pytest.mark.parametrize("change", [bt.convert, bt.fuse])
@pytest.mark.parametrize("training", [True, False])
def test_a_refusal_is_settled_once(unserved, change, training):
    stock, x = network().to(unserved).train(training), torch.randn(4, 3, 8, 8, device=unserved)
    ours = change(copy.deepcopy(stock))
    same(step(ours, ours, x), step(stock, stock, x))
    with mock.patch.object(routes, "normalize") as the_long_way:
        same(step(ours, ours, x), step(stock, stock, x))
    the_long_way.assert_not_called()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_options_hold_on_pytorchs_operator(unserved, dtype):
    options = {"activation": "silu", "convention": "mxnet", "dtype": dtype}
    layer, x = bt.BatchNorm1d(3, **options).to(unserved), torch.randn(2, 8, 3)
    twin = copy.deepcopy(layer).cpu()
    for batch in *x, x[0] * torch.inf:
        got = layer(batch.to(unserved)).cpu()
        with bnorm.config(disable=()):
            assert_close(got, twin(batch), equal_nan=True)
    assert_close(layer.eval()(x[0].to(unserved)).cpu(), twin.eval()(x[0]))
    same(layer.cpu().state_dict(), twin.state_dict())
    assert layer.num_batches_tracked == 2


@pytest.mark.parametrize("saves_invstd", [True, False])
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.one_in(2)
def test_recomputing_gives_stocks_bits(monkeypatch, setting, training, saves_invstd):
    monkeypatch.setattr(origins, "_SAVES_INVSTD", ("cpu",) * saves_invstd)
    stock = Varied().train(training)
    for parameter in stock.parameters():
        nn.init.normal_(parameter, std=0.3)
    lean = bt.fuse(copy.deepcopy(stock), recompute=True)
    with bnorm.config(disable=EVERY_BACKEND):
        for x in torch.randn(2, 4, 3, 6, 6):
            identical(*(step(lambda x, m=m: SETTINGS[setting](m, x), m, x) for m in (lean, stock)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_recomputing_on_the_device(unserved, dtype):
    stock, x = network().to(unserved), torch.randn(4, 3, 8, 8, device=unserved)
    lean = bt.fuse(copy.deepcopy(stock), recompute=True)
    casts = torch.autocast(unserved, torch.float16, enabled=dtype != torch.float32)
    with mock.patch.object(origins, "_finish", wraps=origins._finish) as rebuilt:
        got, want = (step(casts(model), model, x) for model in (lean, stock))
    assert_close(got, want, rtol=30 * torch.finfo(dtype).eps, atol=30 * torch.finfo(dtype).eps)
    assert rebuilt.call_count >= 4


@pytest.mark.parametrize(
    ("build", "most"),
    [
        (lambda: hf.MobileNetV2Model(hf.MobileNetV2Config(tf_padding=False)), 0.4),
        (lambda: hf.ResNetModel(hf.ResNetConfig()), 0.7),
    ],
    ids=["MobileNetV2", "ResNet-50"],
)
def test_what_recomputing_keeps(build, most):
    model, x = build().train(), torch.randn(2, 3, 64, 64)
    stocks = kept_bytes(lambda x: model(x).pooler_output, x)
    bt.fuse(model, recompute=True)
    with bnorm.config(disable=EVERY_BACKEND):
        assert kept_bytes(lambda x: model(x).pooler_output, x) < most * stocks


@pytest.mark.parametrize("training", [True, False])
def test_what_stock_lets_change_before_backward(training):
    def changing(model, x):
        y = model(x)
        with torch.no_grad():
            model.bn.bias += 1
        return y

    stock, x = Edited("y.data").train(training), torch.randn(4, 3)
    plain = Edited(None).train(training)
    with bnorm.config(disable=EVERY_BACKEND):
        for model in stock, plain:
            lean = bt.fuse(copy.deepcopy(model), recompute=True)
            identical(*(step(lambda x, m=m: changing(m, x), m, x) for m in (lean, model)))
