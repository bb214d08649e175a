"""`report`, the warnings and `compare`."""

import copy
import random as dice
import warnings

import pytest
import torch
from torch import nn
from twins import Block, fusions, network, same

import bnorm.torch as bt


def test_the_prediction_is_what_then_runs():
    model = bt.fuse(network())
    state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    predicted = bt.report(model)
    same((model.state_dict(), torch.get_rng_state()), state)
    model(torch.randn(2, 3, 8, 8))
    assert bt.report(model) == predicted
    assert ("prediction" in str(predicted), "prediction" in str(bt.report(model))) == (True, False)


def test_the_report_follows_the_last_call():
    model, x = bt.fuse(Block(4, 4)), torch.randn(2, 4, 3, 3)
    model(x)
    with model.bn1.register_forward_hook(lambda module, inputs, z: z * 2):
        model(x)
    assert bt.report(model)[0] == ("bn1", True, None, "its output goes to mul")
    model(x=x)
    assert fusions(model) == ["relu", None]


def test_one_warning_says_why_nothing_fused():
    model = bt.fuse(nn.Sequential(nn.BatchNorm1d(3), nn.Tanh()))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            model(torch.randn(4, 3))
            bt.fuse(network())(torch.randn(2, 3, 8, 8))
    assert ["its output goes to tanh" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize("change", [bt.convert, bt.fuse])
def test_one_warning_says_why_nothing_was_converted(change):
    with warnings.catch_warnings(record=True, action="always") as caught:
        change(nn.Linear(2, 2))(torch.ones(2))
    assert ["has no BatchNorm" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize("training", [True, False])
def test_compare_leaves_everything_as_it_was(training, capsys):
    model = nn.Sequential(
        *(m for _ in range(4) for m in (nn.BatchNorm2d(8), nn.SiLU())), nn.Dropout()
    )
    model, x = model.train(training), torch.randn(8, 8, 16, 16, requires_grad=True)
    nn.init.normal_(model[0].running_mean)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state(), dice.getstate()
    result = bt.compare(model, input=x)
    same((model.state_dict(), torch.get_rng_state()), before[:2])
    assert (dice.getstate(), x.grad, model[0].weight.grad) == (before[2], None, None)
    assert type(model[0]) is nn.BatchNorm2d
    assert 0 < result.error < 1e-4
    assert 0.3 < result.memory < (0.9 if training else 1.1)
    assert f"{result.speedup:.2f}x as fast" in str(result)
    assert "4 of 4 BatchNorms fused" in str(result)
