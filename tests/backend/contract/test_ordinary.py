"""Every back end, on ordinary data: right where it serves, and a clear refusal where not."""

import numpy as np
import pytest
from oracle import BF16, DTYPES, assert_gradient, assert_matches, assert_y, away_from_kinks, oracle
from rigs import FUSIONS, every_rig
from support import LAYOUTS, noise, parameters

import bnorm
from bnorm.definition.activations import TABLE

EVERY_FUSION = [
    pytest.param(dtype, activation, has_residual, marks=pytest.mark.sweep)
    for dtype in DTYPES
    for activation in (*TABLE, ("leaky_relu", 3.0))
    for has_residual in (False, True)
]


@every_rig
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("dtype", "activation", "has_residual"), FUSIONS + EVERY_FUSION)
@pytest.mark.one_in(8)
def test_types_and_fusions(rig, random, layout, frozen, dtype, activation, has_residual):
    shape = (3, 19, 7, 5)
    x, dy = noise(random, shape, dtype, layout), noise(random, shape, dtype, layout)
    weight, bias = parameters(random, 19, dtype)
    weight *= 3
    options = {"activation": activation}
    if has_residual:
        options["residual"] = noise(random, shape, dtype, layout)
    if frozen:
        options |= {"mean": bias[::-1] / 4, "var": np.abs(weight)}
    if rig.declines(dtype, activation, has_residual):
        with pytest.raises(bnorm.UnsupportedError, match=rig.backend):
            rig.train(x, weight, bias, **options)
        return

    # cuDNN has no backward for frozen statistics, and Triton, which takes over, has no float64.
    has_backward = not (rig.backend == "cudnn" and frozen and dtype == np.float64)
    dy = away_from_kinks(dy, x, weight, bias, **options) if has_backward else None
    got, want = (
        rig.train(x, weight, bias, dy=dy, **options),
        oracle(x, weight, bias, dy=dy, **options),
    )
    assert_matches(got, want)
    assert got.y.dtype == x.dtype
    assert got.mean.dtype == got.var.dtype == np.float64
    assert got.saved.count == 105
    np.testing.assert_allclose(rig.get(got.saved.invstd), (want.var + 1e-5) ** -0.5, rtol=1e-5)
    if not has_backward:
        with pytest.raises(bnorm.UnsupportedError, match="frozen"):
            bnorm.backward(rig.put(x), got.saved)
    elif rig.backend != "sparse":
        assert (got.y.strides, got.grads.x.strides, got.grads.x.dtype) == (
            x.strides,
            x.strides,
            x.dtype,
        )
    if frozen:
        assert_y(rig.infer(x, weight, bias, **options), want.y)


@every_rig
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((9, 20), 1),
        ((9, 20), 0),
        ((5, 6, 7), -1),
        ((5, 4, 3, 2), (1, 2, 3)),
        ((5, 4, 3, 2), (-3, -2)),
        ((2, 3, 2, 2, 3, 2), 1),
    ],
)
def test_ranks_and_axes(rig, random, shape, axis):
    x, dy = noise(random, shape), noise(random, shape)
    weight, bias = parameters(random, tuple(shape[a] for a in np.atleast_1d(axis)))
    options = {"dy": dy, "axis": axis, "eps": 1e-3}
    assert_matches(rig.train(x, weight, bias, **options), oracle(x, weight, bias, **options))


@every_rig
@pytest.mark.parametrize("kind", [np.float16, BF16, np.float64, None])
def test_parameters_of_any_type_or_none(rig, random, kind):
    x, dy = noise(random, (6, 5, 4)), noise(random, (6, 5, 4))
    weight, bias = (kind and p.astype(kind) for p in parameters(random, 5))
    for given in (weight, bias), (weight, None), (None, bias):
        got = rig.train(x, *given, dy=dy)
        assert_matches(got, oracle(x, *given, dy=dy))
        assert all(g.dtype == kind for g in got.grads[1:3] if g is not None)


@every_rig
@pytest.mark.parametrize("needs", [["x"], ["weight"], ["bias", "x"], []])
def test_only_what_is_needed(rig, random, needs):
    x, dy, (weight, bias) = (
        noise(random, (6, 5, 4)),
        noise(random, (6, 5, 4)),
        parameters(random, 5),
    )
    grads = bnorm.backward(rig.put(dy), rig.train(x, weight, bias).saved, needs=needs)
    for name, want in oracle(x, weight, bias, dy=dy).grads.items():
        got = getattr(grads, name)
        assert_gradient(
            got if got is None else rig.get(got), want if name in needs else None, x.dtype
        )


@every_rig
@pytest.mark.parametrize("accumulate", [False, True, ("weight",), ("x", "bias")])
def test_gradients_into_a_flat_vector(rig, random, accumulate):
    x, dy, (weight, bias) = (
        noise(random, (6, 5, 4)),
        noise(random, (6, 5, 4)),
        parameters(random, 5),
    )
    flat = rig.put(np.ones(133, np.float32))
    out = bnorm.Grads(flat[12:132].reshape(x.shape), flat[1:6], flat[6:11])
    grads = bnorm.backward(
        rig.put(dy), rig.train(x, weight, bias).saved, out=out, accumulate=accumulate
    )
    want = oracle(x, weight, bias, dy=dy).grads
    for name in ("x", "weight", "bias"):
        assert getattr(grads, name) is getattr(out, name)
        adds = accumulate if isinstance(accumulate, bool) else name in accumulate
        assert_gradient(rig.get(getattr(out, name)), want[name] + adds, x.dtype)
    assert rig.get(flat)[[0, 11, 132]].tolist() == [1, 1, 1]


@every_rig
def test_an_empty_batch(rig):
    x, ones = np.empty((0, 3, 4), np.float32), np.ones(3, np.float32)
    got = rig.train(x, ones, ones, dy=x)
    assert got.y.shape == got.grads.x.shape == x.shape
    assert got.saved.count == 0
    assert got.grads.weight.tolist() == got.grads.bias.tolist() == [0, 0, 0]


@every_rig
@pytest.mark.parametrize("shape", [(3,), (1, 3)])
def test_one_value_per_channel(rig, shape):
    x, bias = np.float32([3, -7, 2]).reshape(shape), np.float32([1, 2, 3])
    if rig.backend == "cudnn":
        with pytest.raises(bnorm.UnsupportedError, match="each channel has 1 value"):
            rig.train(x, axis=-1)
        return
    got = rig.train(x, None, bias, dy=x, axis=-1)
    assert got.var.tolist() == [0, 0, 0]
    np.testing.assert_allclose(got.y.ravel(), bias, atol=0 if rig.exact else 1e-3)
    np.testing.assert_allclose(got.grads.x, 0, atol=0 if rig.exact else 1e-3)


@every_rig
def test_eps_zero_with_stored_statistics(rig):
    y = rig.infer(np.float32([[3], [5]]), mean=np.float32([1]), var=np.float32([4]), eps=0)
    assert y.tolist() == [[1], [2]]


@every_rig
def test_gradients_use_the_values_at_forward_time(rig, random):
    x, dy, (weight, mean) = (
        noise(random, (6, 5, 4)),
        noise(random, (6, 5, 4)),
        parameters(random, 5),
    )
    stored = {"mean": mean, "var": weight**2}
    want = oracle(x, weight, dy=dy, **stored).grads
    given = [rig.put(a.copy()) for a in (weight, *stored.values())]
    _, saved = bnorm.forward(
        rig.put_x(x), given[0], mean=given[1], var=given[2], backend=rig.backend
    )
    for array in given:
        array += 1
    grads = bnorm.backward(rig.put(dy), saved)
    assert_gradient(rig.get(grads.x), want["x"], x.dtype)
    assert_gradient(rig.get(grads.weight), want["weight"], x.dtype)


@every_rig
@pytest.mark.parametrize("name", ["weight", "bias", "mean", "var"])
def test_a_wrong_length_is_the_same_error(rig, name):
    arguments = {key: np.ones(4 if key == name else 3) for key in ("weight", "bias", "mean", "var")}
    with pytest.raises(ValueError, match=rf"{name} has shape \(4,\); it must be \(3,\)"):
        rig.infer(np.ones((2, 3), np.float32), **arguments)
