"""Each row of options, through each way of setting it."""

import copy
import inspect
import pickle
import sys

import numpy as np
import pytest
import torch
from torch import nn
from twins import NormAct, same, step

import bnorm
import bnorm.torch as bt
from bnorm.torch.options import OPTIONS

pytestmark = pytest.mark.filterwarnings("ignore:bnorm fused nothing")

X = torch.linspace(-2, 9, 4**4).sin().reshape(4, 4, 4, 4) * torch.arange(4.0).view(4, 1, 1, 1) + 2
_FLAG = [(True, True), (1, True), (np.True_, True), ("False", False)], ["no", 2, 0.5]
# Each has pairs of what is given and what is kept, and then bad values.
VALUES = {
    "activation": ([("relu", "relu"), (("leaky_relu", 0.2),) * 2], ["tanh", 3]),
    "axis": ([(-1, -1), (np.int64(2), 2)], [True, 1.0, (1, 2)]),
    "convention": ([(" Keras", "keras")], ["caffe", None]),
    "ghost": ([(2, 2)], [0, 2.5, "2"]),
    "renorm": ([((2, 1), (2.0, 1.0)), ([3, 5], (3.0, 5.0))], [(0, 1), 3]),
    **dict.fromkeys(("frozen", "fix_gamma", "skip_nonfinite", "update_once"), _FLAG),
}


def assigned(layer, name, value):
    setattr(layer, name, value)
    return layer


WAYS = [
    lambda name, value: bt.BatchNorm2d(4, 1e-5, 0.1, **{name: value}),
    lambda name, value: assigned(bt.BatchNorm2d(4), name, value),
    lambda name, value: assigned(bt.convert(nn.BatchNorm2d(4)), name, value),
    lambda name, value: bt.configure(bt.convert(nn.BatchNorm2d(4)), **{name: value}),
]


@pytest.mark.parametrize("name", OPTIONS)
def test_every_way_of_setting_an_option_is_alike(name):
    good, bad = VALUES[name]
    assert name in inspect.signature(bt.BatchNorm2d).parameters
    for value, kept in good:
        layers = [pickle.loads(pickle.dumps(way(name, value))) for way in WAYS]
        assert [getattr(layer, name) for layer in layers] == [kept] * len(WAYS)
        first, *others = (step(layer, layer, X) for layer in layers)
        same(others, [first] * len(others))
        assert (f"{name}={kept!r}" in repr(layers[-1])) == bool(kept)
    for value in bad:
        for way in WAYS:
            with pytest.raises(bnorm.Error, match=name):
                way(name, value)


@pytest.mark.parametrize("name", OPTIONS)
def test_a_patched_layer_has_the_options_that_its_row_says(name):
    ((value, kept), *_), _ = VALUES[name]
    layer = bt.fuse(NormAct(4))
    assert not hasattr(layer, name)
    if OPTIONS[name].works_when_patched:
        assert getattr(bt.revert(assigned(layer, name, value)), name) == kept
    else:
        with pytest.raises(bnorm.Error, match="its own forward"):
            setattr(layer, name, value)


@pytest.mark.parametrize(("name", "value"), [("ghost", 2), ("renorm", (2, 1))])
def test_a_synchronized_layer_refuses_at_once(name, value):
    with pytest.raises(bnorm.Error, match="SyncBatchNorm has neither"):
        bt.SyncBatchNorm(4, **{name: value})
    with pytest.raises(bnorm.Error, match="SyncBatchNorm has neither"):
        setattr(bt.SyncBatchNorm(4), name, value)


@pytest.mark.parametrize("kind", [nn.BatchNorm2d, NormAct])
@pytest.mark.parametrize("change", [bt.revert, nn.SyncBatchNorm.convert_sync_batchnorm])
def test_a_safe_rule_that_was_asked_for_is_kept(kind, change):
    model = change(bt.configure(nn.Sequential(kind(4)), skip_nonfinite=True))
    model(X * torch.inf)
    assert model[0].running_mean.isfinite().all()


@pytest.mark.parametrize("kind", [nn.BatchNorm2d, NormAct])
@pytest.mark.parametrize(
    "record",
    [torch.Tensor.detach, lambda y: [y], lambda y: y.numpy(force=True), lambda y: nn.Tanh()],
)
def test_what_a_hook_records_under_the_name_of_an_option(kind, record):
    stock, seen = nn.Sequential(kind(4), nn.ReLU()), []
    fused = bt.fuse(copy.deepcopy(stock))
    fused[0].register_forward_hook(
        lambda layer, _, y: seen.append(record(y)) or setattr(layer, "activation", seen[-1])
    )
    for _ in range(3):
        same(step(fused, fused, X), step(stock, stock, X))
        assert fused[0].activation is seen[-1]


@pytest.mark.parametrize("prepare", [lambda model: model, bt.fuse])
def test_an_option_does_not_reach_an_inner_layer(prepare):
    class Outer(nn.BatchNorm2d):
        def __init__(self):
            super().__init__(4)
            self.inner = nn.BatchNorm2d(4)

        def forward(self, x):
            return self.inner(x) + super().forward(x)

    stock = Outer()
    model = bt.configure(prepare(nn.Sequential(copy.deepcopy(stock))), "0", frozen=True)
    stock.training = False
    same(step(model[0], model[0], X), step(stock, stock, X))


def test_no_optimizer_moves_a_fixed_gamma():
    layer, stock = bt.BatchNorm2d(4, convention="mxnet"), nn.BatchNorm2d(4, eps=1e-3)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.1, weight_decay=0.1)
    for _ in range(3):
        layer(X).sin().sum().backward()
        optimizer.step()
    stock.load_state_dict(layer.state_dict())
    same(stock.eval()(X), layer.eval()(X))
    layer.fix_gamma = False
    layer(X).sin().sum().backward()
    assert layer.weight.grad.any()


@pytest.mark.parametrize(
    "more",
    [{"residual": X.cos()}, {"residual": X}, {"mask": X[:, 0] > 1}],
    ids=["residual", "x as the residual", "mask"],
)
def test_a_repeated_call_with_a_residual_or_a_mask_is_prepared(more):
    layer, twin, calls = (
        bt.BatchNorm2d(4, activation="relu"),
        bt.BatchNorm2d(4, activation="relu"),
        [],
    )
    layer(X, **more)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        y = layer(X, **more)
    finally:
        sys.setprofile(None)
    assert "normalize" not in calls
    assert len(calls) < 90
    with bnorm.config(prefer="reference"):
        same((y, layer.state_dict()), (twin(X, **more) * 0 + twin(X, **more), twin.state_dict()))


def test_a_call_that_is_given_a_tensor_twice_is_prepared_once_and_stands_for_no_other():
    x, vector = X.clone(), torch.rand(4) + 0.5

    def step(residual):
        y, saved = bnorm.forward(x, vector, vector, residual=residual)
        return y, bnorm.backward(x, saved).x

    step(x), step(x)
    misses = bnorm.cache_info().misses
    twice = step(x)
    assert bnorm.cache_info().misses == misses
    same(step(x.clone(memory_format=torch.channels_last)), twice)


def test_a_layer_from_a_newer_release_is_refused():
    state = bt.BatchNorm2d(4).__getstate__()
    state["_bnorm_options"]["version"] += 1
    with pytest.raises(bnorm.Error, match="newer bnorm"):
        bt.BatchNorm2d(4).__setstate__(state)
