import numpy as np
import pytest
import scipy.sparse
import torch
from support import noise

import bnorm

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
ONES = np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"x": X.astype(int)}, TypeError, "x has dtype int64"),
        ({"x": X.astype(complex)}, TypeError, "x has dtype complex128"),
        ({"x": X.astype(object)}, TypeError, "x has dtype object"),
        ({"x": X.tolist()}, TypeError, "x is of type list"),
        ({"x": None}, TypeError, "x is of type NoneType"),
        ({"x": np.ma.array(X)}, TypeError, "x is a masked array"),
        ({"x": np.array(1.0)}, ValueError, "x has 0 dimensions"),
        ({"weight": np.ones(4)}, ValueError, r"weight has shape \(4,\); it must be \(3,\)"),
        ({"weight": np.ones((1, 3, 1))}, ValueError, "weight has shape"),
        ({"weight": torch.ones(3, device="meta")}, ValueError, "weight is on meta"),
        ({"bias": np.ones(3, int)}, TypeError, "bias has dtype int64"),
        ({"bias": 1.0}, TypeError, "bias is of type float"),
        ({"mean": ONES}, ValueError, "var is None"),
        ({"var": ONES}, ValueError, "mean is None"),
        *(({"eps": eps}, ValueError, "eps is") for eps in (-1e-5, np.nan, np.inf, 0)),
        *(({"eps": eps}, TypeError, "eps is") for eps in ("1e-5", None, True)),
        *(({"axis": axis}, ValueError, "axis is") for axis in (3, -4, (0, 2), (2, 1), (1, 1), ())),
        *(({"axis": axis}, TypeError, "axis is") for axis in (1.0, True, None, "1", (1.0,))),
        ({"activation": "mish"}, ValueError, "'relu', 'relu6', 'silu'"),
        ({"activation": ("relu", 0.1)}, ValueError, "has no parameter"),
        *(({"activation": ("leaky_relu", p)}, ValueError, "finite") for p in (np.nan, np.inf)),
        *(({"activation": ("leaky_relu", p)}, TypeError, "finite") for p in (True, "0.1", None)),
        ({"activation": ["relu"]}, TypeError, "activation is"),
        ({"residual": X[:1]}, ValueError, "residual has shape"),
        ({"residual": X.astype(np.float64)}, TypeError, "residual has dtype float64"),
        ({"backend": "natve"}, ValueError, "native, onednn"),
        ({"out": X[:1].copy()}, ValueError, "out has shape"),
        ({"out": X.astype(np.float16)}, TypeError, "out has dtype float16"),
        ({"out": np.frombuffer(X.tobytes(), np.float32).reshape(X.shape)}, ValueError, "read-only"),
        ({"out": torch.zeros(4).expand(2, 3, 4)}, ValueError, "may share memory"),
        ({"out": scipy.sparse.coo_array(X)}, TypeError, "out is sparse"),
    ],
)
def test_forward_refuses(changes, kind, message):
    out = np.full_like(X, 7)
    bnorm.forward(X, out=out.copy())  # a plan for the good call must not let the bad one through
    with pytest.raises(kind, match=message) as caught:
        bnorm.forward(**{"x": X, "out": out, **changes})
    assert isinstance(caught.value, bnorm.Error)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"dy": X[:1]}, ValueError, "dy has shape"),
        ({"dy": X.astype(np.float64)}, TypeError, "dy has dtype float64"),
        ({"dy": None}, TypeError, "dy is of type NoneType"),
        ({"saved": (1, 2)}, TypeError, "saved is of type tuple"),
        ({"needs": ["gamma"]}, ValueError, "needs holds 'gamma'"),
        ({"out": X}, TypeError, "pass bnorm.Grads"),
        ({"out": None, "accumulate": True}, ValueError, "no array to add into"),
        ({"accumulate": ["weight"]}, ValueError, "out.weight is None"),
        ({"out": bnorm.Grads(bias=ONES)}, ValueError, "forward had no bias"),
        ({"out": bnorm.Grads(weight=np.ones(2))}, ValueError, "out.weight has shape"),
        ({"out": bnorm.Grads(x=X)}, ValueError, "out.x overlaps x"),
    ],
)
def test_backward_refuses(changes, kind, message):
    dx = np.full_like(X, 7)
    arguments = {"dy": X.copy(), "saved": bnorm.forward(X, ONES)[1], "out": bnorm.Grads(x=dx)}
    with pytest.raises(kind, match=message) as caught:
        bnorm.backward(**arguments | changes)
    assert isinstance(caught.value, bnorm.Error)
    assert (dx == 7).all()


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_overlaps_are_refused(random, kind):
    room = noise(random, 100)
    before = room.copy()
    x, shifted, weight = (
        kind(room[:24].reshape(X.shape)),
        kind(room[4:28].reshape(X.shape)),
        room[:3],
    )
    with pytest.raises(ValueError, match="out overlaps x, which backward will need"):
        bnorm.forward(x, out=x)
    with pytest.raises(ValueError, match="out overlaps x in part"):
        bnorm.infer(x, mean=ONES, var=ONES, out=shifted)
    with pytest.raises(ValueError, match="out overlaps weight"):
        bnorm.infer(X, weight, mean=ONES, var=ONES, out=x)
    with pytest.raises(ValueError, match="out overlaps residual"):
        bnorm.forward(X, activation="relu", residual=x, out=x)
    saved = bnorm.forward(X, ONES, ONES)[1]
    with pytest.raises(ValueError, match=r"out\.bias overlaps out\.weight"):
        bnorm.backward(X, saved, out=bnorm.Grads(weight=room[:3], bias=room[2:5]))
    with pytest.raises(ValueError, match=r"out\.x overlaps dy"):
        bnorm.backward(x, saved, out=bnorm.Grads(x=x), accumulate=True)
    assert (room == before).all()


def test_interleaved_views_do_not_overlap():
    flat = np.zeros(6, np.float32)
    bnorm.backward(
        X, bnorm.forward(X, ONES, ONES)[1], out=bnorm.Grads(weight=flat[::2], bias=flat[1::2])
    )
    assert flat[1::2].tolist() == X.sum((0, 2)).tolist()


def test_an_x_that_shrank_after_forward_never_reaches_a_kernel():
    x = X.copy()
    saved = bnorm.forward(x)[1]
    bnorm.backward(X, saved)
    x.resize(2, refcheck=False)
    with pytest.raises(ValueError, match="changed in place"):
        bnorm.backward(X, saved)


def test_a_tensor_without_memory_never_reaches_a_kernel():
    x = torch.ones(2, 3)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        bnorm.forward(x)


def test_saved_statistics_are_read_only():
    with pytest.raises(ValueError, match="read-only"):
        bnorm.forward(X)[1].mean[0] = 1
