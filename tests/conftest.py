import gc
import importlib.util
import os
import sys
from pathlib import Path

# Set before bnorm is imported: the user's own settings and tunings must not reach the tests.
for name in [
    name for name in os.environ if name.startswith(("BNORM_", "MXNET_", "TRITON_INTERPRET"))
]:
    if name != "BNORM_ONEDNN_LIBRARY":
        del os.environ[name]
os.environ["BNORM_CACHE_DIR"] = str(Path(__file__).parents[1] / "build" / "test-cache")
# Test processes run side by side, and spinning threads would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import cudnn_double
import fake_cupy
import hypothesis
import numpy as np
import pytest
from selection import collect_ignore, pytest_collection_modifyitems  # noqa: F401

from bnorm.backend import triton
from bnorm.backend.cudnn import api as cudnn_api
from bnorm.dispatch import cache, health, store

hypothesis.settings.register_profile("bnorm", deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("bnorm")


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """As in a new process: no plans, no verdicts on back ends, and an empty store of tunings."""
    monkeypatch.setattr(health, "_known", {})
    monkeypatch.setattr(health, "_checked", set())
    monkeypatch.setattr(store, "_known", None)
    monkeypatch.setattr(store, "_warned", False)
    monkeypatch.setattr(store, "path", lambda: tmp_path / "tunings-v1.json")
    cache.clear()
    yield
    cache.clear()


@pytest.fixture
def own_cache(tmp_path):
    """Variables for a child process with tunings of its own, and the kernels compiled so far."""
    kernels = Path(os.environ["BNORM_CACHE_DIR"], "kernels")
    kernels.mkdir(parents=True, exist_ok=True)
    (tmp_path / "kernels").symlink_to(kernels)
    return {"BNORM_CACHE_DIR": str(tmp_path)}


@pytest.fixture
def rig(request):
    for name in request.param.fixtures:
        request.getfixturevalue(name)
    return request.param


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests that need a CUDA device")


def pytest_configure(config):
    # Triton decides on import whether its own library is interpreted, and PyTorch may import it.
    if config.getoption("gpu"):
        config.option.markexpr = config.option.markexpr.replace("not gpu", "gpu")
    elif importlib.util.find_spec("triton"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            importlib.import_module("bnorm.backend.triton.launch")
        patch_once_for_each_launch(importlib.import_module("triton.runtime.interpreter"))


def patch_once_for_each_launch(interpreter):
    """The interpreter patches Triton's language at each call of a helper, in 45% of its time."""
    patch, launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in done:
            return None
        done.add(function.__module__)
        return patch(function)

    def launch_anew(*arguments, **keywords):
        done.clear()
        return launch(*arguments, **keywords)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew


def pytest_runtest_setup(item):
    if bool(item.get_closest_marker("gpu")) != item.config.getoption("gpu"):
        pytest.fail("the tests that need a GPU run with --gpu, and the others without", False)


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Each full collection would otherwise go through all of PyTorch, for half a second."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


@pytest.fixture
def interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    # The known-answer check of each kernel is slow here, and `test_triton` has it.
    monkeypatch.setattr(triton.BACKEND, "self_test", lambda problem: None)
    cache.clear()
    yield
    cache.clear()


@pytest.fixture
def cudnn(interpreter, monkeypatch):
    """The double of cuDNN, with arrays that claim to be CuPy's. Call it to get another version."""
    monkeypatch.setitem(sys.modules, "cupy", fake_cupy)
    monkeypatch.setattr(health, "_checked", set())

    def install(version=92900):
        double = cudnn_double.Double(version)
        monkeypatch.setattr(cudnn_api, "load", lambda: cudnn_api.Binding(double))
        monkeypatch.setattr(health, "_known", {})
        health._checked.discard("cudnn")
        cache.clear()
        return double

    install()
    return install
