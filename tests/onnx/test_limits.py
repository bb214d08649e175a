"""Small files that ask for much, and files that are damaged."""

import tracemalloc

import numpy as np
import onnx
import pytest
from graphs import NAMES, X, bn, model, stored
from onnx import helper, numpy_helper
from support import DATA, FUZZED, command, damaged

import bnorm
from bnorm.cli import onnx as listing
from bnorm.onnx import Evaluator, constants, importer, layers, shapes


def scale_from(nodes, **values):
    """The last node gives the scale."""
    nodes[-1].output[0] = "scale"
    rest = {name: array for name, array in stored().items() if name != "scale"}
    return model([*nodes, bn()], values=rest | values)


def chain(operator, length, **attributes):
    return [
        helper.make_node(operator, [f"c{n}"] * 2, [f"c{n + 1}"], **attributes)
        for n in range(length)
    ]


@pytest.mark.parametrize("length", [30, 1500])
def test_each_constant_is_made_once(length, monkeypatch):
    calls, evaluate = [], constants.evaluate
    monkeypatch.setattr(constants, "evaluate", lambda *a: calls.append(a) or evaluate(*a))
    layer = layers(scale_from(chain("Max", length), c0=np.float32([1, 2, 3])))["y"]
    assert (layer.weight.tolist(), len(calls)) == ([1, 2, 3], length)


def doubling_functions(depth):
    opsets = [helper.make_opsetid("", 15), helper.make_opsetid("local", 1)]
    bodies = [[helper.make_node("Relu", ["a"], ["c"])]]
    for n in range(depth):
        bodies.append(
            [helper.make_node(f"f{n}", [a], [b], domain="local") for a, b in ("ab", "bc")]
        )
    functions = [
        helper.make_function("local", f"f{n}", "a", "c", b, opsets) for n, b in enumerate(bodies)
    ]
    call = helper.make_node(f"f{depth}", ["x"], ["z"], domain="local")
    return model([call, bn(x="z")], functions=functions)


HUGE = np.int64([225_000_000])
SPARSE = helper.make_sparse_tensor(
    *map(numpy_helper.from_array, (np.float32([1]), np.int64([0]))), HUGE
)


@pytest.mark.parametrize(
    "proto",
    [
        scale_from([helper.make_node("ConstantOfShape", ["n"], ["_"])], n=HUGE),
        scale_from([helper.make_node("Tile", ["c", "n"], ["_"])], c=np.float32([1]), n=HUGE),
        scale_from([helper.make_node("Constant", [], ["_"], sparse_value=SPARSE)]),
        scale_from(chain("Concat", 40, axis=0), c0=np.float32([1])),
        scale_from([helper.make_node("Neg", ["scale"], ["_"])]),
        doubling_functions(40),
    ],
    ids=["a shape", "tiles", "sparse", "doubling", "a cycle", "calls"],
)
def test_refused_without_allocating(proto):
    tracemalloc.start()
    with pytest.raises(bnorm.Error, match=r"limit|itself"):
        layers(proto)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6


def test_shape_inference_that_explodes_only_loses_the_shapes():
    nodes = [helper.make_node("Shape", ["x"], ["c0"]), *chain("Concat", 40, axis=0)]
    proto = model([*nodes, helper.make_node("Relu", ["x"], ["z"]), bn(x="z")])
    assert layers(proto)["y"](X).shape == X.shape


def with_element_type(code):
    proto = model([bn()])
    proto.graph.input[0].type.tensor_type.elem_type = code
    return proto


@pytest.mark.parametrize(
    ("proto", "message"),
    [
        (model([bn()], values=stored((2,))), "parameters of shape (2,)"),
        (with_element_type(99), "element type 99"),
        (model([bn(epsilon=[1.0, 2.0])]), "epsilon [1.0, 2.0]"),
        (model([bn()], values=dict.fromkeys(NAMES, np.int32([1, 2, 3]))), "not floats"),
    ],
    ids=["channels", "type", "epsilon", "integers"],
)
@pytest.mark.one_in(3)
def test_the_command_fails_with_a_message(tmp_path, proto, message):
    onnx.save(proto, tmp_path / "m.onnx")
    result = command("onnx", tmp_path / "m.onnx", status=1)
    assert (result.stderr.count("\n"), message in result.stderr) == (0, True)


def test_a_name_stays_text(tmp_path):
    onnx.save(model([bn(name="a\x1b[2J\x9b\u202e[red]")]), tmp_path / "m.onnx")
    assert r"a\x1b[2J\x9b\u202e[red]" in command("onnx", tmp_path / "m.onnx").stdout


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", FUZZED)
@pytest.mark.parametrize("source", ["constants", "functions", "exported"])
def test_any_damage_is_an_error_of_ours(tmp_path, monkeypatch, capsys, source, count):
    monkeypatch.setattr(shapes, "inferred", lambda model: model)  # a process each would take long
    whole = {
        "constants": scale_from(chain("Max", 2), c0=np.float32([1, 2, 3])),
        "functions": doubling_functions(2),
        "exported": onnx.load(DATA / "mxnet_export.onnx"),
    }[source].SerializeToString()
    path, refused = tmp_path / "m.onnx", 0
    for index, contents in enumerate(damaged(whole, count // 2)):
        path.write_bytes(contents)
        try:
            listing.onnx(str(path), json=index % 2 == 0)
            Evaluator(path)
        except bnorm.Error:
            refused += 1
    assert 0 < refused < count // 2
    assert capsys.readouterr().out.replace("\n", "").isprintable()
    assert importer.nodes(onnx.load_from_string(whole))
