import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.models.detr.modeling_detr import DetrFrozenBatchNorm2d
from twins import NormAct, same

import bnorm
import bnorm.torch as bt

X = torch.linspace(-2, 3, 4 * 3 * 2 * 2).cos().reshape(4, 3, 2, 2) * 3 + 1


def build():
    backbone = nn.Sequential(nn.BatchNorm2d(3), NormAct(3), DetrFrozenBatchNorm2d(3))
    model = nn.Sequential()
    model.backbone, model.head = backbone, nn.BatchNorm2d(3)
    return model


@pytest.mark.parametrize("order", ["alone", "fuse first", "fuse after"])
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_freezing_a_backbone(order, copied):
    model = bt.fuse(build()) if order == "fuse first" else build()
    assert bt.configure(model, "backbone.*", frozen=True) is model
    model = copied(bt.fuse(model) if order == "fuse after" else model).eval().train()
    stock = build()
    stock.backbone.eval()
    same(model(X), stock(X))
    same(model.state_dict(), stock.state_dict())
    bt.configure(model, frozen=False)
    same(model(X), stock.train()(X))
    same(model.state_dict(), stock.state_dict())


@pytest.mark.parametrize("kind", [nn.BatchNorm2d, NormAct, lambda n: nn.LazyBatchNorm2d()])
@pytest.mark.parametrize("name", ["ghost", "renorm", "momentum"])
def test_a_schedule_gives_what_bnorms_own_layer_does(kind, name):
    layer, own = kind(3), bt.BatchNorm2d(3, activation="relu" if kind is NormAct else None)
    values = {"ghost": [2, 3, None], "renorm": [(2, 1), (3, 5), None], "momentum": [0.5, 0.01, 1]}
    for step, value in enumerate(values[name]):
        bt.configure(layer, **{name: value})
        setattr(own, name, value)
        if step == 0 and nn.parameter.is_lazy(layer.weight):  # Its second call has another class.
            same(layer(X), own(X))
        same(layer(X), own(X))
    same(layer.state_dict(), own.state_dict())


def test_the_safe_rules_on_someone_elses_layers():
    model = bt.configure(build(), lambda name, layer: name != "head", skip_nonfinite=True)
    model(X * torch.inf)
    assert [bool(each.running_mean.isfinite().all()) for each in (*model.backbone, model.head)] == [
        *(True, True, True, False)
    ]


def test_momentum_alone_converts_nothing():
    model = bt.configure(build(), momentum=None, frozen=False)
    assert (type(model.head), model.head.momentum) == (nn.BatchNorm2d, None)
    assert not hasattr(model.head, "frozen")


def test_a_layer_in_two_places_has_both_names():
    model = nn.Sequential(layer := nn.BatchNorm2d(3), layer)
    assert bt.configure(model, "1", ghost=2)[0].ghost == 2


def tagged():
    (layer := nn.BatchNorm2d(3)).frozen = "mine"
    return layer


@pytest.mark.parametrize(
    ("last", "where", "options", "said"),
    [
        (None, None, {"frozn": True}, "no option 'frozn'"),
        (None, None, {"frozen": "yes"}, "use True or False"),
        (None, None, {"frozen": True, "momentum": 2}, "momentum is 2"),
        (None, None, {"frozen": True, "ghost": 0}, "ghost is 0"),
        (None, None, {"renorm": (0, 1)}, "renorm is"),
        (None, "0.backbone", {"frozen": True}, "matches no BatchNorm.*'0.backbone.0'"),
        (None, lambda name, layer: False, {"frozen": True}, "matches no BatchNorm"),
        (None, [0], {"frozen": True}, "where is of type list"),
        (None, "*.2", {"frozen": False}, "frozen by its own class"),
        (nn.BatchNorm2d(3, track_running_stats=False), None, {"frozen": True}, "no running"),
        (nn.SyncBatchNorm(3), None, {"momentum": 0.5, "ghost": 2}, "SyncBatchNorm has neither"),
        (tagged(), None, {"frozen": True}, "attribute of its own"),
    ],
)
def test_a_mistake_changes_nothing(last, where, options, said):
    model = nn.Sequential(build(), last or nn.Identity())
    before = repr(model), [type(module) for module in model.modules()]
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(bnorm.Error, match=said):
        bt.configure(model, where, **options)
    assert (repr(model), [type(module) for module in model.modules()]) == before
    assert_close(model.state_dict(), state)
