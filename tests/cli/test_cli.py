import json
import pickle
import subprocess
import sys

import numpy as np
import onnx
import pytest
import scipy.sparse
from oracle import BF16
from support import FUZZED, command, damaged

import bnorm
from bnorm.cli import problems
from bnorm.definition.operands import Options


def as_json(*arguments, **variables):
    return json.loads(command(*arguments, "--json", **variables).stdout)


@pytest.mark.onednn
def test_info():
    facts = as_json("info", BNORM_NUM_THREADS="3", BNORM_DISABLE="onednn")
    assert (facts["versions"]["bnorm"], facts["threads"]) == (bnorm.__version__, 3)
    backends = {each["name"]: each for each in facts["backends"]}
    assert backends["native"]["available"]
    assert backends["onednn"]["reasons"] == ["switched off by BNORM_DISABLE"]
    assert all(
        word in command("info").stdout for word in ("numba", "Features", "Threads", "oneDNN 3")
    )


def test_explain_has_the_attributes_of_a_decision():
    decision = bnorm.explain((8, 16, 4, 4), True, True, layout="nhwc", eps=1e-3, op="infer")
    assert as_json(
        "explain", "8x16x4x4", "--layout", "nhwc", "--eps", "1e-3", "--op", "infer"
    ) == vars(decision)
    assert (
        "float64"
        in command("explain", "8x4", "--dtype", "f64", "--backend", "onednn", status=1).stdout
    )


def test_compare_a_shape():
    text = command("compare", "8x16x4x4", "--dtype", "bf16", "--layout", "nhwc").stdout
    assert all(
        words in text
        for words in (
            "bfloat16",
            "native",
            "8x16x4x4: native wins",
            "####",
            "plain copy",
            "sparse did not run",
        )
    )


@pytest.mark.onednn
def test_compare_shows_a_vendors_error_on_the_users_file(tmp_path, random):
    np.save(tmp_path / "x.npy", np.float32(random.standard_normal((16, 20, 20, 8)) + 1e6))
    result = as_json("compare", tmp_path / "x.npy", "--layout", "nhwc")
    rows = {row["backend"]: row for row in result["backends"]}
    assert "8 channels x 1" in result["problem"]
    assert rows["native"]["y_error"] < 1e-5 < 1e-2 < rows["onednn"]["y_error"]
    assert rows["native"]["of_copy"] == pytest.approx(
        result["copy_seconds"] / rows["native"]["seconds"]
    )


@pytest.mark.parametrize(
    ("values", "options"),
    [
        (np.eye(4, dtype=np.uint8), ["--dtype", "f32"]),
        (np.eye(4).astype(BF16), ["--dtype", "bf16"]),
        (np.asfortranarray(np.eye(4, 3, dtype=">f4")), ["--op", "infer"]),
        (np.float32([[1, np.nan], [2, 3], [4, 1]]), []),
    ],
)
@pytest.mark.one_in(2)
def test_files_as_people_save_them(tmp_path, values, options):
    np.save(tmp_path / "x.npy", values)
    assert as_json("compare", tmp_path / "x.npy", *options)["backends"][0]["y_error"] < 1e-2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.npy"], "neither a file nor a shape"),
        (["cut.npy"], "truncated"),
        (["header.npy"], "truncated"),
        (["objects.npy"], "pickled"),
        (["pickle.npy"], "not a .npy file"),
        (["integers.npy"], "--dtype f32"),
        (["100000x1000x1000x1000"], "GB of memory"),
        (["0x3"], "no values"),
        (["9" * 5000 + "x3"], "digits"),
        (["8x3", "--eps", "-1"], "eps is -1"),
        (["8x3", "--dtype", "f8"], "float32"),
        (["8x3", "--layout", "hwcn"], "nchw"),
        (["8"], "axis is 1"),
    ],
)
@pytest.mark.one_in(2)
def test_one_line_errors(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    np.save("integers.npy", np.ones((40, 40), int))
    np.save("objects.npy", np.array([{}, {}]))
    whole = (tmp_path / "integers.npy").read_bytes()
    for name, contents in (
        ("cut", whole[:-8]),
        ("header", whole[:30]),
        ("pickle", pickle.dumps([1])),
    ):
        (tmp_path / f"{name}.npy").write_bytes(contents)
    result = command("compare", *arguments, status=1)
    assert (result.stdout, result.stderr.count("\n")) == ("", 0)
    assert message in result.stderr


def test_compare_says_that_results_are_nan(tmp_path):
    np.save(tmp_path / "x.npy", np.float32([[1, np.nan], [2, 3], [4, 1]]))
    assert (
        "results are NaN in some values of y: 3 on native"
        in command("compare", tmp_path / "x.npy").stdout
    )


@pytest.mark.parametrize(
    "text", ["32 64 56 56", "(32, 64, 56, 56)", "torch.Size([32, 64, 56, 56])"]
)
def test_a_shape_as_people_write_it(text):
    assert problems.read(text, None, None, None).info.shape == (32, 64, 56, 56)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("count", FUZZED)
def test_a_damaged_npy_file(tmp_path, count):
    path, refused = tmp_path / "x.npy", 0
    np.save(path, np.ones((2, 3), np.float32))
    for contents in damaged(path.read_bytes(), count):
        path.write_bytes(contents)
        try:
            problems.read(str(path), None, None, None).call("forward", Options(), False, False)
        except bnorm.Error:
            refused += 1
    assert refused > count / 2


def test_a_misspelt_variable_is_one_line_too():
    assert command("info", status=1, BNORM_PREFER="x").stderr.startswith(
        "error: BNORM_PREFER names 'x'"
    )


@pytest.mark.parametrize("shape", ["1,024x16", "2,500x16", "1 024x16", "1,024", "(1,500, 16)"])
def test_a_separator_of_thousands_is_refused(shape):
    with pytest.raises(ValueError, match="ambiguous"):
        problems.read(shape, None, None, None)


@pytest.mark.parametrize("shape", ["8,128,100", "8 128 100", "(8, 128, 100)", "8x128 x 100"])
def test_other_separators(shape):
    assert problems.read(shape, None, None, None).info.shape == (8, 128, 100)


def test_the_version_and_a_misspelt_name():
    result = command("--version", BNORM_THREADS="2")
    assert result.stdout == f"bnorm {bnorm.__version__}"
    assert result.stderr.endswith("BNORM_THREADS. Did you mean BNORM_NUM_THREADS?")


def test_words_as_people_write_them():
    result = as_json(
        "explain", "8x4", "--dtype", "half", "--activation", "LeakyReLU", "--op", "train"
    )
    assert "float16" in result["problem"]
    assert "leaky_relu" in result["backward"]["problem"]
    assert problems.activation_named("None") is None


def test_a_sparse_matrix(tmp_path):
    scipy.sparse.save_npz(path := tmp_path / "x.npz", scipy.sparse.random(40, 6, 0.2, "csr"))
    assert as_json("explain", path)["backend"] == "sparse"
    assert [each["backend"] for each in as_json("tune", path)] == ["sparse"] * 2
    rows = {row["backend"]: row for row in as_json("compare", path, "--residual")["backends"]}
    assert rows["sparse"]["dx_error"] < 1e-12


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_sparse_matrix(tmp_path):
    matrix = {"format": b"csr", "shape": [2, 3], "data": [1.0], "indptr": [0, 1, 1]}
    np.savez(path := tmp_path / "x.npz", **matrix, indices=[99])
    with pytest.raises(bnorm.Error, match="damaged"):
        problems.read(str(path), None, None, None)
    np.savez(path, **matrix, indices=[2])
    outcomes = set()
    for contents in damaged(path.read_bytes(), 300):
        path.write_bytes(contents)
        try:
            outcomes.add(problems.read(str(path), None, None, None).info.shape)
        except bnorm.Error:
            outcomes.add(None)
    assert outcomes == {(2, 3), None}


@pytest.mark.onednn
def test_tuning_a_model_and_showing_its_nodes(tmp_path, own_cache):
    long = "/features/denseblock{}/denselayer12/norm1/BatchNormalization"
    vector = onnx.numpy_helper.from_array(np.ones(4, np.float32), "v")
    nodes = [
        onnx.helper.make_node("BatchNormalization", [x, *"vvvv"], [f"y{n}"], long.format(n))
        for n, x in enumerate("aab")
    ]
    inputs = [onnx.helper.make_tensor_value_info(x, 1, ["N", 4, n]) for n, x in enumerate("ab", 5)]
    graph = onnx.helper.make_graph(nodes, "g", inputs, [], [vector])
    onnx.save(onnx.helper.make_model(graph), path := tmp_path / "m.onnx")
    tuned = command("tune", path, **own_cache).stdout
    assert [line.partition(",")[0] for line in tuned.splitlines() if "wins" in line] == [
        "1x4x5",
        "1x4x6",
    ]
    shown = command("onnx", path, COLUMNS="80", **own_cache).stdout
    assert "fastest in a stored tuning" in shown
    assert all(long.format(n) in shown for n in range(3))
    assert (shown.count("x is on cpu"), max(map(len, shown.splitlines())) <= 80) == (1, True)


@pytest.mark.linux
def test_output_that_cannot_be_written_or_encoded(tmp_path):
    arrays = {f"\u5c42\x1b.running_{name}": np.ones(2) for name in ("mean", "var")}
    np.savez(path := tmp_path / "m.npz", **arrays)
    assert "\\u5c42\\x1b" in command("check", path, PYTHONIOENCODING="ascii").stdout
    with open("/dev/full", "w") as full:
        arguments = sys.executable, "-m", "bnorm", "check", path
        result = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (
        1,
        "error: cannot write the output: No space left on device\n",
    )
