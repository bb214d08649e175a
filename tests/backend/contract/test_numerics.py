"""bnorm's own back ends, on input where other implementations lose their accuracy."""

import numpy as np
import pytest
from oracle import BF16, DTYPES, assert_matches, assert_y, away_from_kinks, oracle
from rigs import exact_rigs
from support import LAYOUTS, in_layout, noise, parameters

from bnorm.definition.activations import TABLE

pytestmark = [exact_rigs, pytest.mark.parametrize("layout", LAYOUTS)]
SHAPE = (8, 5, 24, 24)


def check(rig, random, x, layout, dy=None, weight=None, **options):
    x = in_layout(x, layout)
    default, bias = parameters(random, x.shape[1], x.dtype)
    bias = bias.astype(x.dtype).astype(bias.dtype)  # so that y can equal it
    weight = default if weight is None else weight
    dy = noise(random, x.shape, x.dtype) if dy is None else dy
    dy = away_from_kinks(in_layout(dy, layout), x, weight, bias, **options)
    got = rig.train(x, weight, bias, dy=dy, **options)
    assert_matches(got, oracle(x, weight, bias, dy=dy, **options))
    return got, bias


@pytest.mark.parametrize("offset", [1e4, 1e6, -1e6])
@pytest.mark.parametrize(
    ("dtype", "activation"), [(np.float32, None), (np.float32, "relu"), (np.float64, None)]
)
@pytest.mark.one_in(2)
def test_noise_on_an_offset(rig, random, layout, offset, dtype, activation):
    check(
        rig,
        random,
        (random.standard_normal(SHAPE) + offset).astype(dtype),
        layout,
        activation=activation,
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64, BF16])
def test_constant_channels(rig, random, layout, dtype):
    x = np.ones(SHAPE) * np.array([100, 1e7, 1e10, 0, 0.1])[:, None, None]
    got, bias = check(rig, random, x.astype(dtype), layout)
    assert not got.var.any()
    assert (got.y == bias.astype(dtype)[:, None, None]).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("place", [0, -1])
def test_one_outlier(rig, random, layout, dtype, place):
    x = noise(random, SHAPE, dtype)
    x[place, :, place, place] = 1e6
    check(rig, random, x, layout)


@pytest.mark.large
def test_outliers_wherever_a_sample_might_be_taken(rig, random, layout):
    x = noise(random, (16, 3, 64, 64))
    flat = x.reshape(16, 3, -1)
    flat[::2, :, ::64] += 1e4
    check(rig, random, x, layout)


@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize(("scale", "offset"), [(1e30, 0), (1e28, 1e30), (1e36, 0)])
def test_values_whose_squares_overflow(rig, random, layout, dtype, scale, offset):
    x = (random.standard_normal(SHAPE) * scale + offset).astype(dtype)
    check(rig, random, x, layout, dy=(random.standard_normal(SHAPE) * 1e10).astype(dtype))


def test_values_whose_squares_underflow(rig, random, layout):
    check(rig, random, noise(random, SHAPE) * np.float32(1e-25), layout, eps=1e-60)


@pytest.mark.large
@pytest.mark.one_in(100)
def test_two_valued_data_whose_roundings_agree(rig, random, layout):
    check(rig, random, np.float32([0.1, 0.7])[(random.random((8, 5, 64, 64)) < 0.2) * 1], layout)


@pytest.mark.large
@pytest.mark.one_in(100)
def test_a_very_long_channel(rig, random, layout):
    rows = int(min(2**24, rig.most_values // 2))
    x = random.random((rows, 2), np.float32) + 1
    check(rig, random, x if layout == "nhwc" else x.T[None], layout)


@pytest.mark.large
@pytest.mark.one_in(100)
def test_half_precision_with_a_mean_in_dy(rig, random, layout):
    shape = (16, 3, 224, 224) if rig.most_values > 2**22 else (2, 3, 224, 224)
    x, dy = (random.random(shape, np.float32).astype(np.float16) for _ in range(2))
    got, _ = check(rig, random, x, layout, dy=dy)
    assert all(np.isfinite(g).all() for g in got.grads[:3])


def test_a_stored_variance_beyond_float16(rig, random, layout):
    x = in_layout((random.standard_normal(SHAPE) * 1000).astype(np.float16), layout)
    stored = {"mean": np.full(5, 7e4, np.float32), "var": np.full(5, 1e6, np.float32)}
    assert_y(rig.infer(x, **stored), oracle(x, **stored).y)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("dtype", "activation"),
    [*((d, None) for d in DTYPES), *((np.float32, a) for a in TABLE)],
)
@pytest.mark.one_in(8)
def test_a_bad_value_spoils_its_own_channel_only(rig, random, layout, bad, dtype, activation):
    shape, others = (4, 5, 6, 6), [0, 1, 3, 4]
    x, dy = noise(random, shape, dtype, layout), noise(random, shape, dtype, layout)
    weight, bias = parameters(random, 5, dtype)
    clean = rig.train(x, weight, bias, dy=dy, activation=activation)
    x[1, 2, 3, 4] = bad
    got = rig.train(x, weight, bias, dy=dy, activation=activation)
    for spoilt, kept in (got.y, clean.y), (got.grads.x, clean.grads.x):
        assert np.isnan(spoilt[:, 2].astype(np.float64)).all()
        assert (spoilt[:, others] == kept[:, others]).all()
    assert np.isnan(got.var[2])
    assert (got.grads.weight[others] == clean.grads.weight[others]).all()


def test_a_nan_with_a_payload_survives_narrowing(rig, random, layout):
    weight = np.array([0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    y = rig.train(noise(random, (4, 2, 6, 6), BF16, layout), weight).y
    assert np.isnan(y.astype(np.float32)).all()


def test_frozen_backward_does_not_look_at_x(rig, random, layout):
    x, dy = noise(random, (4, 2, 6, 6), layout=layout), noise(random, (4, 2, 6, 6), layout=layout)
    x[0, 0, 0, 0] = np.inf
    got = rig.train(x, dy=dy, mean=np.zeros(2), var=np.full(2, 4.0), eps=0)
    assert (got.grads.x == dy / 2).all()


@pytest.mark.parametrize("channels", [3, 65, 1001])
@pytest.mark.one_in(2)
def test_odd_channel_counts_and_weights(rig, random, layout, channels):
    # The interpreter runs a program for each channel of planes, at 20 a second. Rows suit it.
    shape = (4, channels, 5, 3) if channels < 1000 or rig.most_values == np.inf else (60, channels)
    weight = np.resize(np.float32([-2, 0, 1]), channels)
    check(rig, random, noise(random, shape), layout, weight=weight, activation="relu")


@pytest.mark.parametrize("activation", TABLE)
def test_activations_at_the_extremes(rig, layout, activation):
    x = np.float32([-3e38, -1e30, -200, -88, -20, 0, 20, 88, 200, 3e38]).reshape(1, 1, 2, 5)
    stored = {"mean": np.zeros(1), "var": np.ones(1), "eps": 0, "activation": activation}
    assert_y(rig.infer(in_layout(x, layout), **stored), oracle(x, **stored).y)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gelu_over_its_whole_range(rig, layout, dtype):
    x = in_layout(np.linspace(-40, 40, 4000, dtype=dtype).reshape(2, 2, 10, 100), layout)
    options = {"mean": np.zeros(2), "var": np.ones(2), "eps": 0, "activation": "gelu"}
    options |= {"residual": np.zeros_like(x)} if dtype == np.float64 else {}
    got, want = (f(x, dy=np.ones_like(x), **options) for f in (rig.train, oracle))
    assert_y(got.y, want.y)
    assert_y(got.grads.x, want.grads["x"])


@pytest.mark.parametrize("dtype", [np.float32, BF16])
def test_values_whose_difference_from_the_mean_overflows(rig, random, layout, dtype):
    x = np.resize(np.float32([3e38, 3e38, 3e38, -3e38]), (2, 2, 4, 5)).astype(dtype)
    check(rig, random, x, layout, dy=(random.standard_normal(x.shape) * 1e10).astype(dtype))
