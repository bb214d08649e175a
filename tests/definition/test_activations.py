import numpy as np
import pytest
import torch
from support import noise

import bnorm
from bnorm.backend.native import building
from bnorm.definition.activations import TABLE, parse
from bnorm.torch.ops import decomposition


@pytest.mark.parametrize("spelled", [*TABLE, ("leaky_relu", -0.5)])
def test_each_row_is_pytorchs_function_at_the_kinks_too(spelled):
    z = torch.arange(-28, 29, dtype=torch.float64).div(4).requires_grad_()
    y, activation = decomposition.finish(z, None, spelled), parse(spelled)
    values, (slopes,) = z.detach().numpy(), torch.autograd.grad(y.sum(), z)
    np.testing.assert_allclose(activation.value(values), y.detach(), atol=1e-14)
    np.testing.assert_allclose(activation.gradient(values, np.ones(57)), slopes, atol=1e-14)


def test_a_new_slope_compiles_nothing(random, monkeypatch):
    x = noise(random, (8, 3))
    z = bnorm.forward(x)[0]
    bnorm.forward(x, activation="leaky_relu")
    monkeypatch.setattr(building, "_compile", None)
    for slope in 0, 0.3, -7, np.float32(2):
        y, _ = bnorm.forward(x, activation=("leaky_relu", slope), backend="native")
        np.testing.assert_allclose(y, np.where(z < 0, z * slope, z), rtol=1e-6)


@pytest.mark.parametrize("name", ["leaky_relu", "hardswish", "gelu"])
def test_vendors_decline_with_a_reason(name):
    for device, vendor in ("cpu", "onednn"), ("cuda", "cudnn"):
        reasons = bnorm.explain((8, 4), activation=name, device=device).rejected[vendor]
        assert f"activation is {name}" in reasons[0]
