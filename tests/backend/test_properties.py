"""Random problems on the native kernels, with guard values round everything that they write."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_matches, away_from_kinks, oracle
from rigs import FUSIONS, Rig
from support import noise, parameters

import bnorm
from bnorm.backend.native import processor
from bnorm.dispatch import cache

GUARD, MARGIN = 0xA5, 256
SIZES = st.sampled_from(
    [1, 2, 3, 4, 7, 15, 16, 17, 31, 33, 49, 65, 130, 257, 1001, 1030, 5000, 70001]
)


class Guarded:
    """Arrays in x's order, at any distance from a cache line, with guard values round them."""

    def __init__(self, shift):
        self.shift, self.rooms = shift, []

    def like(self, array):
        start = MARGIN + self.shift * array.itemsize
        room = np.full(start + array.nbytes + MARGIN, GUARD, np.uint8)
        self.rooms.append((room, start))
        return np.ndarray(array.shape, array.dtype, room, start, np.empty_like(array).strides)

    def assert_intact(self):
        for room, start in self.rooms:
            assert (room[:start] == GUARD).all()
            assert (room[-MARGIN:] == GUARD).all()


@st.composite
def problems(draw):
    shape = []
    for _ in range(draw(st.integers(1, 4))):
        shape.append(min(draw(SIZES), max(300_000 // int(np.prod(shape)), 1)))
    first = draw(st.integers(0, len(shape) - 1))
    last = draw(st.sampled_from([first, first, min(first + 1, len(shape) - 1)]))
    axis = first - len(shape) * draw(st.booleans()) if first == last else (first, last)
    return tuple(shape), axis, draw(st.permutations(range(len(shape))))


def run(x, weight, bias, dy, options, guards):
    y, saved = bnorm.forward(x, weight, bias, out=guards.like(x), backend="native", **options)
    like = (x, weight, bias, options.get("residual"))
    grads = bnorm.backward(
        dy, saved, out=bnorm.Grads(*(a if a is None else guards.like(a) for a in like))
    )
    guards.assert_intact()
    return type("Result", (), {"y": y, "mean": saved.mean, "var": saved.var, "grads": grads})


@pytest.mark.parametrize(("dtype", "activation", "has_residual"), FUSIONS)
@pytest.mark.one_in(2)
@settings(max_examples=40)
@given(
    problem=problems(),
    frozen=st.booleans(),
    affine=st.booleans(),
    reversed_=st.booleans(),
    streams=st.booleans(),
    shift=st.integers(0, 17),
    offset=st.sampled_from([0, 3, 100]),
)
def test_against_the_oracle(
    dtype, activation, has_residual, problem, frozen, affine, reversed_, streams, shift, offset
):
    shape, axis, order = problem
    random = np.random.default_rng(shift)

    def tensor(offset=0):
        values = (random.standard_normal([shape[a] for a in order]) + offset).astype(dtype)
        return values.transpose(np.argsort(order))

    x = tensor(offset)[::-1] if reversed_ else tensor(offset)
    channels = [shape[a] for a in np.atleast_1d(axis)]
    weight, bias = parameters(random, channels, dtype) if affine else (None, None)
    options = {"axis": axis, "activation": activation}
    if has_residual:
        options["residual"] = tensor()
    if frozen:
        options |= {
            "mean": random.standard_normal(channels) + offset,
            "var": random.uniform(1, 2, channels),
        }
    dy = away_from_kinks(tensor(), x, weight, bias, **options)

    with pytest.MonkeyPatch.context() as patch:
        if streams:
            patch.setattr(processor, "last_cache", lambda threads: 0)
        cache.clear()
        with bnorm.config(threads=3):
            got = run(x, weight, bias, dy, options, Guarded(shift))
    assert_matches(got, oracle(x, weight, bias, dy=dy, **options), cancelling=True)

    # Other threads, other stores and other addresses give the same bits.
    with bnorm.config(threads=1):
        again = Rig("native").train(x, weight, bias, dy=dy, **options)
    for a, b in zip((got.y, got.var, *got.grads), (again.y, again.var, *again.grads), strict=True):
        assert a is None or a.tobytes() == b.tobytes()


@pytest.mark.parametrize(
    "shape",
    [
        (16, 24, 56, 56),
        (3, 3, 400, 400),
        (40_000, 65),
        (700, 2100),
        (400, 40, 7, 7),
        (1, 1, 900_001),
        (256, 1000),
        (130, 300, 3),
    ],
)
def test_bit_identical_at_any_thread_count(random, shape):
    x, dy, (weight, bias) = (
        noise(random, shape) + 5,
        noise(random, shape),
        parameters(random, shape[1]),
    )
    # One channel takes the second, float64 pass.
    x[:, 0] *= 1e25
    results = set()
    for threads in (1, 2, 3, 5, 16, 64):
        with bnorm.config(threads=threads):
            got = Rig("native").train(x, weight, bias, dy=dy)
        results.add(b"".join(a.tobytes() for a in (got.y, got.mean, got.var, *got.grads[:3])))
    assert len(results) == 1
    assert_matches(got, oracle(x, weight, bias, dy=dy))
