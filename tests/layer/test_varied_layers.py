import copy
import json

import numpy as np
import pytest
from oracle import assert_gradient, assert_y, varied_oracle
from support import DATA, noise, parameters

import bnorm

KERAS = np.load(DATA / "keras_features.npz")
PADDED = np.float32([[1, 3, np.nan], [5, np.nan, np.nan]])[:, None]


def column(*values):
    return np.float32(values)[:, None]


@pytest.mark.parametrize(
    ("options", "x", "mask", "y", "running"),
    [
        ({}, PADDED, PADDED[:, 0] > 0, [-1.2247, 0, 0, 1.2247, 0, 0], (0.3, 1.3)),
        ({}, PADDED, PADDED[:, 0] < 0, [0] * 6, (0, 1)),
        ({"ghost": 2}, column(0, 2, 10, 14, 7), None, [-1, 1, -1, 1, 0], (0.66, 4.18)),
        ({"renorm": (2, 1), "gamma": 2, "beta": 3}, column(2, 8), None, [1, 9], (0.5, 2.7)),
    ],
)
def test_one_step(options, x, mask, y, running):
    layer = bnorm.BatchNorm(1, **options)
    np.testing.assert_allclose(layer(x, True, mask=mask).ravel(), y, atol=1e-4)
    assert (layer.running_mean[0], layer.running_var[0]) == pytest.approx(running)
    plain = copy.deepcopy(layer)
    plain.ghost = plain.renorm = None
    assert (layer(x, mask=mask) == plain(x, mask=mask)).all()
    assert np.isfinite(layer.backward(x).x).all()


def test_one_true_position_writes_nothing():
    layer, out = bnorm.BatchNorm(1), np.full_like(PADDED, 7)
    with pytest.raises(ValueError, match="more than 1 value"):
        layer(PADDED, True, mask=PADDED[:, 0] == 1, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize("run", ["mask", "mask_image", "renorm", "renorm_mask"])
def test_keras_own_runs(run):
    """Keras averages the deviation for renormalization, so each step starts from its state."""
    recorded = {key.partition("/")[2]: KERAS[key] for key in KERAS if key.startswith(f"{run}/")}
    clipping = json.loads(str(KERAS["settings"]))[run].get("renorm_clipping")
    limits = clipping and (clipping["rmax"], clipping["dmax"])
    layer = bnorm.BatchNorm(5, "keras", momentum=0.8, renorm=limits)
    layer.weight, layer.bias = recorded["gamma"], recorded["beta"]
    for step, x in enumerate(recorded["x"]):
        mask = recorded["mask"][step] if "mask" in run else np.ones(x.shape[:-1], bool)
        if limits:
            layer.running_var[...] = (
                recorded["renorm_stddev"][step - 1] ** 2 if step else 1
            ) - 1e-3
        got = {"y": layer(x, True, mask=mask) * mask[..., None], "moving_mean": layer.running_mean}
        got |= zip(("dx", "dgamma", "dbeta"), layer.backward(recorded["dy"][step]), strict=False)
        got |= {} if limits else {"moving_variance": layer.running_var}
        for name, values in got.items():
            want = recorded[name][step] * (mask[..., None] if name == "y" else 1)
            np.testing.assert_allclose(values, want, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("backend", ["native", "reference", "triton"])
@pytest.mark.parametrize(("layout", "ghost"), [("nchw", None), ("nhwc", 3)])
def test_renormalization_with_a_far_mean(interpreter, random, backend, layout, ghost):
    layer = bnorm.BatchNorm(4, activation="silu", ghost=ghost, backend=backend)
    x, dy, residual = (noise(random, (7, 4, 20), layout=layout) for _ in range(3))
    x += 1e6
    layer.weight, layer.bias = parameters(random, 4)
    layer.running_mean += 1e6 + np.array([0.1, -0.2, 5, -5])
    layer.running_var[...] = 1.2, 100, 0.01, 0.8
    for layer.renorm in (2, 1), (3, 0.5), (np.inf, np.inf):
        renorm = layer.running_mean.copy(), layer.running_var.copy(), *layer.renorm
        given = {"dy": dy, "residual": residual, "activation": "silu", "ghost": ghost}
        want = varied_oracle(x, layer.weight, layer.bias, renorm=renorm, **given)
        plans = bnorm.cache_info().entries
        assert_y(layer(x, True, residual=residual), want.y)
        for name, got in layer.backward(dy)._asdict().items():
            assert_gradient(got, want.grads[name], x.dtype)
    assert bnorm.cache_info().entries == plans


@pytest.mark.parametrize("renorm", [2, (2,), (0.5, 1), (2, -1), (np.nan, 1), ("2", 1)])
def test_bad_limits(renorm):
    with pytest.raises(bnorm.Error, match=r"use \(rmax, dmax\)"):
        bnorm.BatchNorm(1, renorm=renorm)


def test_they_are_saved(tmp_path):
    for options in {"ghost": 4, "renorm": (np.inf, 5)}, {}:
        bnorm.BatchNorm(1, **options).save(path := tmp_path / "layer.npz")
        layer = bnorm.BatchNorm.load(path).to_convention("keras")
        assert (layer.ghost, layer.renorm) == (options.get("ghost"), options.get("renorm"))
        assert np.load(path)["version"] == 3
