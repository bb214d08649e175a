"""Back ends in processes that are limited, interrupted or short of memory."""

import ctypes
import sys

import numpy as np
import pytest
from oracle import assert_gradient, oracle
from rigs import Rig
from support import LAYOUTS, noise, python

import bnorm
from bnorm.backend import registry
from bnorm.backend.onednn import openmp
from bnorm.dispatch import tuning

STEP = """
import os, numpy as np, bnorm
from oracle import assert_matches, oracle
from rigs import Rig
from support import noise

def step(name):
    for layout in "nchw", "nhwc":
        x, dy = (noise(np.random.default_rng(n), (8, 32, 32, 32), layout=layout) for n in (0, 1))
        with bnorm.config(threads=2):
            assert_matches(Rig(name).train(x, dy=dy), oracle(x, dy=dy))
    print("right")
"""


@pytest.mark.parametrize(
    "variables",
    [{"OMP_THREAD_LIMIT": "1"}, {"OMP_DYNAMIC": "true"}, {"OMP_MAX_ACTIVE_LEVELS": "0"}],
    ids=str,
)
@pytest.mark.one_in(3)
@pytest.mark.linux
def test_under_any_thread_limit(variables):
    code = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])" + STEP
    assert python(code + "step('onednn'), step('native')", **variables).stdout == "right\nright"


def test_openmp_threads_with_small_stacks():
    assert python(STEP + "step('native')", OMP_STACKSIZE="32K").stdout == "right"


@pytest.mark.onednn
def test_the_known_answer_check_uses_threads(fresh, monkeypatch):
    onednn = registry.get("onednn")
    prepare = onednn.prepare

    def wrong_with_threads(problem, *rest):
        return prepare(problem._replace(eps=1.0) if problem.threads > 1 else problem, *rest)

    monkeypatch.setattr(onednn, "prepare", wrong_with_threads)
    with pytest.warns(RuntimeWarning, match="known-answer"), bnorm.config(prefer="onednn"):
        assert bnorm.explain((8, 4)).backend == "native"


@pytest.mark.linux
def test_on_windows_openmp_is_found_by_its_own_name(monkeypatch):
    gomp, asked = ctypes.CDLL("libgomp.so.1"), []
    kernel32 = {
        "GetModuleHandleW": lambda name: asked.append(name) or gomp._handle * ("vcomp" in name)
    }
    monkeypatch.setattr(ctypes, "windll", type("Dlls", (), {"kernel32": kernel32}), raising=False)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        runtimes = openmp.runtimes(object())
    assert (len(runtimes), openmp.granted(runtimes, 2), len(asked)) == (1, 2, 4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("where", ["x", "bias"])
@pytest.mark.onednn
def test_onednn_keeps_nan_through_relu(random, layout, frozen, where):
    x, dy, bias = (
        noise(random, (4, 16, 3, 3), layout=layout),
        noise(random, (4, 16, 3, 3)),
        np.ones(16),
    )
    (x[1, :, 2, 2] if where == "x" else bias)[5] = np.nan
    options = {"dy": dy, "activation": "relu"}
    options |= {"mean": np.zeros(16), "var": np.ones(16)} if frozen else {}
    got, want = Rig("onednn").train(x, None, bias, **options), oracle(x, None, bias, **options)
    assert np.isnan(want.y).any()
    np.testing.assert_allclose(got.y, want.y, atol=1e-5)
    assert_gradient(got.grads.bias, want.grads["bias"], x.dtype)


@pytest.mark.linux
@pytest.mark.sweep
def test_threads_with_small_stacks(tmp_path):
    code = """
        import threading, numpy as np, bnorm

        def call():
            x, ones = np.full((2, 40), 5.0), np.ones(40)
            try:
                print(bnorm.infer(x, mean=ones, var=ones, eps=0).mean())
            except bnorm.Error as error:
                print(str(error).partition(",")[0])

        for size in 32, 64, 128:
            threading.stack_size(size << 10)
            thread = threading.Thread(target=call)
            thread.start()
            thread.join()
    """
    assert python(code, BNORM_CACHE_DIR=str(tmp_path)).stdout.splitlines() == [
        "this thread has a stack of 32 kB",
        "this thread has a stack of 64 kB",
        "4.0",
    ]


@pytest.mark.linux
def test_where_executable_memory_is_denied():
    """By the kernel where it has `PR_SET_MDWE`, and else by the call that would find that out."""
    code = """
        import ctypes, numpy as np, bnorm, llvmlite.binding as llvm
        if ctypes.CDLL(None).prctl(65, 1, 0, 0, 0):
            llvm.check_jit_execution = lambda: open("/")
        y, saved = bnorm.forward(np.float32([[1], [3]]))
        print(saved.backend, y.round(2).tolist())
    """
    bnorm.forward(np.float32([[1], [3]]))  # so that the kernel is in the cache
    result = python(code, BNORM_DISABLE="onednn")
    assert result.stdout == "reference [[-1.0], [1.0]]"
    assert "will not use native" in result.stderr


@pytest.mark.sweep
def test_an_interrupt_while_numba_is_imported(tmp_path):
    code = """
        import signal, sys, numpy as np, bnorm

        class Interrupt:
            def find_spec(self, name, *rest):
                if name == "numba.core.cpu":
                    sys.meta_path.remove(self)
                    signal.raise_signal(signal.SIGINT)

        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        sys.meta_path.insert(0, Interrupt())
        for _ in range(2):
            try:
                print(bnorm.explain((4, 3), op="infer").backend)
            except KeyboardInterrupt:
                print("interrupted")
    """
    result = python(code, BNORM_CACHE_DIR=str(tmp_path))
    assert (result.stdout, result.stderr) == ("interrupted\nnative", "")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(2**63, 2), (0, 2**70), (2**58, 2), (1, 2**59), (1,) * 65])
def test_an_absurd_shape_costs_no_back_end(fresh, shape):
    try:
        decision = bnorm.explain(shape)
    except bnorm.Error:
        decision = None
    assert (decision is None) == (len(shape) > 64 or max(shape) > 2**59)
    assert bnorm.explain((8, 4)).backend == "native"


@pytest.mark.filterwarnings("error")
def test_a_failure_on_one_shape_is_that_shapes_alone(fresh, monkeypatch):
    native = registry.get("native")
    prepare = native.prepare
    monkeypatch.setattr(native, "prepare", lambda p, *rest: 1 / (p.outer - 7) and prepare(p, *rest))
    assert "division by zero" in bnorm.explain((7, 4)).rejected["native"][0]
    assert bnorm.explain((8, 4)).backend == "native"


@pytest.mark.linux
def test_autotuning_with_little_memory(own_cache):
    code = """
        import resource, numpy as np, bnorm
        x = np.random.default_rng(0).standard_normal((32, 64, 64, 64), "f4")
        want = bnorm.forward(x)[0][0].copy()
        bnorm.backends()
        most = int(open("/proc/self/statm").read().split()[0]) * 4096 + (96 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (most, most))
        with bnorm.config(autotune=True):
            y, saved = bnorm.forward(x)
        print(saved.backend, np.array_equal(y[0], want))
    """
    assert python(code, **own_cache).stdout == "native True"


def test_tuning_never_chooses_the_reference(fresh, monkeypatch):
    times = {"reference": 1.0, "native": 2.0, "onednn": 3.0}
    monkeypatch.setattr(
        tuning, "interleaved_medians", lambda sides, *_: {s: times[s[0]] for s in sides}
    )
    with bnorm.config(autotune=True):
        assert bnorm.explain((8, 4)).backend == "native"
