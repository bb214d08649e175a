"""An option stays in force, whichever tool rebuilds the model."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torchscript
from torch import fx, nn
from torch.ao import quantization
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d
from twins import NormAct, same, step

import bnorm
import bnorm.torch as bt

pytestmark = pytest.mark.filterwarnings("ignore:bnorm fused nothing", "ignore::DeprecationWarning")

X = torch.linspace(-2, 9, 4**4).sin().reshape(4, 4, 4, 4) * torch.arange(4.0).view(4, 1, 1, 1) + 2
OPTIONS = [
    {"activation": "relu"},
    {"axis": -1},
    {"frozen": True},
    {"fix_gamma": True},
    {"ghost": 2},
    {"renorm": (2, 1)},
    {"convention": "keras"},
    {"activation": "relu", "affine": False, "track_running_stats": False},
]


def trained(layer):
    for name, values in layer.state_dict().items():
        if name != "num_batches_tracked":
            values.uniform_(0.5, 1.5)
    return layer


def assert_alike(model, twin, with_state=True):
    for training in True, False:
        got, want = (step(each.train(training), nn.Identity(), X)[:2] for each in (model, twin))
        same(got, want)
        if not with_state:
            model.load_state_dict(twin.state_dict())
    same(model.state_dict(), twin.state_dict())


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_pytorchs_sync_conversion(options):
    model = nn.Sequential(trained(bt.BatchNorm2d(4, **options)))
    twin = copy.deepcopy(model)
    if model[0].affine:  # It has tensors by which it is known without a parent.
        assert_alike(
            nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(twin[0])), copy.deepcopy(twin[0])
        )
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model, process_group="a group")
    assert (type(model[0]), model[0].process_group) == (bt.SyncBatchNorm, "a group")
    assert_alike(model, twin)


def test_a_layer_without_options_becomes_pytorchs():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(bt.BatchNorm2d(4)))
    assert type(model[0]) is nn.SyncBatchNorm
    model = nn.Sequential(bt.BatchNorm2d(4, activation="relu"))
    model[0] = nn.BatchNorm2d(4)
    assert type(model[0]) is nn.BatchNorm2d


@pytest.mark.parametrize("options", OPTIONS[:-1], ids=str)
@pytest.mark.parametrize("in_its_place", [True, False])
def test_a_frozen_module_on_its_statistics_is_refused(options, in_its_place):
    layer, mine = bt.BatchNorm2d(4, **options), DetrFrozenBatchNorm2d(4)
    model = nn.Sequential(layer) if in_its_place else nn.Sequential()
    mine.running_mean = layer.running_mean
    with pytest.raises(bnorm.Error, match=r"configure\(model, frozen=True\)"):
        model.add_module("0", mine)
    assert list(model) == [layer] * in_its_place


def test_a_layer_without_options_is_replaced_by_what_is_assigned():
    model, mine = nn.Sequential(bt.BatchNorm2d(4)), DetrFrozenBatchNorm2d(4)
    mine.running_mean = model[0].running_mean
    model[0] = mine
    assert model[0] is mine


def test_a_class_that_cannot_have_the_option_is_refused():
    model, new = nn.Sequential(bt.BatchNorm2d(4, activation="relu")), NormAct(4)
    new.running_mean = model[0].running_mean
    with pytest.raises(bnorm.Error, match="would drop the activation"):
        model[0] = new
    assert model[0].activation == "relu"


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_revert(options):
    twin = nn.Sequential(trained(bt.BatchNorm2d(4, **options)))
    model = pickle.loads(pickle.dumps(bt.revert(copy.deepcopy(twin))))
    assert isinstance(model[0], nn.BatchNorm2d)
    assert not bt.report(model)[0].converted
    if "fix_gamma" in options:
        assert not model[0].weight.requires_grad
        nn.init.ones_(twin[0].weight)
    with bnorm.config(disable=["native", "onednn", "reference"]):
        copy.deepcopy(model)(X)
    assert_alike(model, copy.deepcopy(twin), with_state="convention" not in options)
    assert_alike(bt.convert(bt.revert(copy.deepcopy(twin))), twin, with_state=False)


def test_no_tool_takes_a_reverted_layer_for_pytorchs():
    layer = trained(bt.BatchNorm2d(4, activation="relu"))
    model = bt.revert(nn.Sequential(nn.Conv2d(4, 4, 1), layer)).eval()
    same(fx.symbolic_trace(model)(X), model(X))
    for tool in (
        lambda: quantization.fuse_modules(model, ["0", "1"]),
        lambda: torchscript.script(model),
    ):
        with pytest.raises(bnorm.Error, match="would drop the activation"):
            tool()


def test_a_synchronized_subclass_stays_so():
    layer = bt.revert(bt.fuse(bt.SyncBatchNorm.convert_sync_batchnorm(NormAct(4))))
    assert (layer._bnorm_options.synchronizes, layer._bnorm_record) == (True, None)


@pytest.fixture
def one_process():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_an_fsdp_unit(one_process):
    stock = trained(nn.BatchNorm2d(4))
    layer = fully_shard(bt.convert(copy.deepcopy(stock)), mesh=one_process)
    for change, kind in (bt.revert, nn.BatchNorm2d), (bt.fuse, bt.BatchNorm2d):
        assert type(change(layer)).__bases__ == (FSDPModule, kind)
        same(layer(X), stock(X))
    with pytest.raises(bnorm.Error, match="sharded"):
        bt.fold(nn.Sequential(nn.Conv2d(4, 4, 1), layer).eval(), X)


@pytest.mark.recent_torch
def test_recalibrating_distributed_tensors(one_process):
    from torch.distributed.tensor import distribute_module, distribute_tensor

    layer = distribute_module(nn.BatchNorm2d(4), one_process)
    bt.recalibrate(layer, [distribute_tensor(X, one_process)])
    same(layer.running_var.full_tensor(), X.var((0, 2, 3)))


def frozen_subclass():
    (layer := bt.fuse(NormAct(4))).frozen = True
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda: bt.BatchNorm2d(4, frozen=True),
        lambda: bt.revert(bt.BatchNorm2d(4, frozen=True)),
        lambda: bt.revert(frozen_subclass()),
    ],
)
def test_frozen_statistics_survive_a_reset(make):
    layer, fresh = trained(make()), nn.BatchNorm2d(4).state_dict()
    want = layer.eval()(X)
    torch.optim.swa_utils.update_bn([X], layer)
    layer.running_mean, layer.running_var = torch.zeros(4), torch.ones(4)
    same(layer.train()(X), want)
    layer.running_mean, layer.running_var = torch.zeros(4), torch.full((4,), 2.0)
    same((layer.running_mean, layer.running_var), (torch.zeros(4), torch.full((4,), 2.0)))
    layer.load_state_dict(fresh, assign=True)
    same(layer.state_dict(), fresh)


@pytest.mark.parametrize(("name", "value"), [("frozen", True), ("ghost", 2), ("renorm", (2, 1))])
@pytest.mark.parametrize("way", ["eager", "compiled", "pickled"])
def test_an_option_on_a_subclass(name, value, way):
    layer = trained(bt.fuse(NormAct(4)))
    twin = bt.BatchNorm2d(4, activation="relu", **{name: value})
    twin.load_state_dict(layer.state_dict())
    setattr(layer, name, value)
    layer = pickle.loads(pickle.dumps(layer)) if way == "pickled" else layer
    call = torch.compile(layer, backend="eager") if way == "compiled" else layer
    same(step(call, layer, X), step(twin, twin, X))


class OwnMoments(nn.BatchNorm2d):
    def forward(self, x):
        self.running_mean.lerp_(mean := x.mean((0, 2, 3)), self.momentum)
        return x - mean[:, None, None]


def test_options_that_a_subclass_cannot_have():
    with pytest.raises(bnorm.Error, match="cannot take the option activation"):
        bt.fuse(NormAct(4)).activation = "silu"
    (layer := bt.fuse(OwnMoments(4))).ghost = 2
    with pytest.raises(bnorm.Error, match="cannot have ghost"):
        layer(X)
    assert not layer.running_mean.any()


@pytest.mark.parametrize(
    "options", [{"use_global_stats": True}, {"ghost": 2}, {"renorm": (2, 1)}], ids=str
)
def test_from_layer(options):
    layer = bnorm.BatchNorm(4, **options)
    module = bt.from_layer(layer, 4).train()
    np.testing.assert_allclose(module(X).detach(), layer(X.numpy(), True), atol=1e-5)
    np.testing.assert_allclose(module.running_mean, layer.running_mean, atol=1e-6)
