import numpy as np
import pytest
import torch
from oracle import assert_matches, oracle
from rigs import CudaRig, Rig, over
from support import DATA, finish, noise, parameters, start

import bnorm
import bnorm.torch as bt
from bnorm.backend import triton
from bnorm.backend.triton import grids, launch
from bnorm.call import stages
from bnorm.definition.operands import GradientMask, Inputs, Options, Sums
from bnorm.dispatch import cache, health

on_triton = over([Rig("triton", fixtures=["interpreter"]), CudaRig("triton")])
COUNTED = [
    "a_training_step",
    "a_step_in_channels_last",
    "a_modules_own_activation",
    "synchronized",
    "a_new_batch_compiles_nothing",
    "the_callers_stream_and_an_unaligned_tensor",
    "by_the_published_launch",
]


@pytest.mark.parametrize(
    ("architecture", "scenarios"),
    [
        (90, ["a_training_step", "inference"]),
        pytest.param(90, COUNTED, marks=pytest.mark.sweep),
        pytest.param(80, ["other_types_and_activations", "variations"], marks=pytest.mark.sweep),
    ],
)
def test_on_a_stub_driver(architecture, scenarios, tmp_path):
    script, scenarios = DATA.parent / "backend/triton_on_a_stub.py", [*scenarios, "machine_code"]
    child = start(script, architecture, *scenarios, TRITON_CACHE_DIR=str(tmp_path))
    assert finish(child).stdout.split() == scenarios


@pytest.mark.parametrize(
    "shape", [(32, 3, 224 * 224), (10**7, 8, 1), (10**6, 64, 1), (1, 1, 10**8)]
)
def test_few_channels_still_fill_the_card(shape):
    assert grids.grid(*shape, 8).programs >= 256


@pytest.mark.parametrize(
    ("shape", "vector"), [((8, 64, 196), 4), ((8, 64, 49), 1), ((800, 24, 1), 8), ((8, 6, 1), 2)]
)
def test_the_widest_vector_that_the_shape_allows(shape, vector):
    assert vector == grids.grid(*shape, 8).VEC


@on_triton
@pytest.mark.parametrize("merges", [True, False])
@pytest.mark.parametrize("shape", [(9, 2, 3000), (2500, 2, 3), (2, 1, 9001), (3000, 3), (700, 40)])
@pytest.mark.one_in(2)
def test_split_reductions(rig, random, monkeypatch, shape, merges):
    monkeypatch.setattr(grids.Grid, "merges", merges)
    cache.clear()
    assert grids.grid(*shape, *[1] * (3 - len(shape)), 4).splits > 1
    x, dy, given = noise(random, shape) + 100, noise(random, shape), parameters(random, shape[1])
    got, again = (rig.train(x, *given, dy=dy) for _ in range(2))
    cache.clear()
    assert_matches(got, oracle(x, *given, dy=dy))
    assert np.array_equal(got.grads.x, again.grads.x)


@on_triton
@pytest.mark.parametrize("data", ["two values", "an offset", "a drift"])
def test_the_longest_float32_run(rig, random, monkeypatch, data):
    monkeypatch.setattr(grids, "_PROGRAMS", 1)
    shape = (3, 1, 87_001)
    cut = grids.grid(*shape, 4)
    assert (cut.splits, 3 * cut.width // cut.ROWS) == (1, 254)
    x = {
        "two values": np.float32([0.1, 0.7])[(random.random(shape) < 0.2) * 1],
        "an offset": noise(random, shape) + 1e6,
        "a drift": np.linspace(5, 6, 3 * 87_001, dtype=np.float32).reshape(shape),
    }[data]
    dy, given = random.random(shape, np.float32), parameters(random, 1)
    got = rig.train(x, *given, dy=dy)
    cache.clear()
    assert_matches(got, oracle(x, *given, dy=dy))


@on_triton
@pytest.mark.parametrize(
    "options", [{}, {"activation": "silu", "residual": True}, {"activation": "relu"}], ids=str
)
@pytest.mark.parametrize("shape", [(64, 3, 40), (500, 3)])
def test_a_gradient_at_the_top_of_the_range(rig, random, shape, options):
    x, dy = noise(random, shape) * 30, random.uniform(0.2, 1, shape).astype(np.float32)
    dy[:, 0] *= 3e38 * np.sign(x[:, 0])
    dy[:, 1] *= 1e-30
    options = options | ({"residual": noise(random, shape)} if "residual" in options else {})
    # In float64 the parameters' gradients are finite too.
    given = [each.astype(np.float64) for each in parameters(random, 3)]
    got, want = rig.train(x, *given, dy=dy, **options), oracle(x, *given, dy=dy, **options)
    for channel in range(3):
        for name, place in ("x", np.s_[:, channel]), ("weight", channel), ("bias", channel):
            mine, exact = getattr(got.grads, name)[place], want.grads[name][place]
            assert np.abs(mine - exact).max() < 1e-4 * np.abs(exact).max()


@pytest.fixture
def checked(fresh, interpreter, monkeypatch):
    """The self-tests that the known-answer check runs."""
    ran, fault_of = [], health._fault_of
    monkeypatch.delattr(triton.BACKEND, "self_test")
    monkeypatch.setattr(
        health, "_fault_of", lambda *given: ran.append(given[-1]) or fault_of(*given)
    )
    return ran


def test_each_kernel_is_checked_once_and_no_other(checked, random):
    for batch in 2, 5:
        x = noise(random, (batch, 3, 8), np.float16)
        bnorm.backward(x, bnorm.forward(x, activation="relu", backend="triton")[1])
    assert [(p.op, p.dtype, p.activation_name) for p in checked] == [
        (op, "float16", "relu") for op in ("forward", "backward")
    ]
    assert all(grids.grid(*problem.shape, 8).splits == 2 for problem in checked)


def test_the_check_takes_every_kind_of_problem(checked):
    x, mask = torch.randn(6, 5, requires_grad=True), torch.ones(6, dtype=torch.bool)
    with bnorm.config(prefer="triton"):
        bt.BatchNorm1d(5, ghost=3, renorm=(2, 1), activation="relu")(
            x, x, mask=mask
        ).sum().backward()
        bt.BatchNorm1d(5, affine=False).eval()(x.detach(), mask=mask)
        context, x = stages.moments(Inputs(x := x.detach()), Options()), x.detach()
        context = context.followed_by(None)
        sums = Sums(stages.gradient_sums(context, x, x, None, False), np.array([6.0]))
        stages.input_gradient(context, x, x, None, GradientMask(frozenset("x")), sums)
    assert [p.stage or p.op for p in checked] == [
        *("forward", "backward", "infer", "moments", "backward", "input")
    ]
    assert health.loaded("triton").fault is None


def test_a_wrong_kernel_is_never_used(checked, monkeypatch, random):
    monkeypatch.setattr(launch.activations, "silu", launch.activations.relu)
    x = noise(random, (8, 3))
    with bnorm.config(prefer="triton"), pytest.warns(match="known-answer check: in forward, y is"):
        assert bnorm.forward(x, activation="silu")[1].backend == "native"
