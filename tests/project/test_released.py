"""What users stored with an earlier release opens, and gives the results recorded then."""

import importlib
import json
import pickle

import numpy as np
import pytest
import torch
from support import DATA
from twins import kept_bytes

import bnorm
import bnorm.torch as bt

FOLDER = DATA / "released"
RESULTS = {
    prefix + name: array
    for prefix in ("", *(f"{path.parent.name}/" for path in FOLDER.glob("*/results.npz")))
    for name, array in np.load(FOLDER / prefix / "results.npz").items()
}


def stored(pattern, suffix=""):
    """The files of this kind in the folder of each release."""
    paths = sorted(FOLDER.glob(f"*/{pattern}"))
    return [path.relative_to(FOLDER).as_posix().removesuffix(suffix) for path in paths]


FUSED = ["fused", *(f"baee038/{n}" for n in ("fused", "recomputing", "subclasses", "synchronized"))]
MODELS = ["converted", "options", "sync", "reverted", "fused", *stored("*.pt", suffix=".pt")]


def recorded(name):
    return {k.removeprefix(f"{name}/"): v for k, v in RESULTS.items() if k.startswith(f"{name}/")}


def assert_settings(owner, settings):
    assert json.loads(json.dumps({name: getattr(owner, name) for name in settings})) == settings


def assert_results(got, want):
    numbers = {name: array for name, array in want.items() if array.dtype.kind != "U"}
    assert numbers.keys() - {"x", "dy"} <= got.keys()
    for name in numbers.keys() - {"x", "dy"}:
        np.testing.assert_allclose(got[name], numbers[name], rtol=1e-4, atol=1e-4, err_msg=name)


def check_layer(layer, want):
    assert_settings(layer, json.loads(want["settings"].item()))
    got = {"eval": layer(want["x"], False), "train": layer(want["x"], True)}
    got["dx"] = layer.backward(want["dy"]).x
    assert_results(got | {f"after/{k}": v for k, v in layer.state_dict().items()}, want)


def check_model(model, want):
    x = torch.tensor(want["x"], requires_grad=True)
    if "train" in want:
        got = {"eval": model.eval()(x), "train": (y := model.train()(x))}
    else:
        got = {"eval": (y := model(x))}
    y.backward(torch.tensor(want["dy"]))
    got |= {"dx": x.grad} | {f"after/{k}": v for k, v in model.named_buffers()}
    got |= {f"grad/{k}": v.grad for k, v in model.named_parameters() if v.grad is not None}
    fixed = (name for name, each in model.named_modules() if getattr(each, "fix_gamma", False))
    for name in fixed:  # A gradient of zeros was recorded, where there is now none.
        assert f"grad/{name}.weight" not in got
        got[f"grad/{name}.weight"] = torch.zeros(())
    assert_results({name: value.detach() for name, value in got.items()}, want)


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return lambda name: torch.load(FOLDER / name, weights_only=False)


@pytest.mark.parametrize("name", ["layer.pkl", *stored("layer.pkl")])
def test_a_pickled_layer(name):
    check_layer(pickle.loads((FOLDER / name).read_bytes()), recorded(name))


@pytest.mark.parametrize("name", stored("layer.npz"))
def test_a_layer_file(name):
    check_layer(bnorm.BatchNorm.load(FOLDER / name), recorded(name))


def test_a_layer_file_with_a_waiting_delta():
    name = "672f070/deferred.npz"
    layer, want = bnorm.BatchNorm.load(FOLDER / name), recorded(name)
    assert want.pop("counts_deferred")
    check_layer(layer, want)


def test_pickled_onnx_layers():
    layers = pickle.loads((FOLDER / "onnx_layers.pkl").read_bytes())
    assert (list(layers), layers.unresolved) == (["bn1", "bn2"], {})
    for output, layer in layers.items():
        check_layer(layer, recorded(f"onnx_layers.pkl:{output}"))


@pytest.mark.parametrize("name", MODELS)
def test_a_pickled_model(load, name):
    model, want = load(f"{name}.pt"), recorded(f"{name}.pt")
    for path, settings in json.loads(want["settings"].item()).items():
        assert_settings(model.get_submodule(path), settings)
    check_model(model, want)


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("called", [False, True])
def test_a_fused_model_still_fuses(load, name, called):
    model, want = load(f"{name}.pt"), recorded(f"{name}.pt")
    if called:
        model.train()(torch.tensor(want["x"]))
    fused = {entry.name: entry.fused for entry in bt.report(model) if entry.fused}
    then = json.loads(want["fused"].item())
    assert fused == {name: what for name, what in then.items() if not what.startswith("add")}


def test_a_recomputing_model_still_saves_memory(load):
    x = torch.randn(16, 3, 16, 16)
    plain, recomputing = (load(f"baee038/{name}.pt").train() for name in ("fused", "recomputing"))
    assert kept_bytes(recomputing, x) < 0.75 * kept_bytes(plain, x)


@pytest.mark.parametrize(
    ("name", "source"), [("folded", "small_net"), ("partly_folded", "listed_net")]
)
def test_a_folded_state(load, name, source):
    stored_then = load(f"672f070/{name}.state")
    model = bt.fold(importlib.import_module(source).build().eval(), stored_then["x"])
    model.load_state_dict(stored_then["state"])
    torch.testing.assert_close(model(stored_then["x"]), stored_then["y"], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", stored("guarded.pt"))
def test_a_folded_model_keeps_its_guards(load, name):
    model, want = load(name), recorded(name)
    x, folded = torch.tensor(want["x"]), bt.report(model).folded
    layer = next(each for each in model.modules() if isinstance(each, torch.nn.Conv2d))
    assert folded
    with pytest.raises(bnorm.Error, match=f"exclude={folded[0]!r}"):
        layer(x).relu()
    torch.testing.assert_close(bt.revert(model)(x), torch.tensor(want["eval"]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["fused.pt2", "baee038/varied.pt2"])
def test_an_exported_program(name):
    check_model(torch.export.load(FOLDER / name).module(), recorded(name))
