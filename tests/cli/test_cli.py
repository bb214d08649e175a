import json
import pickle

import numpy as np
import pytest
from oracle import BF16
from support import FUZZED, command, damaged

import bnorm
from bnorm.cli import problems
from bnorm.definition.operands import Options


def as_json(*arguments, **variables):
    return json.loads(command(*arguments, "--json", **variables).stdout)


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
        for words in ("bfloat16", "native", "y error", "plain copy", "sparse did not run")
    )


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
