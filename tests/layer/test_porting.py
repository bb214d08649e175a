"""A layer on its way between frameworks."""

import numpy as np
import pytest
import torch
from support import noise

import bnorm
import bnorm.torch

X = np.float32([[1], [3]])
STATE = {"gamma": [2], "beta": [0], "moving_mean": [0], "moving_var": [1]}


@pytest.mark.parametrize(("word", "y"), [("False", [2, 6]), ("0", [2, 6]), ("true", [1, 3])])
def test_mxnets_words_for_flags(word, y):
    layer = bnorm.BatchNorm(1, "mxnet", eps=0, fix_gamma=word, use_global_stats=word)
    layer.load_state_dict(STATE)
    assert (layer(X).ravel().tolist(), layer.use_global_stats) == (y, word == "true")
    assert bnorm.torch.BatchNorm1d(1, fix_gamma=word).fix_gamma is (word == "true")
    with pytest.raises(ValueError, match="use True or False"):
        bnorm.BatchNorm(1, fix_gamma="no thanks")


@pytest.mark.parametrize("absent", ["scale", "center"])
def test_what_is_switched_off_is_written_where_it_must_be(absent):
    layer = bnorm.BatchNorm(1, "keras", gamma=2, beta=5, **{absent: False})
    module = torch.nn.BatchNorm1d(1, eps=layer.eps).eval()
    state = layer.to_convention("torch").state_dict()
    module.load_state_dict({name: torch.tensor(values) for name, values in state.items()})
    np.testing.assert_allclose(module(torch.tensor(X)).detach(), layer(X), rtol=1e-6)
    assert len(layer.to_convention("gluon").state_dict()) == 4
    assert len(layer.to_convention("flax").state_dict()) == 3


@pytest.mark.parametrize(("absent", "y"), [("scale", [6, 8]), ("center", [7, 11])])
def test_gluon_stores_what_is_switched_off(absent, y):
    layer = bnorm.BatchNorm(1, "gluon", eps=0, **{absent: False})
    layer.load_state_dict({"gamma": [2], "beta": [5], "running_mean": [0], "running_var": [1]})
    assert layer(X).ravel().tolist() == y


def test_keras_2s_names():
    layer = bnorm.BatchNorm(1, "keras", eps=0)
    state = {f"bn/{name.replace('var', 'variance')}:0": value for name, value in STATE.items()}
    layer.load_state_dict(state, "bn/")
    assert layer(X).ravel().tolist() == [2, 6]


@pytest.mark.parametrize(
    ("channels", "options", "trains"),
    [
        (3, {}, [True, True]),
        (3, {"fix_gamma": True, "activation": ("leaky_relu", 0.3)}, [False, True]),
        (3, {"center": False, "activation": "relu6", "dtype": "float64"}, [True, False]),
        (3, {"scale": False, "center": False}, []),
        ((3, 4), {"lock_gamma_beta": True, "activation": "silu"}, [False, False]),
    ],
)
def test_from_layer(random, channels, options, trains):
    layer = bnorm.BatchNorm(channels, "gluon", eps=0.1, momentum=0.75, gamma=2, beta=1, **options)
    x = noise(random, (5, 3, 4, 2), options.get("dtype", np.float32))
    layer(x + 1, training=True)
    module = bnorm.torch.from_layer(layer, 4)
    assert all(type(each).__module__.startswith("torch.nn") for each in module.modules())
    assert [each.requires_grad for each in module.parameters()] == trains
    for training in False, True:
        got = module.train(training)(torch.tensor(x)).detach()
        np.testing.assert_allclose(got, layer(x, training), atol=1e-5)
    np.testing.assert_allclose(next(module.buffers()), layer.running_mean.ravel(), atol=1e-6)
    with pytest.raises(ValueError, match="rank is 1"):
        bnorm.torch.from_layer(layer, 1)
