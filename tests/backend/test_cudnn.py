"""The cuDNN back end on its double, and the predictions that need no GPU."""

import gc
import json
import threading
from types import SimpleNamespace

import fake_cupy
import numpy as np
import pytest
from oracle import assert_matches, assert_y, oracle
from rigs import DoubleRig
from support import DATA, command, noise, python

import bnorm
from bnorm.dispatch import cache

RIG = DoubleRig("cudnn")
X = np.random.default_rng(0).standard_normal((4, 3, 5, 2), np.float32)


@pytest.mark.parametrize(
    ("shape", "layout", "axis", "expected"),
    [
        ((4, 3, 5, 2), "nchw", 1, (False, (4, 3, 10, 1), 1)),
        ((4, 3, 5, 2), "nhwc", 1, (True, (4, 3, 10, 1), 1)),
        ((4, 3, 5, 2), "nchw", (1, 2, 3), (False, (4, 30, 1, 1), 0)),
        ((20_000, 3), "nchw", 1, (False, (20_000, 3, 1, 1), 1)),
    ],
)
def test_layouts_and_modes(cudnn, random, shape, layout, axis, expected):
    double, x, dy = cudnn(), noise(random, shape, layout=layout), noise(random, shape)
    assert_matches(RIG.train(x, dy=dy, axis=axis), oracle(x, dy=dy, axis=axis))
    assert [(each.nhwc, each.dims, each.mode) for each in double.launches[-2:]] == [expected] * 2


def test_a_variance_far_below_eps_comes_back_whole(cudnn):
    x = X * np.float32(1e-6)
    np.testing.assert_allclose(RIG.train(x).var, oracle(x).var, rtol=1e-5)


@pytest.mark.parametrize(
    ("version", "eps", "given"),
    [
        (7300, 1e-5, 1e-5),
        (7300, float(np.float32(1e-5)), 1e-5),
        (7300, 1.1e-5, 1.1e-5),
        (7300, 9.99e-6, None),
        (7500, 1e-6, 1e-6),
        (8907, 1e-12, 1e-12),
        (92900, 1e-12, 1e-12),
    ],
)
def test_the_minimum_eps(cudnn, version, eps, given):
    double, x = cudnn(version), RIG.put(X)
    assert bnorm.cudnn_min_epsilon() == (1e-5 if version < 7500 else 0)
    y, saved = bnorm.forward(x, eps=eps)
    assert_y(RIG.get(y), oracle(X, eps=eps).y)
    if given:
        assert (saved.backend, double.launches[-1].eps) == ("cudnn", given)
    else:
        assert saved.backend == "triton"
        assert bnorm.explain(x, eps=eps).rejected["cudnn"] == [
            "eps is 9.99e-06; cuDNN 7.3.0 needs at least 1e-05"
        ]


def test_without_cudnn():
    code = """
        import bnorm, bnorm.backend.cudnn.api as api
        api._candidates = lambda: ["libcudnn.so.0"]
        print(bnorm.cudnn_min_epsilon(), bnorm.backends()[2].reasons)
    """
    result = python(code)
    assert result.stdout.startswith("""None ["cuDNN is not installed""")
    assert result.stderr == ""


def test_the_callers_device_and_stream_and_no_waiting(cudnn, monkeypatch):
    double = cudnn()
    bnorm.forward(RIG.put(X))  # the known-answer check, which does wait
    with fake_cupy.Device(1):
        x = RIG.put(X)
    monkeypatch.setattr(fake_cupy.state, "stream", 0xABCDEF012345)
    reads = fake_cupy.state.reads
    y, saved = bnorm.forward(x)
    dx = bnorm.backward(x, saved).x
    assert [(each.device, each.stream, each.x) for each in double.launches[-2:]] == [
        (1, 0xABCDEF012345, x.data.ptr)
    ] * 2
    assert (y.device.id, dx.device.id, saved.mean.device.id, fake_cupy.state.reads) == (
        1,
        1,
        1,
        reads,
    )
    with pytest.raises(ValueError, match="weight is on cuda:0; it must be on cuda:1"):
        bnorm.forward(x, RIG.put(np.ones(3)))


def test_other_gpu_arrays_are_read_where_they_lie(cudnn):
    double = cudnn()
    by_interface = SimpleNamespace(__cuda_array_interface__=X.__array_interface__)
    by_dlpack = type(
        "Array", (), {"__dlpack__": X.__dlpack__, "__dlpack_device__": lambda self: (2, 0)}
    )()
    for x in by_interface, by_dlpack:
        assert_y(RIG.get(bnorm.forward(x)[0]), oracle(X).y)
        assert double.launches[-1].x == X.ctypes.data


def test_objects_are_made_once_and_freed(cudnn):
    double = cudnn()
    RIG.train(X, dy=X)
    made = double.calls["CreateTensorDescriptor"]
    RIG.train(X, dy=X)
    thread = threading.Thread(target=RIG.train, args=(X,))
    thread.start()
    thread.join()
    assert (double.calls["CreateTensorDescriptor"], double.calls["Create"]) == (made, 2)
    cache.clear()
    gc.collect()
    assert len(double.objects) == 1  # this thread's handle


@pytest.mark.parametrize(("status", "kind"), [(4004, MemoryError), (5000, bnorm.Error)])
def test_a_failure_while_running_is_raised(cudnn, status, kind):
    double = cudnn()
    RIG.train(X)
    double.failure = status
    with pytest.raises(kind, match=str(status)):
        bnorm.forward(RIG.put(X))


def test_a_failure_at_first_use_falls_back(cudnn):
    cudnn().failure = 5000
    with pytest.warns(RuntimeWarning, match="will not use cudnn"):
        assert bnorm.forward(RIG.put(X))[1].backend == "triton"


def test_autotuning_on_a_device(cudnn, fresh):
    with bnorm.config(autotune=True):
        timings = bnorm.explain(RIG.put(X)).timings
    assert [(t.backend, t.rejected) for t in timings] == [("cudnn", None), ("triton", None)]


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ((32, 64, 56, 56), {}, None),
        ((32, 64, 56, 56), {"layout": "nhwc", "op": "infer", "dtype": "f16"}, None),
        ((65535, 8), {"op": "infer"}, None),
        ((65536, 8), {"op": "infer"}, "the batch is 65536; it takes up to 65535"),
        ((880801, 8, 2), {}, None),
        ((880802, 8, 2), {"layout": "nhwc"}, "the batch is 880802; it takes up to 880801"),
        ((2, 2**15, 2**15), {}, "x has 2147483648 values"),
        ((8, 4), {"dtype": "bf16"}, "dtype is bfloat16"),
        ((8, 4), {"activation": "relu"}, "activation is relu"),
        ((8, 4), {"residual": True}, "residual"),
        ((8, 4), {"op": "backward", "mean": True, "var": True}, "frozen"),
        ((8, 4), {"eps": 1e-6}, None),
        (
            (8, 4),
            {"eps": 1e-6, "cudnn_version": "7.3.0"},
            "eps is 1e-06; cuDNN 7.3.0 needs at least 1e-05",
        ),
    ],
)
def test_predictions(shape, options, reason):
    decision = bnorm.explain(shape, device="cuda", **options)
    assert (decision.prediction, decision.backend) == (True, "triton" if reason else "cudnn")
    assert reason is None or reason in decision.rejected["cudnn"][0]


def test_predictions_follow_the_switches():
    with bnorm.config(disable="cudnn:backward"):
        assert [
            bnorm.explain((8, 4), device="cuda", op=op).backend for op in ("forward", "backward")
        ] == ["cudnn", "triton"]
    with pytest.raises(ValueError, match=r"7\.3\.0"):
        bnorm.explain((8, 4), device="cuda", cudnn_version="seven")


def test_predictions_on_the_command_line():
    text = command(
        "explain", "8x4x2x2", "--device", "cuda", "--eps", "1e-6", "--cudnn-version", "7.3.0"
    ).stdout
    assert all(
        words in text for words in ("This is a prediction", "triton     runs", "at least 1e-05")
    )
    result = json.loads(
        command("onnx", DATA / "mxnet_export.onnx", "--device", "cuda", "--json").stdout
    )
    assert result["prediction"]
    assert [(node["eps"], node["backend"]) for node in result["nodes"]] == [
        (1e-6, "cudnn"),
        (1e-3, "cudnn"),
    ]
