import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from graphs import NAMES, RANDOM, X, bn, model, stored, value
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from oracle import assert_y, oracle
from support import DATA, command

import bnorm
from bnorm.onnx import Evaluator, layers

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"


def expected(x=X, values=None, training=False, **options):
    weight, bias, mean, var = (values or stored()).values()
    return oracle(x, weight, bias, **({} if training else {"mean": mean, "var": var}), **options)


def both_ways(proto, x=X):
    return layers(proto)["y"](x), Evaluator(proto).run(None, {"x": x})[0]


@pytest.mark.parametrize(
    ("opset", "attributes", "outputs", "training"),
    [
        *((opset, {"is_test": 1}, 1, False) for opset in (1, 6)),
        *((opset, {}, 1, True) for opset in (1, 6)),
        *(
            (opset, {"momentum": 0.5}, 1, False)
            for opset in (7, 9, 13, 14, 15, onnx.defs.onnx_opset_version())
        ),
        *((opset, {}, 5, True) for opset in (7, 9, 13)),
        *((opset, {"training_mode": 1}, 3, True) for opset in (14, 15)),
    ],
)
def test_each_opset_has_its_own_rule(opset, attributes, outputs, training):
    proto = model([bn(["y", "m", "v", "sm", "sv"][:outputs], **attributes)], opset)
    want = expected(training=training)
    assert layers(proto)["y"].training == training
    for y in both_ways(proto):
        assert_y(y, want.y)
    rest = [0.9 * stored()["mean"] + 0.1 * want.mean, 0.9 * stored()["var"] + 0.1 * want.var]
    rest += [want.mean, (want.var + 1e-5) ** -0.5]
    results = Evaluator(proto).run(None, {"x": X})[1:]
    np.testing.assert_allclose(results, rest[: outputs - 1], rtol=1e-5)


@pytest.mark.parametrize("opset", range(7, 29))
def test_inference_agrees_with_onnx_runtime(opset, monkeypatch):
    """Opset 28 is the last that ONNX Runtime 1.32 opens."""
    monkeypatch.setenv("ALLOW_RELEASED_ONNX_OPSET_ONLY", "0")
    proto = model([bn(epsilon=1e-2)], opset)
    (want,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": X})
    for y in both_ways(proto):
        np.testing.assert_allclose(y, want, rtol=1e-5, atol=1e-5)


@pytest.mark.sweep
def test_the_four_node_tests():
    with warnings.catch_warnings(action="ignore"):
        cases = [
            case for case in load_model_tests(kind="node") if case.name.startswith("test_batchnorm")
        ]
    assert len(cases) >= 4
    for case in cases:
        ((inputs, outputs),) = case.data_sets
        feeds = dict(zip((i.name for i in case.model.graph.input), inputs, strict=True))
        for got, want in zip(Evaluator(case.model).run(None, feeds), outputs, strict=True):
            assert got.dtype == want.dtype
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("path", sorted(LIGHT.glob("light_*.onnx")), ids=lambda path: path.stem)
@pytest.mark.one_in(3)
def test_light_networks_import_whole(path):
    nodes = [n for n in onnx.load(path).graph.node if n.op_type == "BatchNormalization"]
    assert list(layers(path)) == [node.output[0] for node in nodes]


@pytest.mark.parametrize("name", ["resnet50", "shufflenet", "inception_v2", "densenet121"])
@pytest.mark.sweep
def test_light_networks_run(name):
    proto = onnx.load(LIGHT / f"light_{name}.onnx")
    known = {tensor.name for tensor in proto.graph.initializer}
    (image,) = (i.name for i in proto.graph.input if i.name not in known)
    feeds = {image: RANDOM.random((1, 3, 224, 224), np.float32)}
    # Their weights are constants, so the classes come out equal whatever is done. Look inside.
    inner = list(layers(proto))[3]
    proto.graph.output.append(value(inner, shaped=False))
    del proto.graph.output[0]
    producer = next(i for i, node in enumerate(proto.graph.node) if inner in node.output)
    del proto.graph.node[producer + 1 :]
    (want,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)
    np.testing.assert_allclose(Evaluator(proto).run(None, feeds)[0], want, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "axis"), [((3,), 1), ((3, 2, 5), (1, 2, 3)), ((30,), (1, 2, 3)), ((3, 1, 1), 1)]
)
@pytest.mark.parametrize("spatial", [0, 1])
def test_the_parameters_shape_decides(shape, axis, spatial):
    for y in both_ways(model([bn(spatial=spatial)], 7, stored(shape))):
        assert_y(y, expected(values=stored(shape), axis=axis).y)


def test_mixed_types():
    x, values = (X * 500).astype(np.float16), stored() | {"var": np.float32([1e5, 2e5, 3e5])}
    for y in both_ways(model([bn()], values=values, x=x), x):
        assert y.dtype == np.float16
        assert_y(y, expected(x, values).y)


def test_rank_one():
    x = X.ravel()
    proto = model([bn()], values=stored((1,)), x=x)
    for y in both_ways(proto, x):
        assert_y(y, expected(x[:, None], stored((1,))).y[:, 0])
    layer = layers(proto)["y"]
    assert layer(x).shape == layer.backward(x).x.shape == x.shape


@pytest.mark.parametrize(
    ("attributes", "eps"), [({}, 1e-5), ({"epsilon": 1e-5}, 1e-5), ({"epsilon": 1e-6}, 1e-6)]
)
def test_each_node_keeps_its_eps(attributes, eps):
    assert layers(model([bn(**attributes)]))["y"].eps == eps


def test_mxnets_export_is_repaired():
    path, recorded = DATA / "mxnet_export.onnx", np.load(DATA / "mxnet_export.npz")
    feeds = {onnx.load(path).graph.input[0].name: recorded["x"]}
    assert np.abs(Evaluator(path).run(None, feeds)[0] - recorded["y"]).max() > 10
    np.testing.assert_allclose(
        Evaluator(path, fix_gamma=["bn2"]).run(None, feeds)[0], recorded["y"], atol=1e-5
    )
    assert [layer.fix_gamma for layer in layers(path, fix_gamma=["bn2"]).values()] == [False, True]
    with pytest.raises(ValueError, match="'bn3'; the BatchNormalization nodes are bn1, bn2"):
        layers(path, fix_gamma=["bn3"])


def test_parameters_from_constant_nodes():
    values = stored()
    nodes = [
        helper.make_node("Constant", [], ["scale"], value=numpy_helper.from_array(values["scale"])),
        helper.make_node("Constant", [], ["B"], value_floats=values["B"].tolist()),
        helper.make_node("Cast", ["wide"], ["mean"], to=TensorProto.FLOAT),
        helper.make_node("Identity", ["shared"], ["var"]),
        bn(),
    ]
    for y in both_ways(
        model(nodes, values={"wide": np.float64(values["mean"]), "shared": values["var"]})
    ):
        assert_y(y, expected().y)


def test_nodes_in_subgraphs():
    branches = {
        f"{side}_branch": helper.make_graph(
            [bn(["inner"], epsilon=eps)], side, [], [value("inner")]
        )
        for side, eps in (("then", 0.5), ("else", 0.25))
    }
    proto = model(
        [helper.make_node("If", ["flag"], ["y"], name="if", **branches)],
        13,
        inputs=[value("flag", np.array(True))],
    )
    assert {k: v.eps for k, v in layers(proto).items()} == {
        "inner": 0.25,
        "if/then_branch/inner": 0.5,
    }
    assert_y(Evaluator(proto).run(None, {"x": X, "flag": np.array(True)})[0], expected(eps=0.5).y)


def test_nodes_in_functions():
    node = bn(["out"], "in")
    node.attribute.append(helper.make_attribute_ref("epsilon", onnx.AttributeProto.FLOAT))
    node.attribute[0].ref_attr_name = "e"
    function = helper.make_function(
        "local", "Norm", ["in", *NAMES], ["out"], [node], [helper.make_opsetid("", 13)], ["e"]
    )
    calls = [
        helper.make_node("Norm", [a, *NAMES], [b], domain="local", e=e)
        for a, b, e in (("x", "t", 0.5), ("t", "y", 0.25))
    ]
    proto = model(calls, 13, functions=[function])
    found, want = layers(proto), expected(expected(eps=0.5).y, eps=0.25).y
    assert_y(found["y"](found["t"](X)), want)
    assert_y(Evaluator(proto).run(None, {"x": X})[0], want)


def test_run_time_parameters_are_reported():
    values = stored()
    scale = values.pop("scale")
    proto = model([bn()], values=values, inputs=[value("scale", scale)])
    with pytest.warns(RuntimeWarning, match="'y': its scale is known only at run time"):
        found = layers(proto)
    assert (found, list(found.unresolved)) == ({}, ["y"])
    assert_y(Evaluator(proto).run(None, {"x": X, "scale": scale})[0], expected().y)


@pytest.fixture
def external(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "m.onnx"
    onnx.save(model([bn()]), path, save_as_external_data=True, location="data", size_threshold=0)
    return path


def test_external_data(external):
    for y in both_ways(external):
        assert_y(y, expected().y)
    with pytest.raises(bnorm.Error, match="pass the model's path"):
        layers(onnx.load(external, load_external_data=False))
    data = external.with_name("data")
    data.write_bytes(data.read_bytes()[:-4])
    with pytest.raises(bnorm.Error, match="truncated"):
        layers(external)
    data.unlink()
    with pytest.raises(bnorm.Error, match="no such file"):
        Evaluator(external)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_stays_in_the_models_folder(external, tmp_path, way):
    outside = external.with_name("data").rename(tmp_path / "data")
    external.with_name("link").symlink_to(outside)
    proto = onnx.load(external, load_external_data=False)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = {
            "relative": "../data",
            "absolute": str(outside),
            "link": "link",
        }[way]
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(bnorm.Error, match="outside the model's folder"):
        layers(external)


def test_files_that_are_not_models(tmp_path):
    whole, path = model([bn()]).SerializeToString(), tmp_path / "m.onnx"
    for contents in (*(whole[:n] for n in range(len(whole))), b"PK\x03\x04 a zip file", b"{}"):
        path.write_bytes(contents)
        with pytest.raises(bnorm.Error, match="truncated, or is not an ONNX model"):
            layers(path)
    assert command("onnx", path, status=1).stderr.count("\n") == 0


def test_the_command(tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(
        model([bn(name="first")], values=stored() | {"var": np.float32([-1, np.nan, 1])}), path
    )
    (row,) = json.loads(command("onnx", path, "--json").stdout)["nodes"]
    assert (row["shape"], row["eps"], row["backend"]) == ([4, 3, 2, 5], 1e-5, "native")
    assert row["rejected"]["sparse"] == ["x is dense; it takes sparse input only"]
    text = command("onnx", path).stdout
    for words in (
        "first",
        "4x3x2x5",
        "inference",
        "negative in 1 of 3",
        "non-finite in 1 of 3",
        "not onednn",
    ):
        assert words in text
