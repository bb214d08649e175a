import copy
import json
import os
import pickle
import zipfile

import numpy as np
import pytest
from oracle import BF16
from support import DATA, FUZZED, damaged, noise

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
    np.savez(tmp_path / "newer.npz", version=4)
    for name, message in (
        ("cut", "not a whole"),
        ("other", "version"),
        ("pickled", "allow_pickle"),
        ("newer", "upgrade"),
    ):
        with pytest.raises(bnorm.Error, match=message):
            bnorm.BatchNorm.load(tmp_path / f"{name}.npz")


@pytest.mark.parametrize("count", FUZZED)
def test_a_damaged_file_is_an_error_or_the_same_layer(tmp_path, count):
    path, refused = tmp_path / "layer.npz", 0
    want = bnorm.BatchNorm.load(DATA / "layer-v1.npz").__getstate__()
    for contents in damaged((DATA / "layer-v1.npz").read_bytes(), count):
        path.write_bytes(contents)
        try:
            np.testing.assert_equal(bnorm.BatchNorm.load(path).__getstate__(), want)
        except bnorm.Error:
            refused += 1
    assert refused > count / 2


@pytest.mark.parametrize("value", [[], {}, "text", -1, 1e999, [[["deep"]]]], ids=str)
def test_options_of_another_type(tmp_path, value):
    stored, path = dict(np.load(DATA / "layer-v1.npz")), tmp_path / "layer.npz"
    options = json.loads(stored["options"].item())
    for name in None, *(options.keys() - ({"axis"} if value == -1 else set())):
        text = json.dumps(value if name is None else options | {name: value})
        np.savez(path, **stored | {"options": text})
        with pytest.raises(bnorm.Error, match="not a layer"):
            bnorm.BatchNorm.load(path)


def test_files_that_ask_for_much_memory(tmp_path):
    path = tmp_path / "layer.npz"
    np.savez_compressed(path, version=1, running_mean=np.zeros(34 << 20))
    with pytest.raises(bnorm.Error, match="expands to more than 256 MB"):
        bnorm.BatchNorm.load(path)
    with zipfile.ZipFile(path, "w") as archive, archive.open("version.npy", "w") as member:
        header = {"descr": "<f8", "fortran_order": False, "shape": (2**50,)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(bnorm.Error, match="more values than it holds"):
        bnorm.BatchNorm.load(path)


@pytest.mark.linux
def test_saving_follows_a_link_and_keeps_the_mode(tmp_path):
    target, other = tmp_path / "target.npz", tmp_path / "other.npz"
    bnorm.BatchNorm(20).save(target)
    target.chmod(0o640)
    other.symlink_to(target)
    bnorm.BatchNorm(5).save(other)
    assert (len(bnorm.BatchNorm.load(target).weight), target.stat().st_mode & 0o777) == (5, 0o640)
    assert other.samefile(target)
    assert len(list(tmp_path.iterdir())) == 2


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    bnorm.BatchNorm(2).save(tmp_path / "layer.npz")
    monkeypatch.setattr(os, "fsync", lambda file: os.close(-1))
    with pytest.raises(OSError, match="Bad file"):
        bnorm.BatchNorm(5).save(tmp_path / "layer.npz")
    assert [len(bnorm.BatchNorm.load(path).weight) for path in tmp_path.iterdir()] == [2]
