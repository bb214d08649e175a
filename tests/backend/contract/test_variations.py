"""Masks and ghost batches, on each back end that has them."""

import numpy as np
import pytest
from oracle import BF16, assert_matches, assert_y, varied_oracle
from rigs import RIGS, over
from support import in_layout, noise, parameters

import bnorm

HAVE_THEM = ("native", "reference", "triton")
serving = over([rig for rig in RIGS if rig.backend in HAVE_THEM])
KINDS = {"mask": (True, None), "ghost": (False, 3), "both": (True, 3)}
SHAPES = [
    ((7, 2, 37), "nchw"),
    ((7, 3, 5), "nchw"),
    ((7, 40, 9), "nhwc"),
    ((7, 3, 4, 30), "nhwc"),
    ((8, 1, 20), "nchw"),
]
FUSIONS = [(np.float32, None, False), (np.float32, "silu", True)]
FUSIONS += [
    pytest.param(dtype, activation, adds, marks=pytest.mark.sweep)
    for dtype in (np.float64, np.float16, BF16)
    for activation, adds in ((None, True), ("gelu", False))
]


def case(random, shape, layout, kind, dtype=np.float32, adds=False, offset=0.0):
    has_mask, ghost = KINDS[kind]
    x, dy, residual = (noise(random, shape, dtype, layout) for _ in range(3))
    x += dtype(offset)
    options = {"dy": dy, "ghost": ghost, "residual": residual if adds else None}
    if has_mask:
        mask = options["mask"] = random.random((shape[0], *shape[2:])) < 0.7
        mask[0], mask[3:6] = False, ghost is None  # so that a whole run has nothing
        for padded in x, dy, residual:
            np.moveaxis(padded, 1, -1)[~mask] = np.nan
    return x, *parameters(random, shape[1], dtype), options


@serving
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("shape", "layout"), SHAPES)
@pytest.mark.parametrize(("dtype", "activation", "adds"), FUSIONS)
@pytest.mark.one_in(4)
def test_against_the_packed_runs(rig, random, kind, shape, layout, dtype, activation, adds):
    if rig.declines(dtype):
        with pytest.raises(bnorm.UnsupportedError):
            rig.train(np.ones(shape, dtype), ghost=2)
        return
    offset = 1e6 if np.dtype(dtype).itemsize > 2 else 3
    *given, options = case(random, shape, layout, kind, dtype, adds, offset)
    got = rig.train(*given, activation=activation, **options)
    assert_matches(got, varied_oracle(*given, activation=activation, **options))
    assert got.saved.count == np.sum(options.get("mask", np.ones(given[0].size // shape[1])))


@serving
@pytest.mark.parametrize(
    ("shape", "layout"),
    [((7, 2, 20_001), "nchw"), ((7, 33, 700), "nhwc")],
)
@pytest.mark.parametrize("scale", [1, 1e30])
@pytest.mark.large
def test_several_tiles_in_a_run(rig, random, shape, layout, scale):
    x, *given, options = case(random, shape, layout, "both")
    x *= np.float32(scale)
    got = rig.train(x, *given, **options)
    assert_matches(got, varied_oracle(x, *given, **options))
    with bnorm.config(threads=3):
        assert (
            rig.backend != "native"
            or (rig.train(x, *given, **options).grads.x == got.grads.x).all()
        )


@serving
@pytest.mark.parametrize(("shape", "layout"), SHAPES[1:3])
def test_a_mask_with_stored_statistics(rig, random, shape, layout):
    x, weight, bias, options = case(random, shape, layout, "mask")
    options |= {"mean": bias, "var": weight**2}
    want = varied_oracle(x, weight, bias, **options)
    assert_matches(rig.train(x, weight, bias, **options | {"ghost": 2}), want)
    assert_y(rig.infer(x, weight, bias, mean=bias, var=weight**2, mask=options["mask"]), want.y)


@serving
def test_other_axes_and_orders_of_memory(rig, random):
    x, dy = np.asfortranarray(noise(random, (7, 4, 3))), noise(random, (7, 4, 3))
    given = x, *parameters(random, 3)
    for ghost in None, 4, 100:
        options = {"dy": dy, "axis": -1, "mask": (random.random((4, 7)) < 0.9).T, "ghost": ghost}
        got = rig.train(*given, **options)
        assert_matches(got, varied_oracle(*given, **options))
        assert got.y.strides == x.strides


@serving
@pytest.mark.parametrize("samples", [4, 0])
def test_nothing_true_is_an_empty_batch(rig, samples):
    x, ones = np.full((samples, 3, 5), np.nan, np.float32), np.ones(3, np.float32)
    got = rig.train(x, ones, ones, dy=x, mask=np.zeros((samples, 5), bool), ghost=3)
    assert got.saved.count == 0
    assert not any(each.any() for each in (got.y, got.mean, got.var, *got.grads[:3]))


@over([rig for rig in RIGS if rig.backend not in HAVE_THEM])
def test_the_others_decline(rig):
    for option in {"mask": np.ones(4, bool)}, {"ghost": 2}:
        with pytest.raises(bnorm.UnsupportedError, match="it has none of them"):
            rig.train(np.ones((4, 3), np.float32), **option)


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"mask": np.ones((4, 1), bool)}, ValueError, r"must be \(4, 5\)"),
        ({"mask": np.ones((4, 3, 5), bool)}, ValueError, r"must be \(4, 5\)"),
        ({"mask": np.ones((4, 5))}, TypeError, "use booleans"),
        ({"mask": True}, TypeError, "mask is of type bool"),
        ({"ghost": 0}, ValueError, "at least 1"),
        ({"ghost": True}, TypeError, "number of samples"),
        ({"ghost": 2, "axis": 0}, ValueError, "cuts axis 0"),
    ],
)
def test_bad_options_write_nothing(options, kind, words):
    x, out = in_layout(np.ones((4, 3, 5), np.float32), "nchw"), np.full((4, 3, 5), 7, np.float32)
    with pytest.raises(kind, match=words):
        bnorm.forward(x, out=out, **options)
    assert (out == 7).all()


def test_backward_has_its_own_mask_and_can_accumulate(random):
    x, weight, bias, options = case(random, (7, 3, 5), "nchw", "both")
    want, dy = varied_oracle(x, weight, bias, **options), options.pop("dy")
    _, saved = bnorm.forward(x, weight, bias, **options)
    options["mask"][...] = True
    grads = bnorm.backward(dy, saved, out=bnorm.Grads(weight=np.ones(3)), accumulate=True)
    np.testing.assert_allclose(grads.weight, want.grads["weight"] + 1, atol=1e-4)
    np.testing.assert_allclose(grads.x, want.grads["x"], atol=1e-4)
