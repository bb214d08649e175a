import json

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from support import command
from writers import FOLDER, FOUR, torch_state

import bnorm
from bnorm.checkpoints.health import findings


@pytest.mark.parametrize(
    ("changes", "found"),
    [
        ({}, []),
        ({"running_mean": [np.nan, 0]}, ["error not_finite"]),
        ({"weight": [np.inf, 1]}, ["error not_finite"]),
        ({"running_var": [-1, 1]}, ["error negative_variance"]),
        ({"running_var": [-1e-6, 1]}, ["warning negative_variance"]),
        ({"running_mean": [0, 0], "running_var": [1, 1]}, ["warning never_updated"]),
        ({"running_var": [1e-12, 1]}, ["note small_variance"]),
        ({"running_var": [1e-12, 0]}, ["warning small_variance"]),
        ({"running_var": [0, 1], "weight": [0, 1]}, ["note small_variance", "note zero_weight"]),
        ({"weight": [0, 0]}, ["warning zero_weight"]),
        ({"running_var": [1e5, 1]}, ["warning beyond_float16"]),
        ({"fix_gamma": True, "weight": [np.nan, 1]}, ["warning hidden_gamma"]),
        ({"fix_gamma": True, "weight": [1, 1]}, []),
        ({"eps": 1e-3}, ["note eps_not_pytorchs"]),
        ({"eps": 16.0, "running_var": [0.09, 1]}, ["warning misplaced_eps"]),
        ({"eps": float(np.float32(1e-5))}, []),
        (
            {"eps": 1e-9, "running_var": [1e-8, 1]},
            ["warning beyond_float16", "note eps_below_cudnn", "note eps_not_pytorchs"],
        ),
    ],
)
def test_findings(changes, found):
    layer = bnorm.BatchNorm(2)
    layer.weight, layer.bias, layer.running_mean, layer.running_var = FOUR
    vars(layer).update({k: np.float32(v) if type(v) is list else v for k, v in changes.items()})
    assert [f"{each.level} {each.kind}" for each in findings(layer)] == found
    assert np.isfinite(layer(FOUR)).all() == all("error" not in each for each in found)


def test_worst_first_and_the_status(tmp_path):
    state = torch_state("good.") | torch_state("z\x1b[31m.")
    state["z\x1b[31m.running_var"][0] = np.nan
    safetensors.numpy.save_file(state, path := tmp_path / "m")
    rows = json.loads(command("check", path, "--json", "--eps", "1e-5", status=1).stdout)["layers"]
    assert [(row["health"], row["assumed"]) for row in rows] == [
        ("error", ["momentum"]),
        ("ok", ["momentum"]),
    ]
    text = command("check", path, status=1).stdout
    assert "error: z\\x1b[31m: running_var is not finite in 1 of 2 channels" in text
    assert "Assumed: eps=1e-05" in text
    assert command("check", tmp_path / "none", status=1).stderr.startswith("error: cannot read")


def test_a_hidden_gamma_is_no_failure():
    assert (
        "warning: bn_default: fix_gamma hides"
        in command("check", FOLDER / "mxnet-0000.params").stdout
    )


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("model", "count"), [("timm/resnet18.a1_in1k", 20), ("microsoft/resnet-50", 53)]
)
def test_pretrained_models_are_healthy(model, count):
    layers = bnorm.read(huggingface_hub.hf_hub_download(model, "model.safetensors"), eps=1e-5)
    assert len(layers) == count
    assert {each.level for layer in layers.values() for each in findings(layer)} <= {"note"}
