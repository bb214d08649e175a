"""A short use of each dependency. `make test-lowest` runs it on their lowest releases."""

import json
import shutil

import ml_dtypes
import msgpack
import numpy as np
import onnx
import pytest
import safetensors.numpy
import scipy.sparse
import torch
from support import DATA, command

import bnorm
import bnorm.torch as bt
from bnorm.host import progress

X = np.random.default_rng(0).standard_normal((8, 4, 6, 6), np.float32) + 2
WANT = (X - X.mean((0, 2, 3), keepdims=True)) / np.sqrt(X.var((0, 2, 3), keepdims=True) + 1e-5)


@pytest.mark.parametrize("backend", ["native", pytest.param("onednn", marks=pytest.mark.onednn)])
def test_the_kernels(backend):
    y, saved = bnorm.forward(X, activation="relu", backend=backend)
    np.testing.assert_allclose(y, WANT.clip(0), atol=1e-4)
    assert np.abs(bnorm.backward(y, saved).x.sum()) < 1e-2


def test_bfloat16_and_sparse_input():
    y, _ = bnorm.forward(X.astype(ml_dtypes.bfloat16), backend="native")
    np.testing.assert_allclose(y.astype(np.float32), WANT, atol=0.05)
    rows = X[:, :, 0, 0].clip(2) - 2
    got, want = (bnorm.forward(each)[0] for each in (scipy.sparse.csr_array(rows), rows))
    np.testing.assert_allclose(got, want, atol=1e-5)


def test_pytorch():
    model = torch.nn.Sequential(torch.nn.Conv2d(4, 4, 1), torch.nn.BatchNorm2d(4), torch.nn.ReLU())
    want, x = model(torch.tensor(X)), torch.tensor(X)
    with bt.no_update(bt.fuse(model)):
        got = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False)
    got.sum().backward()
    torch.testing.assert_close(got, want)
    assert model[1].num_batches_tracked == 1
    assert bt.report(bt.fold(bt.recalibrate(model, [x]).eval(), x)).folded == ("1",)
    torch.testing.assert_close(model(x), want, rtol=0.01, atol=0.01)


@pytest.mark.filterwarnings("ignore:.*assumed")
def test_the_readers(tmp_path):
    mean = np.float32([1, 2])
    safetensors.numpy.save_file({"a.running_mean": mean, "a.running_var": mean}, tmp_path / "a")
    array = msgpack.ExtType(1, msgpack.packb(((2,), "float32", mean.tobytes())))
    (tmp_path / "b").write_bytes(
        msgpack.packb({"a": dict.fromkeys(("mean", "var", "bias"), array)})
    )
    for name in "ab":
        assert bnorm.read(tmp_path / name)["a"].running_mean.tolist() == [1, 2]
    assert bnorm.read(DATA / "checkpoints" / "keras2.h5")
    model = onnx.load(shutil.copy(DATA / "mxnet_export.onnx", tmp_path))
    for tensor in model.graph.initializer:
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor), tensor.name)
        )
    onnx.save(model, tmp_path / "c.onnx", save_as_external_data=True, size_threshold=0)
    assert bnorm.read(tmp_path / "c.onnx").keys() == bnorm.read(DATA / "mxnet_export.onnx").keys()


def test_the_command(tmp_path, monkeypatch, capsys):
    assert "Missing argument" in command("explain", status=2).stderr
    assert "checkpoint's file or folder" in command("check", "--help", COLUMNS="120").stdout
    # A tuning in the shared cache would reach the other tests.
    tuned = command("tune", "8x4x6x6", "--json", BNORM_PREFER="", BNORM_CACHE_DIR=str(tmp_path))
    assert json.loads(tuned.stdout)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress.bar("counting", 1) as advance:
        advance()
    assert "counting" in capsys.readouterr().err
