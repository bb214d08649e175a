import numpy as np
import pytest
from oracle import assert_matches, oracle
from rigs import CudaRig, Rig, over
from support import DATA, finish, noise, parameters, start

from bnorm.backend.triton import grids
from bnorm.dispatch import cache

on_triton = over([Rig("triton", fixtures=["interpreter"]), CudaRig("triton")])
COUNTED = [
    "a_training_step",
    "inference",
    "synchronized",
    "a_new_batch_compiles_nothing",
    "the_callers_stream_and_an_unaligned_tensor",
    "by_the_published_launch",
]


@pytest.mark.parametrize(
    ("architecture", "scenarios"),
    [(90, COUNTED), (80, ["other_types_and_activations", "variations"])],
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
