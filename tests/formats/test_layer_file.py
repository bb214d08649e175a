import copy
import pickle

import numpy as np
import pytest
from oracle import BF16
from support import DATA, noise

import bnorm


def test_a_file_or_a_pickle_holds_the_whole_layer(random, tmp_path):
    layer = bnorm.BatchNorm(
        (3, 2),
        "dl4j",
        eps=1e-2,
        momentum=None,
        activation=("leaky_relu", 0.2),
        center=False,
        dtype=BF16,
        gamma=1.5,
    )
    layer(noise(random, (8, 3, 2)), training=True)
    layer.save(tmp_path / "layer.npz")
    for other in (
        bnorm.BatchNorm.load(tmp_path / "layer.npz"),
        pickle.loads(pickle.dumps(layer)),
        copy.deepcopy(layer),
    ):
        assert other.weight.dtype == BF16
        np.testing.assert_equal(other.__getstate__(), layer.__getstate__())


def test_format_version_1_opens():
    layer = bnorm.BatchNorm.load(DATA / "layer-v1.npz")
    assert (layer.convention, layer.eps, layer.momentum, layer.axis) == ("keras", 1e-3, 0.75, -1)
    assert (layer.weight.tolist(), layer.weight.dtype, layer.bias.tolist()) == (
        [2, 2],
        "f4",
        [0.5, 0.5],
    )
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0.5, 1], [1, 1.75])


def test_files_that_are_not_layers(tmp_path):
    whole = (DATA / "layer-v1.npz").read_bytes()
    (tmp_path / "cut.npz").write_bytes(whole[:-40])
    np.savez(tmp_path / "other.npz", a=np.ones(3))
    np.savez(tmp_path / "pickled.npz", version=np.array({}, object))
    np.savez(tmp_path / "newer.npz", version=2)
    for name, message in (
        ("cut", "not a whole"),
        ("other", "version"),
        ("pickled", "allow_pickle"),
        ("newer", "upgrade"),
    ):
        with pytest.raises(bnorm.Error, match=message):
            bnorm.BatchNorm.load(tmp_path / f"{name}.npz")
