import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import NAMES, X, bn, model, stored
from onnx import helper, numpy_helper
from support import DATA, command

import bnorm
from bnorm.onnx import Evaluator, layers, repair

EXPORT = DATA / "mxnet_export.onnx"


def run(proto, x=X):
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    return session.run(None, {session.get_inputs()[0].name: x})[0]


@pytest.mark.sweep
def test_the_command_mends_mxnets_export(tmp_path):
    source, recorded = shutil.copy(EXPORT, tmp_path), np.load(DATA / "mxnet_export.npz")
    (tmp_path / "link").symlink_to(source)
    for target, cause in (
        (tmp_path / "link", "part of the model"),
        (tmp_path / "a/b", "cannot write"),
    ):
        assert (
            cause
            in command("onnx", source, "--fix-gamma", "bn2", "--output", target, status=1).stderr
        )
    command("onnx", source, "--fix-gamma", "bn3", "--output", target := tmp_path / "new", status=1)
    assert not target.exists()
    command("onnx", source, "--fix-gamma", "bn2", "--output", target)
    np.testing.assert_allclose(run(onnx.load(target), recorded["x"]), recorded["y"], atol=1e-5)
    assert np.abs(run(onnx.load(source), recorded["x"]) - recorded["y"]).max() > 10
    assert (tmp_path / "link").read_bytes() == EXPORT.read_bytes()


def shared():
    return model([bn(["a"]), bn(["y"], "a")])


def computed():
    constant = helper.make_node(
        "Constant", [], ["scale"], value=numpy_helper.from_array(stored()["scale"])
    )
    return model([constant, bn(["a"]), bn(["y"], "a")], values=dict(list(stored().items())[1:]))


def in_a_function():
    body = helper.make_function(
        "local", "f", ["x", *NAMES], ["a"], [bn(["a"])], [helper.make_opsetid("", 15)]
    )
    call = helper.make_node("f", ["x", *NAMES], ["b"], domain="local")
    return model([call, bn(["y"], "b")], functions=[body])


@pytest.mark.parametrize("build", [shared, computed, in_a_function])
def test_other_users_of_a_scale_keep_it(build):
    original = build()
    before = original.SerializeToString()
    scale, bias, mean, var = (each[:, None, None] for each in stored().values())
    want = (((X - mean) / np.sqrt(var + 1e-5) + bias) - mean) / np.sqrt(var + 1e-5) * scale + bias
    np.testing.assert_allclose(run(repair(original, fix_gamma=["a"])), want, atol=1e-5)
    assert original.SerializeToString() == before


def test_spatial_0_beside_values_for_each_channel():
    proto = model([bn(spatial=0)], opset=8)
    np.testing.assert_allclose(run(repair(proto)), layers(proto)["y"](X), atol=1e-5)


@pytest.mark.parametrize("where", ["node", "opset"])
def test_the_default_domains_other_name(where):
    proto = model([bn()])
    (proto.graph.node if where == "node" else proto.opset_import)[0].domain = "ai.onnx"
    assert (Evaluator(proto).run(None, {"x": X})[0] == layers(model([bn()]))["y"](X)).all()


def test_hugging_faces_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/1"
    snapshot.mkdir(parents=True), blobs.mkdir()
    options = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
    onnx.save(model([bn()]), snapshot / "m.onnx", **options)
    for n, name in enumerate(["m.onnx", "m.data"]):
        (snapshot / name).rename(blobs / str(n))
        (snapshot / name).symlink_to(f"../../blobs/{n}")
    for read in layers, bnorm.read:
        assert (read(snapshot / "m.onnx")["y"].bias == stored()["B"]).all()
    failed = command("onnx", snapshot / "m.onnx", "--output", blobs / "1", status=1)
    assert "part of the model" in failed.stderr
