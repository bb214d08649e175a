"""Tensors whose memory is not what their shape says, and tensors that change before backward."""

import numpy as np
import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import bnorm
import bnorm.torch as bt

VIEWS = {
    "whole": lambda room, shape: room[: np.prod(shape)].view(shape),
    "at an offset": lambda room, shape: room[-np.prod(shape) :].view(shape),
    "with gaps": lambda room, shape: room[: 2 * np.prod(shape) : 2].view(shape),
    "broadcast": lambda room, shape: room[-1:].expand(shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("left", [0, 8])
@pytest.mark.parametrize("name", ["x", "weight", "mean", "residual", "out", "dy"])
def test_a_storage_that_was_freed_or_has_shrunk(view, left, name):
    def call():
        given = dict(arguments)
        dy = given.pop("dy")
        bnorm.backward(dy, bnorm.forward(**given)[1])

    shapes = dict.fromkeys(["x", "residual", "dy"], (4, 3)) | dict.fromkeys(
        ["weight", "mean", "var"], (3,)
    )
    arguments, room = {key: torch.ones(shape) for key, shape in shapes.items()}, torch.ones(1000)
    view = "at an offset" if (view, name) == ("broadcast", "out") else view
    arguments[name] = VIEWS[view](room, shapes.get(name, (4, 3)))
    call()  # its plan must not let the next call through
    room.untyped_storage().resize_(left)
    with pytest.raises(bnorm.Error, match=f"{name} has no memory"):
        call()


@pytest.mark.parametrize("name", ["running_mean", "running_var", "num_batches_tracked"])
@pytest.mark.parametrize("skip_nonfinite", [False, True])
def test_a_buffer_without_memory(name, skip_nonfinite):
    module = bt.BatchNorm1d(3, skip_nonfinite=skip_nonfinite)
    room = torch.stack([getattr(module, name)] * 2)
    setattr(module, name, room[1])
    room.untyped_storage().resize_(0)
    with pytest.raises(bnorm.Error, match="no memory"):
        module(torch.randn(4, 3))


def test_a_wrapper_subclass():
    bnorm.forward(torch.ones(5, 3)[1:])
    with pytest.raises(bnorm.Error, match="no memory"):
        bnorm.forward(TwoTensor(torch.ones(5, 3), torch.ones(5, 3))[1:])


@pytest.mark.parametrize("training", [False, True])
def test_the_layers_input_changes_before_backward(training):
    layer, x = bnorm.BatchNorm(1), torch.tensor([[1.0], [2.0]])
    layer(x, training)
    assert layer.backward(torch.ones(2, 1)).weight.item() == pytest.approx(
        3 * (not training), abs=1e-4
    )
    x.mul_(10)
    with pytest.raises(bnorm.Error, match="changed in place"):
        layer.backward(torch.ones(2, 1))


def test_a_tensor_residual_beside_a_numpy_x():
    x, residual = np.float32([[1], [2]]), torch.ones(2, 1)
    saved = bnorm.forward(x, activation="relu", residual=residual)[1]
    residual.neg_()
    with pytest.raises(bnorm.Error, match="changed in place"):
        bnorm.backward(x, saved)
