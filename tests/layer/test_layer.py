import numpy as np
import pytest
from oracle import assert_gradient, assert_y, oracle
from recorded import INPUTS, RECORDED, convention_of
from rigs import CPU, over
from support import noise

import bnorm
from bnorm.definition.conventions import CONVENTIONS

cpu_rigs = over(CPU)


def trained(random, convention="torch", channels=3, **options):
    layer = bnorm.BatchNorm(channels, convention, axis=1, deferred=False, **options)
    layer.weight[...], layer.bias[...] = random.uniform(1, 2, (2, channels))
    layer(noise(random, (8, channels)) * 3 + 1, training=True)
    return layer


@cpu_rigs
@pytest.mark.parametrize("run", RECORDED["runs"], ids=lambda run: run["name"])
def test_each_framework_is_reproduced(rig, run):
    passed = {k: v for k, v in run["settings"]["passed"].items() if k != "training_mode"}
    layer = bnorm.BatchNorm(3, convention_of(run), axis=1, backend=rig.backend, **passed)
    layer.weight[...], layer.bias[...] = INPUTS["weight"], INPUTS["bias"]
    close = {"rtol": 1e-4, "atol": 1e-4}
    for step, (x, dy) in enumerate(zip(INPUTS["x"], INPUTS["dy"], strict=True)):
        np.testing.assert_allclose(layer(rig.put_x(x), training=True), run["y"][step], **close)
        for name, got in zip(("dx", "dweight", "dbias"), layer.backward(dy), strict=False):
            if name in run:
                np.testing.assert_allclose(got, run[name][step], **close)
    np.testing.assert_allclose(layer.running_mean, run["running_mean"], rtol=1e-5)
    np.testing.assert_allclose(layer.running_var, run["running_var"], rtol=1e-5)
    np.testing.assert_allclose(layer(rig.put_x(INPUTS["x_eval"])), run["y_eval"], **close)
    assert (layer.weight == INPUTS["weight"]).all()


@cpu_rigs
@pytest.mark.parametrize(("convention", "var"), [("torch", 1.0667), ("onnx", 1.025)])
def test_the_rule_is_the_same_whatever_ran(rig, convention, var):
    layer = bnorm.BatchNorm(1, convention, backend=rig.backend)
    layer(rig.put_x(np.float32([[1], [2], [3], [4]])), training=True)
    assert (layer.running_mean[0], layer.running_var[0]) == pytest.approx((0.25, var), abs=1e-4)


def test_default_axes():
    x = np.ones((2, 3, 4), np.float32)
    assert bnorm.BatchNorm(4, "keras")(x).shape == bnorm.BatchNorm((3, 4), "flax")(x).shape
    assert (bnorm.BatchNorm(3).axis, bnorm.BatchNorm((3, 4)).axis) == (1, (1, 2))


def test_no_momentum_is_a_plain_average():
    layer = bnorm.BatchNorm(1, momentum=None)
    for mean in (1, 2, 6):
        layer(np.float32([[mean - 1], [mean + 1]]), training=True)
    assert (layer.running_mean[0], layer.num_batches_tracked) == (pytest.approx(3), 3)


def test_one_value_or_none_never_spoils_the_statistics():
    layer, out = bnorm.BatchNorm(2), np.full((1, 2), 7, np.float32)
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        layer(np.ones((1, 2), np.float32), training=True, out=out)
    assert layer(np.ones((0, 2), np.float32), training=True).shape == (0, 2)
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0, 0], [1, 1])
    assert (layer.num_batches_tracked, out.tolist()) == (0, [[7, 7]])
    biased = bnorm.BatchNorm(2, "onnx")
    biased(np.ones((1, 2), np.float32), training=True)
    np.testing.assert_allclose(biased.running_var, 0.9)


def test_updates_land_in_a_strided_view():
    flat, layer = np.float32([0, 1, 0, 1]), bnorm.BatchNorm(2, "onnx")
    layer.running_mean, layer.running_var = flat[::2], flat[1::2]
    layer(np.float32([[1, 10], [3, 10]]), training=True)
    np.testing.assert_allclose(flat, [0.2, 1, 1, 0.9], rtol=1e-6)


def test_a_wrong_channel_count_is_refused_without_parameters_too():
    with pytest.raises(ValueError, match="one value for each channel"):
        bnorm.BatchNorm(1, scale=False, center=False)(np.ones((4, 3)), training=True)


def test_backward_in_eval_mode_uses_the_values_at_forward_time(random):
    layer, x = trained(random), noise(random, (5, 3))
    want = x * layer.weight / np.sqrt(layer.running_var + layer.eps)
    layer(x)
    layer.running_var *= 4
    assert_gradient(layer.backward(x).x, want, x.dtype)
    layer(x, out=x)
    with pytest.raises(ValueError, match="not in place"):
        layer.backward(x)


def test_mxnet_gradient_requests_and_statistics(random):
    layer, x = trained(random, "mxnet"), noise(random, (6, 3))
    want = oracle(x, None, layer.bias, dy=x, eps=1e-3)
    y, mean, var = layer(x, training=True, return_stats=True)
    assert_y(y, want.y)
    np.testing.assert_allclose([mean, var], [want.mean, want.var], rtol=1e-5)
    out = bnorm.Grads(np.ones_like(x), np.ones(3), np.ones(3))
    # null for the data, write for gamma, add for beta
    grads = layer.backward(x, needs=("weight", "bias"), out=out, accumulate=("bias",))
    assert (grads.x, out.x.min(), out.weight.tolist()) == (None, 1, [0, 0, 0])
    assert_gradient(out.bias, want.grads["bias"] + 1, x.dtype)
    out.weight[...] = 5
    assert layer.backward(x, out=out, accumulate=True).weight.tolist() == [5, 5, 5]


def test_dl4j_locked_constants_both_apply(random):
    layer, x = bnorm.BatchNorm(3, "dl4j", lock_gamma_beta=True, gamma=2.0), noise(random, (6, 3))
    assert_y(layer(x, training=True), 2 * oracle(x).y)
    assert layer.backward(x)[1:3] == (None, None)
    assert list(layer.state_dict()) == ["mean", "log10stdev"]


@pytest.mark.parametrize("use_log_std", [True, False])
def test_dl4j_deltas(random, use_log_std):
    layer, x = (
        bnorm.BatchNorm(3, "dl4j", decay=0.8, use_log_std=use_log_std),
        noise(random, (6, 3), np.float64),
    )
    layer(x, training=True)
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0] * 3, [1] * 3)
    delta, var = layer.take_delta(), 0.8 + 0.2 * x.var(0)
    np.testing.assert_allclose(delta["mean"], -0.2 * x.mean(0))
    name, want = ("log10stdev", 0.5 * np.log10(1 / var)) if use_log_std else ("var", 1 - var)
    np.testing.assert_allclose(delta[name], want)
    layer.apply_delta(delta)
    np.testing.assert_allclose([layer.running_mean, layer.running_var], [0.2 * x.mean(0), var])
    assert not np.any(list(layer.take_delta().values()))


def test_replicas_that_average_their_deltas_stay_identical(random):
    replicas = [bnorm.BatchNorm(3, "dl4j") for _ in range(2)]
    for _ in range(60):
        for shift, layer in enumerate(replicas):
            layer(noise(random, (64, 3)) * 2 + 4 * shift, training=True)
        first, second = (layer.take_delta() for layer in replicas)
        for layer in replicas:
            layer.apply_delta({name: (first[name] + second[name]) / 2 for name in first})
        np.testing.assert_equal(*(layer.state_dict() for layer in replicas))
    np.testing.assert_allclose(
        [layer.running_mean, layer.running_var], [[2] * 3, [4] * 3], rtol=0.1
    )


def test_memory_use(random):
    layer = bnorm.BatchNorm(3, "dl4j")
    state = {"weight": 12, "bias": 12, "running_mean": 24, "running_var": 24}
    assert layer.memory_use() == state
    layer(noise(random, (100, 3)), training=True)
    assert layer.memory_use() == state | {"pending_update": 48, "saved_stats": 120, "saved_x": 1200}


@pytest.mark.parametrize(
    ("convention", "names"),
    [
        ("torch", "weight bias running_mean running_var num_batches_tracked"),
        ("mxnet", "gamma beta moving_mean moving_var"),
        ("gluon", "gamma beta running_mean running_var"),
        ("dl4j", "gamma beta mean log10stdev"),
        ("keras", "gamma beta moving_mean moving_variance"),
        ("flax", "scale bias mean var"),
        ("onnx", "scale B input_mean input_var"),
    ],
)
def test_state_has_the_frameworks_names(random, convention, names):
    source, target, x = (
        trained(random, convention),
        bnorm.BatchNorm(3, convention, axis=1),
        noise(random, (4, 3)),
    )
    assert list(source.state_dict()) == names.split()
    target.load_state_dict(
        {f"aux:bn_{k}": v for k, v in source.state_dict().items()} | {"conv": 0}, "bn_"
    )
    np.testing.assert_allclose(target(x), source(x), rtol=1e-6)


@pytest.mark.parametrize("source", CONVENTIONS)
@pytest.mark.parametrize("target", CONVENTIONS)
def test_moving_between_conventions(random, source, target):
    before, x = trained(random, source), noise(random, (16, 3))
    after = before.to_convention(target)
    # What the other framework would do with the exported state.
    rebuilt = bnorm.BatchNorm(
        3,
        target,
        eps=after.eps,
        momentum=after.momentum,
        axis=1,
        fix_gamma=source == target == "mxnet",
        deferred=False,
    )
    rebuilt.load_state_dict(after.state_dict())
    np.testing.assert_allclose(rebuilt(x), before(x), rtol=1e-5, atol=1e-6)
    for layer in before, rebuilt:
        layer(x, training=True)
    np.testing.assert_allclose(rebuilt.running_mean, before.running_mean)


def test_a_bad_state_is_named_and_changes_nothing(random):
    layer = trained(random, "keras")
    before = layer.state_dict()
    with pytest.raises(bnorm.Error) as caught:
        layer.load_state_dict(
            {"gamma": np.zeros(3), "beta": np.zeros(4), "moving_mean": np.zeros(3), "moving_var": 1}
        )
    for fault in (
        "'beta' has shape (4,)",
        "'moving_variance' is missing",
        "'moving_var' is not expected",
    ):
        assert fault in str(caught.value)
    np.testing.assert_equal(layer.state_dict(), before)


@pytest.mark.parametrize(
    "options",
    [
        {"channels": 0},
        {"channels": 2.5},
        {"convention": "caffe"},
        {"momentum": 2},
        {"eps": -1},
        {"dtype": "int8"},
        {"decay": 0.9, "momentum": 0.9},
    ],
)
def test_bad_options(options):
    with pytest.raises(bnorm.Error, match=next(iter(options))):
        bnorm.BatchNorm(**{"channels": 3, **options})
