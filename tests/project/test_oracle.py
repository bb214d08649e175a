import numpy as np
import pytest
from oracle import assert_gradient, assert_y, oracle

from bnorm.definition.activations import TABLE


@pytest.mark.parametrize("activation", [None, *TABLE, ("leaky_relu", -2.0)])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("axis", [1, (1, 2)])
def test_gradients_match_finite_differences(random, activation, frozen, axis):
    shape = (4, 3, 2)
    channels = (3,) if axis == 1 else (3, 2)
    inputs = {name: random.standard_normal(shape) for name in ("x", "residual")}
    inputs |= {name: 3 * random.standard_normal(channels) for name in ("weight", "bias")}
    options = {"activation": activation, "axis": axis}
    if frozen:
        options |= {"mean": random.standard_normal(channels), "var": random.uniform(1, 2, channels)}
    dy, step = random.standard_normal(shape), 1e-6
    for name, gradient in oracle(**inputs, **options, dy=dy).grads.items():
        for index in np.ndindex(gradient.shape):
            nudge = np.zeros(gradient.shape)
            nudge[index] = step
            up, down = (
                oracle(**{**inputs, name: inputs[name] + s * nudge}, **options).y for s in (1, -1)
            )
            assert np.sum((up - down) * dy) / (2 * step) == pytest.approx(gradient[index], abs=1e-6)


def test_known_values():
    result = oracle(np.array([[1.0], [2.0], [3.0], [4.0]]), eps=0.75)
    assert (result.mean, result.var) == (2.5, 1.25)
    np.testing.assert_allclose(result.y[:, 0], np.array([-1.5, -0.5, 0.5, 1.5]) / 2**0.5)


@pytest.mark.parametrize("wrong", [1.00002, np.nan])
def test_the_checks_can_fail(wrong):
    with pytest.raises(AssertionError):
        assert_y(np.float32([wrong]), np.ones(1))
    with pytest.raises(AssertionError):
        assert_gradient(np.float64([wrong]), np.ones(1), np.float64)
