"""The cuDNN back end on its double, and the predictions that need no GPU."""

import contextvars
import gc
import json
import threading
from types import SimpleNamespace
from unittest import mock

import fake_cupy
import numpy as np
import pytest
import torch
from oracle import assert_matches, assert_y, oracle
from rigs import DoubleRig
from support import DATA, command, noise, python

import bnorm
from bnorm.arrays import Info
from bnorm.arrays.torch_tensors import TORCH
from bnorm.backend.cudnn import api
from bnorm.call import prepared
from bnorm.definition.operands import Inputs, Options
from bnorm.dispatch import cache, choice, health, store

RIG = DoubleRig("cudnn")


@pytest.fixture(autouse=True)
def preferred():
    with bnorm.config(prefer="cudnn"):
        yield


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
    double, x, dy = cudnn(), *(noise(random, shape, np.float64, each) for each in (layout, "nchw"))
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
        import bnorm
        from unittest import mock
        from cuda import pathfinder
        absent = pathfinder.DynamicLibNotFoundError()
        pathfinder.load_nvidia_dynamic_lib = mock.Mock(side_effect=absent)
        print(bnorm.cudnn_min_epsilon(), bnorm.backends()[3].reasons)
    """
    result = python(code)
    assert result.stdout.startswith("None ['cuDNN is not installed")
    assert result.stderr == ""


def test_the_callers_device_and_stream_and_no_waiting(cudnn, monkeypatch):
    double = cudnn()
    bnorm.forward(RIG.put(X))  # the known-answer check, which does wait
    with fake_cupy.Device(1):
        x = RIG.put(X)
    monkeypatch.setattr(fake_cupy.state, "stream", 0xABCDEF012345)
    reads = fake_cupy.state.reads
    y, saved = bnorm.forward(x)
    assert fake_cupy.state.reads == reads
    dx = bnorm.backward(x, saved).x
    assert [(each.device, each.stream, each.x) for each in double.launches[-2:]] == [
        (1, 0xABCDEF012345, x.data.ptr)
    ] * 2
    assert (y.device.id, dx.device.id, saved.mean.device.id) == (1, 1, 1)
    assert fake_cupy.state.reads == reads + 2  # CuPy counts no writes, so two samples of x.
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
    thread = threading.Thread(target=contextvars.copy_context().run, args=(RIG.train, X))
    thread.start()
    thread.join()
    assert (double.calls["CreateTensorDescriptor"], double.calls["Create"]) == (made, 1)
    cache.clear()
    gc.collect()
    assert len(double.objects) == 1  # the handle, which both threads took from the pool


def test_a_handle_serves_one_call_at_a_time(cudnn):
    binding = api.Binding(cudnn())
    with binding.handle("cuda:0", 0) as first, binding.handle("cuda:0", 0) as second:
        assert first.value != second.value
    with binding.handle("cuda:1", 0) as other, binding.handle("cuda:0", 0) as again:
        assert (other.value in (first.value, second.value), again.value) == (False, first.value)


def test_triton_goes_first_and_cudnn_takes_float64(cudnn):
    with bnorm.config(prefer=[]):
        ran = [bnorm.forward(RIG.put(X.astype(kind)))[1].backend for kind in ("f4", "f8")]
        assert ran == ["triton", "cudnn"]
        assert bnorm.explain((8, 4), device="cuda").backend == "triton"


def test_pytorchs_switch_holds_for_tensors(cudnn, monkeypatch):
    bnorm.forward(RIG.put(X))
    monkeypatch.setattr(TORCH, "is_capturing", lambda device: False)
    for method in "allocator", "block_maker", "stream_getter":
        monkeypatch.setattr(TORCH, method, lambda *arguments: None)
    inputs = Inputs(Info((4, 3), (3, 1), "float64", "cuda:0", TORCH))
    with mock.patch.object(choice, "require", wraps=choice.require) as require:
        for _ in range(3):
            assert prepared.prepare("forward", inputs, Options())[0].backend == "cudnn"
        for _ in range(3):
            with (
                torch.backends.cudnn.flags(enabled=False),
                pytest.raises(bnorm.UnsupportedError, match=r"torch\.backends\.cudnn\.enabled"),
            ):
                prepared.prepare("forward", inputs, Options())[0]
    assert require.call_count == 2  # the plan was kept, and so was the refusal
    assert bnorm.forward(RIG.put(X))[1].backend == "cudnn"


def test_a_capture_puts_off_the_check_and_the_tuning(cudnn, fresh, monkeypatch):
    x = RIG.put(X)
    monkeypatch.setattr(fake_cupy.state, "stream", 7)
    with bnorm.config(autotune=True, prefer=[], disable="triton"):
        with mock.patch.object(fake_cupy.state, "is_capturing", True):
            y, saved = bnorm.forward(x)
        assert (saved.backend, health._checked, store.known()) == ("cudnn", set(), {})
        assert_y(RIG.get(y), oracle(X).y)
        bnorm.forward(x)
    assert (health._checked, len(store.known())) == ({"cudnn"}, 1)


def test_a_borrowed_array_is_waited_for(monkeypatch):
    monkeypatch.setattr(torch, "as_tensor", lambda array: torch.ones(2))
    monkeypatch.setattr(torch, "cuda", cuda := mock.Mock())
    for stream in None, 0xABC:
        TORCH.borrow(SimpleNamespace(__cuda_array_interface__={"stream": stream}))
    cuda.ExternalStream.assert_called_once_with(0xABC, torch.device("cpu"))
    cuda.current_stream().wait_stream.assert_called_once_with(cuda.ExternalStream())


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
    with bnorm.config(autotune=True, prefer=[]):
        decision = bnorm.explain(RIG.put(X))
    assert (decision.backend, decision.chosen_by) == ("cudnn", "tuning")
    timings = decision.timings
    assert [(t.backend, t.rejected) for t in timings] == [("cudnn", None), ("triton", None)]


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ((32, 64, 56, 56), {}, None),
        ((32, 64, 56, 56), {"layout": "nhwc", "op": "infer", "dtype": "f16"}, None),
        ((65535, 8), {"op": "infer"}, None),
        ((65536, 8), {"op": "infer"}, "the batch is 65536; it takes up to 65535"),
        ((10239, 8), {}, None),
        ((10240, 8), {}, "x is a matrix of 10240 rows"),
        ((10240, 8), {"dtype": "f64"}, None),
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
        (1e-6, "triton"),
        (1e-3, "triton"),
    ]
