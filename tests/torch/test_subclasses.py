"""Layers of other people's classes: with an activation, lazy, frozen, parametrized or tagged."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.nn.utils import parametrize
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d
from twins import NormAct, backward_operators, fusions, same, step

import bnorm.torch as bt


class ViaSuper(nn.BatchNorm2d):
    def forward(self, x, scale=2):
        return super().forward(x).relu() * scale


class ByType(nn.BatchNorm2d):
    def forward(self, x):
        return super(self.__class__, self).forward(x).relu()

    def train(self, mode=True):
        self.momentum = 0.5
        return super(type(self), self).train(mode)


class Frozen(nn.Module):
    """As torchvision's, with children as timm's has."""

    def __init__(self, channels, eps=1e-3):
        super().__init__()
        self.eps, self.doubles, self.drop, self.act = eps, False, nn.Identity(), nn.ReLU(True)
        for name in "weight", "bias", "running_mean", "running_var":
            self.register_buffer(name, torch.ones(channels))

    def forward(self, x):
        scale = (self.weight * (self.running_var + self.eps).rsqrt()).reshape(1, -1, 1, 1)
        x = (
            x * scale
            + self.bias.reshape(1, -1, 1, 1)
            - self.running_mean.reshape(1, -1, 1, 1) * scale
        )
        return self.act(self.drop(x * 2 if self.doubles else x))


class TwoWays(Frozen):
    """As detectron2's."""

    def forward(self, x):
        if x.requires_grad:
            return super().forward(x).to(x.dtype)
        values = self.running_mean, self.running_var, self.weight, self.bias
        return self.act(F.batch_norm(x, *values, eps=self.eps))


class Counting(Frozen):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


class Clipping(Frozen):
    def forward(self, x):
        return super().forward(x).clamp(max=1)


class Capped(Frozen):
    """No ordinary value shows its limit."""

    def forward(self, x):
        return super().forward(x.clamp(max=1e6))


class Stopping(Frozen):
    def forward(self, x):
        return super().forward(x.detach())


class Gaining(Frozen):
    def __init__(self, channels):
        super().__init__(channels)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return super().forward(x * self.gain)


class Scaling(Frozen):
    gain = 1.0

    def forward(self, x):
        return super().forward(x * self.gain)


def pair(layer):
    for tensor in (*layer.parameters(), *layer.buffers()):
        if tensor.is_floating_point():
            nn.init.uniform_(tensor, 0.5, 2)
    stock = nn.Sequential(nn.Conv2d(4, 4, 1), layer)
    stock.append(nn.ReLU()) if isinstance(layer, DetrFrozenBatchNorm2d) else None
    return stock, bt.fuse(copy.deepcopy(stock))


@pytest.mark.parametrize(
    "kind", [NormAct, ViaSuper, ByType, Frozen, TwoWays, DetrFrozenBatchNorm2d]
)
def test_they_keep_their_behaviour_and_fuse(kind):
    stock, fused = pair(kind(4))
    assert isinstance(fused[1], kind)
    assert repr(fused) == repr(stock)
    for model in pickle.loads(pickle.dumps(fused)), fused:
        twin = copy.deepcopy(stock)
        for training in True, True, False:
            x = torch.randn(5, 4, 3, 3)
            same(step(model.train(training), model, x), step(twin.train(training), twin, x))
            assert fusions(model) == ["relu"]
        assert backward_operators(model, x) == []
    same(torch.compile(fused, fullgraph=True, backend="eager")(x), twin(x))
    assert type(bt.revert(fused)[1]) is kind
    assert b"bnorm" not in pickle.dumps(fused)


@pytest.mark.parametrize("kind", [Counting, Clipping, Capped, Stopping])
def test_a_layer_that_only_looks_frozen_is_left_alone(kind):
    with pytest.warns(RuntimeWarning, match="converted nothing: its forward does something other"):
        _, fused = pair(kind(4))
    assert (type(fused[1]), bt.report(fused)[0].converted) == (kind, False)


def test_a_frozen_layer_with_a_parameter_is_left_alone():
    with pytest.warns(RuntimeWarning, match="a parameter or a buffer of its own, 'gain'"):
        assert type(bt.fuse(Gaining(4))) is Gaining


def test_a_frozen_layer_follows_a_change_to_its_class(monkeypatch):
    (stock, fused), x = pair(Scaling(4)), torch.randn(5, 4, 3, 3)
    for gain, fusion in (1.0, "relu"), (2.0, None):
        monkeypatch.setattr(Scaling, "gain", gain)
        same(step(fused, fused, x), step(stock, stock, x))
        assert fusions(fused) == [fusion]


def test_a_frozen_layer_follows_later_changes_and_types():
    models, x = pair(Frozen(4)), torch.randn(5, 4, 3, 3)
    for name, value in ("eps", 1e-3), ("eps", 0.5), ("act", nn.Tanh()), ("doubles", True):
        for model in models:
            setattr(model[1], name, value)
        same(*(model(x) for model in models))
        with torch.autocast("cpu", torch.bfloat16):
            same(*(model(x) for model in models))


@pytest.mark.parametrize("is_synchronized", [False, True])
def test_a_lazy_layer(is_synchronized):
    stock, fused = (nn.Sequential(nn.LazyBatchNorm2d(), nn.ReLU()) for _ in range(2))
    bt.fuse(bt.SyncBatchNorm.convert_sync_batchnorm(fused) if is_synchronized else fused)
    for x in torch.randn(2, 5, 4, 3, 3):
        same(step(fused, fused, x), step(stock, stock, x))
        assert fusions(fused) == ["relu"]
    assert isinstance(fused[0], bt.SyncBatchNorm if is_synchronized else bt.BatchNorm2d)


@pytest.mark.parametrize("first", ["fuse", "parametrize"])
def test_a_parametrized_layer(first):
    stock, fused = (nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()) for _ in range(2))
    for model in stock, bt.fuse(fused) if first == "fuse" else fused:
        parametrize.register_parametrization(model[0], "weight", nn.Softplus())
    x, other = torch.randn(5, 4, 3, 3), copy.deepcopy(bt.fuse(fused))
    same(step(fused, fused, x), step(stock, stock, x))
    assert fusions(fused) == ["relu"]
    assert type(bt.revert(fused)[0]).__bases__ == (nn.BatchNorm2d,)
    assert isinstance(other[0], bt.BatchNorm2d)
    same(fused(x), stock(x))


@pytest.mark.parametrize(
    ("name", "value"),
    [("frozen", True), ("axis", 0), ("activation", "relu"), ("activation", nn.Tanh())],
)
def test_the_users_own_tag_is_no_option(name, value):
    stock, layer, x = nn.BatchNorm2d(4), nn.BatchNorm2d(4), torch.randn(5, 4, 3, 3)
    setattr(layer, name, value)
    same(step(bt.convert(layer), layer, x), step(stock, stock, x))
    assert bt.report(layer)[0].converted
    assert getattr(layer, name) is getattr(bt.revert(layer), name) is value
    assert type(layer) is nn.BatchNorm2d


def test_a_detection_backbone_with_frozen_layers():
    config = hf.RTDetrResNetConfig(depths=[1, 1], hidden_sizes=[32, 64], embedding_size=16)
    stock = hf.RTDetrResNetBackbone(config)
    with torch.no_grad():
        hf.models.rt_detr.modeling_rt_detr.replace_batch_norm(stock)
    fused, x = bt.fuse(copy.deepcopy(stock)), torch.randn(2, 3, 32, 32)
    same(*(step(lambda x, m=m: m(x).feature_maps[0], m, x) for m in (fused, stock)))
    assert fusions(fused).count("relu") == 7
