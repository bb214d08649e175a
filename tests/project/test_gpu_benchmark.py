"""What can be tried of `benchmarks/gpu.py` without a card."""

import importlib
import time
from types import SimpleNamespace

import pytest
from support import DATA, finish, python, start
from torch import nn

import bnorm.torch

SCRIPT = DATA.parents[1] / "benchmarks/gpu.py"


@pytest.mark.sweep
def test_without_a_card():
    for flags in ["--check"], []:
        result = finish(start(SCRIPT, *flags, CUDA_VISIBLE_DEVICES=""), status=1)
        assert result.stderr == "PyTorch finds no CUDA device"


@pytest.mark.sweep
def test_a_failing_case_or_side_does_not_hide_the_others(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    gpu = importlib.import_module("gpu")
    good = gpu.cases()[3] | {"device": "cpu", "shape": (4, 3, 5, 5)}
    cases = [good | {"dtype": "int9"}, good | {"sides": ["nobody", *good["sides"]]}]
    results = gpu.measured(cases, 2, time.monotonic() + 200)
    of_case, of_side = gpu.failures(results)
    assert "int9" in of_case
    assert "nobody" in of_side
    assert results[1].keys() >= {"seconds", "host_seconds", "of_copy"}
    assert "| BN + add + ReLU 4x3x5x5 NCHW float16 | 0." in gpu.table(results)
    assert gpu.measured([good], 2, 0)[0]["error"] == "time ran out"


def test_a_model_whose_batch_norms_give_zeros_is_caught(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    gpu, cases = map(importlib.import_module, ("gpu", "gpu_cases"))

    class Small(nn.Sequential):
        def forward(self, x):
            return SimpleNamespace(logits=super().forward(x))

    def zeroed(model, recompute):
        model[1].register_forward_hook(lambda module, args, z: 0 * z)
        return model

    layers = nn.Conv2d(3, 4, 32), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(4, 1000)
    monkeypatch.setitem(cases.networks.LARGE, "ResNet-50", lambda: (Small(*layers), []))
    case = next(each for each in gpu.cases(is_small=True) if "model" in each)
    case |= {"device": "cpu", "dtype": "float32", "sides": ["recompute"]}
    assert cases.measure(case, 1)["errors"] == {}
    monkeypatch.setattr(bnorm.torch, "fuse", zeroed)
    assert "differs from stock" in cases.measure(case, 1)["errors"]["recompute"]


def test_the_cache_folder_needs_no_platformdirs(tmp_path):
    code = """
        import sys
        sys.modules["platformdirs"] = None
        import bnorm
        print(bnorm.settings.cache_dir())
    """
    home = dict.fromkeys(("HOME", "USERPROFILE"), str(tmp_path))
    assert python(code, BNORM_CACHE_DIR="", **home).stdout == str(tmp_path / ".cache" / "bnorm")
