"""One of three processes. It runs every scenario, and prints the name of each that passes."""

import copy
import datetime
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from twins import NormAct, fusions, network, same

import bnorm
import bnorm.torch as bt
from bnorm.torch.fusion import origins
from bnorm.torch.routes import fallback

RANK, DEVICE = int(sys.argv[1]), sys.argv[3]
GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
torch.backends.cudnn.allow_tf32 = False  # Its rounding is far beyond the tolerances here.


def against_the_joined_batch(parts, mask=None, **options):
    """This rank's results equal those of one process that has all the parts."""
    torch.manual_seed(0)
    joined = torch.cat(parts).to(DEVICE)
    channels, start = joined.shape[1], sum(len(part) for part in parts[:RANK])
    mine = slice(start, start + len(parts[RANK]))
    residual, dy = torch.randn_like(joined), torch.randn_like(joined)
    single = bt.BatchNorm1d(channels, device=DEVICE, **options)
    nn.init.normal_(single.weight)
    module = bt.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(single))

    def run(layer, rows):
        inputs = [t[rows].clone().requires_grad_() for t in (joined, residual)]
        y = layer(*inputs, mask=None if mask is None else mask[rows].to(DEVICE))
        return y, *torch.autograd.grad(y, [*inputs, *layer.parameters()], dy[rows])

    want, got = run(single, slice(None)), run(module, mine)
    for gradient in got[3:]:
        dist.all_reduce(gradient)
    assert_close(got, (*(t[mine] for t in want[:3]), *want[3:]), rtol=1e-4, atol=1e-4)
    assert_close(module.state_dict(), single.state_dict())
    return module


def column(*values):
    return torch.tensor(values, dtype=torch.float32).reshape(-1, 1)


def uneven_and_one_empty():
    module = against_the_joined_batch(
        [column(0, 2), column(4, 6, 8, 10), column()], convention="onnx", momentum=0.0
    )
    assert (module.running_mean.item(), module.running_var.item()) == pytest.approx(
        (5, 11.667), abs=1e-3
    )


def one_value_each():
    against_the_joined_batch([column(1), column(2), column(7)], momentum=None)


def all_empty():
    module = against_the_joined_batch([column()] * 3)
    assert (
        module.running_mean.item(),
        module.running_var.item(),
        module.num_batches_tracked.item(),
    ) == (0, 1, 0)


def fused_on_an_offset():
    torch.manual_seed(1)
    for activation in "relu", "silu":
        against_the_joined_batch(
            [torch.randn(n, 5, 30) + 1e4 + n for n in (2, 7, 3)], activation=activation
        )


def on_triton():
    torch.manual_seed(1)
    with bnorm.config(disable=["native", "onednn", "reference"]):
        against_the_joined_batch([torch.randn(n, 5, 3) for n in (2, 0, 3)], activation="relu")
        against_the_joined_batch([torch.randn(n, 300) + 1e4 + n for n in (0, 5, 3)], momentum=None)
        uneven_and_one_empty()
        all_empty()
        masked()


def without_kernels():
    """As float64 goes on a GPU."""
    with mock.patch.object(bt.ops.sync, "has_kernels", return_value=False):
        parts = [torch.randn(n, 5, 3, generator=torch.manual_seed(n)).double() for n in (2, 0, 3)]
        against_the_joined_batch(parts, activation="silu", dtype=torch.float64)
        one_collective_each_way()
        masked()


def masked():
    torch.manual_seed(1)
    mask = (torch.rand(7, 6) < 0.7) & (torch.arange(7) > 1)[:, None]
    x = torch.randn(7, 2, 6).masked_fill(~mask[:, None], torch.nan)
    against_the_joined_batch(x.split([2, 2, 3]), mask, activation="silu")
    with pytest.raises(bnorm.UnsupportedError, match="ghost"):
        bt.SyncBatchNorm.convert_sync_batchnorm(bt.BatchNorm1d(2, ghost=2, device=DEVICE))(
            x.to(DEVICE)
        )


def recalibrating():
    model = nn.parallel.DistributedDataParallel(nn.BatchNorm1d(1, device=DEVICE))
    bt.recalibrate(model, ([column(0, 2)], [column(4, 6), column(8, 10)], [])[RANK])
    assert (model.module.running_mean.item(), model.module.running_var.item()) == (5, 14)
    with pytest.raises(bnorm.Error if RANK else ValueError, match="rank 0" if RANK else "2D or 3D"):
        bt.recalibrate(model, [column(1, 2) if RANK else column(1, 2)[0]])


def recalibrating_synchronized_layers():
    for convert in nn.SyncBatchNorm, bt.SyncBatchNorm:
        stock = nn.Sequential(nn.BatchNorm1d(1), nn.ReLU(), nn.BatchNorm1d(1)).to(DEVICE)
        model = convert.convert_sync_batchnorm(copy.deepcopy(stock))
        bt.recalibrate(model, [column(0, 2, 4, 6, 8, 30).chunk(3)[RANK]], exact=False)
        stock[0].momentum = stock[2].momentum = 1.0
        stock(column(0, 2, 4, 6, 8, 30).to(DEVICE))
        same(*((each[2].running_mean, each[2].running_var) for each in (model, stock)))
        bt.recalibrate(model, ([column(0, 2)], [column(4, 6), column(8, 10)], [])[RANK])
        assert (model[0].running_mean.item(), model[0].running_var.item()) == (5, 14)


def recalibrating_layer_by_layer():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    stock = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 3), nn.ReLU(), nn.BatchNorm1d(3))
    stock, x = stock.to(DEVICE), column(*range(12)).to(DEVICE)
    want = bt.recalibrate(copy.deepcopy(stock), [x] if RANK == 0 else [])[3]
    sharded = fully_shard(copy.deepcopy(stock), mesh=init_device_mesh(x.device.type, (3,)))
    for model in copy.deepcopy(stock), nn.SyncBatchNorm.convert_sync_batchnorm(stock), sharded:
        bt.recalibrate(model, x.chunk(3)[RANK].chunk(2))
        same((model[3].running_mean, model[3].running_var), (want.running_mean, want.running_var))
    sharded(x).sum().backward()


def blocks():
    x, counts = column(0, 2, 4, 6, 8, 30, 1, 3, 5, 7, 9, 99).to(DEVICE), torch.arange(12) < 11
    layer = bt.SyncBatchNorm(1, momentum=1.0, device=DEVICE)
    with bt.accumulate(layer):
        for rows in torch.arange(12).chunk(2):
            with bt.masked(layer, counts[rows := rows.chunk(3)[RANK]]):
                layer(x[rows])
    with bt.no_update(layer):
        same(layer(x.chunk(3)[RANK]), ((x - x.mean()) / x.std(correction=0)).chunk(3)[RANK])
    same((layer.running_mean, layer.running_var), (x[:11].mean(0), x[:11].var(0)))
    assert layer.num_batches_tracked == 1


def a_subclass_that_cannot_be_synchronized():
    class OwnMoments(nn.BatchNorm1d):
        def forward(self, x):
            self.running_mean.copy_(x.mean(0))
            return x - x.mean(0)

    layer = bt.SyncBatchNorm.convert_sync_batchnorm(OwnMoments(1, device=DEVICE))
    with pytest.raises(bnorm.Error, match="cannot have synchronization"):
        layer(column(1, 2).to(DEVICE))
    assert not layer.running_mean.any()


def one_collective_each_way():
    module = bt.SyncBatchNorm(3, device=DEVICE)
    # An empty process whose input needs no gradient must still take part.
    x = torch.randn(4 * RANK, 3, device=DEVICE, requires_grad=RANK > 0)
    names = GATHER, "all_reduce"
    spies = {name: mock.Mock(wraps=getattr(dist, name)) for name in names}
    with mock.patch.multiple(dist, **spies):
        y = module(x)
        assert [spy.call_count for spy in spies.values()] == [1, 0]
        y.sum().backward()
    assert [spy.call_count for spy in spies.values()] == [1, 1]
    with pytest.raises(bnorm.UnsupportedError, match="no second or batched derivative"):
        torch.autograd.grad(module(x).sum(), module.weight, create_graph=True)


def one_rank_in_eval():
    if RANK == 0:
        x = torch.randn(4, 3, device=DEVICE)
        assert_close(bt.SyncBatchNorm(3, eps=0.0, device=DEVICE).eval()(x), x)
        assert (
            bt.SyncBatchNorm(3, track_running_stats=False, device=DEVICE).eval()(x).mean().abs()
            < 1e-6
        )


def half_buffers():
    module = bt.SyncBatchNorm(1, momentum=1.0, device=DEVICE).half()
    module(torch.full((25_000, 1), RANK, dtype=torch.float16, device=DEVICE))
    assert (module.running_mean.item(), module.running_var.item()) == pytest.approx(
        (1, 2 / 3), abs=1e-3
    )


def residual_of_another_type():
    module = bt.SyncBatchNorm(3, device=DEVICE)
    x = torch.randn(4, 3, device=DEVICE).bfloat16()
    with pytest.raises(bnorm.Error, match="residual"):
        module(x, torch.ones(1, 3, device=DEVICE))
    assert module.num_batches_tracked == 0
    assert module(x, torch.ones(4, 3, device=DEVICE)).dtype == torch.float32


def process_groups():
    groups = dist.new_group([0, 1]), dist.new_group([2])
    module = bt.SyncBatchNorm(1, momentum=1.0, process_group=groups[RANK // 2], device=DEVICE)
    module(column(RANK, RANK).to(DEVICE))
    assert module.running_mean.item() == (0.5, 0.5, 2)[RANK]


def data_parallel_and_fused(recompute=False):
    torch.manual_seed(2)
    stock = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 1)).to(DEVICE)
    fused = bt.fuse(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(stock)), recompute)
    assert (type(fused[1]), bt.report(fused)[0].fused) == (bt.SyncBatchNorm, "relu")
    models = stock, nn.parallel.DistributedDataParallel(fused)
    for x in torch.randn(3, 12, 3).to(DEVICE):
        for model, batch in zip(models, (x, x.chunk(3)[RANK]), strict=True):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    assert_close(fused.state_dict(), stock.state_dict())


def subclasses_and_lazy_layers():
    for layer in NormAct(1), nn.LazyBatchNorm2d():
        x = (column(0, 2), column(8, 10), column())[RANK].reshape(-1, 1, 1, 1).to(DEVICE)
        y = bt.SyncBatchNorm.convert_sync_batchnorm(layer.to(DEVICE))(x)
        assert layer.running_mean.item() == pytest.approx(0.5)
        assert bool((y < 0).any()) == (RANK == 0 and not isinstance(layer, NormAct))


def fused_blocks(recompute=False):
    torch.manual_seed(3)
    stock = nn.Sequential(network()[:5], NormAct(16)).to(DEVICE)
    fused = bt.SyncBatchNorm.convert_sync_batchnorm(bt.fuse(copy.deepcopy(stock), recompute))
    for x in torch.randn(3, 6, 3, 8, 8).to(DEVICE):
        results = []
        for model, batch in (stock, x), (fused, x.chunk(3)[RANK]):
            y = model(batch := batch.clone().requires_grad_())
            results.append((y, *torch.autograd.grad(y.sin().sum(), batch)))
        same(results[1], [each.chunk(3)[RANK] for each in results[0]])
    same(fused.state_dict(), stock.state_dict())
    assert fusions(fused) == ["silu", "relu", None, "relu", None, None, "relu"]


def recomputing():
    fused_blocks(recompute=True)
    data_parallel_and_fused(recompute=True)


def pytorchs_sync_operators():
    """PyTorch has these for GPUs alone, so here they are for a matrix on any device."""

    def gather(x, means, invstds, running_mean, running_var, momentum, eps, counts):
        total = counts.sum()
        mean = counts @ means / total
        var = counts @ (invstds**-2 - eps + (means - mean) ** 2) / total
        running_mean.data.lerp_(mean, momentum)
        running_var.data.lerp_(var * total / (total - 1), momentum)
        return mean, (var + eps).rsqrt()

    def sums(dy, x, mean, invstd, weight, *needs):
        product = (dy * (x - mean)).sum(0)
        return dy.sum(0), product, product * invstd, dy.sum(0)

    def dx(dy, x, mean, invstd, weight, of_dy, product, counts):
        return (dy - (of_dy + (x - mean) * invstd**2 * product) / counts.sum()) * invstd * weight

    return {
        "batch_norm_stats": lambda x, eps: (x.mean(0), (x.var(0, False) + eps).rsqrt()),
        "batch_norm_gather_stats_with_counts": gather,
        "batch_norm_elemt": lambda x, w, b, mean, invstd, eps: (x - mean) * invstd * w + b,
        "batch_norm_backward_reduce": sums,
        "batch_norm_backward_elemt": dx,
    }


def left_to_pytorch_on_a_gpu():
    torch.manual_seed(4)
    stock = nn.Sequential(nn.BatchNorm1d(3), nn.ReLU(), nn.Linear(3, 3, bias=False)).to(DEVICE)
    lean = bt.fuse(nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(stock)), recompute=True)
    x = torch.randn(12, 3).to(DEVICE)
    with (
        bnorm.config(prefer=()),
        mock.patch.object(fallback, "is_on_a_gpu", return_value=True),
        mock.patch.multiple(torch, **pytorchs_sync_operators()),
        mock.patch.object(origins, "_finish", wraps=origins._finish) as rebuilt,
    ):
        stock(x).sin().sum().backward()
        lean(x.chunk(3)[RANK]).sin().sum().backward()
    for ours, theirs in zip(lean.parameters(), stock.parameters(), strict=True):
        dist.all_reduce(ours.grad)
        same(ours.grad, theirs.grad)
    same(lean.state_dict(), stock.state_dict())
    assert (rebuilt.call_count, bt.report(lean)[0].reason) == (1, fallback.ON_A_GPU)


dist.init_process_group("gloo", f"file://{sys.argv[2]}", datetime.timedelta(seconds=200), 3, RANK)
for scenario in sys.argv[4:]:
    globals()[scenario]()
    print(scenario, flush=True)
dist.barrier()
dist.destroy_process_group()
