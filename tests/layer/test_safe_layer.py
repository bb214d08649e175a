"""With no option given, a layer and the functions never give a wrong number or lose data."""

import copy
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import torch
from oracle import BF16

import bnorm

TENS = np.float32([[9], [11]])


@pytest.mark.parametrize("convention", ["torch", "dl4j"])
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_an_update_that_is_not_finite_is_left_out(convention, bad, tmp_path):
    layer, x = bnorm.BatchNorm(2, convention), np.float32([[9, bad], [11, 0]])
    assert np.isnan(layer(x, True)[:, 1]).all()
    assert (layer(np.ones((1, 2))) == bnorm.BatchNorm(2, convention)(np.ones((1, 2)))).all()
    assert layer.num_batches_tracked == 0

    bnorm.BatchNorm(2, convention, skip_nonfinite=False).save(tmp_path / "m.npz")
    (layer := bnorm.BatchNorm.load(tmp_path / "m.npz"))(x, True)
    assert np.isnan(layer(np.ones((1, 2)))).tolist() == [[False, True]]


def test_a_delta_that_is_not_finite_is_refused():
    layer = bnorm.BatchNorm(1, "dl4j")
    with pytest.raises(bnorm.Error, match="NaN or infinite"):
        layer.apply_delta({"mean": [1.0], "log10stdev": [np.nan]})
    assert (layer.running_mean, layer.running_var) == (0, 1)


def test_statistics_in_a_half_type_are_widened():
    layer = bnorm.BatchNorm(1)
    layer.running_mean = layer.running_mean.astype(BF16)
    for _ in range(150):
        layer(TENS + 90, True)
    assert layer.running_mean == pytest.approx(100, rel=1e-4)


def test_a_deferred_update_that_nobody_takes_counts():
    layer = bnorm.BatchNorm(1, "dl4j")
    for _ in range(200):
        layer(TENS, True)
    (other := bnorm.BatchNorm(1, "dl4j")).load_state_dict(layer.state_dict())
    for each in layer, other:
        assert each(TENS).ravel() == pytest.approx([-1, 1], abs=1e-4)


def test_threads_lose_no_update():
    layer, interval = bnorm.BatchNorm(1, momentum=None), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda n: layer(TENS + n, True), range(2000)))
    finally:
        sys.setswitchinterval(interval)
    assert (layer.num_batches_tracked, layer.running_mean) == (2000, pytest.approx(1009.5))


def test_a_thread_never_gets_anothers_gradient(random):
    layer, (mine, theirs, dy) = bnorm.BatchNorm(3), random.standard_normal((3, 5, 3))

    def on_a_thread():
        (thread := threading.Thread(target=layer, args=(theirs, True))).start()
        thread.join()

    on_a_thread()
    assert (layer.backward(dy).x == bnorm.backward(dy, bnorm.forward(theirs)[1]).x).all()
    layer(mine, True)
    on_a_thread()
    with pytest.raises(bnorm.Error, match="another thread"):
        layer.backward(dy)
    for other in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)):
        assert other._threads == set()


def in_inference_mode(values):
    with torch.inference_mode():
        return torch.tensor(values)


@pytest.mark.parametrize("shape", [(4, 2), (8, 3, 6, 6), (32, 16, 30, 30)])
@pytest.mark.parametrize("make", [np.array, np.asfortranarray, in_inference_mode])
@pytest.mark.parametrize("way", ["x", "residual", "training", "stored"])
def test_an_input_that_is_refilled_before_backward(random, shape, make, way):
    x, other = (make(random.standard_normal(shape, np.float32)) for _ in range(2))
    if way in ("x", "residual"):
        options = {"residual": x, "activation": "relu"} if way == "residual" else {}
        y, saved = bnorm.forward(other if options else x, **options)
        backward = lambda: bnorm.backward(other, saved)  # noqa: E731
    else:
        y = (layer := bnorm.BatchNorm(shape[1]))(x, way == "training")
        backward = lambda: layer.backward(other)  # noqa: E731
    backward()
    with torch.inference_mode():
        x += y + 1
    with pytest.raises(bnorm.Error, match="changed in place"):
        backward()


def test_a_sparse_input_that_is_refilled():
    x = scipy.sparse.csr_array(np.eye(3))
    _, saved = bnorm.forward(x)
    x.data *= 2
    with pytest.raises(bnorm.Error, match="changed in place"):
        bnorm.backward(np.eye(3), saved)


def test_a_traced_array():
    class Tracer:
        def __dlpack__(self):
            raise TypeError("an abstract value")

    with pytest.raises(bnorm.Error, match=r"jax\.jit"):
        bnorm.forward(Tracer())


@pytest.mark.parametrize(
    ("name", "value"),
    [("ghost", 0), ("eps", -1), ("activation", "tanh"), ("weight", np.ones(3)), ("axis", object())],
)
def test_a_layer_that_could_not_be_loaded_is_not_saved(name, value, tmp_path):
    (layer := bnorm.BatchNorm(2)).save(path := tmp_path / "m.npz")
    before = path.read_bytes()
    setattr(layer, name, value)
    with pytest.raises(bnorm.Error, match="cannot be saved"):
        layer.save(path)
    assert path.read_bytes() == before


def test_a_read_only_file_stays(tmp_path):
    (path := tmp_path / "m.npz").write_text("precious")
    path.chmod(0o444)
    with pytest.raises(bnorm.Error, match="read-only"):
        bnorm.BatchNorm(2).save(path)
    assert (path.read_text(), os.listdir(tmp_path)) == ("precious", ["m.npz"])


@pytest.mark.parametrize("shape", [(64, 256), (8, 16, 12, 12)])
@pytest.mark.parametrize("stored", [False, True])
def test_a_refill_of_mostly_zeros_is_noticed(random, shape, stored):
    given = {"mean": np.zeros(shape[1]), "var": np.ones(shape[1])} if stored else {}
    for _ in range(50):
        x = np.float32(random.random(shape) < 0.02)
        y, saved = bnorm.forward(x, np.ones(shape[1]), **given)
        bnorm.backward(y, saved)
        x[...] = random.random(shape) < 0.02
        with pytest.raises(bnorm.Error, match="changed in place"):
            bnorm.backward(y, saved)


def test_repr_shows_each_option_that_differs():
    assert repr(bnorm.BatchNorm(4, "mxnet")).endswith("axis=1)")
    layer = bnorm.BatchNorm(4, activation="relu", ghost=2, fix_gamma=True, center=False)
    assert repr(layer).endswith("axis=1, activation='relu', ghost=2, fix_gamma=True, center=False)")
