import collections
import gc
import subprocess

import numpy as np
import pytest
import torch
from oracle import assert_matches, oracle
from rigs import Rig
from support import in_layout, noise, parameters, python

import bnorm
from bnorm.backend import registry
from bnorm.dispatch import cache

RIG = Rig("onednn")


@pytest.fixture
def calls(fresh, monkeypatch):
    """How often each of oneDNN's functions has been called."""
    bnorm.backends()
    counts, functions = collections.Counter(), registry.get("onednn")._dnnl._functions
    for name, function in functions.items():
        monkeypatch.setitem(
            functions, name, lambda *a, n=name, f=function: counts.update([n]) or f(*a)
        )
    return counts


def total(calls, word):
    return sum(count for name, count in calls.items() if word in name)


@pytest.mark.onednn
def test_objects_are_made_once_and_freed_with_the_plan(calls, random):
    x = noise(random, (8, 16, 4, 4))
    RIG.train(x, dy=x, activation="relu")
    made = total(calls, "create")
    for _ in range(5):
        RIG.train(x, dy=x, activation="relu")
    assert (total(calls, "create"), calls["primitive_create"], calls["primitive_execute"]) == (
        made,
        2,
        12,
    )
    cache.clear()
    gc.collect()
    assert total(calls, "destroy") == made


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.onednn
def test_backward_runs_there_too(random, layout, activation):
    x, dy = noise(random, (8, 32, 9, 9), layout=layout), noise(random, (8, 32, 9, 9), layout=layout)
    arguments = {"activation": activation, "dy": dy}
    weight, bias = parameters(random, 32)
    assert_matches(RIG.train(x, weight, bias, **arguments), oracle(x, weight, bias, **arguments))
    decision = bnorm.explain(x, op="backward", activation=activation, backend="onednn")
    assert decision.backend == "onednn"
    assert ("ncsp" in decision.kernel) == (layout == "nchw")


@pytest.mark.onednn
def test_pytorchs_thread_count_is_left_alone():
    before = torch.get_num_threads()
    with bnorm.config(threads=before + 3):
        bnorm.forward(torch.randn(8, 16), backend="onednn")
    assert torch.get_num_threads() == before


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("int v[8] = {2, 6, 3}; int *dnnl_version(void) { return v; }", "it is version 2.6.3"),
        (
            "int v[8] = {3, 1, 0, 0, 0, 0, 2}; int *dnnl_version(void) { return v; }",
            "dnnl_engine_create",
        ),
        ("garbage", "failed to load"),
        (None, "there is no library"),
    ],
)
def test_an_old_or_broken_library_is_declined(tmp_path, source, reason):
    path = tmp_path / "libdnnl.so"
    if source == "garbage":
        path.write_text(source)
    elif source:
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source, text=True, check=True
        )
    code = """
        import bnorm, numpy as np
        print([bnorm.forward(np.ones((n, 3), "f4"))[1].backend for n in (2, 3)])
        print(bnorm.explain((2, 3)).rejected["onednn"])
    """
    result = python(code, BNORM_ONEDNN_LIBRARY=str(path), BNORM_PREFER="onednn")
    assert result.stdout.startswith("['native', 'native']")
    assert reason in result.stdout
    assert result.stderr.count("RuntimeWarning: bnorm will not use onednn") == 1


@pytest.mark.onednn
def test_switched_off_it_is_never_loaded():
    code = """
        import bnorm
        bnorm.explain((2, 3)), bnorm.backends()
        print("libdnnl" in open("/proc/self/maps").read())
    """
    assert (python(code).stdout, python(code, BNORM_DISABLE="onednn").stdout) == ("True", "False")


@pytest.mark.onednn
def test_eps_below_float32_is_declined():
    assert "1e-60" in bnorm.explain(np.ones((2, 3), "f4"), eps=1e-60).rejected["onednn"][0]


HARD = {
    "an offset of 1e4": lambda x: x + 1e4,
    "an offset of 1e6": lambda x: x + 1e6,
    "an offset just inside its range": lambda x: x + 3.5,
    "two values": lambda x: np.where(x > 0.8, 0.7, 0.1),
    "a constant": lambda x: x * 0 + 1e7,
    "squares that overflow": lambda x: x * 1e30,
    "an outlier": lambda x: np.where(
        np.arange(len(x))[:, None, None] + np.arange(x.shape[2]), x, 1e6
    ),
}


@pytest.mark.parametrize("data", HARD)
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("shape", [(8, 5, 600), (64, 3, 4000)])
def test_unless_it_is_named_it_is_accurate(random, data, layout, shape):
    x = in_layout(np.float32(HARD[data](noise(random, shape))), layout)
    dy = noise(random, shape, layout=layout)
    want = oracle(x, dy=dy)
    with bnorm.config(disable="native"):
        y, saved = bnorm.forward(x)
        stored = bnorm.infer(x, mean=want.mean, var=want.var)
        dx = bnorm.backward(dy, saved).x
    for got in y, stored:
        assert (np.abs(got - want.y) <= 1e-4 * np.maximum(np.abs(want.y), 1)).all()
    assert np.linalg.norm(dx - want.grads["x"]) <= 1e-3 * np.linalg.norm(want.grads["x"])
