import numpy as np
import pytest
import torch
from oracle import assert_matches, oracle
from rigs import Rig
from support import DATA, finish, noise, start

import bnorm
import bnorm.torch

KERNELS = {
    "moment_sums",
    "fill_stats",
    "apply",
    "gradient_sums",
    "parameter_gradients",
    "input_gradient",
}


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles(architecture, tmp_path):
    child = start(
        DATA.parent / "backend/triton_ahead_of_time.py",
        architecture,
        TRITON_CACHE_DIR=str(tmp_path),
    )
    lines = finish(child).stdout.splitlines()
    assert {line.split()[0] for line in lines} == KERNELS
    # On the first problem, a common one, the tensors are read 16 bytes at a time.
    assert {"moment_sums True", "apply True", "gradient_sums True", "input_gradient True"} <= set(
        lines[:6]
    )


@pytest.mark.parametrize("shape", [(32, 3, 224 * 224), (10**7, 8, 1), (1, 1, 10**8)])
def test_few_channels_still_fill_the_card(shape):
    from bnorm.backend.triton import launch

    assert launch.grid(*shape).programs >= 4 * 132


@pytest.mark.parametrize("shape", [(9, 2, 3000), (9000, 3), (200, 130)])
def test_split_reductions(interpreter, random, shape):
    from bnorm.backend.triton import launch

    assert launch.grid(*shape, *[1] * (3 - len(shape))).splits > 1
    x, dy = noise(random, shape) + 100, noise(random, shape)
    got, again = (Rig("triton").train(x, dy=dy) for _ in range(2))
    assert_matches(got, oracle(x, dy=dy))
    assert np.array_equal(got.grads.x, again.grads.x)


def test_under_a_fused_module(interpreter):
    x, residual = (torch.randn(4, 3, 5, 5, requires_grad=True) for _ in range(2))
    dy, results = torch.randn_like(x), []
    for name in "triton", "reference":
        with bnorm.config(prefer=name):
            assert bnorm.explain(x).backend == name
            y = bnorm.torch.BatchNorm2d(3, activation="relu")(x, residual)
            results.append((y, torch.autograd.grad(y, (x, residual), dy)))
    torch.testing.assert_close(*results)
