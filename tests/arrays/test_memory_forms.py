"""Arrays in every form that memory allows give what their dense copies give."""

import tracemalloc

import numpy as np
import pytest
import torch
from oracle import BF16, assert_gradient, assert_matches, assert_y, oracle
from rigs import DENSE_CPU, over
from support import LAYOUTS, noise, parameters

import bnorm

dense_rigs = over(DENSE_CPU)


def sliced(a):
    room = np.zeros([2 * n for n in a.shape], a.dtype)
    view = room[(slice(None, None, 2),) * a.ndim]
    view[...] = a
    return view


def unaligned(a):
    view = np.ndarray(a.shape, a.dtype, np.zeros(a.nbytes + 1, np.uint8), 1)
    view[...] = a
    return view


def read_only(a):
    a = a.copy()
    a.flags.writeable = False
    return a


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


WRITABLE = {
    "sliced": sliced,
    "reversed": lambda a: np.flip(np.flip(a).copy()),
    "fortran": np.asfortranarray,
    "unaligned": unaligned,
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "tensor": lambda a: torch.from_numpy(a.copy()),
}
FORMS = {**WRITABLE, "read-only": read_only, "dlpack": OnlyDLPack}


@dense_rigs
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("which", ["x", "dy", "weight"])
def test_input_forms(rig, random, form, which):
    given = {"x": noise(random, (4, 6, 5, 3)), "dy": noise(random, (4, 6, 5, 3))}
    given["weight"], given["bias"] = parameters(random, 6)
    want = oracle(**given)
    given[which] = FORMS[form](given[which])
    dy = given.pop("dy")
    y, saved = bnorm.forward(**given, backend=rig.backend)
    grads = bnorm.backward(dy, saved)
    assert isinstance(y, torch.Tensor if (form, which) == ("tensor", "x") else np.ndarray)
    assert_y(np.asarray(y), want.y)
    for name in ("x", "weight", "bias"):
        assert_gradient(np.asarray(getattr(grads, name)), want.grads[name], np.float32)


@dense_rigs
@pytest.mark.parametrize("form", WRITABLE)
@pytest.mark.parametrize("accumulate", [False, True])
def test_results_land_in_the_callers_views(rig, random, form, accumulate):
    x, dy, (weight, bias) = (
        noise(random, (4, 6, 5)),
        noise(random, (4, 6, 5)),
        parameters(random, 6),
    )
    want = oracle(x, weight, bias, dy=dy)
    y, dx, dweight = (WRITABLE[form](np.ones_like(a)) for a in (x, x, weight))
    result, saved = bnorm.forward(x, weight, bias, out=y, backend=rig.backend)
    bnorm.backward(dy, saved, out=bnorm.Grads(dx, dweight), accumulate=accumulate)
    assert result is y
    assert_y(np.asarray(y), want.y)
    assert_gradient(np.asarray(dx), want.grads["x"] + accumulate, x.dtype)
    assert_gradient(np.asarray(dweight), want.grads["weight"] + accumulate, x.dtype)


@dense_rigs
@pytest.mark.parametrize("layout", LAYOUTS)
def test_dy_in_another_order_or_broadcast(rig, random, layout):
    x = noise(random, (4, 8, 5, 1), layout=layout)
    transposed = noise(random, (4, 5, 8, 1)).transpose(0, 2, 1, 3)
    for dy in transposed, np.broadcast_to(noise(random, (4, 1, 5, 1)), x.shape):
        got = rig.train(x, dy=dy)
        assert_matches(got, oracle(x, dy=dy))
        assert got.grads.x.strides[:3] == x.strides[:3]


def test_the_stride_of_a_single_value_means_nothing(random):
    base = noise(random, (4, 1, 8, 1, 5))
    x = np.lib.stride_tricks.as_strided(base, strides=(160, -12345, 20, 0, 4))
    assert bnorm.explain(x, axis=2).copies == []
    assert_y(bnorm.forward(x, axis=2)[0], oracle(base, axis=2).y)


@pytest.mark.parametrize(("axis", "copied"), [((1, 2, 3), False), ((2, 3), False), ((1, 2), True)])
def test_per_activation_in_channels_last(random, axis, copied):
    x, dy = (noise(random, (9, 3, 4, 5), layout="nhwc") for _ in range(2))
    weight, bias = parameters(random, [x.shape[a] for a in axis])
    got = DENSE_CPU[0].train(x, weight, bias, dy=dy, axis=axis)
    assert_matches(got, oracle(x, weight, bias, dy=dy, axis=axis))
    assert got.y.strides == got.grads.x.strides == x.strides
    assert any(copy.startswith("x ") for copy in bnorm.explain(x, axis=axis).copies) == copied


@dense_rigs
@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_place(rig, random, layout):
    x, dy = noise(random, (3, 5, 9, 9), layout=layout), noise(random, (3, 5, 9, 9), layout=layout)
    want = oracle(x, dy=dy).grads["x"]
    bnorm.backward(dy, rig.train(x).saved, out=bnorm.Grads(x=dy))
    assert_gradient(dy, want, x.dtype)
    stored = {"mean": np.full(5, 2.0), "var": np.full(5, 3.0)}
    want = oracle(x, **stored).y
    assert rig.infer(x, out=x, **stored) is x
    assert_y(x, want)


def test_extended_precision_parameters(random):
    x, weight = noise(random, (6, 3)), np.longdouble([1, 2, 3])
    y, saved = bnorm.forward(x, weight)
    assert_y(y, oracle(x, weight).y)
    assert bnorm.backward(x, saved).weight.dtype == np.longdouble


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_give_tensors(dtype):
    x = torch.randn(4, 6, 5, 3).to(dtype, memory_format=torch.channels_last)
    y, saved = bnorm.forward(x, np.ones(6, BF16))
    dx = bnorm.backward(x, saved).x
    assert (y.dtype, y.stride()) == (dx.dtype, dx.stride()) == (dtype, x.stride())
    torch.testing.assert_close(saved.mean, x.double().mean((0, 2, 3)), rtol=0, atol=1e-6)


def test_a_tensor_changed_after_forward_is_noticed():
    x = torch.randn(4, 6)
    _, saved = bnorm.forward(x)
    bnorm.infer(x, mean=saved.mean, var=saved.var, out=x)
    with pytest.raises(ValueError, match="changed in place"):
        bnorm.backward(x, saved)


@pytest.mark.parametrize(
    ("shape", "order", "dtype"),
    [
        ((16, 64, 56, 56), (0, 1, 2, 3), np.float32),
        ((16, 64, 56, 56), (0, 2, 3, 1), np.float16),
        ((16, 64, 56, 56), (3, 1, 0, 2), BF16),
        ((600, 9000), (0, 1), np.float32),
    ],
)
def test_memory_beyond_the_outputs(shape, order, dtype):
    x = np.ones([shape[a] for a in order], dtype).transpose(np.argsort(order))
    y, dx = np.empty_like(x), np.empty_like(x)

    def step():
        bnorm.backward(y, bnorm.forward(x, out=y)[1], out=bnorm.Grads(x=dx))

    step()
    tracemalloc.start()
    step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.02 * x.nbytes + 1e6


@pytest.mark.huge
@pytest.mark.parametrize("shape", [(2**11 + 8, 2, 2**19), (2**30 + 2**22, 2)])
def test_more_than_two_to_the_31_values(shape):
    x = np.empty(shape, np.float16)
    assert x.size > 2**31
    # Only the last rows, which lie beyond 2^31, differ from 1.
    tail = shape[0] // 257
    x[...], x[-tail:] = 1, 3
    share = tail / shape[0]
    y, saved = bnorm.forward(x, None, np.zeros(2), backend="native")
    np.testing.assert_allclose(saved.mean, 1 + 2 * share, rtol=1e-7)
    np.testing.assert_allclose(saved.var, 4 * share * (1 - share), rtol=1e-5)
    stored = {"mean": saved.mean, "var": saved.var}
    for rows in slice(0, 2), slice(-2, None):
        assert_y(y[rows], oracle(x[rows], **stored).y)
    y[...], y[-1] = 0, 1
    grads = bnorm.backward(y, saved, out=bnorm.Grads(x=y))
    assert grads.bias.tolist() == [x[-1, 0].size] * 2
    xhat = (3 - saved.mean[0]) * saved.invstd[0]
    want = saved.invstd[0] * (1 - (1 + xhat * xhat) / shape[0])
    np.testing.assert_allclose(y[-1].astype(np.float64), want, rtol=1e-3)
