"""What users stored with release 0.1.0 opens, and gives the results recorded then."""

import json
import pickle

import numpy as np
import pytest
import torch
from support import DATA

import bnorm.torch as bt

FOLDER = DATA / "released"
RESULTS = dict(np.load(FOLDER / "results.npz"))


def recorded(name):
    return {k.removeprefix(f"{name}/"): v for k, v in RESULTS.items() if k.startswith(f"{name}/")}


def assert_settings(owner, settings):
    assert {name: getattr(owner, name) for name in settings} == settings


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
    assert_results({name: value.detach() for name, value in got.items()}, want)


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return lambda name: torch.load(FOLDER / name, weights_only=False)


def test_a_pickled_layer():
    check_layer(pickle.loads((FOLDER / "layer.pkl").read_bytes()), recorded("layer.pkl"))


def test_pickled_onnx_layers():
    layers = pickle.loads((FOLDER / "onnx_layers.pkl").read_bytes())
    assert (list(layers), layers.unresolved) == (["bn1", "bn2"], {})
    for output, layer in layers.items():
        check_layer(layer, recorded(f"onnx_layers.pkl:{output}"))


@pytest.mark.parametrize("name", ["converted", "fused", "options", "sync", "reverted"])
def test_a_pickled_model(load, name):
    model, want = load(f"{name}.pt"), recorded(f"{name}.pt")
    for path, settings in json.loads(want["settings"].item()).items():
        assert_settings(model.get_submodule(path), settings)
    check_model(model, want)


@pytest.mark.parametrize("called", [False, True])
def test_a_fused_model_still_fuses(load, called):
    model, want = load("fused.pt"), recorded("fused.pt")
    if called:
        with torch.profiler.profile() as profile:
            model(torch.tensor(want["x"]))
        assert not {"aten::relu", "aten::hardtanh"} & {e.name for e in profile.events()}
    assert {e.name: e.fused for e in bt.report(model)} == json.loads(want["fused"].item())


def test_an_exported_program():
    check_model(torch.export.load(FOLDER / "fused.pt2").module(), recorded("fused.pt2"))
