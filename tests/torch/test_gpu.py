"""Modules on the Triton kernels: interpreted on the CPU, and on a card with `--gpu`."""

import contextlib
import copy
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import ON_TRITON, Block, fusions, same

import bnorm
import bnorm.torch as bt
from bnorm.arrays.torch_tensors import TORCH
from bnorm.backend.triton import grids
from bnorm.call import stages, update
from bnorm.dispatch import cache, choice
from bnorm.torch.routes import autotune

LAST = torch.channels_last


@pytest.fixture(params=ON_TRITON)
def device(request):
    if request.param == "cpu":
        request.getfixturevalue("interpreter")
    with bnorm.config(prefer="triton"), torch.backends.cudnn.flags(True, allow_tf32=False):
        yield request.param
    cache.clear()


def trained(model, x):
    y = model(x := x.clone().requires_grad_())
    return y, torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])


def small_network(activation=nn.SiLU):
    stem = nn.Conv2d(2, 4, 1, bias=False), nn.BatchNorm2d(4), activation()
    return nn.Sequential(*stem, Block(4, 4), nn.Conv2d(4, 2, 1)).to(memory_format=LAST)


@pytest.mark.filterwarnings("ignore:running statistics in")
@pytest.mark.parametrize("merges", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": None},
        {"momentum": None, "skip_nonfinite": True},
        {"convention": "keras", "dtype": torch.float64},
        {"dtype": torch.float16},
        {"dtype": torch.bfloat16},
    ],
    ids=str,
)
@pytest.mark.one_in(2)
def test_the_running_update(device, monkeypatch, options, merges):
    monkeypatch.setattr(grids.Grid, "merges", merges)
    module, twin = (bt.BatchNorm1d(40, **options) for _ in range(2))
    module.to(device)
    for x in torch.randn(3, 300, 40) * 3 + 2:
        with mock.patch.object(update, "by_formulas") as by_operations:
            module(x.to(device))
        by_operations.assert_not_called()
        with bnorm.config(prefer="reference"):
            twin(x)
    # The interpreter cuts a value short to get a bfloat16, where a card rounds it.
    limit = 4 * max(torch.finfo(twin.running_mean.dtype).eps, 1e-6)
    assert_close(module.cpu().state_dict(), twin.state_dict(), rtol=limit, atol=0)
    assert module.num_batches_tracked == 3


@pytest.mark.parametrize(("dtype", "bad"), [(torch.float32, torch.inf), (torch.float16, 1e5)])
def test_an_update_that_is_not_finite_is_skipped_whole(device, dtype, bad):
    module = bt.convert(nn.BatchNorm1d(300, device=device, dtype=dtype))
    module.skip_nonfinite = True
    before, x = copy.deepcopy(module.state_dict()), torch.randn(4, 300, device=device)
    x[0, 299] = bad
    module(x)
    assert_close(module.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("activation", "name", "training"),
    [
        (nn.GELU, "gelu", True),
        (nn.Hardswish, "hardswish", True),
        (nn.LeakyReLU, "leaky_relu", False),
    ],
)
def test_fusing_and_recomputing(device, activation, name, training):
    stock = small_network(activation).to(device).train(training)
    fused, lean = (bt.fuse(copy.deepcopy(stock), flag) for flag in (False, True))
    for x in torch.randn(2, 3, 2, 4, 4, device=device):
        want, got, remade = (trained(m, x.to(memory_format=LAST)) for m in (stock, fused, lean))
        same(got, want)
        same(remade, got)
    same(lean.state_dict(), stock.state_dict())
    assert fusions(fused) == fusions(lean) == [name, "relu", None]


def test_backward_on_another_thread_keeps_the_settings():
    x = torch.randn(4, 3, requires_grad=True)
    with bnorm.config(disable="native:backward", prefer="reference", threads=1):
        y = bt.BatchNorm1d(3, activation="relu")(x)
    seen = []

    def require(call, strict, require=choice.require):
        seen.append(bnorm.settings.current().prefer)
        return require(call, strict)

    with mock.patch.object(choice, "require", require):
        cache.clear()
        thread = threading.Thread(target=lambda: y.sum().backward(retain_graph=True))
        thread.start()
        thread.join()
        y.sum().backward()
    assert seen == [("reference",), ()]


@pytest.mark.parametrize(("seconds", "is_stock"), [(1e-6, True), (1e3, False)])
def test_autotuning_may_settle_on_pytorch(device, fresh, monkeypatch, seconds, is_stock):
    def timed(sides, *arguments):
        return {
            name: side() or (seconds if name == "pytorch" else 1.0) for name, side in sides.items()
        }

    monkeypatch.setattr(autotune, "interleaved_medians", timed)
    stock = nn.Sequential(nn.BatchNorm1d(3), nn.ReLU()).to(device)
    fused, x = bt.fuse(copy.deepcopy(stock)), torch.randn(8, 3, device=device)
    with bnorm.config(autotune=True):
        y = checkpoint(fused, x, use_reentrant=False)
        same(fused.state_dict(), trained(stock, x) and stock.state_dict())
        y.sum().backward()
        decision = bnorm.explain(x, activation="relu")
    assert ("PyTorch's own operator" in str(decision)) == is_stock
    assert ("autotuning" in str(bt.report(fused))) == is_stock
    fused(x)
    assert fusions(fused) == ["relu"]


def test_a_faked_capture_compares_nothing_and_so_rebuilds_nothing():
    stock, x = small_network(), torch.randn(3, 2, 4, 4)
    fused = bt.fuse(copy.deepcopy(stock), recompute=True)
    for is_capturing in True, False:
        with (
            mock.patch.object(TORCH, "is_capturing", return_value=is_capturing),
            mock.patch.object(torch, "equal", wraps=torch.equal) as compare,
            mock.patch.object(stages, "apply", wraps=stages.apply) as rebuild,
        ):
            got = trained(fused, x)
        same(got, trained(stock, x))
        assert compare.called == rebuild.called == (not is_capturing)


class Forks(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.after = nn.BatchNorm1d(3), nn.Linear(3, 3)

    def forward(self, x, elsewhere=contextlib.nullcontext):
        z = self.norm(x)
        with elsewhere():
            y = z.relu()
        return self.after(y)


def test_an_activation_on_another_stream_is_not_fused(monkeypatch, fresh):
    now = ["main"]
    monkeypatch.setattr(TORCH, "stream_getter", lambda device: lambda: now[-1])

    @contextlib.contextmanager
    def on_a_faked_stream():
        now.append("side")
        yield
        now.pop()

    stock, x = Forks(), torch.randn(8, 3, requires_grad=True)
    fused = bt.fuse(copy.deepcopy(stock))
    for elsewhere, fusion in (contextlib.nullcontext, "relu"), (on_a_faked_stream, None):
        same(fused(x, elsewhere), stock(x))
        assert fusions(fused) == [fusion]


@contextlib.contextmanager
def on_a_side_stream():
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield
    main.wait_stream(side)


@pytest.fixture(params=[(), "triton"], ids=["by default", "on Triton"])
def either_route(request):
    with bnorm.config(prefer=request.param), torch.backends.cudnn.flags(True, allow_tf32=False):
        yield


@pytest.mark.gpu
def test_real_streams(either_route):
    stock, x = Forks().cuda(), torch.randn(1 << 14, 3, device="cuda")
    fused = bt.fuse(copy.deepcopy(stock), recompute=True)
    for elsewhere in [contextlib.nullcontext] * 3 + [on_a_side_stream] * 2:
        with on_a_side_stream():
            torch.cuda._sleep(10**7)
            got = fused(x * 2, elsewhere)
        same(got, stock(x * 2))


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [False, True])
def test_a_real_graph_and_no_waiting(either_route, recompute):
    stock, x = small_network().cuda(), torch.randn(8, 2, 16, 16, device="cuda")
    fused, graph = bt.fuse(copy.deepcopy(stock), recompute), torch.cuda.CUDAGraph()
    with on_a_side_stream():
        trained(fused, x), trained(fused, x)
        # To compare a sample of y, `recompute=True` must wait.
        torch.cuda.set_sync_debug_mode("default" if recompute else "error")
        try:
            trained(fused, x)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph):
        got = trained(fused, x)
    stock.load_state_dict(fused.state_dict())
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_close(got, trained(stock, x), rtol=1e-3, atol=1e-3)
    same(fused.state_dict(), stock.state_dict())


@pytest.mark.gpu
@pytest.mark.parametrize("stream", [None, 1, 2])
def test_an_array_that_names_a_default_stream(stream):
    x = torch.randn(8, 3, device="cuda")
    array = SimpleNamespace(
        __cuda_array_interface__=x.__cuda_array_interface__ | {"stream": stream}
    )
    assert torch.equal(TORCH.borrow(array), x)
